// SPDX-License-Identifier: GPL-2.0

//! Decides which CPUs are sampled, and runs the sources on those.
//!
//! A CPU is sampled while it is online, is among those that the file `cpus` chooses, and can be reached by a
//! profiled thread. Any other CPU has no source and no ring.
//!
//! A thread can be given more CPUs at any time. The scheduler's hooks notice when one is put on a CPU that
//! is not sampled, and a worker then starts that CPU. The time in between is counted as missed.

use super::session::Session;
use crate::abi::{event, Loss};
use crate::channel::Event;
use crate::sampler::Sampler;
use crate::sources::{Running, Sources};
use crate::sys::cpus::CpuSet;
use crate::sys::hotplug::{Hotplug, PerOnlineCpu};
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::migration::{MigrationHooks, MigrationWatcher};
use crate::sys::notifier::Notifier;
use crate::sys::shared::{full_barrier, words, Words};
use crate::sys::thread::Thread;
use crate::sys::work::{Job, JobQueue};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What is to run on each sampled CPU.
pub(super) struct Plan {
    pub(super) session: Arc<Session>,
    pub(super) sampler: Arc<Sampler>,
    pub(super) sources: Arc<Sources>,
    /// The indices of the sources that have events in this run, and those events.
    pub(super) active: KVec<usize>,
    pub(super) events: KVec<Event>,
}

/// The sources while they run. Dropping this stops them.
pub(super) struct SampledCpus {
    _moves: Option<MigrationHooks<Follower>>,
    _resume: Pin<KBox<Notifier>>,
}

impl SampledCpus {
    /// Carries out `plan` on the `chosen` CPUs. With a `target`, that is done only on those which that
    /// process and its descendants can reach.
    pub(super) fn start(plan: Plan, chosen: &CpuSet, target: Option<u32>) -> Result<Self> {
        let this = Cpus {
            plan,
            target: target.filter(|_| kernel::cpu::nr_cpu_ids() > 1),
            chosen: CpuSet::empty()?,
            reached: CpuSet::full()?,
            settled: CpuSet::empty()?,
            arrivals: words(kernel::cpu::nr_cpu_ids() as usize)?,
            surveying: KBox::pin_init(new_mutex!(()), GFP_KERNEL)?,
        };
        this.chosen.assign(chosen);
        this.survey()?;
        let cpus = Arc::new(Hotplug::register(c"oprofile:online", this)?, GFP_KERNEL)?;
        cpus.handler().settled.assign(&cpus.handler().reached);
        let mut moves = None;
        if cpus.handler().target.is_some() {
            let queue = JobQueue::new(c"oprofile_cpus", cpus.clone(), 0)?;
            moves = Some(MigrationHooks::register(Follower(cpus.clone(), queue))?);
            // A thread may have moved before the hooks were there.
            resettle(&cpus)?;
        }
        // The firmware leaves the counters of the boot CPU unprogrammed, and that CPU never goes offline.
        let resume = Notifier::on_resume(move || report(cpus.restart()))?;
        Ok(Self {
            _moves: moves,
            _resume: resume,
        })
    }
}

struct Cpus {
    plan: Plan,
    /// The process whose family decides what is `reached`. Without one, all CPUs are.
    target: Option<u32>,
    chosen: CpuSet,
    reached: CpuSet,
    /// Those of `reached` that have been acted on.
    settled: CpuSet,
    /// For each CPU that is not settled, when a profiled thread was first put on it, or 0.
    arrivals: Words,
    /// Held while `reached` is changed and acted on.
    surveying: Pin<KBox<Mutex<()>>>,
}

impl Cpus {
    /// A command is not sampled until its exec, but its CPUs have to be ready by then.
    fn follows(&self, thread: &Thread) -> bool {
        self.target == Some(thread.pid()) || self.plan.sampler.follows(thread.pid())
    }

    /// Sets `reached` to the CPUs on which profiled threads may run.
    fn survey(&self) -> Result {
        if self.target.is_none() {
            return Ok(());
        }
        let found = CpuSet::empty()?;
        // A thread that moves during the first pass may find its CPU still marked, and so go unreported. The
        // second pass sees it, and any later move is reported.
        for _ in 0..2 {
            Thread::try_for_each(|thread| {
                if self.follows(thread) && !thread.has_exited() {
                    thread.add_cpus_to(&found);
                }
                Ok(())
            })?;
            let arrived = (0..).zip(&self.arrivals).filter(|it| it.1.load() != 0);
            arrived.for_each(|(cpu, _)| found.insert(cpu));
            self.reached.assign(&found);
            self.settled.keep_only(&found);
            full_barrier();
        }
        Ok(())
    }

    /// Counts the time for which a profiled thread may have run on `cpu` before it was started.
    fn count_delay(&self, cpu: u32) {
        let since = self.arrivals[cpu as usize].load();
        let delay = if since == 0 {
            0
        } else {
            machine::now().saturating_sub(since)
        };
        let stats = self.plan.sampler.stats();
        for event in &self.plan.events {
            match event.number {
                event::TIMER => Interrupt::masked(|irq| {
                    stats.of(irq).overruns.count(delay.div_ceil(event.period))
                }),
                number => stats.event_times[usize::from(number)][0].count(delay),
            }
        }
    }

    fn start_sources(&self, cpu: u32) -> Result<KVec<KBox<dyn Running>>> {
        let Plan {
            session,
            sampler,
            sources,
            active,
            ..
        } = &self.plan;
        sampler.add_cpu(cpu, |ring| session.add_ring(ring))?;
        let mut running = KVec::new();
        for &index in active {
            running.push(sources[index].start(cpu, sampler)?, GFP_KERNEL)?;
        }
        Ok(running)
    }
}

impl PerOnlineCpu for Cpus {
    type Started = KVec<KBox<dyn Running>>;

    fn is_wanted(&self, cpu: u32) -> bool {
        self.chosen.has(cpu) && self.reached.has(cpu)
    }

    /// A CPU that cannot be started counts as one lost sample, so that the reader learns of it.
    fn start(&self, cpu: u32) -> Result<Self::Started> {
        let started = self.start_sources(cpu).inspect(|_| self.count_delay(cpu));
        started.inspect_err(|&error| {
            let cause = if error == ENOMEM {
                Loss::NoMemory
            } else {
                Loss::Invalid
            };
            Interrupt::masked(|irq| self.plan.sampler.lose(irq, cause, 1));
        })
    }
}

/// Starts and stops CPUs as the profiled threads can reach them now.
fn resettle(cpus: &Hotplug<Cpus>) -> Result {
    let this = cpus.handler();
    let _surveying = this.surveying.lock();
    this.survey()?;
    let updated = cpus.update();
    this.settled.assign(&this.reached);
    (this.reached.iter()).for_each(|cpu| this.arrivals[cpu as usize].store(0));
    updated
}

fn report(result: Result) {
    if let Err(error) = result {
        pr_notice!("not sampling on every CPU: {error:?}\n");
    }
}

impl Job for Hotplug<Cpus> {
    fn run(&self) -> bool {
        report(resettle(self));
        false
    }
}

/// Has the CPUs resettled when they no longer fit the profiled threads.
struct Follower(Arc<Hotplug<Cpus>>, Pin<KBox<JobQueue>>);

impl MigrationWatcher for Follower {
    #[inline]
    fn is_due(&self, thread: &Thread, cpu: u32) -> bool {
        let cpus = self.0.handler();
        !cpus.settled.has(cpu) && cpus.chosen.has(cpu) && cpus.follows(thread)
    }

    fn arrives(&self, irq: &Interrupt, cpu: u32) {
        let arrival = self.0.handler().arrivals.get(cpu as usize);
        arrival.inspect(|it| it.update(|since| if since == 0 { irq.now() } else { since }));
        self.1.run_now(irq);
    }

    /// A wrapper such as `taskset` gives up CPUs, and then execs the real command.
    fn executed(&self, thread: &Thread) {
        let cpus = self.0.handler();
        if cpus.target == Some(thread.pid()) && !thread.may_run_on_all(&cpus.reached) {
            Interrupt::masked(|irq| self.1.run_now(irq));
        }
    }
}
