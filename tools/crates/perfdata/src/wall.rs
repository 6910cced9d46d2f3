// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes the samples of a wall clock from a file's records of task switches.
//!
//! The records say exactly when each thread ran and when it waited, and the file's samples give the
//! stacks. A wait has the stack of the sample that was taken as the thread left its CPU, if there is one.
//! The time that a thread has run goes to its next ordinary sample.

use crate::RawRecord;
use oxprof_profile::{StackEnd, StackId, ThreadId, ThreadState};
use perf_event_open_sys::bindings::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// The nanoseconds that one of the samples stands for.
pub(crate) const PERIOD: u64 = 1_000_000;

/// What has happened to the task that wrote a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// It has been given a CPU.
    In,
    /// It has left its CPU, and is now runnable or blocked.
    Out(ThreadState),
}

impl RawRecord<'_> {
    /// The switch that the record reports, if it is a `SWITCH` or a `SWITCH_CPU_WIDE`.
    pub fn switch(&self) -> Option<Switch> {
        match self.kind {
            PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE => {}
            _ => return None,
        }
        Some(if !self.has(PERF_RECORD_MISC_SWITCH_OUT) {
            Switch::In
        } else if self.has(PERF_RECORD_MISC_SWITCH_OUT_PREEMPT) {
            Switch::Out(ThreadState::Runnable)
        } else {
            Switch::Out(ThreadState::Blocked)
        })
    }
}

pub(crate) type Stack = (StackId, StackEnd);

/// Some periods that one thread has spent in one state.
pub(crate) struct Stretch {
    pub thread: ThreadId,
    pub state: ThreadState,
    /// When the last of the periods ends.
    pub end: u64,
    pub count: u64,
    pub stack: Option<Stack>,
}

struct Timeline {
    thread: ThreadId,
    /// The thread has been in `state` since this time, or has had a sample then.
    since: u64,
    state: ThreadState,
    /// The periods of running that no stretch has covered yet.
    ran: u64,
    /// The stack with which the thread is leaving its CPU, or has left it.
    leaving: Option<Stack>,
}

impl Timeline {
    /// Moves on to `time`. Returns the periods until then, if the thread has been waiting.
    fn advance(&mut self, time: u64) -> Option<Stretch> {
        let count = (time / PERIOD).saturating_sub(self.since / PERIOD);
        self.since = self.since.max(time);
        if self.state == ThreadState::Running {
            self.ran += count;
            return None;
        }
        let stack = self.leaving.take();
        self.stretch(self.state, count, stack)
    }

    fn take_running(&mut self, stack: Option<Stack>) -> Option<Stretch> {
        let count = std::mem::take(&mut self.ran);
        self.stretch(ThreadState::Running, count, stack)
    }

    fn stretch(&self, state: ThreadState, count: u64, stack: Option<Stack>) -> Option<Stretch> {
        (count > 0).then_some(Stretch {
            thread: self.thread,
            state,
            end: self.since / PERIOD * PERIOD,
            count,
            stack,
        })
    }

    fn end(mut self, time: u64) -> impl Iterator<Item = Stretch> {
        self.advance(time)
            .into_iter()
            .chain(self.take_running(None))
    }
}

/// Follows each thread from its first switch or sample on.
#[derive(Default)]
pub(crate) struct Timelines {
    all: FxHashMap<u32, Timeline>,
    /// The IDs of the threads that have exited. Their last switches come after the record of that.
    exited: FxHashSet<u32>,
}

impl Timelines {
    fn of(&mut self, tid: u32, thread: ThreadId, time: u64) -> Option<&mut Timeline> {
        if self.exited.contains(&tid) {
            return None;
        }
        let timeline = self.all.entry(tid).or_insert(Timeline {
            thread,
            since: time,
            state: ThreadState::Running,
            ran: 0,
            leaving: None,
        });
        timeline.thread = thread;
        Some(timeline)
    }

    /// Notes that the ID `tid` has passed to a new thread, or to one that has called exec.
    pub fn reuse(&mut self, tid: u32) {
        self.exited.remove(&tid);
    }

    /// Acts on a switch of the thread `tid`, whose row is `thread`. Returns the wait that it ends.
    pub fn switch(&mut self, tid: u32, thread: ThreadId, time: u64, to: Switch) -> Option<Stretch> {
        let timeline = self.of(tid, thread, time)?;
        let wait = timeline.advance(time);
        timeline.state = match to {
            Switch::In => ThreadState::Running,
            Switch::Out(state) => state,
        };
        // If a thread leaves twice, its return was lost, and with it the end of the wait.
        wait.filter(|_| to == Switch::In)
    }

    /// Acts on a sample, which `is_leaving` if it was taken as its thread left the CPU. Returns the
    /// running time that the sample stands for.
    pub fn sample(
        &mut self,
        (tid, thread): (u32, ThreadId),
        time: u64,
        stack: Stack,
        is_leaving: bool,
    ) -> Option<Stretch> {
        let timeline = self.of(tid, thread, time)?;
        if is_leaving {
            // A sample whose user frames were deferred comes after its wait is over.
            timeline.leaving = Some(stack).filter(|_| time >= timeline.since);
            return None;
        }
        if timeline.state == ThreadState::Running {
            timeline.advance(time);
        }
        timeline.take_running(Some(stack))
    }

    /// Forgets a thread that has exited at `time`, and returns its last stretches.
    pub fn exit(&mut self, tid: u32, time: u64) -> Vec<Stretch> {
        self.exited.insert(tid);
        let timeline = self.all.remove(&tid);
        timeline.into_iter().flat_map(|it| it.end(time)).collect()
    }

    /// Forgets all threads at `time`, and returns their last stretches.
    pub fn end(&mut self, time: u64) -> Vec<Stretch> {
        self.all.drain().flat_map(|(_, it)| it.end(time)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_exited_does_not_wait_but_the_next_with_its_id_does() {
        let (mut all, thread, out) = (
            Timelines::default(),
            ThreadId(0),
            Switch::Out(ThreadState::Blocked),
        );
        let counts = |all: Vec<Stretch>| Vec::from_iter(all.iter().map(|it| (it.state, it.count)));
        all.switch(7, thread, 0, Switch::In);
        assert_eq!(counts(all.exit(7, 2 * PERIOD)), [(ThreadState::Running, 2)]);
        all.switch(7, thread, 3 * PERIOD, out);
        assert_eq!(counts(all.end(9 * PERIOD)), []);
        all.reuse(7);
        all.switch(7, thread, 10 * PERIOD, out);
        assert_eq!(counts(all.end(15 * PERIOD)), [(ThreadState::Blocked, 5)]);
    }
}
