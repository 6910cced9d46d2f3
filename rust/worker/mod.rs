// SPDX-License-Identifier: GPL-2.0

//! Moves samples from the rings into the event buffer, from which user space reads them.
//!
//! The [`Worker`] does what an interrupt cannot. It gives new files their [`cookies`], drops the
//! references that came with them, and has an [`Encoder`] write each sample in the format of the
//! open stream: [`stream`] for version 2, or [`classic`] for version 1.
//!
//! A sample that does not fit in the event buffer is dropped and counted as lost. Leaving it in its
//! ring would keep the references behind it alive for as long as the reader is slow.
//!
//! All of this runs in process context, under the lock of the open session.

pub(crate) mod classic;
pub(crate) mod cookies;
mod encoder;
pub(crate) mod event_buffer;
mod sample_notes;
pub(crate) mod stream;
mod symbols;

pub(crate) use encoder::{ArchLayout, Encoder, NewEncoder};

use crate::abi::{self, Cookie, Loss};
use crate::channel::{stats::Stats, Item, Items, Receiver};
use cookies::Cookies;
use event_buffer::Full;
use kernel::prelude::*;
use kernel::sync::Arc;
use sample_notes::SampleNotes;

/// The state that the worker keeps for one open stream.
///
/// It owns the stream's cookies and its encoder, and through the encoder the event buffer. The
/// session calls [`Self::drain`] for each ring whenever the sampler or user space asks for it.
pub(crate) struct Worker {
    pub(crate) encoder: KBox<dyn Encoder>,
    pub(crate) cookies: Cookies,
    notes: SampleNotes,
    stats: Arc<Stats>,
}

impl Worker {
    /// A worker whose stream may have `cookie_limit` live cookies.
    pub(crate) fn new(
        encoder: KBox<dyn Encoder>,
        cookie_limit: usize,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        Ok(Self {
            encoder,
            cookies: Cookies::new(cookie_limit)?,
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
        let stats = &self.stats.worker;
        let refused = |Full(words)| {
            stats.refused_words.count(words as u64);
            Loss::BufferFull
        };
        while let Some(item) = items.next() {
            match item {
                Item::NewFile(provisional, file, id) => {
                    let cookie = self.cookies.of(&file, id, |cookie, file| {
                        self.encoder.cookie(cookie, file).map_err(refused)
                    });
                    self.notes.file(provisional, cookie);
                }
                Item::Symbol(record) => {
                    let pushed = self.encoder.buffer().push(record);
                    self.notes.symbol(record, pushed.map_err(refused));
                }
                Item::Task(record) => {
                    *task = record;
                    task.executable = self.notes.cookie(task.executable).unwrap_or(Cookie::NONE);
                    self.encoder.task(task);
                }
                Item::Sample(record) => {
                    let delivered = self.notes.apply(record).and_then(|sample| {
                        self.encoder.sample(&sample, &mut items).map_err(refused)
                    });
                    self.notes.clear();
                    if let Err(cause) = delivered {
                        stats.lost.of(cause).count(1);
                    }
                }
                Item::SideBand(record) => {
                    let pushed = self.encoder.buffer().push(record);
                    stats.lost_side_band.count(pushed.is_err().into());
                }
            }
        }
    }
}
