// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Walks a user stack by applying unwind rules, one frame at a time.
//!
//! A [`Cursor`] holds the registers of one frame, and [`Cursor::step`] moves it to the caller. The
//! driver and the tools both compile this file. The driver walks the live stack from an interrupt
//! or an NMI, so nothing here allocates or blocks. The tools continue in a copy of the stack where
//! the driver had no table. The [`Memory`] trait hides the difference. The [`rule`](super::rule)
//! module explains the rules and the term CFA.
//!
//! Neither the rules nor the stack are trusted. Every read goes through [`Memory`], which knows the
//! bounds of the stack, and every step must raise the stack pointer, so that a walk cannot loop.
//! There are two exceptions, and neither can repeat without end:
//!
//! - A frame whose return address is in a register may have the same stack pointer as its caller.
//!   That is allowed only for a frame that was interrupted, which its caller was not.
//! - A caller may lie on another stack, as it does for a handler on an alternate signal stack, and
//!   for C that Go has called. That is allowed [`MAX_SWITCHES`] times in a walk; see `switches`.

#[path = "cursor/switches.rs"] // The tools compile this file from another folder.
mod switches;

use super::rule::{form, slot, Machine, Rule};
use crate::abi::{registers, StackEnd};

/// How often one walk may move to another stack.
pub const MAX_SWITCHES: u8 = 16;

/// Read access to the stack that is being unwound.
///
/// The cursor computes addresses from untrusted data, so an implementation must check each address
/// against the bounds of the stack. An error ends the walk, and says why.
pub trait Memory {
    /// Reads the word at `address`. Fails if the address is misaligned, lies outside the stack, or
    /// cannot be read.
    fn word(&mut self, address: u64) -> Result<u64, StackEnd>;

    /// Reads a word that need not lie in a stack, such as one of Go's record of a goroutine.
    fn word_elsewhere(&mut self, address: u64) -> Result<u64, StackEnd>;

    /// Moves the bounds to the stack that `sp` points into. The cursor calls this when a caller may
    /// lie on another stack than its callee.
    fn enter(&mut self, sp: u64) -> Result<(), StackEnd>;

    /// Returns whether `sp` is the stack pointer with which the program began. A frame with that
    /// stack pointer has no caller.
    fn is_origin(&self, sp: u64) -> bool;
}

// Two special values for `Cursor::saved`. They are odd, so no saved register has such an address.

/// The register's value is in `Cursor::values`.
const IN_REGISTER: u64 = 1;
/// The register's value cannot be found.
const LOST: u64 = 3;

/// The position of a stack walk: what is known of the registers in one frame.
///
/// A walk usually starts with [`Cursor::interrupted`], where all registers are known. The walker
/// looks up the rule for [`Cursor::lookup_address`], passes it to [`Cursor::step`], and repeats
/// that until a step fails. In a caller's frame, only the PC, the stack pointer and the two
/// [followed](Machine::followed) registers can be known.
///
/// The methods take the [`Machine`] as an argument. In the driver it is a constant, so the code for
/// other architectures is compiled out of the inlined methods.
#[derive(Clone, Debug)]
pub struct Cursor {
    pc: u64,
    sp: u64,
    /// For each followed register, the stack address at which its value is saved, or `IN_REGISTER`
    /// or `LOST`. Most saved values are never needed, so a value is read only when a rule uses it.
    saved: [u64; 2],
    /// Bit `n` is set if `values[n]` holds register `n`. For the stack pointer and the followed
    /// registers, `sp` and `saved` count instead. The upper 32 bits hold the flags of
    /// [`registers`].
    known: u64,
    /// The mask that strips arm64's pointer authentication code from a return address.
    address_mask: u64,
    /// How often the walk has moved to another stack.
    switches: u8,
    /// Whether a step has been taken by a rule of the form [`form::GUESS`].
    has_guessed: bool,
    /// Whether the walk has ended at a rule of the form [`form::PLANTED`].
    is_planted: bool,
    /// The values of the registers, by DWARF number, as far as `known` and `saved` say so. The
    /// others keep the values that they had in the latest interrupted frame.
    values: [u64; 32],
}

/// Returns the address that lies `words` words above `address`, or below it if `words` is negative.
#[inline(always)]
fn words_from(machine: Machine, address: u64, words: i8) -> u64 {
    address.wrapping_add_signed(i64::from(words) * i64::from(machine.word_size()))
}

/// Reads one of `machine`'s words. [`Memory`] deals only in aligned words of 64 bits, so a word of
/// 32 bits is half of one.
#[inline(always)]
pub fn load(machine: Machine, memory: &mut impl Memory, address: u64) -> Result<u64, StackEnd> {
    if machine.word_size() == 8 {
        return memory.word(address);
    }
    Ok((memory.word(address & !4)? >> (8 * (address & 4))) & u64::from(u32::MAX))
}

impl Cursor {
    /// Creates a cursor for a frame in which only some registers are known.
    ///
    /// Bit `n` of `known` is set if `values[n]` holds register `n`, and its upper bits are the
    /// flags of [`registers`]. `values` must always hold the stack pointer. On arm64, return
    /// addresses are masked with `address_mask` to strip their pointer authentication codes.
    #[inline(always)]
    pub fn new(
        machine: Machine,
        pc: u64,
        known: u64,
        values: [u64; 32],
        address_mask: u64,
    ) -> Self {
        let place = |register: u8| match known & (1 << register) {
            0 => LOST,
            _ => IN_REGISTER,
        };
        let [pointer, other] = machine.followed();
        Self {
            pc,
            sp: values[usize::from(machine.sp())],
            saved: [place(pointer), place(other)],
            known,
            address_mask,
            switches: 0,
            has_guessed: known & registers::GUESSED != 0,
            is_planted: false,
            values,
        }
    }

    /// Creates a cursor for a frame that a sample or a signal interrupted at `pc`. All registers of
    /// such a frame are known.
    #[inline(always)]
    pub fn interrupted(machine: Machine, pc: u64, values: [u64; 32], address_mask: u64) -> Self {
        let known = ((1 << machine.registers()) - 1) | registers::INTERRUPTED;
        Self::new(machine, pc, known, values, address_mask)
    }

    /// Returns the address of the next instruction to run in this frame. For a caller, that is the
    /// return address.
    #[inline]
    pub fn pc(&self) -> u64 {
        self.pc
    }

    /// Returns the frame's stack pointer.
    #[inline]
    pub fn sp(&self) -> u64 {
        self.sp
    }

    /// Returns the address at which to look up this frame's rule and its symbol.
    ///
    /// For an interrupted frame this is the PC. For a caller it is the return address minus one,
    /// which lies within the call instruction. The return address itself may belong to the next
    /// line of source, or to another function if the call never returns.
    #[inline]
    pub fn lookup_address(&self) -> u64 {
        self.pc.wrapping_sub((!self.is_interrupted()).into())
    }

    /// Returns whether a sample or a signal interrupted this frame, which then may be anywhere in
    /// its function. Any other frame is at a call.
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.known & registers::INTERRUPTED != 0
    }

    /// Returns whether the walk has ended because this frame is no real caller. The walker must
    /// then take the frame out of the stack again.
    #[inline]
    pub fn is_planted(&self) -> bool {
        self.is_planted
    }

    /// Returns the flags of [`registers`] that say how this frame was reached.
    pub fn flags(&self) -> u64 {
        (self.known & !u64::from(u32::MAX)) | (u64::from(self.has_guessed) * registers::GUESSED)
    }

    /// Returns the mask that strips the pointer authentication code from a return address.
    pub fn address_mask(&self) -> u64 {
        self.address_mask
    }

    /// Returns the value of `register` in this frame, which may have to be read from the stack.
    /// Fails with [`StackEnd::NoRule`] if the value is not known.
    #[inline(always)]
    pub fn value(
        &self,
        machine: Machine,
        register: u8,
        memory: &mut impl Memory,
    ) -> Result<u64, StackEnd> {
        let [pointer, other] = machine.followed();
        let place = match register {
            _ if register == machine.sp() => return Ok(self.sp),
            _ if register == pointer => self.saved[0],
            _ if register == other => self.saved[1],
            ..32 if self.known & (1 << register) != 0 => IN_REGISTER,
            _ => LOST,
        };
        match place {
            IN_REGISTER => Ok(self.values[usize::from(register % 32)]),
            LOST => Err(StackEnd::NoRule),
            address => load(machine, memory, address),
        }
    }

    /// Puts the values of the known registers into `values`, in the order of their numbers. Returns a
    /// bit for each of those registers, and how many there are.
    #[inline(always)]
    pub fn known_values(
        &self,
        machine: Machine,
        memory: &mut impl Memory,
        values: &mut [u64; 32],
    ) -> (u32, usize) {
        let (mut all, mut known) = (self.values, self.known as u32);
        let [pointer, other] = machine.followed();
        for register in [machine.sp(), pointer, other] {
            let value = self.value(machine, register, memory);
            all[usize::from(register % 32)] = value.unwrap_or(0);
            known = (known & !(1 << register)) | (u32::from(value.is_ok()) << register);
        }
        let (mut left, mut len) = (known, 0);
        while left != 0 {
            values[len % 32] = all[left.trailing_zeros() as usize % 32];
            (left, len) = (left & (left - 1), len + 1);
        }
        (known, len)
    }

    /// Moves to the caller's frame by `rule`, and returns the caller's [`Self::lookup_address`].
    ///
    /// `rule` is the rule for this frame's place. An error ends the walk and gives the reason,
    /// which is [`StackEnd::Whole`] if the frame has no caller and no step was a guess.
    #[inline(always)]
    pub fn step(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<u64, StackEnd> {
        let is_plain = rule.form == form::PLAIN && !self.sp_is_lower_bound(machine);
        if !(is_plain && self.step_plainly(machine, rule, memory).is_ok()) {
            self.step_otherwise(machine, rule, memory)?;
        }
        Ok(self.lookup_address())
    }

    /// Moves to a caller that the walker has reached by steps of its own.
    ///
    /// `pointer` is the value of that caller's frame pointer, and `other` is the address at which the
    /// other followed register is saved. Each is `None` if the steps have not changed it.
    #[inline(always)]
    pub fn skip_to(
        &mut self,
        machine: Machine,
        [pc, sp]: [u64; 2],
        pointer: Option<u64>,
        other: Option<u64>,
    ) {
        if let Some(pointer) = pointer {
            self.values[usize::from(machine.followed()[0] % 32)] = pointer;
            self.saved[0] = IN_REGISTER;
        }
        self.saved[1] = other.unwrap_or(self.saved[1]);
        (self.pc, self.sp, self.known) = (pc, sp, 0);
    }

    /// Returns whether `self.sp` is only a lower bound for the frame's real stack pointer.
    ///
    /// That is so on arm64 after a step by frame pointer. A function there may put its frame record
    /// anywhere in its frame, so the address of the record does not give the CFA.
    #[inline(always)]
    pub fn sp_is_lower_bound(&self, machine: Machine) -> bool {
        machine == Machine::Arm64 && self.known & registers::BY_POINTER != 0
    }

    /// The fast path, which nearly every step takes: a rule of the form [`form::PLAIN`] whose slots
    /// both count from the return address. If it fails, it leaves the cursor as it was.
    #[inline(always)]
    fn step_plainly(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        let base = self.value(machine, rule.base, memory)?;
        let cfa = base.wrapping_add_signed(rule.offset.into());
        if cfa <= self.sp {
            return Err(StackEnd::Loop);
        }
        let link = cfa.wrapping_add_signed(rule.link.into());
        self.arrive(machine, load(machine, memory, link)?, cfa)?;
        for (saved, words) in self.saved.iter_mut().zip(rule.slots) {
            if words != 0 {
                *saved = words_from(machine, link, words);
            }
        }
        Ok(())
    }

    /// Completes a step by moving to the caller's PC and stack pointer, and forgetting the
    /// registers that are not followed. A return address of zero marks the outermost frame of some
    /// fibers. It is not believed of an interrupted frame, whose rule is the likeliest to be wrong.
    #[inline(always)]
    fn arrive(&mut self, machine: Machine, return_address: u64, sp: u64) -> Result<(), StackEnd> {
        let pc = match machine {
            Machine::X86_64 | Machine::X86 => return_address,
            Machine::Arm64 => return_address & self.address_mask,
        };
        if pc == 0 {
            return Err(if self.is_interrupted() {
                StackEnd::NotCode
            } else {
                StackEnd::Whole
            });
        }
        (self.pc, self.sp, self.known) = (pc, sp, 0);
        Ok(())
    }

    /// The slow path, for all other rules. It is kept out of line so that the walker's loop stays
    /// small.
    #[inline(never)]
    fn step_otherwise(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        self.has_guessed |= rule.kind() == form::GUESS;
        let stepped = match rule.kind() {
            form::OUTERMOST => Err(StackEnd::Whole),
            form::PLANTED if !self.is_interrupted() => {
                self.is_planted = true;
                Err(StackEnd::Whole)
            }
            form::PLAIN | form::IN_REGISTER | form::INDIRECT => self.compute(machine, rule, memory),
            form::SIGNAL => self.leave_handler(machine, rule, memory),
            form::FRAME_POINTER | form::GUESS => self.follow_pointer(machine, memory),
            form::GO_CALL | form::GO_SYSTEM => self.return_to_goroutine(machine, rule, memory),
            _ => Err(StackEnd::NoRule),
        };
        stepped.map_err(|end| {
            // An entry point may lack a rule that marks it as the outermost frame, but it runs with
            // the stack pointer with which the program began.
            if end == StackEnd::Whole || memory.is_origin(self.sp) {
                return self.outermost_end();
            }
            end
        })
    }

    /// Returns how a walk ends that has reached the outermost frame.
    #[inline]
    pub fn outermost_end(&self) -> StackEnd {
        if self.has_guessed {
            StackEnd::Guessed
        } else {
            StackEnd::Whole
        }
    }

    /// Steps by a rule that computes the CFA from a register, in the general case.
    fn compute(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        let pointer = machine.followed()[0];
        let sum = if rule.base == machine.sp() && self.sp_is_lower_bound(machine) {
            // The rule needs the stack pointer, which is not known exactly. But a function that
            // saves the frame pointer just below the return address points its own frame pointer at
            // that pair, so the CFA can be worked out from the frame pointer instead.
            if (rule.kind(), rule.slot_kind(0), rule.slots[0]) != (form::PLAIN, slot::NEAR_LINK, -1)
            {
                return Err(StackEnd::NoRule);
            }
            let record = self.value(machine, pointer, memory)?;
            record.wrapping_add_signed(8 - i64::from(rule.link))
        } else {
            let base = self.value(machine, rule.base, memory)?;
            base.wrapping_add_signed(rule.offset.into())
        };
        // `link` is the address from which the slots count. The return address is stored there,
        // unless it is in a register.
        let (cfa, link) = match rule.kind() {
            form::PLAIN => (sum, sum.wrapping_add_signed(rule.link.into())),
            form::INDIRECT => {
                let cfa = load(machine, memory, sum)?.wrapping_add_signed(rule.link.into());
                (cfa, words_from(machine, cfa, -1))
            }
            _ => (sum, sum),
        };
        let in_register = rule.kind() == form::IN_REGISTER;
        // An interrupted function that has not saved its return address may not have a frame yet.
        let may_stay = in_register && self.is_interrupted();
        let rises = cfa > self.sp || (cfa == self.sp && may_stay);
        // A function that moves to another stack keeps the address of its frame in a register.
        let may_switch = rule.kind() == form::PLAIN && rule.base != machine.sp();
        if may_switch && (!rises || load(machine, memory, link) == Err(StackEnd::BadPointer)) {
            // The places of the saved registers are about to go out of bounds.
            self.fetch_followed(machine, memory);
            self.switch(memory, words_from(machine, link, rule.slots[0].min(0)))?;
        } else if !rises {
            return Err(StackEnd::Loop);
        }
        let return_address = if in_register {
            self.value(machine, rule.link as u8, memory)?
        } else {
            load(machine, memory, link)?
        };
        let saved = [0, 1].map(|index| match (rule.slot_kind(index), rule.slots[index]) {
            (slot::NEAR_LINK, 0) => self.saved[index],
            (slot::NEAR_LINK, words) => words_from(machine, link, words),
            (slot::NEAR_POINTER, words) => self
                .value(machine, pointer, memory)
                .map_or(LOST, |frame| words_from(machine, frame, words)),
            _ => LOST,
        });
        self.arrive(machine, return_address, cfa)?;
        self.saved = saved;
        Ok(())
    }

    /// Steps by the frame pointer, which points at the caller's frame pointer and the return
    /// address.
    fn follow_pointer(
        &mut self,
        machine: Machine,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        let frame = self.value(machine, machine.followed()[0], memory)?;
        // A zero in the chain does not show that an entry has been reached, because code without
        // frames may leave anything in the register.
        let cfa = words_from(machine, frame, 2);
        if frame < self.sp || cfa <= frame {
            return Err(StackEnd::BadPointer);
        }
        let return_address = load(machine, memory, words_from(machine, frame, 1))?;
        self.arrive(machine, return_address, cfa)
            .map_err(|_| StackEnd::BadPointer)?;
        (self.saved, self.known) = ([frame, LOST], registers::BY_POINTER);
        Ok(())
    }
}
