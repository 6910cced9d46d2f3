// SPDX-License-Identifier: GPL-2.0

//! What a ring holds, and the two ends through which it is written and read.
//!
//! A ring holds *entries*, each of which becomes visible whole. An entry is a few records in the
//! format of the version 2 stream, so the worker can copy most samples without looking into them:
//!
//! ```text
//! a sample:            [notes] [task record, if the task has changed] sample record
//! a side-band record:  fork, exec or exit record
//! ```
//!
//! Among the [`Notes`] is the one kind of record that never leaves the ring. A *reference record*
//! owns a reference to a file or a folio, in the form of a pointer. The reading end follows that
//! pointer, so safe code must not be able to write such a record. [`Entry::commit`] checks all
//! that its caller has written, and only the notes are exempt.
//!
//! # Invariants
//!
//! What has been committed to the ring of a [`Sender`] is a sequence of whole records. Each of them
//! that has the kind [`REFERENCE`] was written by [`Notes`], and is the only copy of its reference.

use super::notes::{Notes, REFERENCE};
use super::record;
use super::ring::{self, Consumer, Level, Producer, Reservation};
use crate::abi::{self, kind, Cookie, Head};
use crate::sys::file::{FileId, Reference};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::aref::ARef;

/// Makes a ring of at least `words` words for the samples of `cpu`, and returns its two ends.
pub(crate) fn new(cpu: u32, words: usize) -> Result<(Sender, Receiver)> {
    let (ring, consumer) = ring::new(words, cpu)?;
    let (woken_at, task) = Default::default();
    Ok((
        Sender { ring, woken_at },
        Receiver {
            consumer,
            cpu,
            task,
        },
    ))
}

/// The writing end of a ring, which belongs to one interrupt context.
pub(crate) struct Sender {
    ring: Producer,
    /// Where the worker was in the ring when it was last woken for the ring being half full.
    woken_at: Option<u64>,
}

/// Room for one entry in a ring. Dropping it without a commit leaves the ring as it was.
pub(crate) struct Entry<'a> {
    room: Reservation<'a>,
    woken_at: &'a mut Option<u64>,
}

/// What the worker needs after a commit.
pub(crate) enum Wake {
    /// It will come anyway. Either a run is due for an earlier entry, or a run has just found that
    /// entry, and the worker always runs again after finding anything.
    No,
    /// The ring was empty, so a run has to be scheduled.
    Later,
    /// The ring is half full, or the entry cannot wait.
    Now,
}

impl Sender {
    /// Reserves at least `words` words, or returns `None` if the ring is too full.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, words: usize) -> Option<Entry<'_>> {
        Some(Entry {
            room: self.ring.reserve(words)?,
            woken_at: &mut self.woken_at,
        })
    }
}

impl Entry<'_> {
    /// The words that may be written. They have stale contents.
    #[inline(always)]
    pub(crate) fn words(&mut self) -> &mut [u64] {
        self.room.words
    }

    /// How many words of the ring are free.
    #[inline(always)]
    pub(crate) fn free(&self) -> usize {
        self.room.free() as usize
    }

    /// Hands the first `len` words to the worker, preceded by the `notes`, which are emptied.
    ///
    /// Commits nothing and returns `None` if the words are not whole records of the stream, or if
    /// the notes do not fit. Either would be a bug in the caller. The notes then stay as they are,
    /// and go with the next entry.
    #[inline(always)]
    pub(crate) fn commit(self, mut len: usize, notes: Option<&mut Notes>) -> Option<Wake> {
        let mut rest = self.room.words.get(..len)?;
        while let Some(head) = rest.first().map(|&word| Head(word)) {
            if head.kind() == REFERENCE || head.words() == 0 {
                return None;
            }
            rest = rest.get(head.words()..)?;
        }
        let mut urgent = false;
        if let Some(notes) = notes.filter(|notes| !notes.is_empty()) {
            (len, urgent) = notes.move_before(self.room.words, len)?;
        }
        // INVARIANT: The notes are whole records, and the loop has checked the rest.
        Some(match self.room.commit(len) {
            Level::High(tail) if self.woken_at.replace(tail) != Some(tail) => Wake::Now,
            _ if urgent => Wake::Now,
            Level::First => Wake::Later,
            Level::Low | Level::High(_) => Wake::No,
        })
    }
}

/// The reading end of a ring, which belongs to the worker.
pub(crate) struct Receiver {
    consumer: Consumer,
    pub(crate) cpu: u32,
    /// Where the worker keeps the ring's latest task record, which holds until the next one.
    pub(crate) task: abi::Task,
}

impl Receiver {
    /// Gives `read` all that has been committed so far, and returns whether there was anything.
    ///
    /// A reference in an item that `read` does not take is leaked.
    pub(crate) fn drain(&mut self, mut read: impl FnMut(Items<'_>)) -> bool {
        // INVARIANT: The ring yields each committed word once, in runs of whole entries.
        self.consumer.drain(|words| read(Items(words)))
    }
}

/// One record from a ring.
pub(crate) enum Item<'a> {
    /// A file that the next sample or task record refers to by a provisional cookie.
    NewFile(Cookie, ARef<File>, FileId),
    /// A symbol record that names generated code in the next sample.
    Symbol(&'a [u64]),
    /// The task that the following samples belong to.
    Task(abi::Task),
    /// A sample record. It may hold provisional cookies.
    Sample(&'a mut [u64]),
    /// A fork, exec or exit record.
    SideBand(&'a [u64]),
}

/// A run of records that is being read from a ring.
///
/// # Invariants
///
/// The words are whole records that were committed through a [`Sender`], and that nothing has
/// changed or read since.
pub(crate) struct Items<'a>(&'a mut [u64]);

impl<'a> Iterator for Items<'a> {
    type Item = Item<'a>;

    #[inline]
    fn next(&mut self) -> Option<Item<'a>> {
        loop {
            // INVARIANT: The record is split off, so it is read only here.
            let (head, record) = record::next(&mut self.0)?;
            return Some(match (head.kind(), record) {
                (kind::SAMPLE, record) => Item::Sample(record),
                (kind::SYMBOL, record) => Item::Symbol(record),
                (kind::TASK, [_, body @ ..]) => {
                    Item::Task(body.first_chunk().map(abi::Task::of).unwrap_or_default())
                }
                (REFERENCE, [_, word, id @ ..]) => {
                    // SAFETY: By the invariants `Notes` wrote this record, so the word comes from
                    // `Reference::into_word`, and this is the only time that it is read.
                    let reference = unsafe { Reference::from_word(*word) };
                    let (Reference::File(file), Some(id)) = (reference, id.first_chunk()) else {
                        // The reference was sent only to be dropped outside the interrupt.
                        continue;
                    };
                    Item::NewFile(Cookie(head.detail() as u32), file, FileId::from_words(*id))
                }
                (REFERENCE, _) => continue,
                (_, record) => Item::SideBand(record),
            });
        }
    }
}

impl<'a> Items<'a> {
    /// Takes the samples that come next, up to the first that has a kernel frame or does not end
    /// within `max_words`.
    ///
    /// No note and no task record lies between them, so they need nothing but copying.
    pub(crate) fn user_samples(&mut self, max_words: usize) -> &'a [u64] {
        let fitting = &self.0[..self.0.len().min(max_words)];
        let mut rest = fitting;
        while let Some(head) = rest.first().map(|&head| Head(head)) {
            let plain = head.kind() == kind::SAMPLE && abi::Sample::of(head).kernel_frames == 0;
            if !plain || !(1..=rest.len()).contains(&head.words()) {
                break;
            }
            // Most samples have the same head as the one before, which spares them the tests above.
            while let Some((&[same, ..], next)) = rest.split_at_checked(head.words()) {
                if same != head.0 {
                    break;
                }
                rest = next;
            }
        }
        let len = fitting.len() - rest.len();
        let samples;
        // INVARIANT: `len` is the length of some whole records.
        (samples, self.0) = core::mem::take(&mut self.0).split_at_mut(len);
        samples
    }
}
