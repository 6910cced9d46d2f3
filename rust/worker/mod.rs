// SPDX-License-Identifier: GPL-2.0

//! Moves samples from the rings into the event buffer, from which user space reads them.
//!
//! The [`Worker`] does what an interrupt cannot. It gives new files their [`cookies`], drops the
//! references that came with them, and has an [`Encoder`] write each sample in the format of the
//! open stream: [`stream`] for version 2, or [`classic`] for version 1.
//!
//! A sample that does not fit in the event buffer is dropped and counted as lost. Leaving it in its
//! ring would keep the references behind it alive for as long as the reader is slow. Stack
//! [`copies`] are shortened long before that.
//!
//! All of this runs in process context, under the lock of the open session.

pub(crate) mod classic;
pub(crate) mod cookies;
mod encoder;
pub(crate) mod event_buffer;
pub(crate) mod held_files;
pub(crate) mod quota;
mod sample_notes;
pub(crate) mod stream;
mod symbols;

pub(crate) use encoder::{ArchLayout, Encoder, NewEncoder};

use crate::abi::{self, Cookie, Head, Loss, Periods};
use crate::channel::{copies, stats::Stats, Item, Items, Notes, Receiver};
use crate::sys::{file::FileId, machine};
use cookies::Cookies;
use event_buffer::Full;
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::{aref::ARef, Arc};
use quota::Quota;
use sample_notes::SampleNotes;

/// The state that the worker keeps for one open stream.
///
/// It owns the stream's cookies and its encoder, and through the encoder the event buffer. The
/// session calls [`Self::drain`] for each ring whenever the sampler or user space asks for it.
pub(crate) struct Worker {
    pub(crate) encoder: KBox<dyn Encoder>,
    pub(crate) cookies: Cookies,
    quota: Quota,
    /// The new files of the next sample, with their provisional cookies. They come before its task
    /// record, and get their cookies once it is known whom to charge for those.
    new_files: KVec<(Cookie, ARef<File>, FileId)>,
    notes: SampleNotes,
    stats: Arc<Stats>,
}

impl Worker {
    pub(crate) fn new(
        encoder: KBox<dyn Encoder>,
        cookies: Cookies,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        Ok(Self {
            encoder,
            cookies,
            quota: Quota::new()?,
            new_files: KVec::with_capacity(Notes::MAX_FILES, GFP_KERNEL)?,
            notes: SampleNotes::new()?,
            stats,
        })
    }

    /// Empties a ring. Returns whether it held anything.
    pub(crate) fn drain(&mut self, ring: &mut Receiver) -> bool {
        let mut task = ring.task;
        self.encoder.begin_ring(ring.cpu);
        self.encoder.task(&task);
        let any = ring.drain(|items| self.deliver(items, &mut task));
        ring.task = task;
        self.encoder.end_ring();
        any
    }

    fn deliver(&mut self, mut items: Items<'_>, task: &mut abi::Task) {
        while let Some(item) = items.next() {
            match item {
                Item::NewFile(provisional, file, id) => {
                    // A file for which there is no room gets no cookie, which loses its sample.
                    let _ = self.new_files.push_within_capacity((provisional, file, id));
                }
                Item::Symbol(record) => {
                    let pushed = self.encoder.buffer().push(record);
                    self.notes
                        .symbol(record, pushed.map_err(refused(&self.stats)));
                }
                Item::Task(record) => {
                    *task = record;
                    self.make_cookies(task);
                    task.executable = self.notes.cookie(task.executable).unwrap_or(Cookie::NONE);
                    self.encoder.task(task);
                }
                Item::Sample(record) => {
                    if !self.new_files.is_empty() {
                        self.make_cookies(task);
                    }
                    let allowed = self.encoder.buffer().copy_allowance();
                    let record = if record.len() > allowed {
                        copies::trim(record, allowed)
                    } else {
                        record
                    };
                    let count = count_of(record);
                    let delivered = self.notes.apply(record).and_then(|sample| {
                        let written = self.encoder.sample(&sample, &mut items);
                        written.map_err(refused(&self.stats))
                    });
                    self.notes.clear();
                    if let Err(cause) = delivered {
                        self.stats.worker.lost.of(cause).count(count);
                    }
                }
                Item::SideBand(record) => {
                    let is_lost = self.encoder.buffer().push(record).is_err();
                    self.stats.worker.lost_side_band.count(is_lost.into());
                }
            }
        }
    }

    /// Gives the new files of a sample of `task` their cookies, and drops the references to them.
    #[inline(never)]
    fn make_cookies(&mut self, task: &abi::Task) {
        for (provisional, file, id) in self.new_files.drain_all() {
            let is_known = self.cookies.cache().get(&id.words()).is_some();
            let charged = (!is_known).then(|| self.quota.take(task, machine::now()));
            let cookie = match charged {
                Some(Err(refusal)) => {
                    let is_lost = refusal.is_first && self.encoder.over_quota(task).is_err();
                    self.stats.worker.lost_side_band.count(is_lost.into());
                    Ok(Cookie::NONE)
                }
                _ => self.cookies.of(&file, id, |cookie, file| {
                    let announced = self.encoder.cookie(cookie, file);
                    announced.map_err(refused(&self.stats))
                }),
            };
            if charged == Some(Ok(())) && cookie.is_err() {
                self.quota.refund(task);
            }
            self.notes.file(provisional, cookie);
        }
    }
}

/// The number of samples that a sample `record` counts for.
#[inline]
fn count_of(record: &[u64]) -> u64 {
    let head = abi::Sample::of(Head(record[0]));
    let attachments = record.get(2 + head.kernel_frames + head.user_frames..);
    let attachments = attachments.filter(|_| head.event == abi::event::WALL);
    (attachments.and_then(Periods::split_off)).map_or(1, |(_, periods)| periods.count())
}

/// Counts the words that did not fit in the event buffer, and gives the cause of that loss.
fn refused(stats: &Stats) -> impl FnOnce(Full) -> Loss + '_ {
    |Full(words)| {
        stats.worker.refused_words.count(words as u64);
        Loss::BufferFull
    }
}
