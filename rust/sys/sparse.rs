// SPDX-License-Identifier: GPL-2.0

//! An array with a value for each task ID, of which only the parts in use take memory.
//!
//! There can be four million IDs, and a run uses few of them. Looking a value up takes no lock and
//! only a few instructions, so it may be done at every task switch.

use super::shared::{words, Words};
use super::task::PID_LIMIT;
use core::marker::PhantomData;
use core::ptr::with_exposed_provenance_mut;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};

/// The number of values that are allocated together.
const PAGE: usize = 256;

type Page<T> = [T; PAGE];

/// A value for each task ID. Memory is only ever added, until the whole array is dropped.
///
/// # Invariants
///
/// Each word of `pages` is 0, or the address of a `KBox<Page<T>>` that this value owns. A word that is
/// not 0 never changes.
pub(crate) struct PerTask<T> {
    pages: Words,
    /// Held while a page is added.
    lock: Pin<KBox<Mutex<()>>>,
    values: PhantomData<T>,
}

impl<T: Default + Sync> PerTask<T> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            pages: words(PID_LIMIT.div_ceil(PAGE))?,
            lock: KBox::pin_init(new_mutex!(()), GFP_KERNEL)?,
            values: PhantomData,
        })
    }

    /// The value for `id`, if its memory has been allocated. Any context may call this.
    #[inline(always)]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let address = self.pages.get(id as usize / PAGE)?.load() as usize;
        // SAFETY: By the invariant the pointer is null, or that of a page which lives as long as `self`.
        // The page was initialised before the release store of its address, and in the kernel's memory
        // model the dependency on that address orders our reads after the load.
        let page = unsafe { with_exposed_provenance_mut::<Page<T>>(address).as_ref() }?;
        Some(&page[id as usize % PAGE])
    }

    /// The value for `id`, which is the default one if it is new. This may sleep.
    pub(crate) fn get_or_add(&self, id: u32) -> Result<&T> {
        if let Some(value) = self.get(id) {
            return Ok(value);
        }
        let values = pin_init::init_array_from_fn(|_| T::default());
        let page: KBox<Page<T>> = KBox::init(values, GFP_KERNEL)?;
        let word = self.pages.get(id as usize / PAGE).ok_or(EINVAL)?;
        let _adding = self.lock.lock();
        if word.load() == 0 {
            // INVARIANT: The lock makes this the only store to the word.
            word.store_release(KBox::into_raw(page).expose_provenance() as u64);
        }
        self.get(id).ok_or(EINVAL)
    }
}

impl<T> Drop for PerTask<T> {
    fn drop(&mut self) {
        let addresses = self.pages.iter().map(|word| word.load() as usize);
        for address in addresses.filter(|&address| address != 0) {
            // SAFETY: By the invariant we own this box, and nothing borrows from it any more.
            drop(unsafe { KBox::<Page<T>>::from_raw(with_exposed_provenance_mut(address)) });
        }
    }
}
