// SPDX-License-Identifier: MIT OR Apache-2.0

//! Bounds how late an event is.
//!
//! HotSpot queues events for a thread that sleeps while the queue is empty. So an event happened
//! after the last callback before that thread's last sleep, and hardly before it was woken. A
//! thread that is only preempted makes no voluntary context switch, which tells the two apart.

use crate::{format, now};
use std::cell::Cell;
use std::mem::MaybeUninit;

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

fn sleeps() -> Option<i64> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: The call fills in the whole structure if it succeeds.
    unsafe {
        let succeeded = libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0;
        succeeded.then(|| usage.assume_init().ru_nvcsw)
    }
}

/// The times of one event. It lives as long as the callback.
pub struct Timing {
    /// When the callback began.
    pub reported: u64,
    /// What it reports had not happened before this.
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
