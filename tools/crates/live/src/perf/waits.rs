// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns perf's records of task switches into the wall clock's samples of waits.
//!
//! A wait gets one sample for each multiple of the period that it has crossed. The collector makes a
//! round just after each of those moments, and has a [`peek`] taken at the threads that are waiting then.

use super::inbox::OwnedSample;
use super::peek::{self, Found, Peek, Replies, Request};
use oxprof_abi::{Periods, ThreadState};
use oxprof_host::clock;
use oxprof_perfdata::{Switch, Task};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

/// The bytes that are copied of a stack, while at most [`MANY_WAITS`] threads wait, and beyond that.
const COPY_BYTES: [usize; 2] = [64 << 10, 8 << 10];
const MANY_WAITS: usize = 512;

/// A thread that is not on a CPU.
struct Wait {
    task: Task,
    cpu: u32,
    since: u64,
    /// The wait has been sampled up to this time.
    sampled: u64,
    /// `None` if the thread has not been seen to leave its CPU. Such a wait counts only after a peek.
    state: Option<ThreadState>,
    peek: Option<Peek>,
}

/// The waits of all sampled threads.
pub struct Waits {
    /// The index of the wall clock among the sampled events.
    event: usize,
    period: u64,
    open: FxHashMap<u32, Wait>,
    /// The threads whose waits may lack a request for a peek.
    new: Vec<u32>,
    /// The switches that have not been acted on, each with its time, its task and its CPU.
    switches: Vec<(u64, Task, u32, Switch)>,
    has_lost_switches: bool,
    /// The times of the last two rounds. A loss is reported up to a round after it has happened.
    rounds: [u64; 2],
    requests: SyncSender<Request>,
    replies: Replies,
}

impl Waits {
    /// Begins with `threads`, which come with their processes, and any of which may have been waiting for long.
    pub fn new(event: usize, period: u64, threads: &[(u32, u32)]) -> io::Result<Self> {
        let (requests, replies) = peek::start()?;
        let mut this = Self {
            event,
            period,
            open: FxHashMap::default(),
            new: Vec::new(),
            switches: Vec::new(),
            has_lost_switches: false,
            rounds: [0; 2],
            requests,
            replies,
        };
        let now = clock::now();
        for &(pid, tid) in threads {
            this.begin(now, Task::new(pid, tid), 0, None);
        }
        Ok(this)
    }

    fn begin(&mut self, since: u64, task: Task, cpu: u32, state: Option<ThreadState>) {
        let wait = Wait {
            task,
            cpu,
            since,
            sampled: since,
            state,
            peek: None,
        };
        self.open.insert(task.tid, wait);
        self.new.push(task.tid);
    }

    /// Takes in a switch. Switches may come in any order.
    pub fn note(&mut self, time: u64, task: Task, cpu: u32, switch: Switch) {
        if task.tid != 0 && task.tid != Task::UNKNOWN.tid {
            self.switches.push((time, task, cpu, switch));
        }
    }

    /// Notes that records have been lost, so that any thread may have run unseen.
    pub fn doubt(&mut self) {
        self.has_lost_switches = true;
    }

    /// The time until the next moment at which waits are sampled.
    pub fn until_next_period(&self) -> Duration {
        Duration::from_nanos(self.period - clock::now() % self.period)
    }

    /// Acts on the switches before `now`, which must all have been noted. Gives `emit` the time and the
    /// sample of each wait that has ended, and with `takes_all` of those that go on as well. Returns the
    /// number of periods that have been lost.
    pub fn advance(
        &mut self,
        now: u64,
        takes_all: bool,
        mut emit: impl FnMut(u64, OwnedSample),
    ) -> u64 {
        self.take_replies();
        let mut switches = std::mem::take(&mut self.switches);
        switches.sort_by_key(|switch| switch.0);
        self.switches = switches.split_off(switches.partition_point(|switch| switch.0 < now));
        let is_doubted = std::mem::take(&mut self.has_lost_switches);
        let mut lost = 0;
        for wait in self.open.values_mut().take_while(|_| is_doubted) {
            let sample = wait.sample(self.event, self.period, self.rounds[0]);
            sample.into_iter().for_each(|it| emit(now, it));
            lost += (now / self.period).saturating_sub(wait.sampled / self.period);
        }
        self.rounds = [self.rounds[1], now];
        for (time, task, cpu, switch) in switches {
            let ended = self.open.remove(&task.tid).filter(|_| !is_doubted);
            match (switch, ended) {
                (Switch::Out(state), _) => self.begin(time, task, cpu, Some(state)),
                (Switch::In, Some(mut wait)) => {
                    let sample = wait.sample(self.event, self.period, time);
                    sample.into_iter().for_each(|it| emit(time, it));
                }
                (Switch::In, None) => {}
            }
        }
        if is_doubted {
            let waits = std::mem::take(&mut self.open).into_values();
            waits.for_each(|wait| self.begin(now, wait.task, wait.cpu, None));
        }
        self.ask_for_peeks(now);
        for wait in self.open.values_mut().take_while(|_| takes_all) {
            let sample = wait.sample(self.event, self.period, now);
            sample.into_iter().for_each(|it| emit(now, it));
        }
        lost
    }

    fn take_replies(&mut self) {
        for (Request { task, since, .. }, found) in self.replies.try_iter() {
            let Some(wait) = self.open.get_mut(&task.tid).filter(|it| it.since == since) else {
                continue;
            };
            match found {
                Found::Blocked(peek) => wait.peek = Some(peek),
                // A thread that has been seen to leave its CPU will be seen to return.
                Found::Running if wait.state.is_some() => {}
                Found::Gone if self.switches.iter().any(|it| it.1 == task) => {}
                Found::Running | Found::Gone => drop(self.open.remove(&task.tid)),
            }
        }
    }

    /// Asks for a peek at each thread that is blocked, once its wait has got a sample.
    fn ask_for_peeks(&mut self, now: u64) {
        let bytes = COPY_BYTES[usize::from(self.open.len() > MANY_WAITS)];
        self.new.sort_unstable();
        self.new.dedup();
        self.new.retain(|tid| {
            let Some(&Wait { task, since, .. }) = self.open.get(tid) else {
                return false;
            };
            let is_due = since / self.period < now / self.period;
            if is_due && self.open[tid].state != Some(ThreadState::Runnable) {
                let _ = self.requests.try_send(Request { task, since, bytes });
            }
            !is_due
        });
    }
}

impl Wait {
    /// The sample of the periods up to `time` that have none yet, if there are any.
    fn sample(&mut self, event: usize, period: u64, time: u64) -> Option<OwnedSample> {
        let peek = self.peek.as_ref().filter(|peek| peek.time <= time);
        let state = peek.map(|peek| peek.state).or(self.state)?;
        let first = self.sampled / period;
        let count = (time / period).checked_sub(first).filter(|&it| it > 0)?;
        self.sampled = time;
        let periods = Periods {
            begin: first * period,
            state,
            counts: [count, 0, 0],
        };
        let (place, stack) = ((self.task, self.cpu), peek.and_then(Peek::stack));
        Some(OwnedSample::of_wait(event, place, periods, stack))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_of_records_keeps_the_earlier_part_of_a_wait_and_counts_the_rest() {
        let (mut waits, mut counts) = (Waits::new(0, 10, &[]).unwrap(), Vec::new());
        let mut emit = |_, it: OwnedSample| counts.push(it.periods.unwrap().count());
        waits.note(5, Task::new(1, 1), 0, Switch::Out(ThreadState::Runnable));
        for now in [100, 1000, 1100] {
            assert_eq!(waits.advance(now, false, &mut emit), 0);
        }
        waits.doubt();
        assert_eq!(waits.advance(1200, false, &mut emit), 20);
        assert_eq!(counts, [100]);
    }
}
