// SPDX-License-Identifier: GPL-2.0

//! Takes a sample: everything that happens between a source's interrupt and the ring.
//!
//! A source calls [`Sampler::sample`] with the registers that it interrupted. The sampler counts
//! the sample, lets the architecture walk the [`Stack`], turns each user address into a cookie and
//! a file offset, and commits the result to the ring of the current context. An address means
//! something only at that moment, so none of this is left to the worker.
//!
//! All of it runs with interrupts off. It allocates nothing, never sleeps, and takes no lock but
//! the workqueue's, which an NMI leaves to an `irq_work`. Both the depth limit and the [`budget`]
//! bound its work.
//!
//! Many functions here are `#[inline(always)]`. The path of a sample has so many early exits that
//! the compiler takes its end for cold code, and would not inline there by itself.

mod budget;
mod config;
mod context;
mod frames;
mod generated;
mod process_filter;
mod side_band;
mod stack;

pub(crate) use config::{Config, MIN_RING_WORDS};
pub(crate) use stack::{Interrupted, Pc, Stack};

use crate::abi::{Loss, StackEnd};
use crate::channel::stats::{ContextStats, Stats};
use crate::channel::{self, ArchRecord, Content, Event, Receiver};
use crate::sys::interrupt::{Context, Interrupt, PerContext};
use crate::sys::machine;
use crate::sys::shared::{large, Word};
use crate::sys::work::JobQueue;
use config::{Shared, ENTRY_WORDS};
use context::ContextSampler;
use kernel::prelude::*;
use kernel::sync::Arc;
use process_filter::ProcessFilter;

/// What the sources hand their samples to. One sampler serves all CPUs for the length of a run.
///
/// It owns the writing ends of the rings, and schedules the worker when they need emptying.
pub(crate) struct Sampler {
    contexts: PerContext<ContextSampler>,
    shared: Shared,
    /// The processes that are sampled, unless all are.
    filter: Option<ProcessFilter>,
}

impl Sampler {
    /// Makes a sampler for `events`, and returns it with the reading ends of its rings.
    ///
    /// Every CPU gets a ring for ordinary interrupts, which also carries its side-band records, and
    /// a second one if any of the events comes from NMIs.
    pub(crate) fn new(
        config: Config,
        events: &[Event],
        worker: Pin<KBox<JobQueue>>,
    ) -> Result<(Arc<Self>, KVVec<Receiver>)> {
        let uses = |nmi| events.iter().any(|event| event.nmi == nmi);
        let sharers = u32::from(uses(false)) + u32::from(uses(true));
        let mut receivers = KVVec::new();
        let contexts = PerContext::new(|Context { cpu, nmi }| {
            if !machine::is_possible(cpu) || (nmi && !uses(true)) {
                return Ok(None);
            }
            let (sender, receiver) = channel::new(cpu, config.ring_words)?;
            receivers.push(receiver, large())?;
            ContextSampler::new(&config, sender, sharers).map(Some)
        })?;
        let copy_words = match config.tables {
            Some(_) => stack::copy::WORDS.min(config.ring_words / 4),
            None => 0,
        };
        let filter = |target| ProcessFilter::of(target, config.target_on_exec);
        let this = Self {
            contexts,
            filter: config.target.map(filter).transpose()?,
            shared: Shared {
                worker,
                module_epoch: Word::new(0),
                entry_words: ENTRY_WORDS + config.depth + copy_words,
                config,
            },
        };
        Ok((Arc::new(this, GFP_KERNEL)?, receivers))
    }

    #[inline(always)]
    pub(crate) fn stats(&self) -> &Stats {
        &self.shared.config.stats
    }

    /// Records a sample of `event`, or counts the reason why it was not recorded.
    ///
    /// `at` is `None` if the source has no usable registers, and the sample is then counted as
    /// invalid. A sample with a `record` gets no callers, because the hardware captured its address
    /// some time before the interrupt, and the stack has changed since.
    #[inline(always)]
    pub(crate) fn sample(
        &self,
        irq: &Interrupt,
        event: u8,
        at: Option<&impl Interrupted>,
        record: Option<&ArchRecord<'_>>,
    ) {
        let stats = self.stats().of(irq);
        let pid = irq.task().pid();
        // Another interrupt's handler that runs on the idle task is real work, and is sampled.
        if pid == 0 && !self.shared.config.keep_idle && !irq.is_nested() {
            return stats.idle.count(1);
        }
        if !self.follows(pid) {
            return stats.unrelated.count(1);
        }
        stats.taken.count(1);
        let outcome = self.contexts.with(
            irq,
            #[inline(always)]
            |context| {
                let at = at.filter(|_| {
                    record.is_none_or(|record| record.words.len() <= ArchRecord::MAX_WORDS)
                });
                context.sample(&self.shared, irq, event, at.ok_or(Loss::Invalid)?, record)
            },
        );
        count_outcome(stats, outcome.unwrap_or(Err(Loss::Invalid)), 1);
    }

    /// Records a sample that counts for `count`, whichever process is running. One that is taken in a
    /// kernel thread of our own `is_charged` to no budget.
    ///
    /// The sampler itself wakes the worker, and nothing is taken of that wake-up.
    pub(crate) fn sample_many(
        &self,
        irq: &Interrupt,
        (event, count): (u8, u64),
        at: &impl Interrupted,
        is_charged: bool,
    ) {
        let stats = self.stats().of(irq);
        self.contexts.with(irq, |context| {
            stats.taken.count(count);
            let outcome = context.sample_in_full(&self.shared, irq, event, at, is_charged);
            count_outcome(stats, outcome, count);
        });
    }

    /// What the open stream can express.
    pub(crate) fn content(&self) -> Content {
        self.shared.config.content
    }

    /// Whether the process `pid` is being profiled.
    #[inline(always)]
    pub(crate) fn follows(&self, pid: u32) -> bool {
        let filter = self.filter.as_ref();
        filter.is_none_or(|filter| filter.contains(pid))
    }

    /// A module has come or gone, so what the contexts know about kernel addresses may be wrong.
    pub(crate) fn forget_modules(&self) {
        let epoch = &self.shared.module_epoch;
        epoch.update(|epoch| epoch.wrapping_add(1));
    }
}

/// Counts what has become of a sample that counts for `count`.
#[inline(always)]
fn count_outcome(stats: &ContextStats, outcome: Result<StackEnd, Loss>, count: u64) {
    match outcome {
        Ok(StackEnd::NotWalked | StackEnd::Whole) => {}
        Ok(_) => stats.cut_stacks.count(count),
        Err(cause) => stats.lost.of(cause).count(count),
    }
}
