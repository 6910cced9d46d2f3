// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows processes through forks, execs and exits, and gives rows to those that are sampled.
//!
//! The stream holds each CPU's records in batches, so a notice may come before or after the
//! samples that it explains, and a child's fork before its parent's exec.

use crate::until_nul;
use oxprof_abi::Task;
use oxprof_profile::{BString, Process, ProcessId, Profile, Thread, ThreadId};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// How far out of order records are expected to be, in nanoseconds. One that comes later still
/// gets the right name, but no command line.
const DISORDER: u64 = 3_000_000_000;
/// How many forks in a row are followed in search of a command line.
const MAX_ANCESTORS: usize = 64;

/// A process while it runs one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramKey {
    /// Its ID in the initial PID namespace.
    pub pid: u32,
    /// When it was created.
    pub start_time: u64,
    /// Rises at each exec.
    pub exec_count: u64,
}

/// A process that is older than the stream, so that no record gives its command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stranger {
    /// Which.
    pub key: ProgramKey,
    /// Its name; unknown if it was met as the parent of another.
    pub name: Option<BString>,
}

/// The arguments in `text`, each of which ends with a NUL unless it was cut short.
pub fn split_arguments(text: &[u8]) -> Vec<BString> {
    let length = text.iter().rposition(|&byte| byte != 0);
    let Some(text) = length.map(|last| &text[..=last]) else {
        return Vec::new();
    };
    text.split(|&byte| byte == 0).map(BString::from).collect()
}

#[derive(Default)]
struct Program {
    parent: Option<u32>,
    /// As the stream has them. Most processes are never sampled, so they are split late.
    arguments: Option<Arc<[u8]>>,
    /// Whose command line it has.
    forked_from: Option<ProgramKey>,
    /// One for each name that it was sampled under.
    rows: Vec<ProcessId>,
}

impl Program {
    fn describe(&self, profile: &mut Profile) {
        for &row in &self.rows {
            let process = &mut profile.processes[row];
            process.parent = self.parent;
            process.arguments = split_arguments(self.arguments.as_deref().unwrap_or_default());
        }
    }
}

/// A process from its fork to its exit.
#[derive(Default)]
struct Life {
    /// By exec count.
    programs: FxHashMap<u64, Program>,
    /// By exec count, ID, name and the process's name.
    threads: FxHashMap<(u64, u32, [u8; 16], [u8; 16]), ThreadId>,
}

#[derive(Default)]
pub struct Tasks {
    /// By ID and start time.
    lives: FxHashMap<(u32, u64), Life>,
    /// Forks whose command lines have yet to be copied, each with its time.
    forks: VecDeque<(u64, ProgramKey)>,
    /// Exits that may yet be followed by records of their process, each with its time.
    exits: VecDeque<(u64, (u32, u64))>,
    /// When sampling began, if strangers are wanted.
    pub strangers_before: u64,
    pub strangers: Vec<Stranger>,
    /// The rows of forgotten processes, if they are wanted.
    pub gone: Option<Vec<ProcessId>>,
}

impl Tasks {
    fn program(&mut self, key: ProgramKey) -> &mut Program {
        let life = self.lives.entry((key.pid, key.start_time)).or_default();
        life.programs.entry(key.exec_count).or_default()
    }

    fn find(&self, key: ProgramKey) -> Option<&Program> {
        let life = self.lives.get(&(key.pid, key.start_time))?;
        life.programs.get(&key.exec_count)
    }

    fn meet(&mut self, key: ProgramKey, name: Option<&[u8]>) {
        if key.start_time < self.strangers_before && key.pid != 0 && self.find(key).is_none() {
            let name = name.map(BString::from);
            self.strangers.push(Stranger { key, name });
            self.program(key);
        }
    }

    /// The row of a task that has been sampled.
    pub fn thread(&mut self, profile: &mut Profile, task: &Task) -> ThreadId {
        let thread_key = (
            task.exec_count,
            task.tid,
            task.thread_name,
            task.process_name,
        );
        let life = self.lives.get(&(task.pid, task.start_time));
        if let Some(&thread) = life.and_then(|life| life.threads.get(&thread_key)) {
            return thread;
        }
        let key = ProgramKey {
            pid: task.pid,
            start_time: task.start_time,
            exec_count: task.exec_count,
        };
        let name = until_nul(&task.process_name);
        self.meet(key, Some(name));
        self.inherit(profile, key);
        let program = self.program(key);
        let mut rows = program.rows.iter().rev().copied();
        let process = rows.find(|&row| profile.processes[row].name == name);
        let process = process.unwrap_or_else(|| {
            let row = profile.processes.push(Process {
                pid: task.pid,
                name: name.into(),
                parent: program.parent,
                arguments: split_arguments(program.arguments.as_deref().unwrap_or_default()),
            });
            program.rows.push(row);
            row
        });
        let thread = profile.threads.push(Thread {
            process,
            tid: task.tid,
            name: until_nul(&task.thread_name).into(),
        });
        let life = self.lives.entry((task.pid, task.start_time)).or_default();
        life.threads.insert(thread_key, thread);
        thread
    }

    pub fn fork(&mut self, profile: &mut Profile, time: u64, child: ProgramKey, from: ProgramKey) {
        self.meet(from, None);
        let program = self.program(child);
        program.parent = Some(from.pid);
        program.forked_from = Some(from);
        program.describe(profile);
        self.forks.push_back((time, child));
    }

    /// Gives a program its parent and its command line.
    pub fn exec(&mut self, profile: &mut Profile, key: ProgramKey, parent: u32, arguments: &[u8]) {
        let program = self.program(key);
        program.parent = Some(parent);
        program.arguments = Some(arguments.into());
        program.describe(profile);
    }

    /// Whether what the process shows of itself now can still be taken for that of `key`.
    pub fn is_unexplained(&self, key: ProgramKey) -> bool {
        let life = self.lives.get(&(key.pid, key.start_time));
        let is_latest = |life: &Life| life.programs.keys().all(|&count| count <= key.exec_count);
        life.is_some_and(is_latest) && self.find(key).is_some_and(|it| it.arguments.is_none())
    }

    /// Notes an exit, and forgets the processes that exited long enough before it.
    pub fn exit(&mut self, profile: &mut Profile, time: u64, pid: u32, start_time: u64) {
        self.exits.push_back((time, (pid, start_time)));
        // A fork is settled before its parent, which exited later, is forgotten.
        let long_ago = |then: u64, ages: u64| then < time.saturating_sub(ages * DISORDER);
        while let Some(&(_, child)) = self.forks.front().filter(|fork| long_ago(fork.0, 1)) {
            self.forks.pop_front();
            self.inherit(profile, child);
        }
        while let Some(&(_, life)) = self.exits.front().filter(|exit| long_ago(exit.0, 2)) {
            self.exits.pop_front();
            if let (Some(life), Some(gone)) = (self.lives.remove(&life), &mut self.gone) {
                gone.extend(life.programs.values().flat_map(|program| &program.rows));
            }
        }
    }

    /// Gives every forked process that has been sampled its parent's command line, if known.
    pub fn settle(&mut self, profile: &mut Profile) {
        for index in 0..self.forks.len() {
            let (_, child) = self.forks[index];
            if self.find(child).is_some_and(|it| !it.rows.is_empty()) {
                self.inherit(profile, child);
            }
        }
    }

    fn inherit(&mut self, profile: &mut Profile, key: ProgramKey) {
        let child = self.find(key).filter(|child| child.arguments.is_none());
        let line = std::iter::successors(child, |program| self.find(program.forked_from?));
        let mut line = line.take(MAX_ANCESTORS);
        if let Some(arguments) = line.find_map(|program| program.arguments.clone()) {
            let child = self.program(key);
            child.arguments = Some(arguments);
            child.describe(profile);
        }
    }

    /// How many processes are being followed.
    pub fn len(&self) -> usize {
        self.lives.len()
    }
}
