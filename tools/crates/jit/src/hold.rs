// SPDX-License-Identifier: MIT OR Apache-2.0

//! Holds samples back until their JIT has had its say.

use crate::clock::{self, MILLISECOND, SECOND};
use crate::format::WAKE_TIME;
use crate::java::Agents;
use crate::locations::{Locations, Namer};
use crate::resolver::{Image, Resolver};
use oxprof_abi::Task;
use oxprof_profile::Profile;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::thread;
use std::time::Duration;

/// Each sample waits this long, for the notice of a fork or exec that another CPU's ring holds.
const GRACE: u64 = 300 * MILLISECOND;
/// No sample waits longer for a JIT that buffers its output.
const PATIENCE: u64 = 30 * SECOND;
/// Nor does any wait while the samples that are held take this much memory.
const MAX_HELD_BYTES: usize = 64 << 20;
/// The pause between polls. It is shorter while a map is followed, since it dates the lines.
const PAUSE: u64 = 200 * MILLISECOND;
const MAP_PAUSE: u64 = 20 * MILLISECOND;
/// The pause between sweeps for processes that are long gone.
const SWEEP_PAUSE: u64 = 5 * SECOND;

struct Held<T> {
    time: u64,
    /// When it came here.
    since: u64,
    bytes: usize,
    process_name: [u8; 16],
    sample: T,
}

/// What a recorder needs to name JIT code. `T` is a sample in the recorder's own form.
///
/// The recorder tells [`Self::resolver`] of forks, execs and exits, hands over each sample that has
/// an anonymous frame, and after each [`Self::poll`] takes back those that are ready.
pub struct Jit<T> {
    /// Knows the code of each process.
    pub resolver: Resolver,
    agents: Agents,
    locations: Locations,
    held: BTreeMap<Image, VecDeque<Held<T>>>,
    held_bytes: usize,
    ready: VecDeque<(Image, Held<T>)>,
    patience: u64,
    polled: u64,
    swept: u64,
}

impl<T> Default for Jit<T> {
    fn default() -> Self {
        Self {
            resolver: Resolver::default(),
            agents: Agents::default(),
            locations: Locations::default(),
            held: BTreeMap::new(),
            held_bytes: 0,
            ready: VecDeque::new(),
            patience: PATIENCE,
            polled: 0,
            swept: 0,
        }
    }
}

impl<T> Jit<T> {
    /// Takes over `agents`, whose files then last until [`Self::finish`].
    pub fn set_agents(&mut self, agents: Agents) {
        self.resolver.agent_directory = agents.directory();
        self.agents = agents;
    }

    /// Sets the longest wait of a sample. A live view wants a few seconds.
    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience.as_nanos().min(PATIENCE.into()) as u64;
    }

    /// Keeps a sample that was taken in `task` at `time`, and that owns `bytes` of heap.
    pub fn hold(&mut self, task: &Task, time: u64, bytes: usize, sample: T) {
        self.resolver.want(task, time);
        let bytes = bytes + size_of::<Held<T>>();
        self.held_bytes += bytes;
        self.held
            .entry(Image::of(task))
            .or_default()
            .push_back(Held {
                time,
                since: clock::now(),
                bytes,
                process_name: task.process_name,
                sample,
            });
    }

    /// How soon [`Self::poll`] should be called again. `None` while no process has a JIT.
    pub fn pause(&self) -> Option<Duration> {
        self.pause_nanoseconds().map(Duration::from_nanos)
    }

    fn pause_nanoseconds(&self) -> Option<u64> {
        match self.resolver.activity() {
            (_, true) => Some(MAP_PAUSE),
            (is_active, _) => (is_active || !self.held.is_empty()).then_some(PAUSE),
        }
    }

    /// Reads on in the JITs' files, and makes ready the samples whose wait is over.
    pub fn poll(&mut self, profile: &mut Profile) {
        let now = clock::now();
        if now >= self.swept + SWEEP_PAUSE && self.ready.is_empty() {
            self.swept = now;
            let held: BTreeSet<_> = self.held.keys().map(|image| image.process).collect();
            let done = |process| self.resolver.is_history(process, now) && !held.contains(&process);
            self.locations.close(&self.resolver, profile, done);
            self.resolver.forget(now, held.into_iter());
        }
        let is_short = self.held_bytes > MAX_HELD_BYTES;
        let is_due = |pause| is_short || now >= self.polled + pause / 2;
        if !self.pause_nanoseconds().is_some_and(is_due) {
            return;
        }
        self.polled = now;
        self.resolver.poll();
        self.agents.tend(&mut self.resolver);
        let mut patience = self.patience;
        if is_short {
            // The older half goes, whichever program it belongs to.
            let fronts = self.held.values().filter_map(VecDeque::front);
            let oldest = fronts.map(|held| held.since).min().unwrap_or(now);
            patience = patience.min((now - oldest) / 2);
        }
        self.ripen(now, patience);
    }

    /// Reads the files to their ends, and makes every sample ready. For the newest samples of a
    /// JIT that still runs, it waits up to a tenth of a second.
    pub fn hurry(&mut self) {
        self.resolver.poll_to_end();
        let newest = self.held.iter().filter_map(|(&image, queue)| {
            let time = queue.iter().map(|held| held.time).max()?;
            self.resolver.may_learn(image, time).then_some(time)
        });
        let wait = (newest.max()).and_then(|time| (time + WAKE_TIME).checked_sub(clock::now()));
        if let Some(wait) = wait {
            thread::sleep(Duration::from_nanos(wait.min(WAKE_TIME)));
            self.resolver.poll_to_end();
        }
        self.ripen(clock::now(), 0);
    }

    fn ripen(&mut self, now: u64, patience: u64) {
        self.held.retain(|&image, queue| {
            let must_wait = |held: &Held<T>| {
                let age = now - held.since;
                age < patience && (age < GRACE || self.resolver.may_learn(image, held.time))
            };
            let ripe = queue.iter().position(must_wait).unwrap_or(queue.len());
            for held in queue.drain(..ripe) {
                self.held_bytes -= held.bytes;
                self.ready.push_back((image, held));
            }
            !queue.is_empty()
        });
    }

    /// Takes a sample that is ready, with what names its frames. Those of one program come in the
    /// order in which they were held.
    pub fn take(&mut self) -> Option<(T, Namer<'_>)> {
        let (image, held) = self.ready.pop_front()?;
        let namer = (self.locations).namer(&self.resolver, image, held.process_name, held.time);
        Some((held.sample, namer))
    }

    /// After [`Self::hurry`] and the last [`Self::take`]: gives each unnamed location a last try,
    /// adds warnings to `profile`, and stops the agents.
    pub fn finish(mut self, profile: &mut Profile) {
        self.locations.close(&self.resolver, profile, |_| true);
        self.locations.complain(profile);
        for warning in self.agents.finish() {
            profile.warn(warning);
        }
    }
}
