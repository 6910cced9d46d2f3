// SPDX-License-Identifier: GPL-2.0

//! What became of each sample. Every counter has one writer, so none needs an atomic addition.

use crate::abi::{Loss, Totals};
use crate::sys::interrupt::{Context, Interrupt};
use crate::sys::shared::{large, Padded, Word};
use kernel::prelude::*;

/// One more than the greatest event number.
pub(crate) const EVENTS: usize = 16;

/// A count for each cause.
#[derive(Default)]
pub(crate) struct Losses([Word; Loss::ALL.len()]);

impl Losses {
    #[inline]
    pub(crate) fn of(&self, cause: Loss) -> &Word {
        &self.0[cause as usize]
    }
}

/// Written by one context. [`Totals`] explains the fields that it shares.
#[derive(Default)]
pub(crate) struct ContextStats {
    pub(crate) taken: Word,
    pub(crate) idle: Word,
    pub(crate) unrelated: Word,
    pub(crate) overruns: Word,
    pub(crate) lost_notices: Word,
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
            lost_notices,
            cut_stacks,
            lost,
        } = self;
        zero([taken, idle, unrelated, overruns, lost_notices, cut_stacks]);
        zero(&lost.0);
    }
}

/// Written under the lock of the open session.
#[derive(Default)]
pub(crate) struct SyncStats {
    pub(crate) lost_notices: Word,
    /// The words that a full event buffer refused.
    pub(crate) refused_words: Word,
    /// The samples that the classic stream left out, because it cannot say "unknown".
    pub(crate) unmapped_samples: Word,
    /// The stacks that it cut short for the same reason.
    pub(crate) unmapped_stacks: Word,
    pub(crate) lost: Losses,
}

/// The nanoseconds for which an event's counters were enabled, and were running.
pub(crate) type EventTime = [Word; 2];

pub(crate) struct Stats {
    contexts: KVVec<Padded<ContextStats>>,
    pub(crate) sync: SyncStats,
    /// By event number. Written as sources stop, which they do one at a time.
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
            sync: SyncStats::default(),
            event_times: Default::default(),
        })
    }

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

    pub(crate) fn lost(&self, cause: Loss) -> u64 {
        let sampling = self.sum(|stats| stats.lost.of(cause));
        sampling.wrapping_add(self.sync.lost.of(cause).load())
    }

    pub(crate) fn totals(&self, time: u64) -> Totals {
        Totals {
            time,
            taken: self.sum(|stats| &stats.taken),
            idle: self.sum(|stats| &stats.idle),
            unrelated: self.sum(|stats| &stats.unrelated),
            overruns: self.sum(|stats| &stats.overruns),
            lost_notices: self
                .sum(|stats| &stats.lost_notices)
                .wrapping_add(self.sync.lost_notices.load()),
        }
    }

    /// Only while sampling is stopped.
    pub(crate) fn reset_cpus(&self) {
        self.contexts.iter().for_each(|Padded(stats)| stats.reset());
    }

    /// Only while sampling is stopped.
    pub(crate) fn reset(&self) {
        self.reset_cpus();
        let SyncStats {
            lost_notices,
            refused_words,
            unmapped_samples,
            unmapped_stacks,
            lost,
        } = &self.sync;
        zero([
            lost_notices,
            refused_words,
            unmapped_samples,
            unmapped_stacks,
        ]);
        zero(&lost.0);
        zero(self.event_times.iter().flatten());
    }
}
