// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The rows of an unwind table, compiled by both the driver and the tools.
//!
//! `Documentation/ABI/unwind-tables.rst` describes the same format in prose. The *CFA* of a frame
//! is its caller's stack pointer. Registers have their DWARF numbers.

/// The most rows in one table. The largest libraries have about two million.
pub const MAX_ROWS: usize = 1 << 23;

/// An architecture whose stacks can be unwound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// x86-64.
    X86_64,
    /// arm64.
    Arm64,
}

impl Machine {
    /// How many general registers it has.
    #[inline]
    pub const fn registers(self) -> u8 {
        match self {
            Self::X86_64 => 16,
            Self::Arm64 => 32,
        }
    }

    /// Its stack pointer.
    #[inline]
    pub const fn sp(self) -> u8 {
        match self {
            Self::X86_64 => 7,
            Self::Arm64 => 31,
        }
    }

    /// The registers that are followed from frame to frame: the frame pointer, and the one in
    /// which code such as the dynamic linker's keeps its frame while it realigns the stack.
    #[inline]
    pub const fn followed(self) -> [u8; 2] {
        match self {
            Self::X86_64 => [6, 3],
            Self::Arm64 => [29, 19],
        }
    }

    /// How many bytes below the stack pointer a function may use.
    #[inline]
    pub const fn red_zone(self) -> u64 {
        match self {
            Self::X86_64 => 128,
            Self::Arm64 => 0,
        }
    }
}

/// The low four bits of [`Rule::form`].
pub mod form {
    /// Nothing is known about this code.
    pub const NONE: u8 = 0;
    /// The frame has no caller.
    pub const OUTERMOST: u8 = 1;
    /// The CFA is `base + offset`, and the return address lies at `CFA + link`.
    pub const PLAIN: u8 = 2;
    /// The CFA is `base + offset`, and the return address is in the register `link`.
    pub const IN_REGISTER: u8 = 3;
    /// The CFA is the word at `base + offset`, plus `link`. The return address lies just below it.
    pub const INDIRECT: u8 = 4;
    /// The stack holds the registers that a signal interrupted.
    pub const SIGNAL: u8 = 5;
    /// The frame pointer points at the caller's frame pointer and the return address.
    pub const FRAME_POINTER: u8 = 6;
}

/// What one of [`Rule::slots`] means. Each has two bits of [`Rule::form`], from bit 4 on.
pub mod slot {
    /// Words from the return address, or from the CFA if that is in a register. 0: not saved, as
    /// it has not been changed.
    pub const NEAR_LINK: u8 = 0;
    /// Words from where the frame pointer points.
    pub const NEAR_POINTER: u8 = 1;
    /// The caller's value cannot be found.
    pub const LOST: u8 = 2;
}

/// How to get from a frame to its caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Rule {
    /// Added to `base`.
    pub offset: i32,
    /// Leads to the return address, as the [`form`] says.
    pub link: i32,
    /// Where the caller's values of the [followed](Machine::followed) registers are.
    pub slots: [i8; 2],
    /// A register.
    pub base: u8,
    /// A [`form`], and the meanings of the [`slot`]s.
    pub form: u8,
}

impl Rule {
    /// A rule of a `form` that uses no other field.
    pub const fn bare(form: u8) -> Self {
        Self {
            offset: 0,
            link: 0,
            slots: [0; 2],
            base: 0,
            form,
        }
    }

    /// One of [`form`].
    #[inline]
    pub const fn shape(&self) -> u8 {
        self.form & 0xf
    }

    /// One of [`slot`].
    #[inline]
    pub const fn meaning(&self, slot: usize) -> u8 {
        (self.form >> (4 + 2 * slot)) & 3
    }

    /// Whether the format allows it.
    #[inline(always)]
    pub fn is_valid(&self, machine: Machine) -> bool {
        let link_is_valid = match self.shape() {
            form::NONE | form::OUTERMOST | form::SIGNAL | form::FRAME_POINTER => {
                return *self == Self::bare(self.shape());
            }
            form::PLAIN | form::INDIRECT => self.link % 8 == 0,
            form::IN_REGISTER => (0..machine.registers().into()).contains(&self.link),
            _ => false,
        };
        link_is_valid
            && self.base < machine.registers()
            && (0..2).all(|slot| self.meaning(slot) <= slot::LOST)
    }

    /// The rule that the eight bytes of `text` prove for the address at which they start, if they
    /// do nothing but return.
    ///
    /// That is all there is to the trampolines that Python puts around its functions, whose unwind
    /// records it holds back until it exits, and to arm64's return from a signal, which has none.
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
                // add $bytes, %rsp; ret
                [0x48, 0x83, 0xc4, bytes @ ..0x80, 0xc3, ..] => {
                    Some(plain(8 + i32::from(bytes), 0))
                }
                _ => None,
            },
            Machine::Arm64 => match [text as u32, (text >> 32) as u32] {
                // ldp x29, x30, [sp], #16; ret
                [0xa8c1_7bfd, 0xd65f_03c0] => Some(plain(16, -1)),
                // mov x8, #__NR_rt_sigreturn; svc #0
                [0xd280_1168, 0xd400_0001] => Some(Self::bare(form::SIGNAL)),
                _ => None,
            },
        }
    }
}

/// A rule, which holds from `start` up to the start of the next row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Row {
    /// An offset in the file.
    pub start: u32,
    /// The rule.
    pub rule: Rule,
}

impl Row {
    /// The row as the driver is given it.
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

    /// The inverse of [`Self::words`].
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

/// Whether `rows` are a table: not too many, in rising order, each with a valid rule.
///
/// No safety rests on this. A step checks what it reads and where it goes, whatever its rule.
pub fn is_table(machine: Machine, rows: &[Row]) -> bool {
    (1..=MAX_ROWS).contains(&rows.len())
        && rows.windows(2).all(|pair| pair[0].start < pair[1].start)
        && rows.iter().all(|row| row.rule.is_valid(machine))
}

/// The rule in a table for the byte at `offset` of its file.
pub fn look_up(rows: &[Row], offset: u64) -> Rule {
    let after = rows.partition_point(|row| u64::from(row.start) <= offset);
    rows[..after].last().map(|row| row.rule).unwrap_or_default()
}
