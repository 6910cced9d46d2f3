// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows processes through forks, execs and exits, and gives rows to those that are sampled.
//!
//! The stream holds each CPU's records in batches, so it is not in the order of time. A fork or
//! exec record may come before or after the samples that it explains, and a child's fork may come
//! before its parent's exec. So rows are added with what is known, and are completed later.

use super::cgroups::Cgroups;
use crate::{split_arguments, until_nul};
use oxprof_abi::Task;
use oxprof_profile::{
    BString, Process, ProcessId, ProcessKey, Profile, ProgramKey, Sweep, Thread, ThreadId,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::sync::Arc;

/// How far out of order records are expected to be, in nanoseconds. A sample that comes later
/// still gets its process's right name, but no command line.
const MAX_DELAY: u64 = 3_000_000_000;
/// How many forks in a row are followed in search of a command line.
const MAX_ANCESTORS: usize = 64;
/// How many of a process's programs keep their command lines through a sweep without having rows.
const RECENT_PROGRAMS: u64 = 64;

/// A process that was already running when sampling began. No exec record gives its command line,
/// so the decoder's owner may look that up in `/proc`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preexisting {
    /// The process, and the program that it was running.
    pub key: ProgramKey,
    /// The name that it was sampled under. `None` if it was seen only as the parent in a fork.
    pub name: Option<BString>,
}

/// What is known of a process while it runs one program.
#[derive(Default)]
struct Program {
    parent: Option<u32>,
    /// The command line as one text. Most processes are never sampled, so it is split only for a
    /// row.
    arguments: Option<Arc<[u8]>>,
    /// The program that this one was forked from, and whose command line it therefore has.
    forked_from: Option<ProgramKey>,
    /// The program's rows in the profile: one for each name and cgroup that it was sampled under.
    rows: Vec<(ProcessId, u64)>,
}

impl Program {
    /// Copies the parent and the command line to the program's rows.
    fn describe(&self, profile: &mut Profile) {
        for &(row, _) in &self.rows {
            let process = &mut profile.processes[row];
            process.parent = self.parent;
            process.arguments = split_arguments(self.arguments.as_deref().unwrap_or_default());
        }
    }
}

type ThreadKey = (u64, u32, [u8; 16], [u8; 16], u64);

/// What is known of a process from its fork to its exit.
#[derive(Default)]
struct Followed {
    /// The programs that the process has run, by their exec counts.
    programs: FxHashMap<u64, Program>,
    /// The rows of its threads, by exec count, thread ID, thread name, process name and cgroup.
    threads: FxHashMap<ThreadKey, ThreadId>,
}

/// The processes that are running, or that exited so recently that more of their records may come.
#[derive(Default)]
pub struct Tasks {
    processes: FxHashMap<ProcessKey, Followed>,
    /// Forks whose command lines have yet to be copied, each with its time.
    forks: VecDeque<(u64, ProgramKey)>,
    /// Exits that may yet be followed by records of their process, each with its time.
    exits: VecDeque<(u64, ProcessKey)>,
    /// When sampling began. It stays 0 if the owner has no use for `preexisting`.
    pub sampling_began: u64,
    /// The processes older than `sampling_began` that the owner has not been told of.
    pub preexisting: Vec<Preexisting>,
    /// The rows of the processes that have been forgotten. `None` if the owner has no use for them.
    pub exited: Option<Vec<ProcessId>>,
    pub cgroups: Cgroups,
}

impl Tasks {
    fn program(&mut self, key: ProgramKey) -> &mut Program {
        let followed = self.processes.entry(key.process).or_default();
        followed.programs.entry(key.exec_count).or_default()
    }

    fn find(&self, key: ProgramKey) -> Option<&Program> {
        let followed = self.processes.get(&key.process)?;
        followed.programs.get(&key.exec_count)
    }

    /// Lists `key` as preexisting if it is older than the stream and has not been seen before.
    fn note_if_preexisting(&mut self, key: ProgramKey, name: Option<&[u8]>) {
        if key.process.start_time < self.sampling_began
            && key.process.pid != 0
            && self.find(key).is_none()
        {
            let name = name.map(BString::from);
            self.preexisting.push(Preexisting { key, name });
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
            task.cgroup,
        );
        let key = ProgramKey::of(task);
        let followed = self.processes.get(&key.process);
        if let Some(&thread) = followed.and_then(|followed| followed.threads.get(&thread_key)) {
            return thread;
        }
        let name = until_nul(&task.process_name);
        self.note_if_preexisting(key, Some(name));
        self.inherit(profile, key);
        let followed = self.processes.entry(key.process).or_default();
        let program = followed.programs.entry(key.exec_count).or_default();
        let mut rows = program
            .rows
            .iter()
            .rev()
            .filter(|it| it.1 == task.cgroup)
            .map(|it| it.0);
        let process = rows.find(|&row| profile.processes[row].name == name);
        let process = process.unwrap_or_else(|| {
            let row = profile.processes.push(Process {
                pid: task.pid,
                name: name.into(),
                parent: program.parent,
                arguments: split_arguments(program.arguments.as_deref().unwrap_or_default()),
                ..Process::default()
            });
            self.cgroups.enter(profile, row, task.cgroup);
            program.rows.push((row, task.cgroup));
            row
        });
        let thread = profile.threads.push(Thread {
            process,
            tid: task.tid,
            name: until_nul(&task.thread_name).into(),
        });
        followed.threads.insert(thread_key, thread);
        thread
    }

    /// Notes that `child` began as a copy of `from`.
    pub fn fork(&mut self, profile: &mut Profile, time: u64, child: ProcessKey, from: ProgramKey) {
        let child = child.program(from.exec_count);
        self.note_if_preexisting(from, None);
        let program = self.program(child);
        program.parent = Some(from.process.pid);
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

    /// Whether `key` has no command line, and is the latest program that its process is known to
    /// run. Only then can the command line that `/proc` shows be taken for that of `key`.
    pub fn lacks_command_line(&self, key: ProgramKey) -> bool {
        !self.has_later_program(key) && self.find(key).is_some_and(|it| it.arguments.is_none())
    }

    /// Whether the process of `key` is known to have run another program after that one.
    pub fn has_later_program(&self, key: ProgramKey) -> bool {
        let followed = self.processes.get(&key.process);
        followed.is_some_and(|it| it.programs.keys().any(|&count| count > key.exec_count))
    }

    /// Notes an exit, and forgets the processes that exited long enough before it.
    pub fn exit(&mut self, profile: &mut Profile, time: u64, process: ProcessKey) {
        self.exits.push_back((time, process));
        // Exits are kept twice as long as forks, so that a child copies its parent's command line
        // before the parent is forgotten.
        let long_ago = |then: u64, ages: u64| then < time.saturating_sub(ages * MAX_DELAY);
        while let Some(&(_, child)) = self.forks.front().filter(|fork| long_ago(fork.0, 1)) {
            self.forks.pop_front();
            self.inherit(profile, child);
        }
        while let Some(&(_, followed)) = self.exits.front().filter(|exit| long_ago(exit.0, 2)) {
            self.exits.pop_front();
            if let (Some(followed), Some(exited)) =
                (self.processes.remove(&followed), &mut self.exited)
            {
                exited.extend(
                    followed
                        .programs
                        .values()
                        .flat_map(|it| &it.rows)
                        .map(|it| it.0),
                );
            }
        }
    }

    /// Gives every forked process that has been sampled its parent's command line, if known.
    pub fn inherit_all(&mut self, profile: &mut Profile) {
        for index in 0..self.forks.len() {
            let (_, child) = self.forks[index];
            if self.find(child).is_some_and(|it| !it.rows.is_empty()) {
                self.inherit(profile, child);
            }
        }
    }

    /// If `key` has no command line, gives it that of its nearest ancestor by fork that has one.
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

    /// Forgets the rows that have gone. A task that is sampled again gets a new row.
    pub fn renumber(&mut self, sweep: &Sweep) {
        for Followed { programs, threads } in self.processes.values_mut() {
            threads.retain(|_, id| sweep.threads.update(id));
            // A process can exec for ever, and only its last few programs can still be sampled.
            let latest = programs.keys().copied().max().unwrap_or(0);
            programs.retain(|&count, program| {
                program
                    .rows
                    .retain_mut(|(id, _)| sweep.processes.update(id));
                !program.rows.is_empty() || latest - count < RECENT_PROGRAMS
            });
        }
        self.cgroups.renumber(sweep);
        if let Some(exited) = &mut self.exited {
            exited.retain_mut(|id| sweep.processes.update(id));
        }
    }

    /// The processes that are followed, and whose exits have not been noted.
    pub fn living(&self) -> Vec<ProcessKey> {
        let exited = FxHashSet::from_iter(self.exits.iter().map(|it| it.1));
        let all = self.processes.keys().copied();
        all.filter(|it| !exited.contains(it)).collect()
    }

    /// How many processes are being followed.
    pub fn len(&self) -> usize {
        self.processes.len()
    }
}
