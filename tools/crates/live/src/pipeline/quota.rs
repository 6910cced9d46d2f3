// SPDX-License-Identifier: MIT OR Apache-2.0

//! Bounds the locations that a process can add to the profile.
//!
//! In a recording every location stays in memory to the end, and a program that makes up its stacks can
//! have a hundred new ones in each sample. Past its bound such a process is still counted, but its
//! user frames are replaced by one unknown frame.

use oxprof_abi::{Frame, RuntimeAddress, StackEnd, Task};
use oxprof_profile::{ProcessKey, Profile, ProgramKey};
use oxprof_stream::{RawSample, until_nul};
use rustc_hash::FxHashMap;

/// The most locations for one process. A large JVM has a tenth as many after an hour.
const PER_PROCESS: usize = 2 << 20;
/// The most for all the processes of one user. A location takes about 100 bytes.
const PER_USER: usize = 8 << 20;
/// The most for the whole run.
const PER_RUN: usize = 16 << 20;

const UNKNOWN: &[u64] = &[Frame::Unknown(RuntimeAddress(0)).word()];

/// Charges each new location to the task whose sample was being worked on.
#[derive(Default)]
pub struct Quota {
    /// The task of the samples that are being fed.
    task: Task,
    /// Whether that task has no locations left.
    pub is_spent: bool,
    /// How many of the profile's locations have been charged.
    charged: usize,
    by_process: FxHashMap<ProcessKey, usize>,
    by_user: FxHashMap<u32, usize>,
}

impl Quota {
    /// Charges the locations that are new since the last call to `task`.
    #[inline]
    pub fn charge(&mut self, profile: &mut Profile, task: &Task) {
        if profile.locations.len() != self.charged {
            self.charge_new(profile, task);
        }
    }

    fn charge_new(&mut self, profile: &mut Profile, task: &Task) {
        let new = profile.locations.len().saturating_sub(self.charged);
        self.charged = profile.locations.len();
        let process = ProgramKey::of(task).process;
        *self.by_process.entry(process).or_default() += new;
        *self.by_user.entry(task.user.uid).or_default() += new;
        self.check(profile);
    }

    /// The samples that follow belong to `task`, or still to the same task if that is `None`.
    #[inline]
    pub fn switch(&mut self, profile: &mut Profile, task: Option<&Task>) {
        self.charge(profile, &self.task.clone());
        if let Some(task) = task {
            self.task = *task;
            self.check(profile);
        }
    }

    fn check(&mut self, profile: &mut Profile) {
        let task = &self.task;
        self.is_spent = self.charged > PER_PROCESS
            && (self.charged > PER_RUN
                || self.by_user.get(&task.user.uid) > Some(&PER_USER)
                || self.by_process.get(&ProgramKey::of(task).process) > Some(&PER_PROCESS));
        if self.is_spent {
            profile.warn(format!(
                "the later frames of {} are unknown, because it or its user has been sampled at \
                 millions of addresses; record for less long",
                until_nul(&task.process_name)
            ));
        }
    }

    /// After a sweep, lowers every charge by the share of the locations that has gone.
    pub fn refund(&mut self, profile: &mut Profile) {
        let before = std::mem::replace(&mut self.charged, profile.locations.len()).max(1);
        for charge in self
            .by_process
            .values_mut()
            .chain(self.by_user.values_mut())
        {
            *charge = *charge * self.charged.min(before) / before;
        }
        self.by_process.retain(|_, charge| *charge > 0);
        self.by_user.retain(|_, charge| *charge > 0);
        self.check(profile);
    }

    /// Forgets a process that has exited.
    pub fn forget(&mut self, process: &ProcessKey) {
        self.by_process.remove(process);
    }

    /// Takes the user frames from a sample of a task that has no locations left.
    pub fn withhold(sample: &mut RawSample<'_>) {
        if !sample.user.is_empty() {
            (sample.user, sample.attachments) = (UNKNOWN, &[]);
            if sample.end != StackEnd::NotWalked as u8 {
                sample.end = StackEnd::UnknownMapping as u8;
            }
        }
    }
}
