// SPDX-License-Identifier: GPL-2.0

//! Takes samples. All of this runs with interrupts off: no lock, no allocation, no sleep.
//!
//! A ring entry is a few records in the format of the version 2 stream: [`notes`] for the worker,
//! a task record if the task has changed, and the sample. The sample itself says which mode it was
//! taken in, so there is no state to get wrong for that.
//!
//! The path of a sample has so many early exits that the compiler takes its end for cold, and would
//! not inline there unless it is told to.

mod budget;
mod family;
mod generated;
mod mappings;
pub(crate) mod notes;
mod notices;
mod stack;

pub(crate) use stack::Stack;

use crate::abi::{self, attachment, kind, Head, Loss, StackEnd};
use crate::ops::{ArchRecord, Event, Interrupted, Place};
use crate::record::Writer;
use crate::ring::{self, Level};
use crate::session::Session;
use crate::settings::{
    ARGUMENTS, BACKTRACE_DEPTH, KEEP_IDLE, SYNC_INTERVAL, TARGET_PID, USER_UNWIND,
};
use crate::stats::Stats;
use crate::sync::{cookies::KnownFiles, Feed, Format};
use crate::sys::interrupt::{Context, Interrupt, PerContext};
use crate::sys::machine;
use crate::sys::shared::{large, Word};
use crate::sys::task::{Identity, Task};
use crate::sys::work::Worker;
use budget::Budget;
use family::Family;
use generated::Generated;
use kernel::prelude::*;
use kernel::sync::Arc;
use mappings::Mappings;
use notes::Notes;
use stack::Unwinder;

/// The words of an entry, apart from its callers.
const ENTRY_WORDS: usize = Notes::WORDS + 1 + abi::Task::WORDS + 3 + 3 + ArchRecord::MAX_WORDS;

/// The size of the smallest ring, in words.
pub(crate) const MIN_RING_WORDS: usize = 4096;

static_assert!(ENTRY_WORDS + abi::limit::MAX_DEPTH as usize <= MIN_RING_WORDS / 2);

/// What back ends hand their samples to, from a start to a stop.
pub(crate) struct Sampler {
    producers: PerContext<Producer>,
    worker: Pin<KBox<Worker<Session>>>,
    stats: Arc<Stats>,
    known: Arc<KnownFiles>,
    /// The processes of interest, unless all are.
    family: Option<Family>,
    /// Rises whenever module code is about to be freed.
    module_epoch: Word,
    format: Format,
    depth: usize,
    /// The words that an entry would like to have.
    entry_words: usize,
    keep_idle: bool,
    arguments: bool,
}

/// What one context keeps between samples.
struct Producer {
    ring: ring::Producer,
    /// The task of the latest task record in the ring.
    task: Option<Identity>,
    /// Where the consumer was when we last hurried it.
    hurried_at: Option<u64>,
    budget: Budget,
    resolver: Resolver,
}

/// What turns addresses into frames.
struct Resolver {
    mappings: Mappings,
    generated: Generated,
    notes: Notes,
    unwinder: Option<KBox<Unwinder>>,
}

impl Sampler {
    /// Latches the settings. Returns the reading ends of the rings as well.
    pub(crate) fn new(
        session: &Arc<Session>,
        events: &[Event],
    ) -> Result<(Arc<Self>, KVVec<Feed>)> {
        let uses = |nmi| events.iter().any(|event| event.nmi == nmi);
        let sharers = u32::from(uses(false)) + u32::from(uses(true));
        let mut feeds = KVVec::new();
        let producers = PerContext::new(|Context { cpu, nmi }| {
            if !machine::is_possible(cpu) || (nmi && !uses(true)) {
                return Ok(None);
            }
            let (ring, consumer) = ring::new(session.ring_words)?;
            let unwinder = session.tables.as_ref().map(|tables| -> Result<_> {
                Ok(KBox::new(
                    Unwinder::new(tables, USER_UNWIND.get())?,
                    GFP_KERNEL,
                )?)
            });
            feeds.push(Feed::new(cpu, consumer), large())?;
            Ok(Some(Producer {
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
            }))
        })?;
        let depth = BACKTRACE_DEPTH.get() as usize;
        let copy_words = match session.tables {
            Some(_) => stack::copy::WORDS.min(session.ring_words / 4),
            None => 0,
        };
        let this = Self {
            producers,
            worker: Worker::new(c"oprofile", session.clone(), SYNC_INTERVAL.get() as u32)?,
            stats: session.stats.clone(),
            known: session.known.clone(),
            family: TARGET_PID
                .is_set()
                .then(|| Family::of(TARGET_PID.get() as u32))
                .transpose()?,
            module_epoch: Word::new(0),
            format: session.format,
            depth,
            entry_words: ENTRY_WORDS + depth + copy_words,
            // Classic readers expect the idle task's samples.
            keep_idle: KEEP_IDLE.is_set() || session.format == Format::Classic,
            arguments: ARGUMENTS.is_set(),
        };
        Ok((Arc::new(this, GFP_KERNEL)?, feeds))
    }

    #[inline(always)]
    pub(crate) fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Records a sample of `event`, or counts why not.
    ///
    /// `at` is `None` if the source has no registers to show. A sample with a `record` gets no
    /// callers, as the hardware noted its address some time before the interrupt.
    #[inline(always)]
    pub(crate) fn sample(
        &self,
        irq: &Interrupt,
        event: u8,
        now: u64,
        at: Option<&impl Interrupted>,
        record: Option<&ArchRecord<'_>>,
    ) {
        let stats = self.stats.of(irq);
        let pid = irq.task().pid();
        // Interrupts do real work on the idle task's stack.
        if pid == 0 && !self.keep_idle && !irq.is_nested() {
            return stats.idle.count(1);
        }
        if !self.follows(pid) {
            return stats.unrelated.count(1);
        }
        stats.taken.count(1);
        let outcome = self.producers.with(
            irq,
            #[inline(always)]
            |producer| {
                let at = at.filter(|_| {
                    record.is_none_or(|record| record.words.len() <= ArchRecord::MAX_WORDS)
                });
                let at = at.ok_or(Loss::Invalid)?;
                producer.budget.admit(now)?;
                producer.resolver.mappings.age(now);
                let plain = self.depth == 0 && record.is_none();
                let outcome = match plain.then(|| producer.write_plain(self, irq, event, now, at)) {
                    Some(Some(())) => Ok(StackEnd::NotWalked),
                    _ => producer.write(self, irq, event, now, at, record),
                };
                producer.budget.charge(machine::now);
                outcome
            },
        );
        match outcome.unwrap_or(Err(Loss::Invalid)) {
            Ok(StackEnd::NotWalked | StackEnd::Whole) => {}
            Ok(_) => stats.cut_stacks.count(1),
            Err(cause) => stats.lost.of(cause).count(1),
        }
    }

    #[inline(always)]
    fn follows(&self, pid: u32) -> bool {
        self.family
            .as_ref()
            .is_none_or(|family| family.contains(pid))
    }

    /// Module code is about to be freed, and generated code may take its place.
    pub(crate) fn forget_modules(&self) {
        self.module_epoch.update(|epoch| epoch.wrapping_add(1));
    }
}

impl Producer {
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
    fn committed(&mut self, sampler: &Sampler, irq: &Interrupt, level: Level) {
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
