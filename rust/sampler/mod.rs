// SPDX-License-Identifier: GPL-2.0

//! Takes samples. All of this runs with interrupts off: no lock, no allocation, no sleep.
//!
//! The path of a sample has so many early exits that the compiler takes its end for cold, and would
//! not inline there unless it is told to.

mod budget;
mod family;
mod generated;
mod mappings;
pub(crate) mod notes;
mod notices;
mod producer;
mod stack;

pub(crate) use stack::Stack;

use crate::abi::{self, Loss, StackEnd};
use crate::ops::{ArchRecord, Event, Interrupted};
use crate::ring;
use crate::session::Session;
use crate::settings::{ARGUMENTS, BACKTRACE_DEPTH, KEEP_IDLE, SYNC_INTERVAL, TARGET_PID};
use crate::stats::Stats;
use crate::sync::{cookies::KnownFiles, Feed, Format};
use crate::sys::interrupt::{Context, Interrupt, PerContext};
use crate::sys::machine;
use crate::sys::shared::{large, Word};
use crate::sys::work::Worker;
use family::Family;
use kernel::prelude::*;
use kernel::sync::Arc;
use notes::Notes;
use producer::Producer;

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
            feeds.push(Feed::new(cpu, consumer), large())?;
            Producer::new(session, ring, sharers).map(Some)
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
                producer.sample(self, irq, event, now, at.ok_or(Loss::Invalid)?, record)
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
