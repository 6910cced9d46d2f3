// SPDX-License-Identifier: GPL-2.0

//! Reads the current task's user memory from an interrupt or an NMI.
//!
//! An interrupt cannot sleep, so it cannot wait for a page to be brought in. [`UserMemory`]
//! disables the handling of page faults, which makes a read of a page that is not resident fail at
//! once. A stack walk reads a word or two for each frame, so such reads have fast paths of their
//! own, which cost far fewer instructions than `copy_from_user_nofault()`.

use super::interrupt::Interrupt;
use crate::ffi;
use core::marker::PhantomData;
use kernel::prelude::*;

/// Access to the user memory of the interrupted task.
///
/// An NMI or a probe can arrive while the CPU is switching address spaces, when `current` and the page tables
/// do not match. `copy_from_user_nofault()` checks for that with `nmi_uaccess_okay()`, which is not
/// exported, and the fast paths do not. So an NMI reads with that function until one read has
/// succeeded, and uses the fast paths from then on.
///
/// Reading a device's memory can have effects, so callers read only within a range that
/// [`AddressSpace::readable`](super::mm::AddressSpace::readable) has given, or in anonymous code.
///
/// In two cases a read may return a word of another address space, which is wrong but harmless to
/// the kernel. Callers avoid them by not reading user memory then:
///
/// - While the task is in the middle of an exec, it may still have its old program's page tables.
/// - Only x86 implements `nmi_uaccess_okay()`. Elsewhere, an NMI that interrupted the kernel may
///   find the page tables of another task.
///
/// # Invariants
///
/// The value owns one level of `pagefault_disable()` in the current task.
pub(crate) struct UserMemory<'a> {
    /// Whether the CPU is known not to be in the middle of switching page tables.
    loaded: bool,
    irq: PhantomData<&'a Interrupt>,
}

impl<'a> UserMemory<'a> {
    /// Disables page faults until the result is dropped. Returns `None` if the task has no user
    /// memory, as is the case for a kernel thread, or if its stack may already be another thread's.
    #[inline(always)]
    pub(crate) fn new(irq: &'a Interrupt) -> Option<Self> {
        irq.task().address_space()?;
        if irq.task().may_have_passed_on_stack() {
            return None;
        }
        // SAFETY: The function increments a counter in the current task, which any context may do
        // if it decrements the counter again. `drop` does that.
        unsafe { ffi::oprofile_pagefault_disable() };
        // INVARIANT: Page faults have just been disabled.
        Some(Self {
            // The scheduler switches page tables with interrupts off, which few holders can see.
            loaded: !irq.is_anywhere(),
            irq: PhantomData,
        })
    }

    /// Fills `to` with the bytes at `address`. Returns false if any of them cannot be read.
    #[inline(always)]
    pub(crate) fn copy(&mut self, address: u64, to: &mut [u8]) -> bool {
        let from = address as usize as *const c_void;
        // SAFETY: `to` is writable for `to.len()` bytes. The function checks that the source lies
        // in user space, and returns an error instead of sleeping, so any context may call it.
        let error = unsafe { ffi::copy_from_user_nofault(to.as_mut_ptr().cast(), from, to.len()) };
        let copied = error == 0;
        // A successful copy has passed `nmi_uaccess_okay()`, and the page tables cannot change
        // before this interrupt returns.
        self.loaded |= copied && !to.is_empty();
        copied
    }

    /// Reads the 64-bit word at `address`. Returns `None` if it cannot be read.
    #[inline(always)]
    pub(crate) fn word(&mut self, address: u64) -> Option<u64> {
        if !self.loaded {
            return self.first_words(address).map(|[word]| word);
        }
        // SAFETY: The helper confines the address to user space and catches a fault. By the type
        // invariant page faults are disabled, so it does not sleep. `loaded` shows that the CPU is
        // not switching page tables.
        let read = unsafe { ffi::oprofile_get_user(address as usize) };
        (read.second == 0).then_some(read.first)
    }

    /// Reads the two 64-bit words at `address`. Returns `None` if they cannot be read.
    ///
    /// The fast path reports a fault as a second word of all ones, so that its result fits into two
    /// registers. Memory that really holds that value may therefore also give `None`.
    #[inline(always)]
    pub(crate) fn pair(&mut self, address: u64) -> Option<[u64; 2]> {
        if !self.loaded {
            return self.first_words(address);
        }
        // SAFETY: The helper confines both words to user space and catches a fault. By the type
        // invariant page faults are disabled, so it does not sleep. `loaded` shows that the CPU is
        // not switching page tables.
        let pair = unsafe { ffi::oprofile_get_user_pair(address as usize) };
        (pair.second != u64::MAX).then_some([pair.first, pair.second])
    }

    /// Whether the CPU is known not to be switching page tables. An NMI may have to find that out by
    /// reading the word at `address`.
    #[inline(always)]
    pub(super) fn is_loaded(&mut self, address: u64) -> bool {
        self.loaded || self.first_words::<1>(address).is_some()
    }

    /// Reads `N` words by the slow path, which checks the page tables. An NMI starts with this.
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
        // SAFETY: By the type invariant we own one level of `pagefault_disable()`. The value is not
        // `Send` and cannot outlive the interrupt, so the current task is the one that `new` saw.
        unsafe { ffi::oprofile_pagefault_enable() };
    }
}
