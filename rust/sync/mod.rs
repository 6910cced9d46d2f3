// SPDX-License-Identifier: GPL-2.0

//! Moves records from the rings into the event buffer.
//!
//! A sample that cannot be delivered is dropped and counted rather than left in its ring, where it
//! would hold on to files for as long as the reader dawdles. All of this runs in process context,
//! under the session's lock.

mod classic;
pub(crate) mod cookies;
pub(crate) mod event_buffer;
mod markers;
mod noted;
pub(crate) mod symbols;

use crate::abi::{self, kind, Head, Loss};
use crate::ops::BackEnds;
use crate::record;
use crate::ring::Consumer;
use crate::sampler::notes::{self, ReferenceNote};
use crate::stats::Stats;
use crate::sys::file::Reference;
use classic::Classic;
use cookies::Cookies;
use event_buffer::{EventBuffer, Full};
use kernel::prelude::*;
use kernel::sync::Arc;
use noted::Noted;
use symbols::Symbols;

/// Which stream is open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// Version 1, from `buffer`.
    Classic,
    /// Version 2, from `stream`.
    Stream,
}

/// The reading end of a ring.
pub(crate) struct Feed {
    ring: Consumer,
    source: Source,
}

/// Where the samples in a ring come from.
struct Source {
    cpu: u32,
    /// What the ring's latest task record said.
    task: abi::Task,
}

impl Feed {
    pub(crate) fn new(cpu: u32, ring: Consumer) -> Self {
        let task = abi::Task::default();
        Self {
            ring,
            source: Source { cpu, task },
        }
    }
}

/// A sample record, taken apart.
struct Parts<'a> {
    head: abi::Sample,
    kernel: &'a [u64],
    user: &'a [u64],
    attachments: &'a [u64],
}

impl<'a> Parts<'a> {
    fn of(record: &'a [u64]) -> Option<Self> {
        let ([head, _time], rest) = record.split_first_chunk()?;
        let head = abi::Sample::of(Head(*head));
        let (kernel, rest) = rest.split_at_checked(head.kernel_frames)?;
        let (user, attachments) = rest.split_at_checked(head.user_frames)?;
        Some(Self {
            head,
            kernel,
            user,
            attachments,
        })
    }
}

/// The event buffer, and what has been said in it.
pub(crate) struct Output {
    pub(crate) buffer: EventBuffer,
    pub(crate) cookies: Cookies,
    format: Format,
    symbols: Symbols,
    classic: Classic,
    /// The notes for the next sample.
    notes: Noted,
    /// Whether the version 2 reader has been told the CPU, and the task, of the next sample.
    told_cpu: bool,
    told_task: bool,
    /// The losses that it has been told of, by cause.
    told_losses: [u64; Loss::ALL.len()],
    /// Whether it has been told of the end.
    ended: bool,
    stats: Arc<Stats>,
    back_ends: Arc<BackEnds>,
}

impl Output {
    pub(crate) fn new(
        format: Format,
        words: usize,
        cookie_limit: usize,
        stats: Arc<Stats>,
        back_ends: Arc<BackEnds>,
    ) -> Result<Self> {
        let reserve = if format == Format::Stream {
            markers::END_WORDS
        } else {
            0
        };
        Ok(Self {
            buffer: EventBuffer::new(words, reserve)?,
            cookies: Cookies::new(cookie_limit)?,
            format,
            symbols: Symbols::new()?,
            classic: Classic::default(),
            notes: Noted::new()?,
            told_cpu: false,
            told_task: false,
            told_losses: Default::default(),
            ended: false,
            stats,
            back_ends,
        })
    }

    /// Empties a ring. Returns whether it held anything.
    pub(crate) fn drain(&mut self, feed: &mut Feed) -> bool {
        (self.told_cpu, self.told_task) = (false, false);
        if self.format == Format::Classic {
            self.classic.begin(feed.source.cpu, &mut self.buffer);
        }
        let any = feed
            .ring
            .drain(|entries| self.entries(&mut feed.source, entries));
        self.classic.end(&mut self.buffer);
        any
    }

    fn entries(&mut self, source: &mut Source, mut words: &mut [u64]) {
        while let Some((head, record)) = record::next(&mut words) {
            match head.kind() {
                kind::SAMPLE => match self.sample(source, record) {
                    Ok(()) => words = self.plain_samples(words),
                    Err(cause) => self.stats.sync.lost.of(cause).count(1),
                },
                kind::TASK => {
                    let body = record[1..].first_chunk();
                    source.task = body.map(abi::Task::of).unwrap_or_default();
                    source.task.executable = self
                        .notes
                        .cookie(source.task.executable)
                        .unwrap_or(abi::cookie::NONE);
                    self.told_task = false;
                }
                kind::SYMBOL => {
                    let pushed = self
                        .buffer
                        .push(record)
                        .map_err(|full| refuse(&self.stats, full));
                    self.notes.symbol(record, pushed);
                }
                // SAFETY: The record is of that kind, and the ring yields each word once.
                notes::REFERENCE => self.reference(unsafe { ReferenceNote::read(record) }),
                _ => {
                    if self.buffer.push(record).is_err() {
                        self.stats.sync.lost_notices.count(1);
                    }
                }
            }
        }
    }

    /// Gives a noted file its cookie, and drops the reference.
    fn reference(&mut self, note: Option<ReferenceNote>) {
        let Some(ReferenceNote {
            reference: Reference::File(file),
            file: Some((stand_in, id)),
        }) = note
        else {
            return;
        };
        let cookie = self
            .cookies
            .of(&file, id, |number, cookie| match self.format {
                Format::Classic => Ok(()),
                Format::Stream => {
                    let pushed = self.buffer.compose(|out| cookie.write(number, out));
                    pushed.map_err(|full| refuse(&self.stats, full))
                }
            });
        self.notes.file(stand_in, cookie);
    }

    fn sample(&mut self, source: &Source, record: &mut [u64]) -> Result<(), Loss> {
        let outcome = self.notes.apply(record).and_then(|()| {
            let parts = Parts::of(record).ok_or(Loss::Invalid)?;
            let pushed = match self.format {
                Format::Stream => self.stream_sample(source, &parts, record),
                Format::Classic => self.classic.sample(
                    &source.task,
                    &parts,
                    &self.back_ends,
                    &self.stats.sync,
                    &mut self.buffer,
                ),
            };
            pushed.map_err(|full| refuse(&self.stats, full))
        });
        self.notes.clear();
        outcome
    }

    fn stream_sample(
        &mut self,
        source: &Source,
        parts: &Parts<'_>,
        record: &[u64],
    ) -> Result<(), Full> {
        for &address in parts.kernel {
            if !self.notes.names(address) {
                self.symbols.send(address, &mut self.buffer)?;
            }
        }
        if !self.told_cpu {
            self.buffer
                .push(&[Head::new(kind::CPU, 1, source.cpu.into()).0])?;
            self.told_cpu = true;
        }
        if !self.told_task {
            self.buffer
                .compose(|out| out.record(kind::TASK, 0, |out| out.words(&source.task.words())))?;
            self.told_task = true;
        }
        self.buffer.push(record)
    }

    /// After a sample has been delivered, copies those that follow it and need nothing but copying,
    /// all at once. Returns the rest of `words`.
    fn plain_samples<'a>(&mut self, words: &'a mut [u64]) -> &'a mut [u64] {
        if self.format == Format::Classic {
            return words;
        }
        let fitting = &words[..words.len().min(self.buffer.room())];
        let mut rest = fitting;
        while let Some(head) = rest.first().map(|&head| Head(head)) {
            let plain = head.kind() == kind::SAMPLE && abi::Sample::of(head).kernel_frames == 0;
            if !plain || !(1..=rest.len()).contains(&head.words()) {
                break;
            }
            // Most samples have the head of the one before.
            while let Some((&[same, ..], next)) = rest.split_at_checked(head.words()) {
                if same != head.0 {
                    break;
                }
                rest = next;
            }
        }
        let len = fitting.len() - rest.len();
        match len > 0 && self.buffer.push(&words[..len]).is_ok() {
            true => &mut words[len..],
            false => words,
        }
    }
}

fn refuse(stats: &Stats, Full(words): Full) -> Loss {
    stats.sync.refused_words.count(words as u64);
    Loss::BufferFull
}
