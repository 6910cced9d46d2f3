// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a row stands for: who ran (a task) and what ran (a place).

use crate::View;
use crate::code::{Routine, Site};
use oxprof_profile::text::printable;
use oxprof_profile::{FileId, Id, Process, ProcessId, Thread, ThreadId};
use rustc_hash::FxHashMap;

/// Something to group samples by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Key {
    /// The CPU
    Cpu,
    /// All processes of one name
    Program,
    /// A process, with its command line
    Process,
    /// A thread
    Thread,
    /// A program file, library or kernel module
    File,
    /// A function
    Function,
    /// A source line
    Line,
}

/// The keys of a view. A finer key stands for the coarser ones of its kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grouping {
    pub(crate) cpu: bool,
    /// Program, process or thread.
    pub(crate) who: Option<Key>,
    /// File, function or line.
    pub(crate) what: Option<Key>,
}

/// Who ran, as far as the grouping tells tasks apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Task {
    pub cpu: Option<u32>,
    /// For a program, its first process.
    pub process: Option<ProcessId>,
    pub thread: Option<ThreadId>,
}

/// The parts of a place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    pub file: FileId,
    pub routine: Option<&'a Routine>,
    /// A source file and a line, if known.
    pub line: Option<(&'a str, u32)>,
}

impl Grouping {
    /// Groups by all of `keys`.
    pub fn new(keys: &[Key]) -> Self {
        let finest = |from, to| {
            keys.iter()
                .copied()
                .filter(|key| (from..=to).contains(key))
                .max()
        };
        Self {
            cpu: keys.contains(&Key::Cpu),
            who: finest(Key::Program, Key::Thread),
            what: finest(Key::File, Key::Line),
        }
    }

    pub(crate) fn has_tasks(self) -> bool {
        self.cpu || self.who.is_some()
    }

    /// A function from a thread and a CPU to their task.
    pub(crate) fn tasks<'a>(
        self,
        view: &View<'a>,
    ) -> impl Fn(ThreadId, Option<u32>) -> Task + use<'a> {
        let profile = view.profile;
        let mut first = FxHashMap::default();
        let programs: Vec<ProcessId> = (profile.processes.iter())
            .map(|(id, process)| *first.entry(&process.name).or_insert(id))
            .collect();
        move |thread, cpu| {
            let process = profile.threads[thread].process;
            Task {
                cpu: cpu.filter(|_| self.cpu),
                process: self.who.map(|key| match key {
                    Key::Program => programs[process.index()],
                    _ => process,
                }),
                thread: (self.who == Some(Key::Thread)).then_some(thread),
            }
        }
    }

    /// The task of each of the view's contexts.
    pub(crate) fn context_tasks(self, view: &View<'_>) -> Vec<Task> {
        let task = self.tasks(view);
        view.contexts
            .iter()
            .map(|it| task(it.thread, it.cpu))
            .collect()
    }

    /// The number of the place that holds `site`.
    #[inline]
    pub(crate) fn place_of(self, view: &View<'_>, site: Site) -> u32 {
        match self.what {
            None => 0,
            Some(Key::File) => view.code.routine(site.routine).file.0,
            Some(Key::Line) => site.line,
            Some(_) => site.routine,
        }
    }

    /// A bound on the numbers of places.
    pub(crate) fn places(self, view: &View<'_>) -> usize {
        view.code.lines.len().max(view.profile.files.len())
    }

    /// The place that has the number `place`.
    pub(crate) fn place<'a>(self, view: &View<'a>, place: u32) -> Option<Place<'a>> {
        let code = view.code;
        let (routine, line) = match self.what? {
            Key::File => (None, None),
            Key::Line => {
                let line = code.lines[place as usize];
                let source = &*code.sources[line.source as usize];
                let known = (!source.is_empty()).then_some((source, line.number));
                (Some(code.routine(line.routine)), known)
            }
            _ => (Some(code.routine(place)), None),
        };
        Some(Place {
            file: routine.map_or(FileId(place), |routine| routine.file),
            routine,
            line,
        })
    }

    /// A task in a few words.
    pub(crate) fn task_name(self, view: &View<'_>, task: Task) -> String {
        let mut words = Vec::new();
        if self.cpu {
            words.push(
                task.cpu
                    .map_or("CPU unknown".to_owned(), |cpu| format!("CPU {cpu}")),
            );
        }
        match (task.thread(view), task.process(view)) {
            (Some(thread), _) => words.push(format!("{} ({})", name(&thread.name), thread.tid)),
            (_, Some(process)) if self.who == Some(Key::Process) => {
                words.push(format!("{} ({})", name(&process.name), process.pid));
            }
            (_, process) => words.extend(process.map(|process| name(&process.name))),
        }
        words.join(": ")
    }
}

/// The name of a process or thread, which may be empty.
pub(crate) fn name(name: &[u8]) -> String {
    match name {
        [] => "[unknown]".to_owned(),
        _ => printable(name).into_owned(),
    }
}

impl Task {
    pub fn process<'a>(self, view: &View<'a>) -> Option<&'a Process> {
        self.process.map(|id| &view.profile.processes[id])
    }

    pub fn thread<'a>(self, view: &View<'a>) -> Option<&'a Thread> {
        self.thread.map(|id| &view.profile.threads[id])
    }
}
