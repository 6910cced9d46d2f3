// SPDX-License-Identifier: MIT OR Apache-2.0

//! Limits the waits at the end of a run, so that it ends within two seconds of being asked to.
//!
//! A run that ends by itself can afford to wait for a slow file system, because waiting gains
//! names. Once the user has asked for the end, by a signal or a time limit, each stage must be over
//! by its own moment in those two seconds. The request is global, as signals are.

use crate::signals::{self, Signal};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How often a wait checks whether the end has been asked for.
const SLICE: Duration = Duration::from_millis(20);

/// When the end was asked for, or will be.
static ASKED: Mutex<Option<Instant>> = Mutex::new(None);

/// Asks for the run to end at `time`, unless an earlier end has been asked for.
pub fn ask_at(time: Instant) {
    let mut asked = ASKED.lock().unwrap_or_else(PoisonError::into_inner);
    *asked = Some(asked.map_or(time, |earlier| earlier.min(time)));
}

/// How long ago the end was asked for. A blocked signal that has not been read yet counts too.
pub fn since_asked() -> Option<Duration> {
    if signals::is_pending(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]) {
        ask_at(Instant::now());
    }
    let asked = *ASKED.lock().unwrap_or_else(PoisonError::into_inner);
    Instant::now().checked_duration_since(asked?)
}

/// What is waited for. The stages come in this order.
#[derive(Clone, Copy, Debug)]
pub enum Stage {
    /// A JVM that is being attached to before the run begins.
    Attach,
    /// Postponed files and the latest records of JITs, for a snapshot in the middle of the run.
    Snapshot,
    /// The sampled files that are still being read.
    Files,
    /// The last records in the files of JITs.
    Jits,
    /// What no name depends on: command lines, and copies for the cache.
    Extras,
    /// The removal of the Java agents' files.
    Agents,
    /// The exit of the command.
    Command,
}

impl Stage {
    /// How long the stage may take in any case, and how long after a request it must be over, in
    /// milliseconds.
    fn limits(self) -> [u64; 2] {
        match self {
            Self::Attach => [90_000, 0],
            Self::Snapshot => [500, 0],
            Self::Files => [10_000, 800],
            Self::Jits => [10_000, 1200],
            Self::Extras => [2000, 1400],
            Self::Agents => [2000, 1500],
            Self::Command => [5000, 1800],
        }
    }
}

/// The wait of one [`Stage`].
pub struct Wait {
    stage: Stage,
    began: Instant,
}

impl Wait {
    /// Begins to wait.
    pub fn new(stage: Stage) -> Self {
        let began = Instant::now();
        Self { stage, began }
    }

    /// How long to sleep before asking again, or `None` if the wait is over.
    pub fn slice(&self) -> Option<Duration> {
        let [in_any_case, after_request] = self.stage.limits().map(Duration::from_millis);
        let left = in_any_case.checked_sub(self.began.elapsed())?;
        let hurried = since_asked().map_or(Some(left), |it| after_request.checked_sub(it))?;
        Some(left.min(hurried).min(SLICE))
    }

    /// The next message of `channel`, if it comes before the wait is over.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Option<T> {
        loop {
            match channel.recv_timeout(self.slice()?) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
    }
}
