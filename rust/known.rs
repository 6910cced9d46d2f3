// SPDX-License-Identifier: GPL-2.0

//! The cookies of recent files, where an interrupt can find them.
//!
//! This is what spares nearly every sample a file reference: only a file that is not here is sent
//! to the worker. It is a cache, and a file that was pushed out just gets a second cookie.
//!
//! Each slot is a seqlock with one writer. A reader never waits; it misses instead.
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

use crate::sys::shared::{read_barrier, share, words, write_barrier, Arc, Result, Word, Words};

const WAYS: usize = 4;

/// Finds a cookie by a key of `N` words. Any context.
pub(crate) struct Known<const N: usize> {
    /// For each slot: its sequence, its cookie or 0, and its key.
    words: Words,
    /// A power of two.
    sets: usize,
}

/// The only writer of a [`Known`].
pub(crate) struct Publisher<const N: usize>(Arc<Known<N>>);

impl<const N: usize> Known<N> {
    const SLOT: usize = 2 + N;

    #[inline]
    fn set(&self, key: &[u64; N]) -> impl Iterator<Item = &[Word]> {
        let mixed = key
            .iter()
            .fold(0u64, |hash, word| hash.rotate_left(7) ^ word);
        let set = (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.sets - 1);
        (set * WAYS..(set + 1) * WAYS)
            .filter_map(|slot| self.words.get(slot * Self::SLOT..)?.get(..Self::SLOT))
    }

    pub(crate) fn get(&self, key: &[u64; N]) -> Option<u32> {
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
            (cookie != 0 && sequence % 2 == 0 && slot[0].load() == sequence).then_some(cookie)
        })
    }
}

impl<const N: usize> Publisher<N> {
    /// Makes a cache with room for about `files` files.
    pub(crate) fn new(files: usize) -> Result<Self> {
        let sets = files.div_ceil(WAYS).next_power_of_two();
        let words = words(sets * WAYS * Known::<N>::SLOT)?;
        Ok(Self(share(Known { words, sets })?))
    }

    pub(crate) fn known(&self) -> &Arc<Known<N>> {
        &self.0
    }

    /// Adds a cookie, which is not 0, in place of the oldest in its set.
    pub(crate) fn publish(&mut self, key: &[u64; N], cookie: u32) {
        let Some(slot) = self.0.set(key).min_by_key(|slot| slot[1].load()) else {
            return;
        };
        slot[0].count(1);
        write_barrier(); // (A)
        slot[1].store(cookie.into());
        slot[2..]
            .iter()
            .zip(key)
            .for_each(|(word, &key)| word.store(key));
        write_barrier(); // (B)
        slot[0].count(1);
    }
}
