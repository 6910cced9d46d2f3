// SPDX-License-Identifier: GPL-2.0

//! AVR32 registers and stacks. Both the kernel's and the user's are walked by frame pointer, and no
//! walk leads from one into the other.

use super::hardware::Exception;
use crate::abi::{RuntimeAddress, StackEnd};
use crate::sampler::{Interrupted, Pc, Stack};
use crate::unwind::frame_pointers::{Layout, Memory};

const FRAME: Layout = Layout {
    wide: false,
    big_endian: true,
    return_address_first: true,
};

const KERNEL_STACK_BYTES: u32 = 8192;

/// Where registers lie among those that were saved.
#[derive(Clone, Copy)]
enum Saved {
    Status = 0,
    Pc = 4,
    Sp = 12,
    R7 = 36,
}

/// The registers that the current interrupt saved.
pub(crate) struct Registers<'a, E>(pub(crate) &'a E);

impl<E: Exception> Registers<'_, E> {
    fn get(&self, register: Saved) -> u64 {
        let bytes = core::array::from_fn(|index| self.0.saved()[register as usize + index]);
        u32::from_be_bytes(bytes).into()
    }

    /// Whether the status register has mode 0. Every other mode is the kernel's.
    fn in_user(&self) -> bool {
        (self.get(Saved::Status) >> 22) & 7 == 0
    }

    /// Gives `caller` each return address, innermost first.
    pub(crate) fn walk(
        &self,
        caller: impl FnMut(RuntimeAddress) -> Result<(), StackEnd>,
    ) -> Result<(), StackEnd> {
        let (sp, fp) = (self.get(Saved::Sp), self.get(Saved::R7));
        if self.in_user() {
            return FRAME.walk(&mut Reader(|at| self.0.read_user(at)), sp, fp, caller);
        }
        let mut stack = Reader(|address: u32| {
            // The bottom of the stack holds the task's `thread_info`.
            let offset = address.wrapping_sub(self.0.kernel_stack());
            let inside = (1..=KERNEL_STACK_BYTES - 8).contains(&offset);
            inside.then(|| self.0.read_kernel(address))?
        });
        match FRAME.walk(&mut stack, sp, fp, caller) {
            Err(StackEnd::Unreadable) => Err(StackEnd::BadPointer),
            end => end,
        }
    }
}

impl<E: Exception> Interrupted for Registers<'_, E> {
    fn pc(&self) -> Pc {
        Pc::new(RuntimeAddress(self.get(Saved::Pc)), self.in_user())
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        if self.in_user() {
            self.walk(|address| stack.user_caller(address))
        } else {
            self.walk(|address| stack.kernel_caller(address))
        }
    }
}

/// A 32-bit address space, given as a function that reads eight bytes of it.
struct Reader<F>(F);

impl<F: Fn(u32) -> Option<[u8; 8]>> Memory for Reader<F> {
    fn read_8(&mut self, address: u64) -> Option<[u8; 8]> {
        self.0(address.try_into().ok()?)
    }

    fn read_16(&mut self, address: u64) -> Option<[[u8; 8]; 2]> {
        Some([self.read_8(address)?, self.read_8(address.checked_add(8)?)?])
    }
}
