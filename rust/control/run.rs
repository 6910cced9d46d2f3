// SPDX-License-Identifier: GPL-2.0

//! A run: everything that exists from a start of sampling to its stop.

use super::session::Session;
use super::settings::{
    ARGUMENTS, BACKTRACE_DEPTH, KEEP_IDLE, SKIP_OWN_STACKS, SYNC_INTERVAL, TARGET_ON_EXEC,
    TARGET_PID, USER_UNWIND,
};
use crate::abi::user_unwind;
use crate::sampler::{Config, Sampler};
use crate::sources::{Following, Running, Sources};
use crate::sys::hooks::{ModuleHook, ModuleStep, ModuleWatcher, ProcessHooks};
use crate::sys::hotplug::{Hotplug, PerOnlineCpu};
use crate::sys::shared::{large, Word};
use crate::sys::thread::Thread;
use crate::sys::work::JobQueue;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The running sources, and the hooks that feed the sampler.
///
/// Dropping it stops sampling. The fields are dropped in the order of their declaration, which is
/// the order in which things have to stop.
pub(super) struct Run {
    following: KVec<KBox<dyn Following>>,
    _cpus: Hotplug<OnlineCpus>,
    _processes: ProcessHooks<Sampler>,
    /// Empties the rings for the last time. Nothing writes to them by then, so no sample and no
    /// reference is left behind.
    started: Started,
    /// Keeps modules from being unloaded until that last pass has named their code. It also holds
    /// the last reference to the sampler, whose drop cancels the worker.
    _modules: Pin<KBox<ModuleHook<Modules>>>,
}

impl Run {
    /// Reads the settings and starts sampling on every online CPU.
    ///
    /// A failure after the session has been told of the start counts as a stop.
    pub(super) fn start(session: &Arc<Session>, sources: &Arc<Sources>) -> Result<Self> {
        let mut events = KVec::new();
        let mut active = KVec::new();
        for (index, ops) in sources.iter().enumerate() {
            let earlier = events.len();
            ops.events(&mut events)?;
            if events.len() > earlier {
                active.push(index, GFP_KERNEL)?;
            }
        }
        let config = Config {
            content: session.content,
            depth: BACKTRACE_DEPTH.get() as usize,
            target: TARGET_PID.is_set().then(|| TARGET_PID.get() as u32),
            unwalked: SKIP_OWN_STACKS
                .is_set()
                .then(|| Thread::with_current(Thread::pid)),
            target_on_exec: TARGET_ON_EXEC.is_set(),
            keep_idle: KEEP_IDLE.is_set() || session.content.idle_samples,
            arguments: ARGUMENTS.is_set(),
            ring_words: session.ring_words,
            tables: session.tables.clone(),
            copy_all_stacks: USER_UNWIND.get() == user_unwind::BOTH,
            cookies: session.with_cookies(|cookies| cookies.cache().clone()),
            stats: session.stats.clone(),
        };
        let worker = JobQueue::new(c"oprofile", session.clone(), SYNC_INTERVAL.get() as u32)?;
        let (sampler, rings) = Sampler::new(config, &events, worker)?;
        let cpus = OnlineCpus {
            sampler: sampler.clone(),
            sources: sources.clone(),
            active,
            running: KBox::pin_init(new_mutex!(KVVec::new()), GFP_KERNEL)?,
            settled: Word::new(0),
        };
        let modules = Modules {
            sampler: sampler.clone(),
            session: session.clone(),
        };

        let modules = Arc::new(modules, GFP_KERNEL)?;
        session.stats.reset();
        session.start(rings, &events);
        let started = Started(session.clone());
        let modules = ModuleHook::register(modules)?;
        let processes = ProcessHooks::register(sampler.clone())?;
        let cpus = Hotplug::register(c"oprofile:online", cpus)?;
        cpus.handler().settled.store(1);
        let mut following = KVec::new();
        for &index in &cpus.handler().active {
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

/// Passes the loading and unloading of modules on to those who cache kernel addresses.
struct Modules {
    sampler: Arc<Sampler>,
    session: Arc<Session>,
}

impl ModuleWatcher for Modules {
    fn module(&self, step: ModuleStep, name: &[u8]) {
        self.sampler.forget_modules();
        self.session.module(step, name);
    }
}

/// A CPU, and a source that is running on it.
type RunningOn = (u32, KBox<dyn Running>);

/// Runs the sources on each CPU that is online.
///
/// Without this, a counter would stop for good when its CPU goes offline, as happens in every
/// suspend, and a timer would move to another CPU.
struct OnlineCpus {
    sampler: Arc<Sampler>,
    sources: Arc<Sources>,
    /// The indices of the sources that have events in this run.
    active: KVec<usize>,
    running: Pin<KBox<Mutex<KVVec<RunningOn>>>>,
    /// Not 0 once sampling has started on the CPUs that were online at first.
    settled: Word,
}

impl PerOnlineCpu for OnlineCpus {
    fn online(&self, cpu: u32) -> Result {
        let started = self.active.iter().try_for_each(|&index| {
            let source = self.sources[index].start(cpu, &self.sampler)?;
            Ok(self.running.lock().push((cpu, source), large())?)
        });
        match started {
            // Profiling must not keep a CPU from coming online.
            Err(error) if self.settled.load() != 0 => {
                pr_notice!("not sampling on CPU {cpu}: {error:?}\n");
                Ok(())
            }
            started => started.inspect_err(|_: &Error| self.offline(cpu)),
        }
    }

    fn offline(&self, cpu: u32) {
        self.running.lock().retain(|source| source.0 != cpu);
    }
}
