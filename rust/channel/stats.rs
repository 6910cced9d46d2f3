// SPDX-License-Identifier: GPL-2.0

//! The counters that account for every sample.
//!
//! An interrupt that finds neither an idle CPU nor an unrelated process counts a sample as taken,
//! before it does anything else with it. Whoever drops the sample later, the interrupt or the
//! worker, counts the reason. So the samples in a stream and those that were dropped add up to the
//! samples taken. The counters are shown under `stats/` in oprofilefs, and their totals end the
//! version 2 stream.
//!
//! Every counter has one writer at a time, so none needs an atomic addition.

use crate::abi::{Loss, Totals};
use crate::sys::interrupt::{Context, Interrupt};
use crate::sys::shared::{large, Padded, Word};
use kernel::prelude::*;

/// One more than the greatest event number.
pub(crate) const EVENTS: usize = crate::abi::event::PROBE as usize + crate::abi::limit::MAX_PROBES;

/// The number of lost samples for each cause.
#[derive(Default)]
pub(crate) struct Losses([Word; Loss::ALL.len()]);

impl Losses {
    #[inline]
    pub(crate) fn of(&self, cause: Loss) -> &Word {
        &self.0[cause as usize]
    }
}

/// The counters of one interrupt context. [`Totals`] explains the first five.
#[derive(Default)]
pub(crate) struct ContextStats {
    pub(crate) taken: Word,
    pub(crate) idle: Word,
    pub(crate) unrelated: Word,
    pub(crate) overruns: Word,
    pub(crate) lost_side_band: Word,
    /// The samples whose stacks were not walked to their end.
    pub(crate) cut_stacks: Word,
    pub(crate) lost: Losses,
}

impl ContextStats {
    fn reset(&self) {
        let Self {
            taken,
            idle,
            unrelated,
            overruns,
            lost_side_band,
            cut_stacks,
            lost,
        } = self;
        zero([taken, idle, unrelated, overruns, lost_side_band, cut_stacks]);
        zero(&lost.0);
    }
}

/// The worker's counters, which are written under the lock of the open session.
#[derive(Default)]
pub(crate) struct WorkerStats {
    pub(crate) lost_side_band: Word,
    /// The words that a full event buffer refused.
    pub(crate) refused_words: Word,
    /// The samples that the encoder left out because it cannot express an unknown mapping.
    pub(crate) unmapped_samples: Word,
    /// The stacks that the encoder cut short at an unknown mapping.
    pub(crate) unmapped_stacks: Word,
    pub(crate) lost: Losses,
}

/// The nanoseconds for which an event's counters were enabled, and were running.
pub(crate) type EventTime = [Word; 2];

/// All counters. They last as long as the module, so they can be read after a run.
pub(crate) struct Stats {
    contexts: KVVec<Padded<ContextStats>>,
    pub(crate) worker: WorkerStats,
    /// Indexed by event number. They are added to as a CPU starts or stops, which CPUs do one at a time.
    pub(crate) event_times: [EventTime; EVENTS],
}

fn zero<'a>(words: impl IntoIterator<Item = &'a Word>) {
    words.into_iter().for_each(|word| word.store(0));
}

impl Stats {
    pub(crate) fn new() -> Result<Self> {
        let mut contexts = KVVec::with_capacity(Context::all().count(), large())?;
        for _ in Context::all() {
            contexts.push(Padded::default(), large())?;
        }
        Ok(Self {
            contexts,
            worker: WorkerStats::default(),
            event_times: Default::default(),
        })
    }

    /// The counters of the caller's context.
    #[inline]
    pub(crate) fn of(&self, irq: &Interrupt) -> &ContextStats {
        &self.contexts[irq.context().index()].0
    }

    /// One counter, summed over the contexts of `cpu`.
    pub(crate) fn of_cpu(&self, cpu: u32, counter: impl Fn(&ContextStats) -> &Word) -> u64 {
        let contexts = [false, true].map(|nmi| Context { cpu, nmi });
        let stats = contexts
            .iter()
            .filter_map(|context| self.contexts.get(context.index()));
        stats.fold(0, |sum, Padded(stats)| {
            sum.wrapping_add(counter(stats).load())
        })
    }

    fn sum(&self, counter: impl Fn(&ContextStats) -> &Word) -> u64 {
        let stats = self.contexts.iter();
        stats.fold(0, |sum, Padded(stats)| {
            sum.wrapping_add(counter(stats).load())
        })
    }

    /// The samples that the interrupts and the worker together have lost to `cause`.
    pub(crate) fn lost(&self, cause: Loss) -> u64 {
        let sampling = self.sum(|stats| stats.lost.of(cause));
        sampling.wrapping_add(self.worker.lost.of(cause).load())
    }

    /// The body of the record that ends a stream at `time`.
    pub(crate) fn totals(&self, time: u64) -> Totals {
        Totals {
            time,
            taken: self.sum(|stats| &stats.taken),
            idle: self.sum(|stats| &stats.idle),
            unrelated: self.sum(|stats| &stats.unrelated),
            overruns: self.sum(|stats| &stats.overruns),
            lost_side_band: self
                .sum(|stats| &stats.lost_side_band)
                .wrapping_add(self.worker.lost_side_band.load()),
        }
    }

    /// Zeroes the counters of all contexts. Sampling must be stopped.
    pub(crate) fn reset_cpus(&self) {
        self.contexts.iter().for_each(|Padded(stats)| stats.reset());
    }

    /// Zeroes all counters. Sampling must be stopped.
    pub(crate) fn reset(&self) {
        self.reset_cpus();
        let WorkerStats {
            lost_side_band,
            refused_words,
            unmapped_samples,
            unmapped_stacks,
            lost,
        } = &self.worker;
        zero([
            lost_side_band,
            refused_words,
            unmapped_samples,
            unmapped_stacks,
        ]);
        zero(&lost.0);
        zero(self.event_times.iter().flatten());
    }
}
