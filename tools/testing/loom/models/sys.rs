// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stands in for the driver's `sys`, with loom's types.

pub(crate) mod shared {
    use loom::sync::atomic::{AtomicU64, Ordering::*, fence};
    use std::cell::UnsafeCell;
    use std::ops::Range;

    pub(crate) use std::sync::Arc;

    pub(crate) type Result<T> = std::result::Result<T, std::convert::Infallible>;

    pub(crate) fn share<T>(value: T) -> Result<Arc<T>> {
        Ok(Arc::new(value))
    }

    pub(crate) fn read_barrier() {
        fence(Acquire);
    }

    pub(crate) fn write_barrier() {
        fence(Release);
    }

    pub(crate) struct Padded<T>(pub(crate) T);

    pub(crate) struct Word(AtomicU64);

    impl Word {
        pub(crate) fn new(value: u64) -> Self {
            Self(AtomicU64::new(value))
        }

        pub(crate) fn load(&self) -> u64 {
            self.0.load(Relaxed)
        }

        pub(crate) fn store(&self, value: u64) {
            self.0.store(value, Relaxed);
        }

        pub(crate) fn load_acquire(&self) -> u64 {
            self.0.load(Acquire)
        }

        pub(crate) fn store_release(&self, value: u64) {
            self.0.store(value, Release);
        }

        pub(crate) fn update(&self, change: impl Fn(u64) -> u64) {
            let _ = (self.0).fetch_update(Relaxed, Relaxed, |old| Some(change(old)));
        }

        pub(crate) fn count(&self, more: u64) {
            self.store(self.load() + more);
        }
    }

    pub(crate) type Words = Vec<Word>;

    pub(crate) fn words(len: usize) -> Result<Words> {
        Ok((0..len).map(|_| Word::new(0)).collect())
    }

    /// loom cannot check a slice, so each word has a shadow on which it checks for races.
    pub(crate) struct Slots {
        words: Vec<UnsafeCell<u64>>,
        shadows: Vec<loom::cell::UnsafeCell<()>>,
    }

    // SAFETY: loom runs one thread at a time, and fails the test if two of them race.
    unsafe impl Sync for Slots {}

    impl Slots {
        pub(crate) fn new(len: usize, _cpu: u32) -> Result<Self> {
            Ok(Self {
                words: (0..len).map(|_| UnsafeCell::new(0)).collect(),
                shadows: (0..len).map(|_| loom::cell::UnsafeCell::new(())).collect(),
            })
        }

        /// # Safety
        ///
        /// As in the driver.
        #[allow(clippy::mut_from_ref)]
        pub(crate) unsafe fn slice_mut(&self, range: Range<usize>) -> &mut [u64] {
            self.shadows[range.clone()]
                .iter()
                .for_each(|shadow| shadow.with_mut(|_| ()));
            let cells = &self.words[range];
            // SAFETY: The caller has the words to itself.
            unsafe {
                std::slice::from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), cells.len())
            }
        }
    }
}
