// SPDX-License-Identifier: GPL-2.0

//! Keeps a counter of a tracepoint or a software event on each CPU that is online.
//!
//! Creating or releasing such a counter patches the kernel's code, which takes the hotplug lock. So neither
//! can be done in a hotplug callback. The callback only notes the CPU, and a worker replaces its counter.

use super::hits::Hits;
use crate::abi::Loss;
use crate::sources::Architecture;
use crate::sys::hotplug::{Hotplug, PerOnlineCpu};
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::perf::{Handler, Overflow, PerfEvent};
use crate::sys::perf_template::Template;
use crate::sys::shared::{large, words, Word, Words};
use crate::sys::work::{Job, JobQueue};
use kernel::cpu::nr_cpu_ids;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What all counters of one probe call.
struct Filtered<A> {
    template: Arc<Template>,
    hits: Hits<A>,
}

impl<A: Architecture> Handler for Arc<Filtered<A>> {
    const IS_ANYWHERE: bool = true;

    fn overflow(&self, irq: &Interrupt, overflow: &Overflow<'_>) {
        let registers = overflow
            .registers
            .filter(|_| self.template.admits(overflow));
        registers.inspect(|it| self.hits.event(irq, it));
    }
}

/// The counter of one CPU, which adds its time to the statistics when it is dropped.
struct Counter<A: Architecture>(PerfEvent<Arc<Filtered<A>>>);

impl<A: Architecture> Drop for Counter<A> {
    fn drop(&mut self) {
        let ((enabled, running), hits) = (self.0.stop(), &self.0.handler().hits);
        let times = &hits.sampler.stats().event_times[usize::from(hits.event)];
        times[0].count(enabled);
        times[1].count(running);
    }
}

type PerCpu<A> = KVVec<Option<Counter<A>>>;

struct Counters<A: Architecture> {
    probe: Arc<Filtered<A>>,
    /// For each CPU that needs a new counter, since when it does. Otherwise 0.
    arrivals: Words,
    /// 1 once the CPUs that were online at the start have their counters.
    has_begun: Word,
    running: Pin<KBox<Mutex<PerCpu<A>>>>,
}

impl<A: Architecture> Counters<A> {
    /// Gives a counter to each CPU that needs one. The time until then counts as enabled but not running.
    fn settle(&self) -> Result {
        let (mut running, Filtered { template, hits }) = (self.running.lock(), &*self.probe);
        let mut outcome = Ok(());
        for ((counter, arrival), cpu) in running.iter_mut().zip(&self.arrivals).zip(0..) {
            let since = arrival.load();
            if since == 0 {
                continue;
            }
            *counter = None;
            match PerfEvent::start(template.request(), cpu, self.probe.clone()) {
                Ok(event) => *counter = Some(Counter(event)),
                // The CPU has gone again.
                Err(error) if error == ENODEV => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
            arrival.update(|now| if now == since { 0 } else { now });
            let delay = machine::now().saturating_sub(since) * self.has_begun.load();
            hits.sampler.stats().event_times[usize::from(hits.event)][0].count(delay);
        }
        outcome
    }
}

impl<A: Architecture> Job for Counters<A> {
    /// A CPU that cannot be started counts as one lost sample, so that the reader learns of it.
    fn run(&self) -> bool {
        if self.settle().is_err() {
            Interrupt::masked(|irq| self.probe.hits.sampler.lose(irq, Loss::Invalid, 1));
        }
        false
    }
}

/// Has the worker run when a CPU comes online.
struct Arrivals<A: Architecture>(Arc<Counters<A>>, Pin<KBox<JobQueue>>);

impl<A: Architecture> PerOnlineCpu for Arrivals<A> {
    type Started = ();

    fn start(&self, cpu: u32) -> Result {
        let arrival = self.0.arrivals.get(cpu as usize).ok_or(EINVAL)?;
        arrival.store(machine::now());
        Interrupt::masked(|irq| self.1.run_now(irq));
        Ok(())
    }
}

/// Counts the hits of `template` on all CPUs, until the result is dropped.
pub(super) fn start<A: Architecture>(template: &Arc<Template>, hits: Hits<A>) -> Result<impl Send> {
    let mut running = KVVec::new();
    (0..nr_cpu_ids()).try_for_each(|_| running.push(None, large()))?;
    let template = template.clone();
    let counters = Counters {
        probe: Arc::new(Filtered { template, hits }, GFP_KERNEL)?,
        arrivals: words(nr_cpu_ids() as usize)?,
        has_begun: Word::new(0),
        running: KBox::pin_init(new_mutex!(running), GFP_KERNEL)?,
    };
    let counters = Arc::new(counters, GFP_KERNEL)?;
    let worker = JobQueue::new(c"oprofile_probe", counters.clone(), 0)?;
    let hotplug = Hotplug::register(c"oprofile:probe", Arrivals(counters.clone(), worker))?;
    counters.settle()?;
    counters.has_begun.store(1);
    Ok(hotplug)
}
