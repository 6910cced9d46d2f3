// SPDX-License-Identifier: GPL-2.0

//! The driver's states: idle, then set up while a stream is open, then running while enabled.
//!
//! # Lock order
//!
//! 1. [`Driver::state`]
//! 2. the CPU hotplug lock, or the module notifier's lock
//! 3. the list of running sources, or the session's lock
//! 4. the reader's `mmap_lock`, as a read copies out
//!
//! The worker takes only the session's lock, and interrupts take none.

use crate::ops::BackEnds;
use crate::run::Run;
use crate::session::Session;
use crate::settings::{Setting, TARGET_PID};
use crate::stats::Stats;
use crate::sync::Format;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

#[pin_data]
pub(crate) struct Driver {
    pub(crate) back_ends: Arc<BackEnds>,
    pub(crate) stats: Arc<Stats>,
    #[pin]
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<Arc<Session>>,
    /// Only with a session.
    run: Option<Run>,
}

/// An open stream. All activity belongs to it, and ends when it is dropped.
pub(crate) struct Open {
    driver: Arc<Driver>,
    pub(crate) session: Arc<Session>,
}

impl Driver {
    pub(crate) fn new(back_ends: BackEnds) -> Result<Arc<Self>> {
        let back_ends = Arc::new(back_ends, GFP_KERNEL)?;
        let stats = Arc::new(Stats::new()?, GFP_KERNEL)?;
        let init = pin_init!(Self { back_ends, stats, state <- new_mutex!(State::default()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn open(this: &Arc<Self>, format: Format) -> Result<Open> {
        let mut state = this.state.lock();
        if state.session.is_some() {
            return Err(EBUSY);
        }
        let session = Session::new(format, &this.stats, &this.back_ends)?;
        for (index, ops) in this.back_ends.iter().enumerate() {
            ops.setup().inspect_err(|_| this.shut_down(index))?;
        }
        this.stats.reset_cpus();
        state.session = Some(session.clone());
        Ok(Open {
            driver: this.clone(),
            session,
        })
    }

    /// Shuts down the first `count` back ends.
    fn shut_down(&self, count: usize) {
        self.back_ends
            .iter()
            .take(count)
            .rev()
            .for_each(|ops| ops.shutdown());
    }

    pub(crate) fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.state.lock().run.is_some()
    }

    pub(crate) fn start(&self) -> Result {
        let state = &mut *self.state.lock();
        let session = state
            .session
            .as_ref()
            .filter(|session| session.can_start())
            .ok_or(EINVAL)?;
        if state.run.is_none() {
            state.run = Some(Run::start(session, &self.back_ends)?);
        }
        Ok(())
    }

    pub(crate) fn stop(&self) {
        self.state.lock().run = None;
    }

    pub(crate) fn set(&self, setting: &Setting, value: u64) -> Result {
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
        self.driver.shut_down(self.driver.back_ends.len());
        state.session = None;
        TARGET_PID.reset();
    }
}
