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
mod scope;
mod side_band;
mod stack;

pub(crate) use config::{Config, MIN_RING_WORDS};
pub(crate) use scope::Scope;
pub(crate) use stack::{Guest, Interrupted, Pc, Stack};

use crate::abi::{event, Loss, StackEnd};
use crate::channel::stats::{ContextStats, Stats};
use crate::channel::{self, ArchRecord, Content, Event, Receiver, Sender};
use crate::sys::interrupt::{Context, Interrupt, PerContext};
use crate::sys::shared::Word;
use crate::sys::task::Task;
use crate::sys::work::JobQueue;
use config::Shared;
use context::ContextSampler;
use generated::OrdinaryCode;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use process_filter::ProcessFilter;

/// What the sources hand their samples to. One sampler serves all CPUs for the length of a run.
///
/// It owns the writing ends of the rings, and schedules the worker when they need emptying.
pub(crate) struct Sampler {
    contexts: PerContext<ContextSampler>,
    shared: Shared,
    /// The processes that are sampled, unless all are.
    filter: Option<ProcessFilter>,
    /// Whether anything but that filter can exclude a sample.
    is_narrow: bool,
    /// The cgroup that the latest record of its kind has named.
    named_cgroup: Word,
    /// The ring for the side-band records of CPUs that have no ring of their own.
    spare: Pin<KBox<Mutex<Option<Sender>>>>,
    /// Whether any event comes from ordinary interrupts, and whether any comes from NMIs.
    is_used: [bool; 2],
    /// A bit for each event that goes on while a virtual machine's guest runs.
    guest_events: u32,
}

impl Sampler {
    /// Makes a sampler for `events`, which has no CPUs yet. It comes with the reading end of its spare ring.
    pub(crate) fn new(
        config: Config,
        events: &[Event],
        worker: Pin<KBox<JobQueue>>,
    ) -> Result<(Arc<Self>, Option<Receiver>)> {
        let spare = (config.content.side_band).then(|| channel::new(0, config.side_band_words()));
        let (spare, receiver) = spare.transpose()?.unzip();
        let scope = &config.scope;
        let filter =
            || ProcessFilter::of(&scope.processes, config.awaited, scope.has_descendants());
        let in_guests = events.iter().filter(|event| event.in_guests);
        let this = Self {
            contexts: PerContext::new()?,
            filter: (!scope.processes.is_empty()).then(filter).transpose()?,
            is_narrow: scope.is_narrow() || config.begins != 0,
            named_cgroup: Word::new(0),
            spare: KBox::pin_init(new_mutex!(spare), GFP_KERNEL)?,
            is_used: [false, true]
                .map(|nmi| events.iter().any(|it| it.nmi == nmi || it.is_probe())),
            guest_events: in_guests.fold(0, |all, event| all | (1 << event.number)),
            shared: Shared {
                worker,
                code: OrdinaryCode::new()?,
                config,
            },
        };
        Ok((Arc::new(this, GFP_KERNEL)?, receiver))
    }

    /// Gives an online `cpu` its rings, unless it has them, and hands their reading ends to `read`.
    ///
    /// It gets one for ordinary interrupts, which also carries its side-band records, and a second one if
    /// any of the events comes from NMIs.
    pub(crate) fn add_cpu(&self, cpu: u32, read: impl Fn(Receiver) -> Result) -> Result {
        let (config, [has_interrupts, has_nmis]) = (&self.shared.config, self.is_used);
        // NMIs leave the samples that cost much to ordinary interrupts. Those with long copies are among them.
        let takes_samples = has_interrupts || config.depth > 0;
        let ordinary = if takes_samples {
            config.ring_words
        } else {
            config.side_band_words()
        };
        let of_nmis =
            (config.ring_words / config.tables.as_ref().map_or(1, |_| 4)).max(MIN_RING_WORDS);
        let sharers = u32::from(has_interrupts) + u32::from(has_nmis);
        let mut rings = [(false, ordinary), (true, of_nmis)]
            .into_iter()
            .take(1 + usize::from(has_nmis));
        rings.try_for_each(|(nmi, words)| {
            self.contexts.fill(Context { cpu, nmi }, || {
                let (sender, receiver) = channel::new(cpu, words)?;
                let context = ContextSampler::new(config, sender, words, sharers)?;
                read(receiver).map(|()| context)
            })
        })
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
        if let Some(counter) = self.passes_over(irq, stats) {
            return counter.count(1);
        }
        if irq.is_from_guest() && self.guest_events & (1 << event) != 0 {
            return self.sample_guest(irq, event, record.is_some());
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

    /// The counter for what `irq` has interrupted, if that is not to be sampled.
    #[inline(always)]
    fn passes_over<'a>(&self, irq: &Interrupt, stats: &'a ContextStats) -> Option<&'a Word> {
        let pid = irq.task().pid();
        // Another interrupt's handler that runs on the idle task is real work, and is sampled.
        if pid == 0 && !self.shared.config.keep_idle && !irq.is_nested() {
            return Some(&stats.idle);
        }
        let is_wanted = self.follows(pid) && (!self.is_narrow || self.is_wanted_now(irq));
        (!is_wanted).then_some(&stats.unrelated)
    }

    #[inline(never)]
    fn is_wanted_now(&self, irq: &Interrupt) -> bool {
        irq.now() >= self.begins() && self.admits(irq.task())
    }

    /// Whether a probe that the current task has hit is to be counted. The idle task's hits are, because
    /// those are things that it does.
    pub(crate) fn wants_hit(&self, irq: &Interrupt) -> bool {
        self.contexts.has(irq) && self.is_wanted_now(irq)
    }

    /// The time before which nothing is sampled, or 0.
    pub(crate) fn begins(&self) -> u64 {
        self.shared.config.begins
    }

    /// Whether `task` is being profiled.
    pub(crate) fn admits(&self, task: Task<'_>) -> bool {
        self.follows(task.pid()) && self.shared.config.scope.has_thread(task)
    }

    /// Whether the process `pid` is being profiled, or will be after its next exec.
    #[cfg(CONFIG_UPROBES)]
    pub(crate) fn follows_or_awaits(&self, pid: u32) -> bool {
        self.follows(pid) || self.filter.as_ref().is_some_and(|it| it.awaits(pid))
    }

    /// Whether [`Self::sample`] would walk a stack now.
    pub(crate) fn would_walk(&self, irq: &Interrupt) -> bool {
        self.shared.config.depth > 0 && self.passes_over(irq, self.stats().of(irq)).is_none()
    }

    /// Records a sample of a guest. Its architecture record is left out, as that holds the guest's addresses.
    #[cold]
    #[inline(never)]
    fn sample_guest(&self, irq: &Interrupt, event: u8, had_record: bool) {
        if had_record && !self.content().optional_records {
            return self.lose(irq, Loss::Invalid, 1);
        }
        self.sample_many(irq, (event, 1), &Guest, true);
    }

    /// Counts samples that could not be taken.
    pub(crate) fn lose(&self, irq: &Interrupt, cause: Loss, count: u64) {
        let stats = self.stats().of(irq);
        stats.taken.count(count);
        stats.lost.of(cause).count(count);
    }

    /// Records a sample that counts for `count`, whichever process is running. One of a probe, or one
    /// that is taken in a kernel thread of our own, `is_charged` to no budget.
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
        let write =
            |it: &mut ContextSampler| it.sample_in_full(&self.shared, irq, event, at, is_charged);
        let outcome = self.contexts.with(irq, write);
        if outcome.is_some() || event != event::WAKEUP {
            stats.taken.count(count);
            count_outcome(stats, outcome.unwrap_or(Err(Loss::Invalid)), count);
        }
    }

    /// What the open stream can express.
    pub(crate) fn content(&self) -> Content {
        self.shared.config.content
    }

    /// Whether any thread of the process `pid` can be profiled.
    #[inline(always)]
    pub(crate) fn follows(&self, pid: u32) -> bool {
        let filter = self.filter.as_ref();
        filter.is_none_or(|filter| filter.contains(pid))
    }

    /// What has to be told about modules.
    pub(crate) fn code(&self) -> &OrdinaryCode {
        &self.shared.code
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
