// SPDX-License-Identifier: GPL-2.0

//! Writes samples into the ring of one context.
//!
//! A ring entry is a few records in the format of the version 2 stream: [`Notes`] for the worker,
//! a task record if the task has changed, and the sample. The sample itself says which mode it was
//! taken in, so there is no state to get wrong for that.

use super::budget::Budget;
use super::generated::Generated;
use super::mappings::Mappings;
use super::notes::Notes;
use super::stack::{Stack, Unwinder};
use super::{Sampler, ENTRY_WORDS};
use crate::abi::{self, attachment, kind, Head, Loss, StackEnd};
use crate::ops::{ArchRecord, Interrupted, Place};
use crate::record::Writer;
use crate::ring::{self, Level};
use crate::session::Session;
use crate::settings::USER_UNWIND;
use crate::sync::Format;
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::task::{Identity, Task};
use kernel::prelude::*;

/// What one context keeps between samples.
pub(super) struct Producer {
    pub(super) ring: ring::Producer,
    /// The task of the latest task record in the ring.
    task: Option<Identity>,
    /// Where the consumer was when we last hurried it.
    hurried_at: Option<u64>,
    budget: Budget,
    resolver: Resolver,
}

/// What turns addresses into frames.
pub(super) struct Resolver {
    pub(super) mappings: Mappings,
    pub(super) generated: Generated,
    pub(super) notes: Notes,
    pub(super) unwinder: Option<KBox<Unwinder>>,
}

impl Producer {
    /// `sharers` is the number of contexts among which its CPU's budget is divided.
    pub(super) fn new(session: &Session, ring: ring::Producer, sharers: u32) -> Result<Self> {
        let unwinder = session.tables.as_ref().map(|tables| -> Result<_> {
            let unwinder = Unwinder::new(tables, USER_UNWIND.get())?;
            Ok(KBox::new(unwinder, GFP_KERNEL)?)
        });
        Ok(Self {
            ring,
            task: None,
            hurried_at: None,
            budget: Budget::new(sharers),
            resolver: Resolver {
                mappings: Mappings::new()?,
                generated: Generated::new()?,
                notes: Notes::new()?,
                unwinder: unwinder.transpose()?,
            },
        })
    }

    /// Writes a sample, if the budget and the ring allow. Returns why its stack ended.
    #[inline(always)]
    pub(super) fn sample(
        &mut self,
        sampler: &Sampler,
        irq: &Interrupt,
        event: u8,
        now: u64,
        at: &impl Interrupted,
        record: Option<&ArchRecord<'_>>,
    ) -> Result<StackEnd, Loss> {
        self.budget.admit(now)?;
        self.resolver.mappings.age(now);
        let plain = sampler.depth == 0 && record.is_none();
        let outcome = match plain.then(|| self.write_plain(sampler, irq, event, now, at)) {
            Some(Some(())) => Ok(StackEnd::NotWalked),
            _ => self.write(sampler, irq, event, now, at, record),
        };
        self.budget.charge(machine::now);
        outcome
    }

    /// Writes the commonest sample without callers, at half the cost of [`Self::write`]: the same
    /// task as last time, in user code that is cached. Does nothing for any other.
    #[inline(always)]
    fn write_plain(
        &mut self,
        sampler: &Sampler,
        irq: &Interrupt,
        event: u8,
        now: u64,
        at: &impl Interrupted,
    ) -> Option<()> {
        let Place::User(address) = at.place() else {
            return None;
        };
        let task = irq.task();
        let identity = task.identity();
        if !identity.is(&self.task) {
            return None;
        }
        let frame =
            self.resolver
                .mappings
                .cached(&identity.process, task.address_space()?, address)?;
        let sample = abi::Sample {
            event,
            end: StackEnd::NotWalked as u8,
            kernel_frames: 0,
            user_frames: 1,
        };
        let words = [Head::new(kind::SAMPLE, 3, sample.detail()).0, now, frame];
        let entry = self.ring.reserve(words.len())?;
        *entry.words.first_chunk_mut()? = words;
        let level = entry.commit(words.len());
        self.committed(sampler, irq, level);
        Some(())
    }

    #[inline(never)]
    fn write(
        &mut self,
        sampler: &Sampler,
        irq: &Interrupt,
        event: u8,
        now: u64,
        at: &impl Interrupted,
        record: Option<&ArchRecord<'_>>,
    ) -> Result<StackEnd, Loss> {
        // Room for the worst case comes first: once references have been taken, the entry must be
        // committed, and once it is sure to be, the task switch can count as noted.
        let entry = match self.ring.reserve(sampler.entry_words) {
            Some(entry) => entry,
            // A short copy of the stack is better than no sample.
            None => (self.ring.reserve(ENTRY_WORDS.wrapping_add(sampler.depth)))
                .ok_or(Loss::RingFull)?,
        };
        let mut out = Writer::new(entry.words);

        let task = irq.task();
        let identity = task.identity();
        if !identity.is(&self.task) {
            self.resolver
                .switch(sampler, task, &identity, &mut self.task, &mut out);
        }

        let start = out.len();
        out.words(&[0, now]);
        let mut stack = Stack::new(sampler, irq, &identity.process, &mut self.resolver, out);
        let end = match stack.begin(at.place()) {
            _ if sampler.depth == 0 || record.is_some() => StackEnd::NotWalked,
            first => first
                .and_then(|()| at.backtrace(&mut stack))
                .err()
                .unwrap_or(StackEnd::Whole),
        };
        let (mut out, sample) = stack.finish(event, end);
        if let Some(record) = record {
            out.record(attachment::ARCH, record.kind.into(), |out| {
                out.words(record.words)
            });
        }
        let len = out.len();
        out.set(
            start,
            Head::new(kind::SAMPLE, len.wrapping_sub(start), sample.detail()).0,
        );

        let (len, urgent) = self.resolver.notes.prepend(entry.words, len);
        let level = entry.commit(len);
        if urgent {
            sampler.worker.run_now(irq);
        }
        self.committed(sampler, irq, level);
        Ok(end)
    }

    /// Makes sure that the worker will come for what has just been committed.
    ///
    /// An entry that is not the first needs nothing: either a run is due for the first, or one has
    /// just found that, and the worker always comes again after a run that found anything.
    #[inline(always)]
    pub(super) fn committed(&mut self, sampler: &Sampler, irq: &Interrupt, level: Level) {
        match level {
            Level::Low => {}
            Level::First => sampler.worker.run_later(irq),
            Level::High(tail) => {
                if self.hurried_at.replace(tail) != Some(tail) {
                    sampler.worker.run_now(irq);
                }
            }
        }
    }
}

impl Resolver {
    /// Writes a task record, and makes it the one that is `noted`.
    #[inline(never)]
    fn switch(
        &mut self,
        sampler: &Sampler,
        task: Task<'_>,
        identity: &Identity,
        noted: &mut Option<Identity>,
        out: &mut Writer<'_>,
    ) {
        // A reaped task knows less about its process than we have said already.
        if task.is_reaped() && noted.is_some_and(|noted| noted.tid == identity.tid) {
            return;
        }
        let space = task
            .address_space()
            .filter(|_| sampler.format == Format::Classic);
        let executable =
            space.and_then(|space| self.notes.cookie(&space.executable()?, &sampler.known));
        let record = abi::Task {
            pid: identity.process.pid,
            tid: identity.tid,
            start_time: identity.process.start_time,
            exec_count: identity.process.exec_count,
            inner_pid: task.inner_pid(),
            executable: executable.unwrap_or(abi::cookie::NONE),
            thread_name: identity.thread_name.to_le_bytes(),
            process_name: identity.process_name.to_le_bytes(),
        };
        out.record(kind::TASK, 0, |out| out.words(&record.words()));
        *noted = Some(*identity);
    }
}
