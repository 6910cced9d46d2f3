// SPDX-License-Identifier: GPL-2.0

//! The driver's state machine: it is idle, then set up while a stream is open, and then running
//! while `enable` is 1.
//!
//! # Lock order
//!
//! 1. [`Driver::state`]
//! 2. the lock of a notifier chain, that of the survey of CPUs, or those of the probes
//! 3. the CPU hotplug lock
//! 4. the list of running sources
//! 5. the session's lock
//! 6. the reader's `mmap_lock`, as a read copies out; the lock of the held files; or that of an
//!    fsnotify group
//!
//! The worker takes only the session's lock, and an interrupt takes none of these.

use super::run::Run;
use super::session::Session;
use super::settings::{SKIP_OWN_STACKS, START_DELAY, TARGET_ON_EXEC, TARGET_PID};
use crate::abi::ioctl;
use crate::channel::stats::Stats;
use crate::sampler::Scope;
use crate::sources::{Setting, Sources};
use crate::sys::cpus::CpuSet;
use crate::sys::work::Disposer;
use crate::worker::NewEncoder;
use kernel::new_poll_condvar;
use kernel::prelude::*;
use kernel::sync::poll::PollCondVar;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The module's one instance of the driver.
///
/// Every control file holds a reference to it. Its lock makes opening, starting, stopping, closing
/// and changing a setting happen one at a time. Only one stream can be open at once.
#[pin_data]
pub(crate) struct Driver {
    pub(super) sources: Arc<Sources>,
    pub(super) stats: Arc<Stats>,
    /// This outlives the sessions, so that closing a stream need not wait for it.
    disposer: Arc<Disposer>,
    /// Wakes the reader. It too outlives the sessions, as dropping it waits for a grace period.
    readable: Arc<PollCondVar>,
    #[pin]
    state: Mutex<State>,
}

struct State {
    /// The CPUs that the file `cpus` chooses.
    chosen: CpuSet,
    /// What has been added to the open stream's scope.
    scope: Scope,
    session: Option<Arc<Session>>,
    /// There is a run only while there is a session.
    run: Option<Run>,
}

/// An open stream. All activity belongs to it, and ends when it is dropped.
pub(super) struct Open {
    driver: Arc<Driver>,
    pub(super) session: Arc<Session>,
}

impl Driver {
    pub(crate) fn new(sources: Sources) -> Result<Arc<Self>> {
        let sources = Arc::new(sources, GFP_KERNEL)?;
        let stats = Arc::new(Stats::new()?, GFP_KERNEL)?;
        let disposer = Disposer::new(c"oprofile_put")?;
        let readable = Arc::pin_init(new_poll_condvar!(), GFP_KERNEL)?;
        let state = State {
            chosen: CpuSet::full()?,
            scope: Scope::default(),
            session: None,
            run: None,
        };
        let init = pin_init!(Self {
            sources,
            stats,
            disposer,
            readable,
            state <- new_mutex!(state),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Opens a stream in the format of `encoder`, and sets up every source.
    pub(super) fn open(this: &Arc<Self>, encoder: NewEncoder) -> Result<Open> {
        let mut state = this.state.lock();
        if state.session.is_some() {
            return Err(EBUSY);
        }
        let session = Session::new(
            encoder,
            &this.stats,
            &this.sources,
            &this.disposer,
            &this.readable,
            &state.chosen,
        )?;
        for (index, ops) in this.sources.iter().enumerate() {
            ops.setup().inspect_err(|_| this.shut_down(index))?;
        }
        this.stats.reset_cpus();
        state.session = Some(session.clone());
        Ok(Open {
            driver: this.clone(),
            session,
        })
    }

    /// Shuts down the first `count` sources.
    fn shut_down(&self, count: usize) {
        self.sources
            .iter()
            .take(count)
            .rev()
            .for_each(|ops| ops.shutdown());
    }

    pub(super) fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone()
    }

    pub(super) fn is_running(&self) -> bool {
        self.state.lock().run.is_some()
    }

    /// Starts a run, unless one is going on. It needs an open stream that can take a run.
    pub(super) fn start(&self) -> Result {
        let state = &mut *self.state.lock();
        let session = state
            .session
            .as_ref()
            .filter(|session| session.can_start())
            .ok_or(EINVAL)?;
        if state.run.is_none() {
            let scope = state.scope.try_clone()?;
            state.run = Some(Run::start(session, &self.sources, &state.chosen, scope)?);
        }
        Ok(())
    }

    /// Stops the run, if there is one, and delivers all of its samples.
    pub(super) fn stop(&self) {
        let mut state = self.state.lock();
        if let Some(run) = state.run.take() {
            if let Err(error) = run.collect_waits(true, false) {
                pr_notice!("the waits that have not ended are missing: {error:?}\n");
            }
        }
    }

    /// Samples the waits that are still going on, as the control file `collect_waits` describes.
    pub(super) fn collect_waits(&self, is_last: bool) -> Result {
        let state = self.state.lock();
        (state.run.iter()).try_for_each(|run| run.collect_waits(is_last, true))
    }

    /// The list of the chosen CPUs.
    pub(super) fn cpus(&self) -> Result<KVVec<u8>> {
        self.state.lock().chosen.list()
    }

    /// Chooses the CPUs, which is not allowed during a run.
    pub(super) fn choose_cpus(&self, cpus: CpuSet) -> Result {
        match &mut *self.state.lock() {
            State { run: Some(_), .. } => return Err(EBUSY),
            State { chosen, .. } => *chosen = cpus,
        }
        Ok(())
    }

    /// Adds to the tasks that are sampled, which is not allowed during a run.
    pub(super) fn add_scope(&self, kind: u64, id: u64) -> Result {
        match &mut *self.state.lock() {
            State { run: Some(_), .. } => Err(EBUSY),
            State { scope, .. } => scope.add(kind, id),
        }
    }

    /// Passes an ioctl to the source that knows it.
    pub(super) fn ask_sources(&self, request: u32, argument: UserPtr) -> Result<isize> {
        let state = self.state.lock();
        if state.run.is_some() && request == ioctl::ADD_PROBE {
            return Err(EBUSY);
        }
        let mut sources = self.sources.iter().filter(|_| state.run.is_none());
        let answer = sources.find_map(|ops| ops.ioctl(request, argument));
        answer.unwrap_or(Err(ENOTTY))
    }

    /// Changes a setting, which is not allowed during a run.
    pub(super) fn set(&self, setting: &Setting, value: u64) -> Result {
        match self.state.lock().run {
            Some(_) => Err(EBUSY),
            None => setting.set(value),
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut state = self.driver.state.lock();
        state.run = None;
        self.driver.shut_down(self.driver.sources.len());
        state.session = None;
        (0..kernel::cpu::nr_cpu_ids()).for_each(|cpu| state.chosen.insert(cpu));
        state.scope = Scope::default();
        START_DELAY.reset();
        TARGET_PID.reset();
        TARGET_ON_EXEC.reset();
        SKIP_OWN_STACKS.reset();
    }
}
