// SPDX-License-Identifier: GPL-2.0

//! The queue between the worker and the reader of the stream.
//!
//! The worker pushes records, which go in whole or not at all. The reader takes bytes, as many as
//! it likes. Both hold the session's lock.

use crate::channel::{copies, record::Writer};
use crate::sys::shared::zeroed;
use kernel::prelude::*;

const WORD: usize = size_of::<u64>();

/// The most words that one call of [`EventBuffer::compose`] can write. An encoder may spend five
/// words on each frame of the deepest stack.
const SCRATCH_WORDS: usize = 5 * crate::abi::limit::MAX_DEPTH as usize + 128;

/// `index` modulo `size`, for an index that is less than twice the size.
fn wrap(index: usize, size: usize) -> usize {
    index.checked_sub(size).unwrap_or(index)
}

/// The event buffer had no room for this many words.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Full(pub(crate) usize);

/// A circular buffer of words.
///
/// # Invariants
///
/// `start` is below the size of `words` in bytes, `len` is at most that, and their sum is a
/// multiple of a word.
pub(crate) struct EventBuffer {
    words: KVVec<u64>,
    /// The first unread byte.
    start: usize,
    /// How many bytes are unread.
    len: usize,
    /// The words that are kept free until [`Self::release_reserve`].
    reserve: usize,
    /// Where [`Self::compose`] puts records together.
    scratch: KVVec<u64>,
}

impl EventBuffer {
    /// A buffer of `words` words, of which `reserve` are kept free at first.
    pub(crate) fn new(words: usize, reserve: usize) -> Result<Self> {
        Ok(Self {
            words: zeroed(words.max(1))?,
            start: 0,
            len: 0,
            reserve,
            scratch: zeroed(SCRATCH_WORDS)?,
        })
    }

    /// Makes the reserved words available, so that the end of a stream fits in a full buffer.
    pub(crate) fn release_reserve(&mut self) {
        self.reserve = 0;
    }

    /// The size in words.
    pub(crate) fn size(&self) -> usize {
        self.words.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many more words fit.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.size()
            .saturating_sub(self.len.div_ceil(WORD) + self.reserve)
    }

    /// The most words that the next stack copy may take.
    #[inline]
    pub(crate) fn copy_allowance(&self) -> usize {
        copies::allowance(self.room(), self.size())
    }

    /// Appends all of `records`, or none of it.
    pub(crate) fn push(&mut self, records: &[u64]) -> Result<(), Full> {
        if records.len() > self.room() {
            return Err(Full(records.len()));
        }
        let end = wrap((self.start + self.len) / WORD, self.size());
        let (before, after) = records.split_at(records.len().min(self.size() - end));
        self.words[end..][..before.len()].copy_from_slice(before);
        if !after.is_empty() {
            self.words[..after.len()].copy_from_slice(after);
        }
        // INVARIANT: They fitted, and are whole words.
        self.len += size_of_val(records);
        Ok(())
    }

    /// Pushes all that `records` writes, or none of it.
    pub(crate) fn compose(&mut self, records: impl FnOnce(&mut Writer<'_>)) -> Result<(), Full> {
        let mut scratch = core::mem::take(&mut self.scratch);
        let mut out = Writer::new(&mut scratch);
        records(&mut out);
        let len = out.len();
        let pushed = out
            .finish()
            .ok_or(Full(len))
            .and_then(|records| self.push(records));
        self.scratch = scratch;
        pushed
    }

    /// Gives `to` up to `most` bytes, and returns how many. If `to` fails, all stay unread.
    pub(crate) fn read(
        &mut self,
        most: usize,
        mut to: impl FnMut(&[u8]) -> Result,
    ) -> Result<usize> {
        let bytes = self.words.as_slice().as_bytes();
        let len = most.min(self.len);
        let before = len.min(bytes.len() - self.start);
        to(&bytes[self.start..][..before])?;
        to(&bytes[..len - before])?;
        // INVARIANT: The end stays where it is, or an empty buffer starts afresh, which keeps a
        // prompt reader within the same few cache lines.
        self.len -= len;
        self.start = if self.len == 0 {
            0
        } else {
            wrap(self.start + len, bytes.len())
        };
        Ok(len)
    }
}
