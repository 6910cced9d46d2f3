// SPDX-License-Identifier: MIT OR Apache-2.0

//! Whose samples are taken.

use anyhow::Result;
use oxprof_host::cgroup::Cgroup;
use oxprof_host::process::{self, ProcDir};
use std::os::fd::OwnedFd;

/// The tasks that a producer samples.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// Every task.
    Machine,
    /// Running processes, and the processes that they start from now on.
    Processes(Vec<u32>),
    /// A process that is about to exec a command, from that exec on, and its descendants.
    Command(u32),
    /// These threads alone.
    Threads(Vec<u32>),
    /// The processes that have this real user ID.
    User(u32),
    /// The processes that are in or below these cgroups, none of which holds another.
    Cgroups(Vec<Cgroup>),
}

impl Target {
    /// The processes that have these threads.
    pub fn processes(ids: &[u32]) -> Result<Self> {
        let pids = ids.iter().map(|&id| process::of_thread(id));
        Ok(Self::Processes(distinct(pids.collect::<Result<_>>()?)))
    }

    /// These threads. Fails if one of them does not exist.
    pub fn threads(ids: &[u32]) -> Result<Self> {
        Self::processes(ids).map(|_| Self::Threads(distinct(ids.to_vec())))
    }

    /// These cgroups, which may hold each other.
    pub fn cgroups(mut cgroups: Vec<Cgroup>) -> Self {
        cgroups.sort_by(|a, b| a.path.cmp(&b.path));
        cgroups.dedup_by(|inner, outer| outer.holds(inner));
        Self::Cgroups(cgroups)
    }

    /// The processes that are named, or whose threads are.
    pub fn named_processes(&self) -> Vec<u32> {
        match self {
            Self::Processes(pids) => pids.clone(),
            Self::Threads(tids) => {
                distinct(tids.iter().flat_map(|&it| process::of_thread(it)).collect())
            }
            _ => Vec::new(),
        }
    }

    /// The processes with sampled threads that are running already.
    pub(crate) fn running_processes(&self) -> Vec<u32> {
        let real_user = |pid| Some(*ProcDir::open(pid).ok()?.status()?.uids.first()?);
        match self {
            Self::Machine => process::all(),
            Self::User(uid) => {
                let is_wanted =
                    |&pid: &u32| real_user(pid) == Some(*uid) && pid != std::process::id();
                process::all().into_iter().filter(is_wanted).collect()
            }
            Self::Cgroups(cgroups) => cgroups.iter().flat_map(Cgroup::processes).collect(),
            _ => self.named_processes(),
        }
    }

    /// The sampled threads that exist now, each with its process.
    pub(crate) fn running_threads(&self) -> Vec<(u32, u32)> {
        let (pids, named) = match self {
            &Self::Command(pid) => (vec![pid], None),
            Self::Threads(tids) => (self.named_processes(), Some(tids)),
            _ => (self.running_processes(), None),
        };
        let of = |pid| process::threads(pid).into_iter().map(move |tid| (pid, tid));
        let threads = pids.into_iter().flat_map(of);
        (threads.filter(|it| named.is_none_or(|tids| tids.contains(&it.1)))).collect()
    }

    /// A descriptor for each process or thread that is named, which becomes readable when that has ended.
    pub(crate) fn watch_exits(&self) -> Result<Vec<OwnedFd>> {
        match self {
            Self::Processes(pids) => pids.iter().map(|&it| process::watch_exit(it)).collect(),
            Self::Threads(tids) => tids.iter().map(|&it| process::watch_thread(it)).collect(),
            _ => Ok(Vec::new()),
        }
    }
}

fn distinct(mut ids: Vec<u32>) -> Vec<u32> {
    ids.sort_unstable();
    ids.dedup();
    ids
}
