// SPDX-License-Identifier: GPL-2.0

//! A run: everything that exists from a start of sampling to its stop.

use super::cpus::{Plan, SampledCpus};
use super::session::Session;
use super::settings::{
    ARGUMENTS, BACKTRACE_DEPTH, KEEP_IDLE, SKIP_OWN_STACKS, START_DELAY, SYNC_INTERVAL,
    TARGET_ON_EXEC, TARGET_PID, USER_UNWIND,
};
use crate::abi::{event, user_unwind};
use crate::sampler::{Config, Sampler, Scope};
use crate::sources::{Following, Sources};
use crate::sys::cpus::CpuSet;
use crate::sys::hooks::ProcessHooks;
use crate::sys::machine;
use crate::sys::notifier::Notifier;
use crate::sys::thread::Thread;
use crate::sys::work::JobQueue;
use kernel::prelude::*;
use kernel::sync::Arc;

/// The running sources, and the hooks that feed the sampler.
///
/// Dropping it stops sampling. The fields are dropped in the order of their declaration, which is
/// the order in which things have to stop.
pub(super) struct Run {
    following: KVec<KBox<dyn Following>>,
    _cpus: SampledCpus,
    _processes: ProcessHooks<Sampler>,
    /// Empties the rings for the last time. Nothing writes to them by then, so no sample and no
    /// reference is left behind.
    started: Started,
    /// Keeps modules from being unloaded until that last pass has named their code. It also holds
    /// the last reference to the sampler, whose drop cancels the worker.
    _modules: Pin<KBox<Notifier>>,
}

impl Run {
    /// Reads the settings and starts sampling on the `chosen` CPUs.
    ///
    /// A failure after the session has been told of the start counts as a stop.
    pub(super) fn start(
        session: &Arc<Session>,
        sources: &Arc<Sources>,
        chosen: &CpuSet,
        mut scope: Scope,
    ) -> Result<Self> {
        let mut events = KVec::new();
        let mut active = KVec::new();
        for (index, ops) in sources.iter().enumerate() {
            let earlier = events.len();
            ops.events(&mut events)?;
            if events.len() > earlier {
                active.push(index, GFP_KERNEL)?;
            }
        }
        // The wall clock samples a thread on whichever CPU wakes it or looks for it.
        let has_wall = events.iter().any(|it| it.number == event::WALL);
        if has_wall && (0..kernel::cpu::nr_cpu_ids()).any(|cpu| !chosen.has(cpu)) {
            return Err(EINVAL);
        }
        let named = TARGET_PID.is_set().then(|| TARGET_PID.get() as u32);
        scope
            .processes
            .extend_from_slice(named.as_slice(), GFP_KERNEL)?;
        // A probe must not miss the hits on a CPU that is started late, so all CPUs are started.
        let needs_all_cpus = has_wall || events.iter().any(|it| it.is_probe());
        let target = scope.processes.last().copied().filter(|_| !needs_all_cpus);
        let config = Config {
            content: session.content,
            depth: BACKTRACE_DEPTH.get() as usize,
            scope,
            awaited: named.filter(|_| TARGET_ON_EXEC.is_set()),
            begins: match START_DELAY.get() {
                0 => 0,
                delay => machine::now() + delay,
            },
            unwalked: SKIP_OWN_STACKS
                .is_set()
                .then(|| Thread::with_current(Thread::pid)),
            keep_idle: KEEP_IDLE.is_set() || session.content.idle_samples,
            arguments: ARGUMENTS.is_set(),
            ring_words: session.ring_words,
            tables: session.tables.clone(),
            copy_all_stacks: USER_UNWIND.get() == user_unwind::BOTH,
            cookies: session.with_cookies(|cookies| cookies.cache().clone()),
            stats: session.stats.clone(),
        };
        let worker = JobQueue::new(c"oprofile", session.clone(), SYNC_INTERVAL.get() as u32)?;
        let (sampler, spare_ring) = Sampler::new(config, &events, worker)?;

        session.stats.reset();
        session.start(&events);
        let started = Started(session.clone());
        spare_ring
            .into_iter()
            .try_for_each(|ring| session.add_ring(ring))?;
        let modules = watch_modules(sampler.clone(), session.clone())?;
        sampler.code().add_existing()?;
        let processes = ProcessHooks::register(sampler.clone())?;
        let mut plan = Plan {
            session: session.clone(),
            sampler: sampler.clone(),
            sources: sources.clone(),
            active: KVec::new(),
            events,
        };
        plan.active.extend_from_slice(&active, GFP_KERNEL)?;
        let cpus = SampledCpus::start(plan, chosen, target)?;
        let mut following = KVec::new();
        for &index in &active {
            if let Some(source) = sources[index].follow(&sampler)? {
                following.push(source, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            following,
            _cpus: cpus,
            _processes: processes,
            started,
            _modules: modules,
        })
    }

    /// Takes the samples of the waits that are still going on. With `is_last`, the wall clock stops.
    ///
    /// If it `may_pause`, it fails with `EAGAIN` when the reader has to make room before it can go on.
    pub(super) fn collect_waits(&self, is_last: bool, may_pause: bool) -> Result {
        self.following.iter().try_for_each(|source| {
            let session = self.started.0.clone();
            let deliver = move || session.deliver() || !may_pause;
            source.collect(is_last, KBox::new(deliver, GFP_KERNEL)?)
        })
    }
}

/// Tells the session of the stop when it is dropped.
struct Started(Arc<Session>);

impl Drop for Started {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Passes the loading and unloading of modules on to those who keep facts about kernel addresses.
fn watch_modules(sampler: Arc<Sampler>, session: Arc<Session>) -> Result<Pin<KBox<Notifier>>> {
    Notifier::on_modules(move |step, module| {
        sampler.code().module(step, module);
        session.module(step, module.name());
    })
}
