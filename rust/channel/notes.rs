// SPDX-License-Identifier: GPL-2.0

//! The records that the worker must read before a sample.
//!
//! An interrupt cannot allocate and an NMI cannot drop a reference, so three jobs are left to the
//! worker: giving a new file its cookie, dropping a reference that a look-up was left with, and
//! passing on the name of generated code. The sampler collects these *notes* while it walks the
//! stack, and they are put in front of the sample when it is committed.
//!
//! A frame in a file that has no cookie yet carries a *provisional cookie*. These are the numbers
//! above [`Cookie::LAST`], handed out in order, and each holds for that one sample. The worker
//! replaces them before the sample reaches the event buffer.

use super::record::Writer;
use crate::abi::Cookie;
use crate::sys::file::{FileId, Reference};
use crate::sys::kallsyms::Symbol;
use kernel::prelude::*;

/// The kind of a reference record. Detail: a provisional cookie, or 0. Words: a [`Reference`] and,
/// if there is a cookie, the [`FileId`] of its file. A record of just the head has no effect.
pub(super) const REFERENCE: u8 = 0xff;

/// The notes of the sample that is being taken.
///
/// # Invariants
///
/// The first `len` words are whole records. In each reference record that has a second word, that
/// word owns a reference.
pub(crate) struct Notes {
    words: KBox<[u64; Self::WORDS]>,
    len: usize,
    files: u32,
    symbols: usize,
    /// Whether the worker should run at once. A reference to a program's own open file keeps that
    /// file's locks held, so it must not wait in the ring.
    urgent: bool,
}

impl Notes {
    /// The most words that the notes of one sample take.
    pub(crate) const WORDS: usize = 512;
    /// The most new files in one sample. Frames in any further file are unknown.
    pub(crate) const MAX_FILES: usize = (Cookie::MAX.0 - Cookie::LAST.0) as usize;
    /// The most generated functions in one sample.
    pub(crate) const MAX_SYMBOLS: usize = 16;

    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            words: KBox::zeroed(GFP_KERNEL)?,
            len: 0,
            files: 0,
            symbols: 0,
            urgent: false,
        })
    }

    /// The position of a provisional cookie among the new files of its sample, or `None` for a
    /// real cookie.
    #[inline]
    pub(crate) fn provisional_index(cookie: Cookie) -> Option<usize> {
        Some(cookie.0.checked_sub(Cookie::LAST.0 + 1)? as usize)
    }

    /// Whether there is room for a call of [`Self::release`] and one of [`Self::new_file`], which
    /// is all that finding one mapping can need. A reference that finds no room is leaked.
    pub(crate) fn has_room(&self) -> bool {
        self.len + 2 + 2 + FileId::WORDS <= Self::WORDS
    }

    /// Whether [`Self::new_file`] can be called.
    pub(crate) fn has_room_for_file(&self) -> bool {
        self.has_room() && (self.files as usize) < Self::MAX_FILES
    }

    /// Appends a record, or returns false if it does not fit.
    fn write(&mut self, record: impl FnOnce(&mut Writer<'_>)) -> bool {
        let mut out = Writer::new(self.words.get_mut(self.len..).unwrap_or_default());
        record(&mut out);
        // INVARIANT: The record counts only if all of it fitted.
        out.finish().map(|words| self.len += words.len()).is_some()
    }

    fn reference(&mut self, reference: Reference, cookie: Cookie, id: &[u64]) {
        self.urgent |= self.write(|out| {
            out.record(REFERENCE, cookie.0.into(), |out| {
                out.word(reference.into_word());
                out.words(id);
            });
        });
    }

    /// Has the worker drop `reference`.
    pub(crate) fn release(&mut self, reference: Reference) {
        self.reference(reference, Cookie::NONE, &[]);
    }

    /// Has the worker make a cookie for the file `id`, and returns its provisional cookie.
    pub(crate) fn new_file(&mut self, file: Reference, id: FileId) -> Cookie {
        self.files += 1;
        let cookie = Cookie(Cookie::LAST.0 + self.files);
        self.reference(file, cookie, &id.words());
        cookie
    }

    /// Has the worker run as soon as the sample is committed.
    ///
    /// A commit tests only whether there are any notes, so this adds one that has no effect.
    pub(crate) fn wake_worker(&mut self) {
        self.urgent |= self.write(|out| out.record(REFERENCE, 0, |_| {}));
    }

    /// Has the worker pass on `symbol`. Returns false if there is no room.
    pub(crate) fn symbol(&mut self, symbol: &Symbol<'_>) -> bool {
        self.symbols += 1;
        self.symbols <= Self::MAX_SYMBOLS && self.write(|out| out.symbol(symbol))
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Moves the notes in front of the first `len` words of `entry`.
    ///
    /// Returns the new length and whether the worker should run at once, or `None` if `entry` is
    /// too short.
    #[cold]
    pub(super) fn move_before(&mut self, entry: &mut [u64], len: usize) -> Option<(usize, bool)> {
        let entry = entry.get_mut(..self.len + len)?;
        entry.copy_within(..len, self.len);
        entry[..self.len].copy_from_slice(&self.words[..self.len]);
        // INVARIANT: The copies own the references from here on.
        (self.len, self.files, self.symbols) = (0, 0, 0);
        Some((entry.len(), core::mem::take(&mut self.urgent)))
    }
}
