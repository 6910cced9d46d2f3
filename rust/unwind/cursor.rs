// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Steps from a frame to its caller, for both the driver and the tools.
//!
//! Neither the rules nor the stack are trusted. Every read goes through [`Memory`], which knows the
//! stack's bounds, and a step must raise the stack pointer. There are two exceptions, and neither
//! can go on: a return address in a register, of which a step leaves none known, and one change
//! from a signal's own stack to another.

use super::rule::{form, slot, Machine, Rule};
use crate::abi::{registers, StackEnd};

/// The stack that is being unwound.
pub trait Memory {
    /// The word at `address`, which must be aligned and lie in the stack.
    fn word(&mut self, address: u64) -> Result<u64, StackEnd>;

    /// Likewise, that word and the next.
    fn pair(&mut self, address: u64) -> Result<[u64; 2], StackEnd> {
        Ok([self.word(address)?, self.word(address.wrapping_add(8))?])
    }

    /// Goes on in the stack that `sp` points into, which may be another.
    fn enter(&mut self, sp: u64) -> Result<(), StackEnd>;

    /// Whether `sp` is the stack pointer with which the program began.
    fn is_origin(&self, sp: u64) -> bool;
}

/// Stand for the address of a followed register's value. No stack has them, as they are odd.
const IN_REGISTER: u64 = 1;
const LOST: u64 = 3;

/// What is known of the registers in one frame.
#[derive(Clone, Debug)]
pub struct Cursor {
    pc: u64,
    sp: u64,
    /// Where the values of the followed registers are. Most are never needed, and so never read.
    saved: [u64; 2],
    /// A bit for each of the other registers that `values` has, and the flags of [`registers`].
    known: u64,
    /// The bits of a return address that are not a signature.
    address_mask: u64,
    has_descended: bool,
    values: [u64; 32],
}

#[inline(always)]
fn words_from(address: u64, words: i8) -> u64 {
    address.wrapping_add_signed(i64::from(words) * 8)
}

impl Cursor {
    /// A frame in which the registers that have a bit in `known` hold `values`.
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
            has_descended: false,
            values,
        }
    }

    /// A frame that was interrupted, and all of whose registers are therefore known.
    #[inline(always)]
    pub fn interrupted(machine: Machine, pc: u64, values: [u64; 32], address_mask: u64) -> Self {
        let known = ((1 << machine.registers()) - 1) | registers::INTERRUPTED;
        Self::new(machine, pc, known, values, address_mask)
    }

    /// The next instruction to run in this frame.
    #[inline]
    pub fn pc(&self) -> u64 {
        self.pc
    }

    /// The stack pointer.
    #[inline]
    pub fn sp(&self) -> u64 {
        self.sp
    }

    /// An address within the instruction to blame, and whose rule holds: for a caller, its call.
    #[inline]
    pub fn place(&self) -> u64 {
        self.pc
            .wrapping_sub((self.known & registers::INTERRUPTED == 0).into())
    }

    /// The flags of [`registers`].
    pub fn flags(&self) -> u64 {
        self.known & !u64::from(u32::MAX)
    }

    /// As given to [`Self::new`].
    pub fn address_mask(&self) -> u64 {
        self.address_mask
    }

    /// The value of `register` in this frame.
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
            address => memory.word(address),
        }
    }

    /// Moves to the caller, and returns its [`Self::place`]. The error is [`StackEnd::Whole`] if
    /// there is none.
    #[inline(always)]
    pub fn step(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<u64, StackEnd> {
        let end = if rule.form == form::PLAIN && !self.sp_is_a_floor(machine) {
            match self.step_plainly(machine, rule, memory) {
                Ok(()) => return Ok(self.place()),
                Err(end) => end,
            }
        } else {
            match self.step_otherwise(machine, rule, memory) {
                Ok(()) => return Ok(self.place()),
                Err(end) => end,
            }
        };
        // The dynamic linker's entry has no rule that says so.
        Err(match memory.is_origin(self.sp) {
            true => StackEnd::Whole,
            false => end,
        })
    }

    /// An arm64 frame pointer may point anywhere in its frame, so it does not give the CFA.
    #[inline(always)]
    fn sp_is_a_floor(&self, machine: Machine) -> bool {
        machine == Machine::Arm64 && self.known & registers::BY_POINTER != 0
    }

    /// Nearly every step is one of these.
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
        if rule.slots[1] != 0 {
            self.saved[1] = words_from(link, rule.slots[1]);
        }
        let return_address = match rule.slots[0] {
            0 => memory.word(link)?,
            // A frame record. The caller is likely to need its pointer, which comes almost free.
            -1 => {
                let [pointer, return_address] = memory.pair(link.wrapping_sub(8))?;
                self.values[usize::from(machine.followed()[0])] = pointer;
                self.saved[0] = IN_REGISTER;
                return_address
            }
            words => {
                self.saved[0] = words_from(link, words);
                memory.word(link)?
            }
        };
        self.arrive(machine, return_address, cfa)
    }

    #[inline(always)]
    fn arrive(&mut self, machine: Machine, return_address: u64, sp: u64) -> Result<(), StackEnd> {
        let pc = match machine {
            Machine::X86_64 => return_address,
            Machine::Arm64 => return_address & self.address_mask,
        };
        if pc == 0 {
            return Err(StackEnd::Whole);
        }
        (self.pc, self.sp, self.known) = (pc, sp, 0);
        Ok(())
    }

    #[inline(never)]
    fn step_otherwise(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        match rule.shape() {
            form::OUTERMOST => Err(StackEnd::Whole),
            form::PLAIN | form::IN_REGISTER | form::INDIRECT => self.compute(machine, rule, memory),
            form::SIGNAL => self.leave_handler(machine, memory),
            form::FRAME_POINTER => self.follow_pointer(machine, memory),
            _ => Err(StackEnd::NoRule),
        }
    }

    fn compute(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        let pointer = machine.followed()[0];
        let sum = if rule.base == machine.sp() && self.sp_is_a_floor(machine) {
            // A function that saves the two side by side points its frame pointer at them.
            if (rule.shape(), rule.meaning(0), rule.slots[0]) != (form::PLAIN, slot::NEAR_LINK, -1)
            {
                return Err(StackEnd::NoRule);
            }
            let record = self.value(machine, pointer, memory)?;
            record.wrapping_add_signed(8 - i64::from(rule.link))
        } else {
            let base = self.value(machine, rule.base, memory)?;
            base.wrapping_add_signed(rule.offset.into())
        };
        let (cfa, link) = match rule.shape() {
            form::PLAIN => (sum, sum.wrapping_add_signed(rule.link.into())),
            form::INDIRECT => {
                let cfa = memory.word(sum)?.wrapping_add_signed(rule.link.into());
                (cfa, cfa.wrapping_sub(8))
            }
            _ => (sum, sum),
        };
        let in_register = rule.shape() == form::IN_REGISTER;
        let may_stay = in_register && self.known & registers::INTERRUPTED != 0;
        if cfa < self.sp || (cfa == self.sp && !may_stay) {
            return Err(StackEnd::Loop);
        }
        let return_address = match in_register {
            true => self.value(machine, rule.link as u8, memory)?,
            false => memory.word(link)?,
        };
        let saved = [0, 1].map(|index| match (rule.meaning(index), rule.slots[index]) {
            (slot::NEAR_LINK, 0) => self.saved[index],
            (slot::NEAR_LINK, words) => words_from(link, words),
            (slot::NEAR_POINTER, words) => self
                .value(machine, pointer, memory)
                .map_or(LOST, |frame| words_from(frame, words)),
            _ => LOST,
        });
        self.arrive(machine, return_address, cfa)?;
        self.saved = saved;
        Ok(())
    }

    fn follow_pointer(
        &mut self,
        machine: Machine,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        let frame = self.value(machine, machine.followed()[0], memory)?;
        // A zero ends a chain of frame pointers. Elsewhere it is just a number in a register.
        let at_zero = match self.known & registers::BY_POINTER {
            0 => StackEnd::BadPointer,
            _ => StackEnd::Whole,
        };
        let cfa = match frame.checked_add(16) {
            _ if frame == 0 => return Err(at_zero),
            Some(cfa) if frame >= self.sp => cfa,
            _ => return Err(StackEnd::BadPointer),
        };
        self.arrive(machine, memory.word(frame + 8)?, cfa)
            .map_err(|_| at_zero)?;
        (self.saved, self.known) = ([frame, LOST], registers::BY_POINTER);
        Ok(())
    }

    /// Takes the registers from the `struct rt_sigframe` at the stack pointer.
    fn leave_handler(
        &mut self,
        machine: Machine,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        const X86_ORDER: [u8; 16] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7];
        const ARM64_REGISTERS: u64 = 312;
        let first = self.sp.wrapping_add(match machine {
            Machine::X86_64 => 40,
            Machine::Arm64 if self.sp_is_a_floor(machine) => return Err(StackEnd::NoRule),
            Machine::Arm64 => ARM64_REGISTERS,
        });
        let mut read = |index: u8| memory.word(words_from(first, index as i8));
        let mut values = [0; 32];
        for (register, value) in (0..machine.registers()).zip(&mut values) {
            *value = read(match machine {
                Machine::X86_64 => X86_ORDER[usize::from(register)],
                Machine::Arm64 => register,
            })?;
        }
        let pc = read(machine.registers())?;
        let mut next = Self::interrupted(machine, pc, values, self.address_mask);
        let descends = next.sp <= self.sp;
        if descends && self.has_descended {
            return Err(StackEnd::Loop);
        }
        next.has_descended = self.has_descended || descends;
        memory.enter(next.sp)?;
        *self = next;
        Ok(())
    }
}
