// SPDX-License-Identifier: GPL-2.0

//! What a sample has to tell the worker first: files that have no cookie yet, references to drop,
//! and the names of generated code.
//!
//! Until the worker has given a file its cookie, frames carry a stand-in, which holds for that one
//! sample.

use crate::abi::{cookie, Head};
use crate::record::Writer;
use crate::sync::cookies::KnownFiles;
use crate::sync::symbols;
use crate::sys::file::{FileId, Reference};
use crate::sys::kallsyms::Symbol;
use crate::sys::mm::MappedFile;
use kernel::prelude::*;

/// The most new files in one sample. Frames in any further one are unknown.
pub(crate) const MAX_FILES: usize = 48;

/// The most generated functions in one sample.
pub(crate) const MAX_SYMBOLS: usize = 16;

/// The stand-in for the first new file of a sample.
pub(crate) const FIRST_STAND_IN: u32 = cookie::MAX + 1 - MAX_FILES as u32;

/// A kind of record that never leaves the ring. Detail: a stand-in, or 0. Words: a [`Reference`]
/// and, if there is a stand-in, the [`FileId`] that it stands for.
pub(crate) const REFERENCE: u8 = 0xff;

/// A [`REFERENCE`] record, read back.
pub(crate) struct ReferenceNote {
    pub(crate) reference: Reference,
    /// The stand-in and its file, unless the reference is only to be dropped.
    pub(crate) file: Option<(u32, FileId)>,
}

impl ReferenceNote {
    /// # Safety
    ///
    /// `record` must be a [`REFERENCE`] record from a ring, and be given to this function only once.
    pub(crate) unsafe fn read(record: &[u64]) -> Option<Self> {
        let ([head, reference], id) = record.split_first_chunk()?;
        let id = id.first_chunk().map(|id| FileId::from_words(*id));
        Some(Self {
            // SAFETY: Only `Notes::add` writes such records, with a word that owns a reference.
            reference: unsafe { Reference::from_word(*reference) },
            file: id.map(|id| (Head(*head).detail() as u32, id)),
        })
    }
}

/// The notes of the sample that is being taken.
pub(super) struct Notes {
    words: KBox<[u64; Self::WORDS]>,
    len: usize,
    files: u32,
    symbols: usize,
    /// Whether there is a reference, which should be let go of at once.
    urgent: bool,
}

impl Notes {
    pub(super) const WORDS: usize = 512;

    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            words: KBox::zeroed(GFP_KERNEL)?,
            len: 0,
            files: 0,
            symbols: 0,
            urgent: false,
        })
    }

    /// Whether there is room for all the references that finding one mapping can bring.
    pub(super) fn has_room(&self) -> bool {
        self.len + 2 + 2 + FileId::WORDS <= Self::WORDS
    }

    fn write(&mut self, record: impl FnOnce(&mut Writer<'_>)) -> bool {
        let mut out = Writer::new(self.words.get_mut(self.len..).unwrap_or_default());
        record(&mut out);
        out.finish().map(|words| self.len += words.len()).is_some()
    }

    fn add(&mut self, reference: Reference, stand_in: u32, id: &[u64]) {
        self.urgent = true;
        self.write(|out| {
            out.record(REFERENCE, stand_in.into(), |out| {
                out.word(reference.into_word());
                out.words(id);
            });
        });
    }

    /// Has the worker drop `reference`. The caller has checked [`Self::has_room`].
    pub(super) fn put(&mut self, reference: Reference) {
        self.add(reference, 0, &[]);
    }

    /// Has the worker come at once. Without a reference, the note says nothing else.
    pub(super) fn hurry(&mut self) {
        self.urgent |= self.write(|out| out.record(REFERENCE, 0, |_| {}));
    }

    /// The cookie of `file`, or a stand-in.
    pub(super) fn cookie(&mut self, file: &MappedFile<'_>, known: &KnownFiles) -> Option<u32> {
        let id = file.id.words();
        if let Some(cookie) = known.get(&id) {
            return Some(cookie);
        }
        if self.files as usize == MAX_FILES || !self.has_room() {
            return None;
        }
        let (reference, right) = file.reference()?;
        if !right {
            self.put(reference);
            return None;
        }
        let stand_in = FIRST_STAND_IN + self.files;
        self.files += 1;
        self.add(reference, stand_in, &id);
        Some(stand_in)
    }

    /// Returns false if there was no room.
    pub(super) fn symbol(&mut self, symbol: &Symbol<'_>) -> bool {
        self.symbols += 1;
        self.symbols <= MAX_SYMBOLS && self.write(|out| symbols::write(symbol, out))
    }

    /// Moves the notes in front of the first `len` words of `entry`, which has room for them.
    /// Returns the new length, and whether the worker should come at once.
    #[inline(always)]
    pub(super) fn prepend(&mut self, entry: &mut [u64], len: usize) -> (usize, bool) {
        match self.len {
            0 => (len, false),
            _ => self.move_to(entry, len),
        }
    }

    #[cold]
    fn move_to(&mut self, entry: &mut [u64], len: usize) -> (usize, bool) {
        let notes = core::mem::take(&mut self.len);
        (self.files, self.symbols) = (0, 0);
        let Some(entry) = entry.get_mut(..notes + len) else {
            return (0, false);
        };
        entry.copy_within(..len, notes);
        entry[..notes].copy_from_slice(&self.words[..notes]);
        (entry.len(), core::mem::take(&mut self.urgent))
    }
}
