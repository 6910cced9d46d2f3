// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides when to read the JITs' files, and how long a sample waits for them.
//!
//! A JIT reports its code late or through a buffer, and may reuse an address for other code. A
//! frame can be named for good only when the JIT's files have reached the time of its sample.

use super::queue::{Queue, Reason, Waiting};
use crate::Agents;
use oxprof_host::clock::{self, MILLISECOND, SECOND};
use oxprof_host::ending::{Stage, Wait};
use oxprof_jit::{JitNames, Resolver, WAKE_TIME};
use oxprof_profile::{Profile, ProgramKey};
use oxprof_stream::Record;
use std::time::Duration;

/// Each sample waits at least this long, because the record of a fork or exec that changes its
/// meaning may still be in another CPU's ring.
const MIN_WAIT: u64 = 300 * MILLISECOND;
/// No sample waits longer than this for a JIT that buffers its output.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// The time between two reads of the JITs' files.
const POLL_INTERVAL: u64 = 200 * MILLISECOND;
/// The time between two reads while a perf map is followed. A map has no times, so its lines are
/// dated by the reads that find them.
const MAP_POLL_INTERVAL: u64 = 20 * MILLISECOND;
/// The time between two sweeps for processes that exited long ago.
const SWEEP_INTERVAL: u64 = 5 * SECOND;

/// The pipeline's view of the JITs on the machine.
pub struct Jits {
    pub names: JitNames,
    agents: Agents,
    /// The longest that a sample waits, in nanoseconds.
    max_wait: u64,
    /// When the files were last read.
    polled: u64,
    /// When the last sweep was made.
    swept: u64,
}

impl Jits {
    /// Takes over `agents`, whose files then last until [`Self::finish`].
    pub fn new(agents: Agents, max_wait: Option<Duration>) -> Self {
        let mut names = JitNames::default();
        names.resolver.agent_directory = agents.directory();
        Self {
            names,
            agents,
            max_wait: max_wait.unwrap_or(MAX_WAIT).as_nanos() as u64,
            polled: 0,
            swept: 0,
        }
    }

    /// Notes a fork, exec or exit. A child inherits its parent's code, and an exec ends it.
    #[inline]
    pub fn observe(&mut self, record: &Record<'_>) {
        let resolver = &mut self.names.resolver;
        match *record {
            Record::Fork {
                time,
                child,
                parent,
            } => resolver.fork(time, child, parent),
            Record::Exec { time, program, .. } => resolver.exec(time, program),
            Record::Exit { time, process } => resolver.exit(time, process),
            _ => {}
        }
    }

    /// The nanoseconds between two calls of [`Self::poll`]. `None` while no process has a JIT.
    pub fn poll_interval(&self, queue: &Queue) -> Option<u64> {
        let resolver = &self.names.resolver;
        if resolver.follows_map() {
            return Some(MAP_POLL_INTERVAL);
        }
        (resolver.is_active() || queue.programs().next().is_some()).then_some(POLL_INTERVAL)
    }

    /// Reads what is new in the JITs' files, unless that has been done only just now.
    pub fn poll(&mut self, queue: &Queue, profile: &mut Profile) {
        let now = clock::now();
        if now >= self.swept + SWEEP_INTERVAL {
            self.swept = now;
            let waiting = queue.programs().map(|program| program.process).collect();
            self.names.forget_exited(profile, &waiting);
            self.agents.forget_exited(&self.names.resolver);
        }
        // Samples that are about to be forced out of the queue should get the latest names.
        let is_urgent = queue.is_over_limit();
        let is_due = |interval| is_urgent || now >= self.polled + interval / 2;
        if self.poll_interval(queue).is_some_and(is_due) {
            self.polled = now;
            self.names.resolver.poll();
            self.agents.poll(&mut self.names.resolver, profile);
        }
    }

    /// Reads the JITs' files to their ends. If a JIT that still runs may yet report the code of the
    /// newest samples in `queue`, this waits for up to a tenth of a second and reads again.
    /// With `is_end`, files that hang are given up for good.
    pub fn catch_up(&mut self, queue: &Queue, is_end: bool) {
        let resolver = &mut self.names.resolver;
        let snapshot = Wait::new(Stage::Snapshot);
        let read = |resolver: &mut Resolver| {
            if is_end {
                resolver.poll_to_end();
            } else {
                resolver.catch_up(&snapshot);
            }
        };
        read(resolver);
        let newest = queue.programs().filter_map(|program| {
            let samples = queue.waiting_for(Reason::Jit(program));
            let time = samples.map(|waiting| waiting.sample.time).max()?;
            resolver.may_learn(program, time).then_some(time)
        });
        let wait = (newest.max()).and_then(|time| (time + WAKE_TIME).checked_sub(clock::now()));
        if let Some(wait) = wait {
            std::thread::sleep(Duration::from_nanos(wait.min(WAKE_TIME)));
            read(resolver);
        }
    }

    /// Whether a sample of `program` had waited long enough when the files were last read: either
    /// they have reached the sample's time, or there is no point in waiting for them any more.
    pub fn is_due(&self, program: ProgramKey, waiting: &Waiting) -> bool {
        let waited = self.polled.saturating_sub(waiting.since);
        waited >= self.max_wait
            || (waited >= MIN_WAIT && !self.names.resolver.may_learn(program, waiting.sample.time))
    }

    /// Gives each unnamed frame a last try, stops the agents, and adds the warnings to `profile`.
    pub fn finish(self, profile: &mut Profile) {
        self.names.finish(profile);
        for warning in self.agents.finish() {
            profile.warn(warning);
        }
    }
}
