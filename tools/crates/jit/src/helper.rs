// SPDX-License-Identifier: MIT OR Apache-2.0

//! The helper process that follows the JITs of one user.
//!
//! One worker thread polls the processes in turn. If it hangs in a file system, another is started,
//! so that only the process whose file hangs is held up.

use crate::follow::{Follower, Order, Update};
use oxprof_helper::{Job, Link, Rights, lock};
use oxprof_profile::ProcessKey;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A poll that takes longer than this is left to finish in a later round.
const STALL: Duration = Duration::from_millis(100);
const MAX_WORKERS: usize = 64;
/// A reply is sent as soon as it has this many changes.
const REPLY_CHANGES: usize = 4096;

pub static FOLLOW: Job = Job {
    name: c"oxprof-jit",
    rights: Rights::Inspect,
    is_urgent: true,
    timeout: Duration::from_secs(60),
    serve,
};

/// A request: one poll of each process. Parents come before their children.
#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    pub orders: Vec<Order>,
    /// The orders cover every process that is still wanted, so the others can be forgotten.
    pub is_complete: bool,
}

/// A part of the answer to a [`Round`].
#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub updates: Vec<Update>,
    /// In the last part, the processes whose polls have not returned yet.
    pub stalled: Option<Vec<ProcessKey>>,
}

type Task = (Option<Follower>, Order);

/// What the main thread shares with the workers.
struct Shared {
    tasks: Mutex<Receiver<Task>>,
    /// How many tasks no worker has taken yet.
    queued: AtomicUsize,
    results: Sender<(Follower, Update)>,
    /// The number of the newest worker. Any other ends after its present poll.
    newest: AtomicUsize,
    /// The directories of the jitdumps in this round. That of a child that has exited is searched for
    /// beside its parent's, which may have been found only just before.
    directories: Mutex<FxHashMap<ProcessKey, OsString>>,
}

impl Shared {
    fn add_worker(self: &Arc<Self>) -> io::Result<()> {
        let (shared, number) = (Arc::clone(self), self.newest.fetch_add(1, Relaxed) + 1);
        let work =
            move || while shared.newest.load(Relaxed) == number && shared.poll().is_some() {};
        std::thread::Builder::new().spawn(work).map(drop)
    }

    fn poll(&self) -> Option<()> {
        let (follower, mut order) = lock(&self.tasks).recv().ok()?;
        self.queued.fetch_sub(1, Relaxed);
        let found = (order.parent).and_then(|it| lock(&self.directories).get(&it).cloned());
        order.parents_directory = found.or(order.parents_directory);
        let mut follower = follower.unwrap_or_else(|| Follower::new(&order.subject));
        let update = follower.poll(&order);
        let directory = update.state.dump_directory.clone();
        lock(&self.directories).extend(directory.map(|it| (update.process, it)));
        self.results.send((follower, update)).ok()
    }
}

fn serve(link: &mut Link) -> io::Result<()> {
    let ((tasks, queue), (done, results)) = (mpsc::channel(), mpsc::channel());
    let shared = Arc::new(Shared {
        tasks: Mutex::new(queue),
        queued: AtomicUsize::new(0),
        results: done,
        newest: AtomicUsize::new(0),
        directories: Mutex::default(),
    });
    shared.add_worker()?;
    let (mut idle, mut busy) = (FxHashMap::default(), FxHashSet::default());
    loop {
        let round: Round = link.receive()?;
        let listed = FxHashSet::from_iter(round.orders.iter().map(|it| it.subject.process));
        idle.retain(|process, _| !round.is_complete || listed.contains(process));
        lock(&shared.directories).clear();
        let mut awaited = FxHashSet::default();
        for order in round.orders {
            let process = order.subject.process;
            if busy.insert(process) {
                awaited.insert(process);
                shared.queued.fetch_add(1, Relaxed);
                let _ = tasks.send((idle.remove(&process), order));
            }
        }
        // A round that has only stalled processes waits for them, or the recorder would spin.
        if awaited.is_empty() {
            awaited = &listed & &busy;
        }
        let (mut reply, mut changes) = (Reply::default(), 0);
        loop {
            let timeout = STALL * u32::from(!awaited.is_empty());
            let Ok((follower, update)) = results.recv_timeout(timeout) else {
                let queued = shared.queued.load(Relaxed);
                // If no poll is under way, the worker has only had no CPU.
                match busy.len().saturating_sub(queued) {
                    _ if awaited.is_empty() || queued == 0 => break,
                    0 => {}
                    1..MAX_WORKERS => shared.add_worker()?,
                    _ => break,
                }
                continue;
            };
            busy.remove(&update.process);
            awaited.remove(&update.process);
            if !update.state.is_finished {
                idle.insert(update.process, follower);
            }
            changes += update.changes.iter().map(Vec::len).sum::<usize>();
            reply.updates.push(update);
            if changes >= REPLY_CHANGES {
                link.send(&std::mem::take(&mut reply))?;
                changes = 0;
            }
        }
        reply.stalled = Some(busy.iter().copied().collect());
        link.send(&reply)?;
    }
}
