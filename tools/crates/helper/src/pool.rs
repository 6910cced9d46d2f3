// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps helpers between requests, because a fork costs more than most requests do.

use crate::{Job, Link, User, lock};
use std::io;
use std::sync::Mutex;

/// How many idle helpers a pool keeps.
const MAX_IDLE: usize = 8;

/// The idle helpers of a job in which no request depends on an earlier one.
pub struct Pool {
    job: &'static Job,
    /// The helper that was used last is at the end.
    idle: Mutex<Vec<(User, Link)>>,
}

impl Pool {
    /// A pool that starts its helpers as they are needed.
    pub fn new(job: &'static Job) -> Self {
        let idle = Mutex::default();
        Self { job, idle }
    }

    /// Runs `exchange` with a helper of `user`. If that fails, the helper is abandoned.
    pub fn ask<T>(
        &self,
        user: User,
        exchange: impl FnOnce(&mut Link) -> io::Result<T>,
    ) -> io::Result<T> {
        // Only root's helpers can be another user.
        let user = Some(crate::own_user())
            .filter(|it| it.uid != 0)
            .unwrap_or(user);
        let mut idle = lock(&self.idle);
        let found = idle.iter().rposition(|helper| helper.0 == user);
        let link = found.map(|index| idle.remove(index).1);
        drop(idle);
        // The helper's user may have killed it meanwhile.
        let link = link.filter(Link::is_idle);
        let mut link = link.map_or_else(|| self.job.start(user), Ok)?;
        let reply = exchange(&mut link)?;
        let mut idle = lock(&self.idle);
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push((user, link));
        Ok(reply)
    }
}
