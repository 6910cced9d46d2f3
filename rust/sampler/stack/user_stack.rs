// SPDX-License-Identifier: GPL-2.0

//! The memory that a walk by unwind tables may read.
//!
//! Unwind rules come from user space and are not trusted. Whatever address a rule computes, a read
//! succeeds only if it is aligned and lies within the task's stack.

use crate::abi::StackEnd;
use crate::sys::mapping_cache::Mappings;
use crate::sys::mm::AddressSpace;
use crate::sys::uaccess::UserMemory;
use crate::unwind::{cursor::Memory, MACHINE};

/// The part of the task's memory that its stack pointer points into.
pub(super) struct UserStack<'a> {
    pub(super) memory: UserMemory<'a>,
    /// The lowest address that may be read, which is a multiple of 8.
    pub(super) start: u64,
    /// How many words may be read from `start` on.
    pub(super) words: u64,
    /// The stack pointer with which the program began.
    pub(super) origin: u64,
    /// At how many of those words a pair may start: one fewer, or 0.
    pairs: u64,
    space: AddressSpace<'a>,
}

impl<'a> UserStack<'a> {
    /// The stack that `sp` points into.
    #[inline(always)]
    pub(super) fn new(memory: UserMemory<'a>, mappings: &mut Mappings<'a>, sp: u64) -> Self {
        let mut this = Self {
            memory,
            start: 0,
            words: 0,
            origin: mappings.space().first_stack_pointer(),
            pairs: 0,
            space: mappings.space(),
        };
        this.bound(mappings.stack_end(sp), sp);
        this
    }

    /// Confines reads to what lies between `sp`, less the red zone, and the `end` of its mapping.
    #[inline]
    fn bound(&mut self, mut end: u64, sp: u64) {
        // Arguments and the environment lie above the origin.
        if (sp..end).contains(&self.origin) {
            end = self.origin;
        }
        self.start = sp.saturating_sub(MACHINE.red_zone()) & !7;
        self.words = end.saturating_sub(self.start) / 8;
        self.pairs = self.words.saturating_sub(1);
    }
}

impl Memory for UserStack<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        // The rotation turns a misaligned address into a huge index.
        if address.wrapping_sub(self.start).rotate_right(3) >= self.words {
            return Err(StackEnd::BadPointer);
        }
        self.memory.word(address).ok_or(StackEnd::Unreadable)
    }

    #[inline(always)]
    fn pair(&mut self, address: u64) -> Result<[u64; 2], StackEnd> {
        if address.wrapping_sub(self.start).rotate_right(3) >= self.pairs {
            return Err(StackEnd::BadPointer);
        }
        self.memory.pair(address).ok_or(StackEnd::Unreadable)
    }

    fn enter(&mut self, sp: u64) -> Result<(), StackEnd> {
        self.bound(self.space.stack(sp).map_or(0, |stack| stack.end), sp);
        Ok(())
    }

    fn is_origin(&self, sp: u64) -> bool {
        sp == self.origin
    }
}
