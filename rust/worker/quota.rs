// SPDX-License-Identifier: GPL-2.0

//! Limits how fast a process and a user can use up cookies.
//!
//! Each new version of a mapped file takes a cookie, and a program can make a new version with one
//! system call. Without a limit it could use up the numbers, which are never reused, fill the table of
//! live cookies, and push other programs' files out of the cookie cache.

use crate::abi::Task;
use crate::sys::shared::large;
use kernel::prelude::*;

const SECOND: u64 = 1_000_000_000;
/// How many buckets there are of each kind. A process takes over the bucket of another, and users
/// share theirs.
const BUCKETS: usize = 1024;

/// A process gets `burst` cookies at once, and `per_second` more each second. So does a user.
struct Rate {
    burst: u64,
    per_second: u64,
}

const PROCESS: Rate = Rate {
    burst: 4096,
    per_second: 10,
};
const USER: Rate = Rate {
    burst: 32_768,
    per_second: 200,
};

impl Rate {
    /// Takes a cookie from a token bucket that will be full again at the time `full`. Returns the new
    /// value of that time, or `None` if the bucket is empty.
    fn take(&self, full: u64, now: u64) -> Option<u64> {
        let step = SECOND / self.per_second;
        let full = full.max(now) + step;
        (full - now <= self.burst * step).then_some(full)
    }
}

#[derive(Clone, Copy, Default)]
struct ProcessBucket {
    /// The ID and the start time of the process.
    process: (u32, u64),
    full: u64,
    was_refused: bool,
}

/// Why a process gets no cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    /// The process has not been refused before, so the reader should be told.
    pub(crate) is_first: bool,
}

pub(crate) struct Quota {
    processes: KVVec<ProcessBucket>,
    users: KVVec<u64>,
}

impl Quota {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            processes: KVVec::from_elem(ProcessBucket::default(), BUCKETS, large())?,
            users: KVVec::from_elem(0, BUCKETS, large())?,
        })
    }

    /// Charges a new cookie to the process and the user of `task`.
    pub(crate) fn take(&mut self, task: &Task, now: u64) -> Result<(), Refusal> {
        let (bucket, user) = self.buckets(task);
        let Some(full) = PROCESS.take(bucket.full, now).zip(USER.take(*user, now)) else {
            let is_first = !core::mem::replace(&mut bucket.was_refused, true);
            return Err(Refusal { is_first });
        };
        (bucket.full, *user) = full;
        Ok(())
    }

    /// Undoes the latest [`Self::take`], whose cookie could not be made.
    pub(crate) fn refund(&mut self, task: &Task) {
        let (bucket, user) = self.buckets(task);
        bucket.full = bucket.full.saturating_sub(SECOND / PROCESS.per_second);
        *user = user.saturating_sub(SECOND / USER.per_second);
    }

    fn buckets(&mut self, task: &Task) -> (&mut ProcessBucket, &mut u64) {
        let bucket = &mut self.processes[task.pid as usize % BUCKETS];
        let process = (task.pid, task.start_time);
        if bucket.process != process {
            *bucket = ProcessBucket {
                process,
                ..ProcessBucket::default()
            };
        }
        // Root has the first bucket to itself.
        let user = (task.user.uid as usize).checked_sub(1);
        let user = user.map_or(0, |user| 1 + user % (BUCKETS - 1));
        (bucket, &mut self.users[user])
    }
}
