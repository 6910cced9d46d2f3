// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives processes the paths of their cgroups. A task record has only an ID, whose path may come later.

use oxprof_profile::{BString, ProcessId, Profile, Sweep};
use rustc_hash::FxHashMap;

/// The most paths that are remembered. A path that has been forgotten is asked for again.
const MAX_PATHS: usize = 1 << 14;

#[derive(Default)]
pub struct Cgroups {
    paths: FxHashMap<u64, BString>,
    /// The rows that wait for the path of each cgroup.
    waiting: FxHashMap<u64, Vec<ProcessId>>,
    /// Whether a cgroup has been added to `waiting` since the owner last asked.
    pub has_new: bool,
}

impl Cgroups {
    /// Notes that the new `row` is in the cgroup `id`, which is 0 if it is not known.
    pub fn enter(&mut self, profile: &mut Profile, row: ProcessId, id: u64) {
        if let Some(path) = self.paths.get(&id) {
            profile.processes[row].cgroup.clone_from(path);
        } else if id != 0 {
            self.has_new |= !self.waiting.contains_key(&id);
            self.waiting.entry(id).or_default().push(row);
        }
    }

    pub fn name(&mut self, profile: &mut Profile, id: u64, path: &[u8]) {
        for row in self.waiting.remove(&id).unwrap_or_default() {
            profile.processes[row].cgroup = path.into();
        }
        self.has_new &= !self.waiting.is_empty();
        if self.paths.len() == MAX_PATHS {
            self.paths.clear();
        }
        self.paths.insert(id, path.into());
    }

    pub fn renumber(&mut self, sweep: &Sweep) {
        self.waiting.retain(|_, rows| {
            rows.retain_mut(|row| sweep.processes.update(row));
            !rows.is_empty()
        });
    }
}
