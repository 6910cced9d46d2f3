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
use std::io;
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

/// The work of a worker thread.
fn work(tasks: &Mutex<Receiver<Task>>, results: &Sender<(Follower, Update)>) {
    let next = || lock(tasks).recv();
    // The jitdump of a child that has exited is searched for beside its parent's, which may have
    // been found only in this round.
    let mut directories = FxHashMap::default();
    while let Ok((follower, mut order)) = next() {
        if let Some(directory) = order.parent.and_then(|it| directories.get(&it)) {
            order.parents_directory = Some(Clone::clone(directory));
        }
        let mut follower = follower.unwrap_or_else(|| Follower::new(&order.subject));
        let update = follower.poll(&order);
        if directories.len() > 1 << 16 {
            directories.clear();
        }
        directories.extend((update.state.dump_directory.clone()).map(|it| (update.process, it)));
        if results.send((follower, update)).is_err() {
            return;
        }
    }
}

fn serve(link: &mut Link) -> io::Result<()> {
    let ((tasks, queue), (done, results)) = (mpsc::channel(), mpsc::channel());
    let queue = Arc::new(Mutex::new(queue));
    let add_worker = || {
        let (queue, done) = (Arc::clone(&queue), done.clone());
        std::thread::Builder::new().spawn(move || work(&queue, &done))
    };
    add_worker()?;
    let mut workers = 1;
    let (mut idle, mut busy) = (FxHashMap::default(), FxHashSet::default());
    loop {
        let round: Round = link.receive()?;
        let listed = FxHashSet::from_iter(round.orders.iter().map(|it| it.subject.process));
        idle.retain(|process, _| !round.is_complete || listed.contains(process));
        let mut awaited = FxHashSet::default();
        for order in round.orders {
            let process = order.subject.process;
            if busy.insert(process) {
                awaited.insert(process);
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
                if awaited.is_empty() || busy.len() <= workers || workers == MAX_WORKERS {
                    break;
                }
                add_worker()?;
                workers += 1;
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
