// SPDX-License-Identifier: GPL-2.0

//! Memory that several CPUs use without a lock.
//!
//! `tools/testing/loom` has a second implementation of this interface, on which the model checker
//! runs the code that is built on it.

use core::cell::UnsafeCell;
use core::ops::Range;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Relaxed, Release};
use kernel::sync::barrier::{smp_mb, Read, Write};

pub(crate) use kernel::error::Result;
pub(crate) use kernel::sync::Arc;

/// The allocation flags for buffers whose size the user chooses.
pub(crate) fn large() -> kernel::alloc::Flags {
    GFP_KERNEL | __GFP_NOWARN
}

/// Moves `value` to the heap, to be shared.
pub(crate) fn share<T>(value: T) -> Result<Arc<T>> {
    Ok(Arc::new(value, GFP_KERNEL)?)
}

/// `smp_rmb()`.
#[inline]
pub(crate) fn read_barrier() {
    smp_mb(Read);
}

/// `smp_wmb()`.
#[inline]
pub(crate) fn write_barrier() {
    smp_mb(Write);
}

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// An atomic word.
///
/// Each operation of the kernel's `Atomic` is a call into C. The unordered ones, of which a sample
/// makes many, are therefore done here as `READ_ONCE` and `WRITE_ONCE` do them.
#[repr(transparent)]
pub(crate) struct Word(Atomic<u64>);

// SAFETY: A word is an integer.
unsafe impl Zeroable for Word {}

impl Default for Word {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Word {
    pub(crate) const fn new(value: u64) -> Self {
        Self(Atomic::new(value))
    }

    #[inline]
    pub(crate) fn load(&self) -> u64 {
        // SAFETY: The pointer comes from a reference, and the kernel's memory model makes an
        // aligned volatile access to a word atomic.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline]
    pub(crate) fn store(&self, value: u64) {
        // SAFETY: As in `load`; `Atomic` allows writes through a shared reference.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    #[inline]
    pub(crate) fn load_acquire(&self) -> u64 {
        self.0.load(Acquire)
    }

    #[inline]
    pub(crate) fn store_release(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// Adds to a word that has only one writer at a time.
    #[inline]
    pub(crate) fn count(&self, more: u64) {
        self.store(self.load().wrapping_add(more));
    }

    /// Changes a word that has several writers.
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) {
        let mut old = self.load();
        while let Err(now) = self.0.cmpxchg(old, change(old), Relaxed) {
            old = now;
        }
    }
}

/// Words that start as zero.
pub(crate) type Words = KVVec<Word>;

/// Allocates `len` words.
pub(crate) fn words(len: usize) -> Result<Words> {
    Ok(KVVec::zeroed(len, large())?)
}

/// Plain words, whose parts have different owners at different times.
pub(crate) struct Slots(KVVec<UnsafeCell<u64>>);

// SAFETY: The only access is through `lend`, whose callers keep their ranges apart.
unsafe impl Sync for Slots {}

impl Slots {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Ok(Self(KVVec::zeroed(len, large())?))
    }

    /// The words in `range`, or none if that is out of bounds.
    ///
    /// # Safety
    ///
    /// Nothing else may use those words while the slice lives, and their last use must have
    /// happened before this call.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn lend(&self, range: Range<usize>) -> &mut [u64] {
        let cells = self.0.get(range).unwrap_or_default();
        // SAFETY: The cells are initialised words, and the caller has them to itself.
        unsafe { core::slice::from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), cells.len()) }
    }
}
