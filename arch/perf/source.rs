// SPDX-License-Identifier: GPL-2.0

//! A perf event as a source of samples on one CPU, and the account of how long it really counted.

use super::event::{Handler, Overflow, PerfEvent, Request};
use crate::ops::Running;
use crate::sampler::Sampler;
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::shared::Word;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Turns overflows into samples.
pub(crate) trait Sampling: Send + Sync {
    /// Calls [`Sampler::sample`] once.
    fn sample(sampler: &Sampler, irq: &Interrupt, event: u8, now: u64, overflow: &Overflow<'_>);
}

/// The time that the perf core's throttle took from a counter, which the core counts as running.
///
/// Nothing says when a counter goes on. It is at the next tick, and a counter that is fast enough
/// to be throttled overflows right after that.
#[derive(Default)]
struct Pauses {
    /// When the current one began, or 0.
    since: Word,
    total: Word,
}

impl Pauses {
    #[inline]
    fn note(&self, now: u64, throttled: bool) {
        let since = self.since.load();
        if since != 0 {
            self.total
                .count(now.saturating_sub(since).min(machine::TICK));
        }
        self.since.store(if throttled { now } else { 0 });
    }
}

struct Context<S> {
    sampler: Arc<Sampler>,
    event: u8,
    pauses: Pauses,
    sampling: core::marker::PhantomData<S>,
}

impl<S: Sampling> Handler for Context<S> {
    fn overflow(&self, irq: &Interrupt, overflow: &Overflow<'_>) {
        let now = machine::now();
        self.pauses.note(now, overflow.throttled);
        S::sample(&self.sampler, irq, self.event, now, overflow);
    }
}

/// Samples until it is dropped, and then adds its times to the statistics.
pub(crate) struct Source<S: Sampling>(PerfEvent<Context<S>>);

/// The sources of one back end on one CPU.
pub(crate) type Sources<S> = KVec<Source<S>>;

impl<S: Sampling> Running for Sources<S> {}

impl<S: Sampling> Source<S> {
    pub(crate) fn start(
        request: &Request,
        cpu: u32,
        event: u8,
        sampler: &Arc<Sampler>,
    ) -> Result<Self> {
        let context = Context {
            sampler: sampler.clone(),
            event,
            pauses: Pauses::default(),
            sampling: core::marker::PhantomData,
        };
        PerfEvent::start(request, cpu, context).map(Self)
    }
}

impl<S: Sampling> Drop for Source<S> {
    fn drop(&mut self) {
        let (enabled, running) = self.0.stop();
        let context = self.0.handler();
        context.pauses.note(machine::now(), false);
        let times = &context.sampler.stats().event_times[usize::from(context.event)];
        times[0].count(enabled);
        times[1].count(running.saturating_sub(context.pauses.total.load()));
    }
}

#[kernel::macros::kunit_tests(oprofile_throttle)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_ends_at_the_next_overflow_or_after_a_tick() {
        let pauses = Pauses::default();
        pauses.note(1_000, false);
        pauses.note(2_000, true);
        pauses.note(2_700, false);
        pauses.note(9_000, true);
        assert_eq!(pauses.total.load(), 700);
        pauses.note(50 * machine::TICK, false);
        assert_eq!(pauses.total.load(), 700 + machine::TICK);
    }
}
