// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs tasks that may hang, so that each holds up only the tasks that would hang as well.

use crate::lock;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// The most threads, and so the most tasks that run at once.
const MAX_THREADS: usize = 128;
/// The most tasks of one account that run at once, so that no user can occupy all threads.
const MAX_PER_ACCOUNT: usize = 8;

/// A queue of tasks that run one after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Strand {
    /// The ID of the user who is to blame if the tasks are many or slow.
    pub account: u32,
    /// What the tasks wait for, such as a device.
    pub resource: u64,
}

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    /// The tasks that have not begun. A strand is listed while it has any, or while it is running one.
    tasks: BTreeMap<Strand, VecDeque<Task>>,
    /// The strands that have tasks and are running none, in the order of their turns.
    ready: VecDeque<Strand>,
    running: Vec<Strand>,
    threads: usize,
    is_closed: bool,
}

impl State {
    fn may_run(&self, strand: &Strand) -> bool {
        let others = self
            .running
            .iter()
            .filter(|it| it.account == strand.account);
        others.count() < MAX_PER_ACCOUNT
    }

    fn begin_next(&mut self) -> Option<(Strand, Task)> {
        let index = self.ready.iter().position(|strand| self.may_run(strand))?;
        let strand = self.ready.remove(index)?;
        let task = self.tasks.get_mut(&strand)?.pop_front()?;
        self.running.push(strand);
        Some((strand, task))
    }

    fn end(&mut self, strand: Strand) {
        self.running.retain(|it| *it != strand);
        if self.tasks.get(&strand).is_some_and(|it| !it.is_empty()) {
            self.ready.push_back(strand);
        } else {
            self.tasks.remove(&strand);
        }
    }
}

/// Threads that run the tasks of many strands. The strands take turns, and threads are started as they
/// are needed.
///
/// Dropping this discards the tasks that have not begun, and does not wait for the others.
#[derive(Default)]
pub struct Strands(Arc<(Mutex<State>, Condvar)>);

impl Strands {
    /// Runs `task` after the earlier tasks of `strand`. This does not wait.
    pub fn run(&self, strand: Strand, task: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.0);
        let is_new = !state.tasks.contains_key(&strand);
        let tasks = state.tasks.entry(strand).or_default();
        tasks.push_back(Box::new(task));
        if !is_new {
            return;
        }
        state.ready.push_back(strand);
        let runnable = state.ready.iter().filter(|it| state.may_run(it)).count();
        if state.threads < (state.running.len() + runnable).min(MAX_THREADS) {
            let shared = Arc::clone(&self.0);
            let thread = std::thread::Builder::new().name("oxprof-strand".into());
            state.threads += usize::from(thread.spawn(move || work(&shared)).is_ok());
        }
        self.0.1.notify_one();
    }
}

impl Drop for Strands {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.is_closed = true;
        let tasks = std::mem::take(&mut state.tasks);
        drop(state);
        self.0.1.notify_all();
        drop(tasks);
    }
}

fn work((mutex, changed): &(Mutex<State>, Condvar)) {
    let mut state = lock(mutex);
    while !state.is_closed {
        let Some((strand, task)) = state.begin_next() else {
            state = changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        drop(state);
        task();
        state = lock(mutex);
        state.end(strand);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    #[test]
    fn a_user_whose_tasks_all_hang_holds_up_nobody_else() {
        let (strands, gate) = (Strands::default(), Arc::new(Mutex::new(())));
        let (done, results) = mpsc::channel();
        let closed = gate.lock();
        for resource in 0..2 * MAX_THREADS as u64 {
            let (gate, done) = (gate.clone(), done.clone());
            let account = 1000;
            strands.run(Strand { account, resource }, move || {
                drop(gate.lock());
                done.send(-1).unwrap();
            });
        }
        for number in 0..3 {
            let (done, account, resource) = (done.clone(), 0, 0);
            strands.run(Strand { account, resource }, move || {
                done.send(number).unwrap()
            });
        }
        assert_eq!(Vec::from_iter(results.iter().take(3)), [0, 1, 2]);
        drop((closed, done));
        assert_eq!(results.iter().count(), 2 * MAX_THREADS);
    }
}
