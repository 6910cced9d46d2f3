// SPDX-License-Identifier: MIT OR Apache-2.0

//! Charges each wait to the thread and the stack that ended it.
//!
//! A wait and its wake-up are separate samples, which may come in either order. Both are known by the ID
//! of the waiting thread and by the time at which the wait began.

use crate::IndexSet;
use crate::tally::{Context, Sum};
use oxprof_profile::{ArchRecord, Profile, Sample, StackEnd, StackId, ThreadId};
use rustc_hash::FxHashMap;

/// A thread's ID and a time. The time is in microseconds, which is all that a recording keeps of it.
type WaitKey = (u32, u64);

/// The waits and the wake-ups of a profile.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wakers {
    waits: Vec<(WaitKey, Sum)>,
    wakeups: FxHashMap<WaitKey, (ThreadId, StackId, StackEnd)>,
}

impl Wakers {
    /// Keeps `sum`, which is all or part of the wait that `sample` stands for.
    pub fn add_wait(&mut self, profile: &Profile, sample: &Sample<'_>, sum: Sum) {
        let key = (profile.threads[sample.thread].tid, sample.time / 1000);
        self.waits.push((key, sum));
    }

    /// Keeps `sample`, which is a wake-up with this `record`.
    pub fn add_wakeup(&mut self, sample: &Sample<'_>, record: ArchRecord<'_>) {
        if let &[tid, begin, ..] = record.words {
            let waker = (sample.thread, sample.stack, sample.end);
            self.wakeups.insert((tid as u32, begin / 1000), waker);
        }
    }

    pub fn has_wakeups(&self) -> bool {
        !self.wakeups.is_empty()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.waits[..]) + 64 * self.wakeups.len()
    }

    /// Returns the waits that `passes` and whose wakers are known, each with its waker's thread and stack.
    pub fn charge(
        self,
        contexts: &mut IndexSet<Context>,
        passes: impl Fn(Context, StackId) -> bool,
    ) -> Vec<Sum> {
        let charge = |(key, sum): (WaitKey, Sum)| {
            let wait = Some(contexts[sum.context as usize]).filter(|&it| passes(it, sum.stack))?;
            let &(thread, stack, end) = self.wakeups.get(&key)?;
            let waker = Context {
                thread,
                end,
                ..wait
            };
            Some(Sum {
                context: contexts.insert_full(waker).0 as u32,
                stack,
                ..sum
            })
        };
        self.waits.into_iter().filter_map(charge).collect()
    }
}
