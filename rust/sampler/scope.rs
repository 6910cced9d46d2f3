// SPDX-License-Identifier: GPL-2.0

//! Says whose samples a run takes, beyond the families of processes that the process filter follows.

use crate::abi::{limit, scope};
use crate::sys::task::{self, Task};
use kernel::prelude::*;

/// The tasks that user space has asked for. A task must fit every list that is not empty.
#[derive(Default)]
pub(crate) struct Scope {
    /// These processes, with their descendants unless there are `threads`.
    pub(crate) processes: KVec<u32>,
    /// In rising order.
    threads: KVec<u32>,
    /// Real user IDs.
    users: KVec<u32>,
    /// These cgroups of the unified hierarchy, and those below them.
    cgroups: KVec<u64>,
}

impl Scope {
    /// Adds `value` to the list that `kind` selects, which is one of [`scope`].
    pub(crate) fn add(&mut self, kind: u64, value: u64) -> Result {
        if self.processes.len() + self.users.len() + self.cgroups.len() >= limit::MAX_SCOPE {
            return Err(E2BIG);
        }
        match kind {
            scope::PROCESS => self.processes.push(task::find(value)?.0, GFP_KERNEL)?,
            scope::THREAD => {
                let (pid, tid) = task::find(value)?;
                self.threads.reserve(1, GFP_KERNEL)?;
                self.processes.push(pid, GFP_KERNEL)?;
                let place = self.threads.partition_point(|&other| other < tid);
                self.threads.insert_within_capacity(place, tid)?;
            }
            scope::USER => self.users.push(value.try_into()?, GFP_KERNEL)?,
            scope::CGROUP if cfg!(CONFIG_CGROUPS) => self.cgroups.push(value, GFP_KERNEL)?,
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::default();
        copy.processes
            .extend_from_slice(&self.processes, GFP_KERNEL)?;
        copy.threads.extend_from_slice(&self.threads, GFP_KERNEL)?;
        copy.users.extend_from_slice(&self.users, GFP_KERNEL)?;
        copy.cgroups.extend_from_slice(&self.cgroups, GFP_KERNEL)?;
        Ok(copy)
    }

    /// Whether the children of the processes are sampled too.
    pub(super) fn has_descendants(&self) -> bool {
        self.threads.is_empty()
    }

    /// Whether [`Self::has_thread`] can be false.
    pub(super) fn is_narrow(&self) -> bool {
        self.threads.len() + self.users.len() + self.cgroups.len() > 0
    }

    /// Whether `task` has one of the users, and is in one of the cgroups.
    pub(super) fn has_owner(&self, task: Task<'_>) -> bool {
        (self.users.is_empty() || self.users.contains(&task.real_user()))
            && (self.cgroups.is_empty() || task.cgroups().any(|id| self.cgroups.contains(&id)))
    }

    /// Whether `task` is wanted, given that its process is.
    pub(super) fn has_thread(&self, task: Task<'_>) -> bool {
        (self.threads.is_empty() || self.threads.binary_search(&task.tid()).is_ok())
            && self.has_owner(task)
    }
}
