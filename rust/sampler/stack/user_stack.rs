// SPDX-License-Identifier: GPL-2.0

//! The user memory that a walk may read.
//!
//! Registers, stacks and unwind rules all come from user space, and are not trusted. Whatever
//! address they lead to, a read succeeds only if it lies within a mapping that cannot hold a
//! device's memory.

use crate::abi::StackEnd;
use crate::sys::mapping_cache::Mappings;
use crate::sys::mm::AddressSpace;
use crate::sys::uaccess::UserMemory;
use crate::unwind::{cursor, frame_pointers, MACHINE};
use core::ops::Range;

/// Reads user memory anywhere but in a device's mapping.
pub(super) struct SafeMemory<'a> {
    pub(super) memory: UserMemory<'a>,
    space: AddressSpace<'a>,
    /// The readable range that was found last.
    range: Range<u64>,
}

impl<'a> SafeMemory<'a> {
    /// Prepares for reads, most of which will be in the stack that `sp` points into.
    #[inline(always)]
    pub(super) fn new(memory: UserMemory<'a>, mappings: &mut Mappings<'a>, sp: u64) -> Self {
        Self {
            memory,
            space: mappings.space(),
            range: mappings.stack(sp),
        }
    }

    /// The readable range that was found last, which at first is that of the stack.
    #[inline(always)]
    pub(super) fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Whether the `bytes` at `address` may be read. If so, `self.range` holds them.
    #[inline(always)]
    pub(super) fn allows(&mut self, address: u64, bytes: u64) -> bool {
        if !self.range.contains(&address) {
            self.range = self.space.readable(address).unwrap_or_default();
        }
        self.range.end.saturating_sub(address) >= bytes && address >= self.range.start
    }

    /// Reads the word at `address`.
    #[inline(always)]
    pub(super) fn word(&mut self, address: u64) -> Option<u64> {
        self.allows(address, 8).then(|| self.memory.word(address))?
    }
}

impl frame_pointers::Memory for SafeMemory<'_> {
    #[inline(always)]
    fn read_8(&mut self, address: u64) -> Option<[u8; 8]> {
        self.word(address).map(u64::to_ne_bytes)
    }

    #[inline(always)]
    fn read_16(&mut self, address: u64) -> Option<[[u8; 8]; 2]> {
        let pair = self.allows(address, 16).then(|| self.memory.pair(address));
        pair?.map(|pair| pair.map(u64::to_ne_bytes))
    }
}

/// The part of the task's memory that its stack pointer points into. A walk by unwind tables reads
/// only aligned words of it.
pub(super) struct UserStack<'a> {
    pub(super) safe: SafeMemory<'a>,
    /// The lowest address that may be read, which is a multiple of 8.
    pub(super) start: u64,
    /// How many words may be read from `start` on.
    pub(super) words: u64,
    /// The stack pointer with which the program began.
    pub(super) origin: u64,
}

impl<'a> UserStack<'a> {
    /// The stack that `sp` points into.
    #[inline(always)]
    pub(super) fn new(memory: UserMemory<'a>, mappings: &mut Mappings<'a>, sp: u64) -> Self {
        let mut this = Self {
            safe: SafeMemory::new(memory, mappings, sp),
            start: 0,
            words: 0,
            origin: mappings.space().first_stack_pointer(),
        };
        this.bound(sp);
        this
    }

    /// Confines reads to what lies between `sp`, less the red zone, and the end of its mapping.
    #[inline(always)]
    pub(super) fn bound(&mut self, sp: u64) {
        let Range { start, mut end } = if self.safe.allows(sp, 0) {
            self.safe.range.clone()
        } else {
            0..0
        };
        // Arguments and the environment lie above the origin.
        if (sp..end).contains(&self.origin) {
            end = self.origin;
        }
        self.start = (sp.saturating_sub(MACHINE.red_zone()) & !7).max(start);
        self.words = end.saturating_sub(self.start) / 8;
    }

    /// The address after the last word that may be read.
    #[inline(always)]
    pub(super) fn end(&self) -> u64 {
        self.start.wrapping_add(self.words.wrapping_mul(8))
    }
}

impl cursor::Memory for UserStack<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        // The rotation turns a misaligned address into a huge index.
        if address.wrapping_sub(self.start).rotate_right(3) >= self.words {
            return Err(StackEnd::BadPointer);
        }
        self.safe.memory.word(address).ok_or(StackEnd::Unreadable)
    }

    #[inline(never)]
    fn word_elsewhere(&mut self, address: u64) -> Result<u64, StackEnd> {
        let word = (address % 8 == 0).then(|| self.safe.word(address));
        word.flatten().ok_or(StackEnd::BadPointer)
    }

    #[inline(never)]
    fn enter(&mut self, sp: u64) -> Result<(), StackEnd> {
        self.bound(sp);
        Ok(())
    }

    fn is_origin(&self, sp: u64) -> bool {
        sp == self.origin
    }
}
