// SPDX-License-Identifier: GPL-2.0

//! Writes records of the version 2 stream into a slice, and splits a run of records up again.
//!
//! The layout of a record is defined in [`abi`](crate::abi). The rings and the event buffer both
//! use it.

use crate::abi::{kind, Head};
use crate::sys::kallsyms::Symbol;
use kernel::prelude::*;

/// The words that a text of `bytes` bytes takes, its length included.
pub(crate) const fn text_words(bytes: usize) -> usize {
    1 + bytes.div_ceil(size_of::<u64>())
}

/// Fills a slice of words from its start.
///
/// No write can fail, which keeps the code that takes a sample short. Words that do not fit are
/// counted but not stored, and [`Self::finish`] reports the overflow once at the end.
pub(crate) struct Writer<'a> {
    words: &'a mut [u64],
    len: usize,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(crate) fn new(words: &'a mut [u64]) -> Self {
        Self { words, len: 0 }
    }

    /// The words written so far, whether they fitted or not.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn word(&mut self, word: u64) {
        self.set(self.len, word);
        self.len = self.len.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn words(&mut self, words: &[u64]) {
        words.iter().for_each(|&word| self.word(word));
    }

    /// The word that was written last.
    #[inline]
    pub(crate) fn last(&self) -> Option<u64> {
        self.words.get(self.len.wrapping_sub(1)).copied()
    }

    /// The words that are still free.
    #[inline]
    pub(crate) fn spare(&mut self) -> &mut [u64] {
        self.words.get_mut(self.len..).unwrap_or_default()
    }

    /// Counts the first `words` of [`Self::spare`] as written.
    #[inline]
    pub(crate) fn skip(&mut self, words: usize) {
        self.len = self.len.wrapping_add(words);
    }

    /// Takes back the word that was written last.
    #[inline]
    pub(crate) fn take_back(&mut self) {
        self.len = self.len.saturating_sub(1);
    }

    /// Takes back all but the first `len` words.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Replaces a word that was written earlier.
    #[inline]
    pub(crate) fn set(&mut self, index: usize, word: u64) {
        if let Some(slot) = self.words.get_mut(index) {
            *slot = word;
        }
    }

    /// Writes a text: its length in bytes, and then those bytes, padded to a whole word.
    pub(crate) fn text(&mut self, text: &[u8]) {
        self.text_with(text.len(), |room| {
            room.copy_from_slice(text);
            true
        });
    }

    /// Writes a text of `bytes` bytes that `fill` supplies, or an empty one if it returns false.
    pub(crate) fn text_with(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8]) -> bool) {
        let end = self.len + text_words(bytes);
        if let Some([length, room @ ..]) = self.words.get_mut(self.len..end) {
            *length = bytes as u64;
            let (text, padding) = room.as_mut_bytes().split_at_mut(bytes);
            padding.fill(0);
            if !fill(text) {
                return self.word(0);
            }
        }
        self.len = end;
    }

    /// Writes a record, whose words after the head come from `body`.
    #[inline]
    pub(crate) fn record(&mut self, kind: u8, detail: u64, body: impl FnOnce(&mut Self)) {
        let start = self.len;
        self.word(0);
        body(self);
        self.set(start, Head::new(kind, self.len - start, detail).0);
    }

    /// Writes the record that names a kernel function.
    pub(crate) fn symbol(&mut self, symbol: &Symbol<'_>) {
        self.record(kind::SYMBOL, 0, |out| {
            out.words(&[symbol.range.start, symbol.range.end - symbol.range.start]);
            out.text(symbol.name);
            out.text(symbol.module);
        });
    }

    /// What was written, if all of it fitted.
    pub(crate) fn finish(self) -> Option<&'a [u64]> {
        self.words.get(..self.len)
    }
}

/// Splits the first record off `words`, and returns it together with its head.
#[inline]
#[allow(clippy::mut_mut)] // The caller's slice is made to start after the record.
pub(crate) fn next<'a>(words: &mut &'a mut [u64]) -> Option<(Head, &'a mut [u64])> {
    let head = Head(*words.first()?);
    let (record, rest) = core::mem::take(words).split_at_mut_checked(head.words().max(1))?;
    *words = rest;
    Some((head, record))
}
