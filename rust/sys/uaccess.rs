// SPDX-License-Identifier: GPL-2.0

//! Reads the current task's memory from an interrupt. A page that is not resident stays so.

use super::interrupt::Interrupt;
use crate::ffi;
use core::marker::PhantomData;
use kernel::prelude::*;

/// The current task's memory.
///
/// # Invariants
///
/// Page faults are disabled while it lives. If `loaded`, the CPU uses that task's page tables.
pub(crate) struct UserMemory<'a> {
    loaded: bool,
    irq: PhantomData<&'a Interrupt>,
}

impl<'a> UserMemory<'a> {
    /// `None` if the task has no user memory.
    #[inline(always)]
    pub(crate) fn new(irq: &'a Interrupt) -> Option<Self> {
        irq.task().address_space()?;
        // SAFETY: It only counts; `drop` counts back.
        unsafe { ffi::oprofile_pagefault_disable() };
        // INVARIANT: Page tables are switched with interrupts off, so only an NMI can find the
        // wrong ones.
        Some(Self {
            loaded: !irq.is_nmi(),
            irq: PhantomData,
        })
    }

    /// Fills `to` from `address`, or returns false.
    #[inline(always)]
    pub(crate) fn copy(&mut self, address: u64, to: &mut [u8]) -> bool {
        let from = address as usize as *const c_void;
        // SAFETY: `to` is writable for its length. The function checks the user's range, and may
        // be called in any context.
        let error = unsafe { ffi::copy_from_user_nofault(to.as_mut_ptr().cast(), from, to.len()) };
        let copied = error == 0;
        // INVARIANT: It has checked the page tables, where the architecture can. One that cannot
        // must not ask for user memory in an NMI that interrupted the kernel.
        self.loaded |= copied && !to.is_empty();
        copied
    }

    /// The word at `address`.
    #[inline(always)]
    pub(crate) fn word(&mut self, address: u64) -> Option<u64> {
        if !self.loaded {
            return self.first_words(address).map(|[word]| word);
        }
        // SAFETY: By the invariant it neither sleeps nor reads another task's memory, and it checks
        // the address.
        let read = unsafe { ffi::oprofile_get_user(address as usize) };
        (read.second == 0).then_some(read.first)
    }

    /// The two words at `address`. A second word of all ones may be taken for a fault.
    #[inline(always)]
    pub(crate) fn pair(&mut self, address: u64) -> Option<[u64; 2]> {
        if !self.loaded {
            return self.first_words(address);
        }
        // SAFETY: As in `word`.
        let pair = unsafe { ffi::oprofile_get_user_pair(address as usize) };
        (pair.second != u64::MAX).then_some([pair.first, pair.second])
    }

    #[cold]
    #[inline(never)]
    fn first_words<const N: usize>(&mut self, address: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        self.copy(address, words.as_mut_bytes()).then_some(words)
    }
}

impl Drop for UserMemory<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `new` disabled them, in this same task.
        unsafe { ffi::oprofile_pagefault_enable() };
    }
}
