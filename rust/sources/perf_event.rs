// SPDX-License-Identifier: GPL-2.0

//! Runs a perf event as a sample source on one CPU, and keeps account of how long it really
//! counted.
//!
//! The hardware counters and x86's instruction-based sampling are both built on this. They differ
//! in how an overflow becomes a sample, which is the trait [`OnOverflow`].

use super::Running;
use crate::sampler::Sampler;
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::perf::{Handler, Overflow, PerfEvent, Request};
use crate::sys::shared::Word;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Turns the overflows of one event on one CPU into samples. Each overflow must lead to exactly one call of
/// [`Sampler::sample`], so that all are counted.
pub(crate) trait OnOverflow: Default + Send + Sync + 'static {
    fn sample(&self, sampler: &Sampler, irq: &Interrupt, event: u8, overflow: &Overflow<'_>);

    /// Follows each [`Overflow::relay`] that has succeeded.
    fn relayed(&self, _: &Sampler, _: &Interrupt, _event: u8) {}
}

/// The time for which the perf core has throttled a counter. The core reports that time as running.
///
/// The core restarts a throttled counter at the next tick, without telling its handler. A counter
/// that is fast enough to be throttled overflows right after that. So a pause is taken to end at
/// the next overflow, and to last one tick at most.
#[derive(Default)]
struct Pauses {
    /// When the current pause began, or 0 if the counter is not throttled.
    since: Word,
    total: Word,
}

impl Pauses {
    /// Ends the current pause at `now`, and begins another if the counter is `throttled`.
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

/// What the perf core calls when the event overflows.
struct Context<S> {
    sampler: Arc<Sampler>,
    event: u8,
    pauses: Pauses,
    on_overflow: S,
}

impl<S: OnOverflow> Handler for Context<S> {
    fn overflow(&self, irq: &Interrupt, overflow: &Overflow<'_>) {
        self.pauses.note(irq.now(), overflow.throttled);
        (self.on_overflow).sample(&self.sampler, irq, self.event, overflow);
    }

    fn relayed(&self, irq: &Interrupt) {
        (self.on_overflow).relayed(&self.sampler, irq, self.event);
    }
}

/// A perf event that takes samples until it is dropped, and then adds its times to the statistics.
pub(crate) struct SampledEvent<S: OnOverflow>(PerfEvent<Context<S>>);

/// The events of one source on one CPU.
pub(crate) type SampledEvents<S> = KVec<SampledEvent<S>>;

impl<S: OnOverflow> Running for SampledEvents<S> {}

impl<S: OnOverflow> SampledEvent<S> {
    /// Starts `request` on `cpu`. Its samples get the event number `event`.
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
            on_overflow: S::default(),
        };
        PerfEvent::start(request, cpu, context).map(Self)
    }
}

impl<S: OnOverflow> Drop for SampledEvent<S> {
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
