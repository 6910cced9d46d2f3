// SPDX-License-Identifier: MIT OR Apache-2.0

//! Joins samples with the user call chains that the kernel has deferred.
//!
//! With `--call-graph fp,defer`, a sample has a cookie in place of its user frames. The kernel walks
//! the user stack once, when the thread returns to user space, and writes a record with the same
//! cookie. A thread gets a new cookie each time that it enters the kernel.

use oxprof_profile::{EventId, ThreadId};
use std::collections::BTreeMap;

/// If the waiting samples and the kept chains take more bytes than this, all are given up.
const MAX_BYTES: usize = 256 << 20;
/// About what a thread or a sample takes beside its variable parts.
const OVERHEAD: usize = 128;

/// A sample that waits for its user frames, with what had to be worked out at its own time.
pub(crate) struct Waiting {
    pub record: Vec<u8>,
    pub thread: ThreadId,
    pub costs: Vec<(EventId, u64)>,
}

/// A thread's latest stay in the kernel.
#[derive(Default)]
struct Stay {
    cookie: u64,
    waiting: Vec<Waiting>,
    /// The user frames, once they have come. They are kept because the kernel can take another
    /// sample between writing them and returning, and does not write them again.
    chain: Option<Vec<u8>>,
    bytes: usize,
}

/// The waiting samples and the latest chain of each thread.
#[derive(Default)]
pub(crate) struct Deferred {
    stays: BTreeMap<u32, Stay>,
    bytes: usize,
}

impl Deferred {
    /// Notes that the thread `tid` is in the stay of `cookie`. Returns the samples whose chains can
    /// no longer come, which are those of its earlier stay.
    pub fn enter(&mut self, tid: u32, cookie: u64) -> Vec<Waiting> {
        match self.stays.get(&tid) {
            _ if self.bytes > MAX_BYTES => self.give_up_all(),
            Some(stay) if stay.cookie != cookie => self.give_up(tid),
            _ => Vec::new(),
        }
    }

    fn stay(&mut self, tid: u32, cookie: u64, bytes: usize) -> &mut Stay {
        let stay = self.stays.entry(tid).or_default();
        stay.cookie = cookie;
        stay.bytes += bytes + OVERHEAD;
        self.bytes += bytes + OVERHEAD;
        stay
    }

    /// The chain of the stay that `tid` has [entered](Self::enter), if that has come already.
    pub fn chain(&self, tid: u32) -> Option<&[u8]> {
        self.stays.get(&tid)?.chain.as_deref()
    }

    /// Keeps `sample` until its chain comes.
    pub fn wait(&mut self, tid: u32, cookie: u64, sample: Waiting) {
        let bytes = sample.record.len() + size_of_val(&sample.costs[..]);
        self.stay(tid, cookie, bytes).waiting.push(sample);
    }

    /// Takes the `chain` of the stay that `tid` has entered, and returns the samples that wait for it.
    pub fn arrive(&mut self, tid: u32, cookie: u64, chain: &[u8]) -> Vec<Waiting> {
        let waiting = self.give_up(tid);
        self.stay(tid, cookie, chain.len()).chain = Some(chain.to_vec());
        waiting
    }

    /// Forgets the thread `tid`, and returns its waiting samples.
    pub fn give_up(&mut self, tid: u32) -> Vec<Waiting> {
        let stay = self.stays.remove(&tid).unwrap_or_default();
        self.bytes -= stay.bytes;
        stay.waiting
    }

    /// Forgets all threads, and returns their waiting samples.
    pub fn give_up_all(&mut self) -> Vec<Waiting> {
        let stays = std::mem::take(self).stays.into_values();
        stays.flat_map(|stay| stay.waiting).collect()
    }
}
