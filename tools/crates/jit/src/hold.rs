// SPDX-License-Identifier: MIT OR Apache-2.0

//! Holds samples back until their JIT has had its say.

use crate::clock::{self, MILLISECOND, SECOND};
use crate::java::Agents;
use crate::locations::{Locations, Namer};
use crate::resolver::{Image, Resolver};
use anyhow::Result;
use oxprof_abi::Task;
use oxprof_profile::Profile;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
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
/// an anonymous frame, and calls [`Self::release`] often and [`Self::finish`] once.
pub struct Jit<T> {
    /// Knows the code of each process.
    pub resolver: Resolver,
    agents: Agents,
    locations: Locations,
    held: BTreeMap<Image, VecDeque<Held<T>>>,
    held_bytes: usize,
    patience: u64,
    polled: u64,
    swept: u64,
}

impl<T> Jit<T> {
    /// Takes over `agents`, whose files last until the end.
    pub fn new(agents: Agents) -> Self {
        let mut resolver = Resolver::default();
        resolver.agent_directory = agents.directory();
        Self {
            resolver,
            agents,
            locations: Locations::default(),
            held: BTreeMap::new(),
            held_bytes: 0,
            patience: PATIENCE,
            polled: 0,
            swept: 0,
        }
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

    /// How soon [`Self::release`] should be called again. `None` while no process has a JIT.
    pub fn pause(&self) -> Option<Duration> {
        self.pause_nanoseconds().map(Duration::from_nanos)
    }

    fn pause_nanoseconds(&self) -> Option<u64> {
        match self.resolver.activity() {
            (_, true) => Some(MAP_PAUSE),
            (is_active, _) => (is_active || !self.held.is_empty()).then_some(PAUSE),
        }
    }

    /// Reads on in the JITs' files, and gives `emit` each sample whose wait is over. Those of one
    /// program come in the order in which they were held.
    pub fn release(
        &mut self,
        profile: &mut Profile,
        emit: impl FnMut(&mut Profile, &mut Namer<'_>, T) -> Result<()>,
    ) -> Result<()> {
        let now = clock::now();
        let is_due = |pause| now >= self.polled + pause / 2 || self.held_bytes > MAX_HELD_BYTES;
        if self.pause_nanoseconds().is_some_and(is_due) {
            self.polled = now;
            self.resolver.poll();
            self.agents.tend(&mut self.resolver);
            self.emit(profile, Some(now), emit)?;
        }
        if now >= self.swept + SWEEP_PAUSE {
            self.swept = now;
            let held: BTreeSet<_> = self.held.keys().map(|image| image.process).collect();
            let done = |process| self.resolver.is_history(process, now) && !held.contains(&process);
            self.locations.close(&self.resolver, profile, done);
            self.resolver.forget(now, held.into_iter());
        }
        Ok(())
    }

    /// Gives `emit` all that is still held, gives each unnamed location a last try, adds warnings
    /// to `profile`, and stops the agents.
    pub fn finish(
        &mut self,
        profile: &mut Profile,
        emit: impl FnMut(&mut Profile, &mut Namer<'_>, T) -> Result<()>,
    ) -> Result<()> {
        self.resolver.poll_to_end();
        self.emit(profile, None, emit)?;
        self.locations.close(&self.resolver, profile, |_| true);
        self.locations.complain(profile);
        for warning in std::mem::take(&mut self.agents).finish() {
            profile.warn(warning);
        }
        Ok(())
    }

    /// Emits what is ready at `now`, or everything.
    fn emit(
        &mut self,
        profile: &mut Profile,
        now: Option<u64>,
        mut emit: impl FnMut(&mut Profile, &mut Namer<'_>, T) -> Result<()>,
    ) -> Result<()> {
        // When memory is short, the oldest half goes, whichever program it belongs to.
        let mut patience = self.patience;
        if let (Some(now), true) = (now, self.held_bytes > MAX_HELD_BYTES) {
            let ages = self
                .held
                .values()
                .filter_map(|queue| Some(now - queue.front()?.since));
            patience = patience.min(ages.max().unwrap_or(0) / 2);
        }
        for (&image, queue) in &mut self.held {
            while let Some(held) = queue.pop_front() {
                let must_wait = |now: u64| {
                    let age = now - held.since;
                    age < patience && (age < GRACE || self.resolver.may_learn(image, held.time))
                };
                if now.is_some_and(must_wait) {
                    queue.push_front(held);
                    break;
                }
                self.held_bytes -= held.bytes;
                let (name, time) = (held.process_name, held.time);
                let mut namer = self.locations.namer(&self.resolver, image, name, time);
                emit(profile, &mut namer, held.sample)?;
            }
        }
        self.held.retain(|_, queue| !queue.is_empty());
        Ok(())
    }
}
