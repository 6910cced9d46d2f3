// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The format of an unwind table.
//!
//! A file says how to unwind its code in DWARF's call frame information, in Go's tables, or only
//! through its instructions. The driver parses none of those. The tools reduce them to a table of
//! fixed-size [`Row`]s, sorted by file offset. Each row has a [`Rule`] that says how to find the
//! caller of the code at that offset, and a [`Cursor`](super::cursor::Cursor) applies the rules.
//!
//! The *CFA* (canonical frame address) of a frame is the value that the stack pointer had in the
//! caller, before the call. Registers have their DWARF numbers, and a word has
//! [`Machine::word_size`] bytes.
//!
//! The driver and the tools both compile this file. `Documentation/ABI/unwind-tables.rst` specifies
//! the same format byte by byte.

/// The most rows in one table. The largest libraries have about two million.
pub const MAX_ROWS: usize = 1 << 23;

/// An architecture whose stacks can be unwound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// x86-64.
    X86_64,
    /// 32-bit x86.
    X86,
    /// arm64.
    Arm64,
}

impl Machine {
    /// Returns the size of a register and of an address, in bytes.
    #[inline]
    pub const fn word_size(self) -> u8 {
        match self {
            Self::X86 => 4,
            Self::X86_64 | Self::Arm64 => 8,
        }
    }

    /// Returns the number of general registers, including the stack pointer.
    #[inline]
    pub const fn registers(self) -> u8 {
        match self {
            Self::X86_64 => 16,
            Self::X86 => 8,
            Self::Arm64 => 32,
        }
    }

    /// Returns the register number of the stack pointer.
    #[inline]
    pub const fn sp(self) -> u8 {
        match self {
            Self::X86_64 => 7,
            Self::X86 => 4,
            Self::Arm64 => 31,
        }
    }

    /// Returns the two callee-saved registers whose values are followed from frame to frame.
    ///
    /// The first is the frame pointer, `rbp` or `x29`. The second is `rbx` or `x19`, in which code
    /// such as the dynamic linker's keeps the address of its frame while it realigns the stack.
    /// Rules do not say where other registers are saved, which keeps a rule small.
    #[inline]
    pub const fn followed(self) -> [u8; 2] {
        match self {
            Self::X86_64 => [6, 3],
            Self::X86 => [5, 3],
            Self::Arm64 => [29, 19],
        }
    }

    /// Returns the size of the red zone: the bytes below the stack pointer that a function may use.
    /// arm64's ABI has none, but Go saves the frame pointer there.
    #[inline]
    pub const fn red_zone(self) -> u64 {
        match self {
            Self::X86_64 => 128,
            Self::X86 => 0,
            Self::Arm64 => 16,
        }
    }
}

/// The kinds of rule, which are the values of the low four bits of [`Rule::form`].
///
/// `base`, `offset` and `link` are the fields of the [`Rule`].
pub mod form {
    /// Nothing is known about this code.
    pub const NONE: u8 = 0;
    /// The frame has no caller, because the code is the entry point of a program or a thread.
    pub const OUTERMOST: u8 = 1;
    /// The CFA is `base + offset`, and the return address lies at `CFA + link`. Nearly all code has
    /// rules of this form.
    pub const PLAIN: u8 = 2;
    /// The CFA is `base + offset`, and the return address is in the register `link`, as it is in a
    /// leaf function on arm64.
    pub const IN_REGISTER: u8 = 3;
    /// The CFA is the word stored at `base + offset`, plus `link`, and the return address lies
    /// just below the CFA. Functions that realign the stack save their CFA in this way.
    pub const INDIRECT: u8 = 4;
    /// The code returns from a signal handler. The stack pointer points at the kernel's signal
    /// frame, which holds all registers of the code that the signal interrupted. 32-bit x86 has
    /// two kinds of signal frame, so there `offset` says how far above the stack pointer they lie.
    pub const SIGNAL: u8 = 5;
    /// The frame pointer points at a frame record: the caller's frame pointer, and then the return
    /// address.
    pub const FRAME_POINTER: u8 = 6;
    /// As [`FRAME_POINTER`], but the code is not known to have a frame. The walk goes on, and its
    /// stack is not called whole.
    pub const GUESS: u8 = 7;
    /// The file holds a JIT's output, and is treated like anonymous memory.
    pub const GENERATED: u8 = 8;
    /// No call returns here: the address was planted at the bottom of a fiber's stack. The frame
    /// before this one is the outermost, and this one is left out of the stack.
    pub const PLANTED: u8 = 9;
    /// Go's `asmcgocall` has moved to the system stack to call C. `link` bytes above the stack
    /// pointer it has saved the goroutine, and next to that the depth of the goroutine's stack.
    /// The CFA is `offset` above the stack pointer that those two give.
    pub const GO_CALL: u8 = 10;
    /// Go's `systemstack` has moved to the system stack, and keeps no frame pointer. The thread's
    /// record points at the goroutine from its byte `link`. The CFA is `offset` above the stack
    /// pointer that the goroutine has saved.
    pub const GO_SYSTEM: u8 = 11;
}

/// The ways in which an entry of [`Rule::slots`] locates a saved register.
///
/// Bits 4 and 5 of [`Rule::form`] hold one of these values for the first slot, and bits 6 and 7
/// hold one for the second.
pub mod slot {
    /// The slot counts words from where the return address is stored, or from the CFA if the return
    /// address is in a register. A slot of 0 means that the register still has the caller's value.
    pub const NEAR_LINK: u8 = 0;
    /// The slot counts words from where the frame pointer points.
    pub const NEAR_POINTER: u8 = 1;
    /// The caller's value of the register cannot be found, and the slot is ignored.
    pub const LOST: u8 = 2;
}

/// How to get from a frame to its caller's frame.
///
/// A rule gives the CFA, which becomes the stack pointer; the return address, which becomes the PC;
/// and the places where the function saved the [followed](Machine::followed) registers.
///
/// For example, an x86-64 function that has run `push %rbp; mov %rsp, %rbp` has a rule of the form
/// [`form::PLAIN`]. Its `base` is `rbp` and its `offset` is 16, which gives the CFA. Its `link` is
/// -8, as the return address lies just below the CFA. Its first slot is -1, as the caller's `rbp`
/// lies one word below the return address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Rule {
    /// The number of bytes to add to the value of the register `base`.
    pub offset: i32,
    /// Locates the return address. It is a number of bytes or a register, as the [`form`] says.
    pub link: i32,
    /// Where the caller's values of the two [followed](Machine::followed) registers are saved, in
    /// words. [`Rule::slot_kind`] says from where each slot counts.
    pub slots: [i8; 2],
    /// The register from which the CFA is computed.
    pub base: u8,
    /// A [`form`] in the low four bits, and the meanings of the two [`slot`]s in the high four.
    pub form: u8,
}

impl Rule {
    /// Returns a rule whose fields are all zero but `form`, for the forms that use no other field.
    pub const fn bare(form: u8) -> Self {
        Self {
            offset: 0,
            link: 0,
            slots: [0; 2],
            base: 0,
            form,
        }
    }

    /// Returns the rule's [`form`], without the bits that describe the slots.
    #[inline]
    pub const fn kind(&self) -> u8 {
        self.form & 0xf
    }

    /// Returns how slot 0 or 1 is to be read, as one of the constants in [`slot`].
    #[inline]
    pub const fn slot_kind(&self, slot: usize) -> u8 {
        (self.form >> (4 + 2 * slot)) & 3
    }

    /// Returns whether the format allows this rule: its form and slot meanings are defined, its
    /// registers exist on `machine`, and its `link` is aligned. A form that uses no other field
    /// must be [bare](Self::bare).
    #[inline(always)]
    pub fn is_valid(&self, machine: Machine) -> bool {
        // Tables have up to millions of rules, and nearly all are of this form.
        if self.form == form::PLAIN {
            return self.link % 4 == 0 && self.base < machine.registers();
        }
        let link_is_valid = match self.kind() {
            form::NONE | form::OUTERMOST | form::FRAME_POINTER..=form::PLANTED => {
                return *self == Self::bare(self.kind());
            }
            form::PLAIN | form::INDIRECT | form::SIGNAL | form::GO_CALL | form::GO_SYSTEM => {
                self.link % 4 == 0
            }
            form::IN_REGISTER => (0..machine.registers().into()).contains(&self.link),
            _ => false,
        };
        link_is_valid
            && self.base < machine.registers()
            && (0..2).all(|slot| self.slot_kind(slot) <= slot::LOST)
    }

    /// Derives a rule from machine code that does nothing but return.
    ///
    /// `text` is the eight bytes at the frame's PC, as a little-endian word. Returns `None` unless
    /// they are one of a few known instruction sequences.
    ///
    /// This covers generated code that has no unwind information while it runs. Python's perf
    /// trampolines only call a function and return, and Python writes their unwind records when it
    /// exits.
    pub fn of_text(machine: Machine, text: u64) -> Option<Self> {
        let plain = |offset, saved_pointer| Self {
            offset,
            link: -8,
            slots: [saved_pointer, 0],
            base: machine.sp(),
            form: form::PLAIN,
        };
        match machine {
            Machine::X86_64 => match text.to_le_bytes() {
                // ret
                [0xc3, ..] => Some(plain(8, 0)),
                // pop %rbp; ret
                [0x5d, 0xc3, ..] => Some(plain(16, -1)),
                // leave; ret
                [0xc9, 0xc3, ..] => Some(Self::bare(form::FRAME_POINTER)),
                // add $bytes, %rsp; ret
                [0x48, 0x83, 0xc4, bytes @ ..0x80, 0xc3, ..] => {
                    Some(plain(8 + i32::from(bytes), 0))
                }
                _ => None,
            },
            Machine::Arm64 => match [text as u32, (text >> 32) as u32] {
                // ldp x29, x30, [sp], #16; ret
                [0xa8c1_7bfd, 0xd65f_03c0] => Some(plain(16, -1)),
                _ => None,
            },
            Machine::X86 => (text as u16 == 0xc3c9).then_some(Self::bare(form::FRAME_POINTER)),
        }
    }
}

/// One row of an unwind table: a rule for the code from `start` up to the start of the next row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Row {
    /// The offset in the file of the first byte of code that the rule applies to.
    pub start: u32,
    /// How to find the caller of that code.
    pub rule: Rule,
}

impl Row {
    /// Encodes the row as the two words in which it is passed to the driver.
    #[inline]
    pub const fn words(&self) -> [u64; 2] {
        let Rule { slots, .. } = self.rule;
        let bytes = [
            slots[0] as u8,
            slots[1] as u8,
            self.rule.base,
            self.rule.form,
        ];
        [
            crate::abi::pair(self.start, self.rule.offset as u32),
            crate::abi::pair(self.rule.link as u32, u32::from_le_bytes(bytes)),
        ]
    }

    /// Decodes the two words that [`Self::words`] gives. The rule is not checked.
    #[inline]
    pub const fn of([first, second]: [u64; 2]) -> Self {
        let [_, _, _, _, pointer, other, base, form] = second.to_le_bytes();
        Self {
            start: first as u32,
            rule: Rule {
                offset: (first >> 32) as i32,
                link: second as i32,
                slots: [pointer as i8, other as i8],
                base,
                form,
            },
        }
    }
}

/// Returns whether `rows` form a valid table: there are between 1 and [`MAX_ROWS`] of them, their
/// starts rise strictly, and each has a [valid](Rule::is_valid) rule.
///
/// Memory safety does not depend on this check. Whatever a rule says, the cursor checks each
/// address that it reads and each stack pointer that it moves to.
#[inline]
pub fn is_table(machine: Machine, rows: &[Row]) -> bool {
    let mut last = -1;
    let mut rises = |start: u32| core::mem::replace(&mut last, start.into()) < i64::from(start);
    (1..=MAX_ROWS).contains(&rows.len())
        && (rows.iter()).all(|row| rises(row.start) && row.rule.is_valid(machine))
}

/// Returns the rule that the table `rows` has for the code at `offset` in its file. An offset
/// before the first row gets a rule of the form [`form::NONE`].
pub fn look_up(rows: &[Row], offset: u64) -> Rule {
    let after = rows.partition_point(|row| u64::from(row.start) <= offset);
    rows[..after].last().map(|row| row.rule).unwrap_or_default()
}
