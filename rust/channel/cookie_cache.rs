// SPDX-License-Identifier: GPL-2.0

//! A table in which an interrupt can look up the cookie of a file without a lock.
//!
//! The worker adds each cookie that it makes. An interrupt that finds a file here needs no
//! reference to it, so only the first samples in a file involve the worker. The table is a
//! set-associative cache: a file that has been evicted gets a second cookie, which is harmless.
//!
//! Each slot is a seqlock with one writer. A reader that meets a write in progress does not wait,
//! because it may have interrupted the writer. It reports a miss.
//!
//! ```text
//! writer                            reader
//!   sequence = odd                    s = sequence
//!   wmb                    (A)        rmb                    (C)
//!   key, cookie                       key, cookie
//!   wmb                    (B)        rmb                    (D)
//!   sequence = even                   s is even, and still the sequence?
//! ```
//!
//! (B) pairs with (C), and (A) with (D).

use crate::abi::Cookie;
use crate::sys::shared::{read_barrier, share, words, write_barrier, Arc, Result, Word, Words};

/// The slots in a set. A key can be in any slot of the one set that it hashes to.
const WAYS: usize = 4;

/// The table, with keys of `N` words. Any context may read it.
pub(crate) struct CookieCache<const N: usize> {
    /// For each slot: its sequence, its cookie or 0, and its key.
    words: Words,
    /// The number of sets, which is a power of two.
    sets: usize,
}

/// The only writer of a [`CookieCache`].
pub(crate) struct CacheWriter<const N: usize>(Arc<CookieCache<N>>);

impl<const N: usize> CookieCache<N> {
    /// The words in a slot.
    const SLOT: usize = 2 + N;

    /// The slots of the set that `key` hashes to.
    #[inline]
    fn set(&self, key: &[u64; N]) -> impl Iterator<Item = &[Word]> {
        let mixed = key
            .iter()
            .fold(0u64, |hash, word| hash.rotate_left(7) ^ word);
        let set = (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.sets - 1);
        (set * WAYS..(set + 1) * WAYS)
            .filter_map(|slot| self.words.get(slot * Self::SLOT..)?.get(..Self::SLOT))
    }

    pub(crate) fn get(&self, key: &[u64; N]) -> Option<Cookie> {
        self.set(key).find_map(|slot| {
            let sequence = slot[0].load();
            read_barrier(); // (C)
            if !slot[2..]
                .iter()
                .zip(key)
                .all(|(word, &key)| word.load() == key)
            {
                return None;
            }
            let cookie = slot[1].load() as u32;
            read_barrier(); // (D)
            (cookie != 0 && sequence % 2 == 0 && slot[0].load() == sequence)
                .then_some(Cookie(cookie))
        })
    }

    /// Removes `cookie`, which was inserted with `key`, if it is still there. Any context may call
    /// this: it changes one word, and never one that the writer has given to another cookie.
    pub(crate) fn forget(&self, key: &[u64; N], cookie: Cookie) {
        for slot in self.set(key) {
            slot[1].update(|now| if now == u64::from(cookie.0) { 0 } else { now });
        }
    }

    /// Removes each cookie for which `is_old` is true, in the same way as [`Self::forget`]. This
    /// looks at every slot.
    pub(crate) fn forget_if(&self, is_old: impl Fn(Cookie) -> bool) {
        for cookie in self.words.iter().skip(1).step_by(Self::SLOT) {
            let old = cookie.load();
            if is_old(Cookie(old as u32)) {
                cookie.update(|now| if now == old { 0 } else { now });
            }
        }
    }
}

impl<const N: usize> CacheWriter<N> {
    /// Makes a cache with room for about `files` files.
    pub(crate) fn new(files: usize) -> Result<Self> {
        let sets = files.div_ceil(WAYS).next_power_of_two();
        let words = words(sets * WAYS * CookieCache::<N>::SLOT)?;
        Ok(Self(share(CookieCache { words, sets })?))
    }

    pub(crate) fn cache(&self) -> &Arc<CookieCache<N>> {
        &self.0
    }

    /// Adds a cookie in place of the lowest one in its set, which is the oldest.
    pub(crate) fn insert(&mut self, key: &[u64; N], cookie: Cookie) {
        let Some(slot) = self.0.set(key).min_by_key(|slot| slot[1].load()) else {
            return;
        };
        slot[0].count(1);
        write_barrier(); // (A)

        // This word has other writers. A plain store would do, but loom cannot order one after their
        // updates.
        slot[1].update(|_| cookie.0.into());
        slot[2..]
            .iter()
            .zip(key)
            .for_each(|(word, &key)| word.store(key));
        write_barrier(); // (B)
        slot[0].count(1);
    }
}
