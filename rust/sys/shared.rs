// SPDX-License-Identifier: GPL-2.0

//! Memory that several CPUs use without a lock.
//!
//! The driver's lockless structures, such as the rings, are built from the atomic [`Word`], the
//! plain [`Slots`] and the two barriers of this module, and not directly from the `kernel` crate.
//! That lets `tools/testing/loom` substitute a second implementation of this interface, and run the
//! same source files under a model checker.
//!
//! The functions that allocate need process context. Everything else may be called in any context,
//! including NMIs.

use super::{compat, machine};
use core::alloc::Layout;
use core::cell::UnsafeCell;
use core::ops::Range;
use kernel::alloc::{allocator::KVmalloc, Allocator, NumaNode};
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Relaxed, Release};

pub(crate) use kernel::error::Result;
pub(crate) use kernel::sync::Arc;

/// Returns the allocation flags for a buffer whose size the user chooses. If such an allocation
/// fails, the user gets an error, so the kernel need not log a warning.
pub(crate) fn large() -> kernel::alloc::Flags {
    GFP_KERNEL | __GFP_NOWARN
}

/// Allocates a [`large`] array of zeroes.
pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<KVVec<T>> {
    zeroed_on(NumaNode::NO_NODE, len)
}

fn zeroed_on<T: Zeroable>(node: NumaNode, len: usize) -> Result<KVVec<T>> {
    let layout = Layout::array::<T>(len).map_err(|_| ENOMEM)?;
    let memory = KVmalloc::alloc(layout, large() | __GFP_ZERO, node)?;
    // SAFETY: The vector's allocator has just returned this memory, for the layout of `len` values. It has
    // zeroed them, which makes them valid.
    Ok(unsafe { KVVec::from_raw_parts(memory.as_ptr().cast(), len, len) })
}

/// Moves `value` into a new [`Arc`].
pub(crate) fn share<T>(value: T) -> Result<Arc<T>> {
    Ok(Arc::new(value, GFP_KERNEL)?)
}

/// Orders earlier loads before later loads, as `smp_rmb()` does.
#[inline]
pub(crate) fn read_barrier() {
    compat::smp_rmb();
}

/// Orders earlier stores before later stores, as `smp_wmb()` does.
#[inline]
pub(crate) fn write_barrier() {
    compat::smp_wmb();
}

/// Orders all earlier accesses before all later ones, as `smp_mb()` does.
pub(crate) fn full_barrier() {
    compat::smp_mb();
}

/// Gives a value cache lines of its own, so that writes to it do not slow down CPUs that use the
/// neighbouring values. The alignment is 128 bytes because some CPUs fetch 64-byte lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// An atomic 64-bit word.
///
/// Each operation of the kernel's [`Atomic`] is a call into C, and a sample makes many relaxed
/// loads and stores. [`Word::load`] and [`Word::store`] are therefore inline volatile accesses,
/// which is how C implements `READ_ONCE()` and `WRITE_ONCE()`. The other operations use [`Atomic`].
#[repr(transparent)]
pub(crate) struct Word(Atomic<u64>);

// SAFETY: `Word` is a transparent wrapper of `Atomic<u64>`, which has the layout of a 64-bit
// integer, so all zeroes are a valid value.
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

    /// Loads the value, without ordering other accesses.
    #[inline]
    pub(crate) fn load(&self) -> u64 {
        // SAFETY: The pointer comes from a reference, so it is valid and aligned. In the kernel's
        // memory model an aligned volatile load of a word is atomic, and so are all stores to a
        // `Word`, so there is no data race.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    /// Stores `value`, without ordering other accesses.
    #[inline]
    pub(crate) fn store(&self, value: u64) {
        // SAFETY: The pointer is valid and aligned, and `Atomic` allows writes through a shared
        // reference. In the kernel's memory model an aligned volatile store of a word is atomic,
        // and so are all other accesses to a `Word`, so there is no data race.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    /// Loads the value, and orders all later accesses after the load.
    #[inline]
    pub(crate) fn load_acquire(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// Stores `value`, and orders all earlier accesses before the store.
    #[inline]
    pub(crate) fn store_release(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// Adds `more` to a counter that has only one writer at a time.
    ///
    /// The load and the store are separate steps, so concurrent writers would lose updates.
    #[inline]
    pub(crate) fn count(&self, more: u64) {
        self.store(self.load().wrapping_add(more));
    }

    /// Atomically raises the value to `new`, without ordering other accesses. Returns the old value, unless
    /// that was as high already.
    pub(crate) fn raise(&self, new: u64) -> Option<u64> {
        let mut old = self.load();
        while old < new {
            match self.0.cmpxchg(old, new, Relaxed) {
                Ok(_) => return Some(old),
                Err(now) => old = now,
            }
        }
        None
    }

    /// Atomically replaces the value by `change` of it, without ordering other accesses.
    ///
    /// `change` is called again whenever another writer gets in between.
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) {
        let mut old = self.load();
        while let Err(now) = self.0.cmpxchg(old, change(old), Relaxed) {
            old = now;
        }
    }
}

/// An array of atomic words.
pub(crate) type Words = KVVec<Word>;

/// Allocates `len` atomic words, all zero.
pub(crate) fn words(len: usize) -> Result<Words> {
    zeroed(len)
}

/// An array of plain words, in which each range belongs to one user at a time.
///
/// This is the storage of a ring: the producer owns the free words and the consumer owns the filled
/// ones. `Slots` does not track who owns what. Its users agree on that through [`Word`]s, and then
/// borrow their own ranges as ordinary slices, which can be copied in bulk.
pub(crate) struct Slots(KVVec<UnsafeCell<u64>>);

// SAFETY: A shared reference gives access to the words only through `slice_mut`, whose callers
// guarantee that no two threads use the same word at once.
unsafe impl Sync for Slots {}

impl Slots {
    /// Allocates `len` words, all zero, on the node of `cpu` if that has room.
    pub(crate) fn new(len: usize, cpu: u32) -> Result<Self> {
        zeroed_on(machine::node_of(cpu), len).map(Self)
    }

    /// Borrows the words in `range`. The slice is empty if the range is out of bounds.
    ///
    /// # Safety
    ///
    /// - Nothing else may access those words while the slice lives.
    /// - Every earlier access to them must happen before this call. For an access on another CPU,
    ///   that takes a release store there which an acquire load here has read.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn slice_mut(&self, range: Range<usize>) -> &mut [u64] {
        let cells = self.0.get(range).unwrap_or_default();
        // SAFETY: The pointer and the length come from a slice of initialised cells that lives as
        // long as `self`. An `UnsafeCell<u64>` has the layout of a `u64` and may be written through
        // a shared reference, and the caller guarantees exclusive access.
        unsafe { core::slice::from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), cells.len()) }
    }
}
