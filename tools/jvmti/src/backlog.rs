// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out how long before its callback an event may have happened.
//!
//! HotSpot reports compiled code some time after the code has begun to run. To name the samples in
//! between, the reader needs the earliest time at which the code can have been there.
//!
//! HotSpot queues events for a service thread, which sleeps while the queue is empty. If that
//! thread has slept since its last callback, the queue was empty then. The event therefore happened
//! after that callback, and at most [`format::WAKE_TIME`] ago. If the thread has not slept, it is
//! working off a backlog, and the bound of the previous event still holds. A sleep counts as a
//! voluntary context switch and a preemption does not, which tells the two apart.

use crate::{format, now};
use std::cell::Cell;
use std::mem::MaybeUninit;

/// When this thread's last callback ended, its count of [`sleeps`] by then, and that event's bound.
#[derive(Clone, Copy)]
struct Previous {
    ended: u64,
    sleeps: Option<i64>,
    earliest: u64,
}

thread_local! {
    static PREVIOUS: Cell<Previous> = const {
        Cell::new(Previous { ended: 0, sleeps: None, earliest: 0 })
    };
}

/// How many voluntary context switches the calling thread has made.
fn sleeps() -> Option<i64> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: `usage` has room for the result, and is read only if the call succeeded and so filled
    // it in.
    unsafe {
        let succeeded = libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0;
        succeeded.then(|| usage.assume_init().ru_nvcsw)
    }
}

/// The times of one event. A callback makes this first and drops it last, which records when the
/// callback ended.
pub struct Timing {
    /// When the callback began.
    pub reported: u64,
    /// The event had not happened before this time.
    pub earliest: u64,
}

impl Timing {
    pub fn begin() -> Self {
        let (reported, previous) = (now(), PREVIOUS.get());
        let earliest = match sleeps() {
            Some(sleeps) if previous.sleeps == Some(sleeps) => previous.earliest,
            _ => previous
                .ended
                .max(reported.saturating_sub(format::WAKE_TIME)),
        };
        Self { reported, earliest }
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        PREVIOUS.set(Previous {
            ended: now(),
            sleeps: sleeps(),
            earliest: self.earliest,
        });
    }
}
