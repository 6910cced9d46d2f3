// SPDX-License-Identifier: GPL-2.0

//! What lives from a start of sampling to its stop.

use crate::ops::{BackEnds, Running};
use crate::sampler::Sampler;
use crate::session::Session;
use crate::sys::hooks::{ModuleHook, ModuleStep, ModuleWatcher, ProcessHooks};
use crate::sys::hotplug::{Hotplug, PerOnlineCpu};
use crate::sys::shared::{large, Word};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// Dropping it stops sampling, in the order of its fields.
pub(crate) struct Run {
    _sources: Hotplug<Sources>,
    _processes: ProcessHooks<Sampler>,
    /// Nothing writes to the rings any more, so this last pass leaves no sample or reference.
    _started: Started,
    /// Modules must wait for us until that pass has named their code. This holds the last
    /// reference to the sampler, and so to the worker.
    _modules: Pin<KBox<ModuleHook<Modules>>>,
}

impl Run {
    /// A failure late enough counts as a stop, and so ends a version 2 stream.
    pub(crate) fn start(session: &Arc<Session>, back_ends: &Arc<BackEnds>) -> Result<Self> {
        let mut events = KVec::new();
        let mut active = KVec::new();
        for (index, ops) in back_ends.iter().enumerate() {
            let earlier = events.len();
            ops.events(&mut events)?;
            if events.len() > earlier {
                active.push(index, GFP_KERNEL)?;
            }
        }
        let (sampler, feeds) = Sampler::new(session, &events)?;
        let sources = Sources {
            sampler: sampler.clone(),
            back_ends: back_ends.clone(),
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
        session.start(feeds, &events);
        let started = Started(session.clone());
        let modules = ModuleHook::register(modules)?;
        let processes = ProcessHooks::register(sampler)?;
        let sources = Hotplug::register(c"oprofile:online", sources)?;
        sources.handler().settled.store(1);
        Ok(Self {
            _sources: sources,
            _processes: processes,
            _started: started,
            _modules: modules,
        })
    }
}

struct Started(Arc<Session>);

impl Drop for Started {
    fn drop(&mut self) {
        self.0.stop();
    }
}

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

/// A source that is running, and its CPU.
type Source = (u32, KBox<dyn Running>);

/// Runs the back ends on each CPU that is online.
///
/// Left alone, a counter would die silently with its CPU, as in every suspend, and a timer would
/// move to another CPU.
struct Sources {
    sampler: Arc<Sampler>,
    back_ends: Arc<BackEnds>,
    /// The indices of those that have events.
    active: KVec<usize>,
    running: Pin<KBox<Mutex<KVVec<Source>>>>,
    /// Not 0 once sampling has started on the CPUs that were online at first.
    settled: Word,
}

impl PerOnlineCpu for Sources {
    fn online(&self, cpu: u32) -> Result {
        let started = self.active.iter().try_for_each(|&index| {
            let source = self.back_ends[index].start(cpu, &self.sampler)?;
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
