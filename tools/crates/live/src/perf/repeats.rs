// SPDX-License-Identifier: MIT OR Apache-2.0

//! Drops the second copy of the records of a thread that has two sets of events.
//!
//! A thread that starts while the recorder attaches may inherit its creator's events and be given its
//! own as well. The first set that reports on a CPU is the one that counts there.

use oxprof_perfdata::SampleId;
use rustc_hash::FxHashMap;

/// Which event has written a record.
#[derive(Clone, Copy)]
pub struct Source {
    tid: u32,
    /// The CPU, and the index of the event's attributes.
    place: (u32, usize),
    event: u64,
}

impl Source {
    pub fn new(cpu: u32, id: &SampleId) -> Self {
        Self {
            tid: id.task.tid,
            place: (cpu, id.attr),
            event: id.event,
        }
    }
}

/// The events that count, for each thread. It must be shown the records in the order of time.
#[derive(Default)]
pub struct Repeats(FxHashMap<u32, FxHashMap<(u32, usize), u64>>);

impl Repeats {
    pub fn is_repeat(&mut self, source: &Source) -> bool {
        let firsts = self.0.entry(source.tid).or_default();
        *firsts.entry(source.place).or_insert(source.event) != source.event
    }

    /// Notes that the ID `tid` has been freed, or has passed to another thread.
    pub fn forget(&mut self, tid: u32) {
        self.0.remove(&tid);
    }
}
