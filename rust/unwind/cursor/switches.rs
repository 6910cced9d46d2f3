// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The steps that can lead from one stack to another: out of a signal handler, and from Go's system
//! stack back to a goroutine.

use super::super::rule::{form, Machine, Rule};
use super::{load, words_from, Cursor, Memory, IN_REGISTER, LOST, MAX_SWITCHES};
use crate::abi::StackEnd;

/// The offsets in Go's `g`, its record of a goroutine or a system stack: of the stack's upper end,
/// of the thread's record `m`, and of the saved stack pointer. An `m` begins with a pointer to the
/// `g` of its system stack.
const G_STACK_END: u64 = 8;
const G_THREAD: u64 = 48;
const G_SAVED_SP: u64 = 56;

impl Cursor {
    /// Moves the bounds of `memory` to the stack that `sp` points into.
    pub(super) fn switch(&mut self, memory: &mut impl Memory, sp: u64) -> Result<(), StackEnd> {
        if self.switches == MAX_SWITCHES {
            return Err(StackEnd::Loop);
        }
        self.switches += 1;
        memory.enter(sp)
    }

    /// Reads the followed registers from the places where they are saved.
    pub(super) fn fetch_followed(&mut self, machine: Machine, memory: &mut impl Memory) {
        for (index, register) in machine.followed().into_iter().enumerate() {
            let value = self.value(machine, register, memory);
            self.values[usize::from(register % 32)] = value.unwrap_or(0);
            self.saved[index % 2] = value.map_or(LOST, |_| IN_REGISTER);
        }
    }

    /// Steps out of a signal handler into the code that the signal interrupted, whose registers the
    /// kernel saved in the `struct rt_sigframe` at the stack pointer.
    pub(super) fn leave_handler(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        /// For each DWARF register number and then for the PC, the index in `struct sigcontext`.
        const X86_64_ORDER: [u8; 17] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7, 16];
        const X86_ORDER: [u8; 9] = [11, 10, 9, 8, 7, 6, 5, 4, 14];
        /// The offset of `uc.uc_mcontext.regs` in arm64's `struct rt_sigframe`.
        const ARM64_REGISTERS: i32 = 312;
        let (offset, order) = match machine {
            // The handler's return has popped the first word of the frame, so the stack pointer
            // points at the `struct ucontext`. This is the offset of its `uc_mcontext`.
            Machine::X86_64 => (40, &X86_64_ORDER[..]),
            Machine::X86 => (rule.offset, &X86_ORDER[..]),
            Machine::Arm64 if self.sp_is_lower_bound(machine) => return Err(StackEnd::NoRule),
            Machine::Arm64 => (ARM64_REGISTERS, &[][..]),
        };
        let first = self.sp.wrapping_add_signed(offset.into());
        let mut read = |register: u8| {
            let index = *order.get(usize::from(register)).unwrap_or(&register);
            load(machine, memory, words_from(machine, first, index as i8))
        };
        let mut values = [0; 32];
        for (register, value) in (0..machine.registers()).zip(&mut values) {
            *value = read(register)?;
        }
        let pc = read(machine.registers())?;
        let next = Self::interrupted(machine, pc, values, self.address_mask);
        if next.sp <= self.sp {
            self.switch(memory, next.sp)?;
        } else {
            memory.enter(next.sp)?;
        }
        *self = Self {
            switches: self.switches,
            has_guessed: self.has_guessed,
            ..next
        };
        Ok(())
    }

    /// Steps by a rule of the form [`form::GO_CALL`] or [`form::GO_SYSTEM`]. It finds the stack
    /// pointer that the function had before it switched stacks, as the function itself will.
    pub(super) fn return_to_goroutine(
        &mut self,
        machine: Machine,
        rule: &Rule,
        memory: &mut impl Memory,
    ) -> Result<(), StackEnd> {
        // Go code keeps the current `g` in a register, and the depth lies next to the saved `g`.
        let (current, depth_words) = match machine {
            Machine::X86_64 => (self.values[14], -1),
            Machine::Arm64 => (self.values[28], 1),
            Machine::X86 => return Err(StackEnd::NoRule),
        };
        let sp = if rule.kind() == form::GO_CALL {
            let place = self.sp.wrapping_add_signed(rule.link.into());
            let depth = memory.word(words_from(machine, place, depth_words))?;
            match memory.word(place)? {
                // The caller was on the system stack already, and saved its stack pointer as it is.
                0 => depth,
                // A goroutine's stack moves when it grows, which is why Go saves only the depth.
                goroutine => (memory.word_elsewhere(goroutine.wrapping_add(G_STACK_END))?)
                    .wrapping_sub(depth),
            }
        } else {
            let mut field = |of: u64, offset| memory.word_elsewhere(of.wrapping_add(offset));
            let thread = field(current, G_THREAD)?;
            let goroutine = field(thread, rule.link as u64)?;
            // Assembly and C use the register for other things, so the records must agree.
            if field(thread, 0)? != current || field(goroutine, G_THREAD)? != thread {
                return Err(StackEnd::NoRule);
            }
            field(goroutine, G_SAVED_SP)?
        };
        self.switch(memory, sp)?;
        let cfa = sp.wrapping_add_signed(rule.offset.into());
        let link = match machine {
            Machine::Arm64 => sp,
            _ => words_from(machine, cfa, -1),
        };
        self.arrive(machine, memory.word(link)?, cfa)
            .map_err(|_| StackEnd::BadPointer)?;
        self.saved = [LOST; 2];
        Ok(())
    }
}
