// SPDX-License-Identifier: MIT OR Apache-2.0

//! Groups samples into rows. A row stands for a [`Task`], which says who ran, and a [`Place`],
//! which says what code ran.

use crate::View;
use crate::code::{Frame, Routine};
use oxprof_profile::text::printable;
use oxprof_profile::{FileId, Id, Process, ProcessId, Thread, ThreadId};
use rustc_hash::FxHashMap;

/// A property by which samples can be grouped.
///
/// The keys from `Program` to `Thread` say who ran, and those from `File` to `Line` say what ran.
/// Within each of the two series, a later key is finer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// The CPU that took the sample.
    Cpu,
    /// All processes that have the same name.
    Program,
    /// One process.
    Process,
    /// One thread.
    Thread,
    /// A program file, a library or a kernel module.
    File,
    /// One function.
    Function,
    /// One source line.
    Line,
}

/// The keys by which a view is grouped.
///
/// Only the finest key of each series is kept, because it implies the coarser ones: a thread
/// belongs to one process, and a line to one function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Grouping {
    pub cpu: bool,
    /// One of [`Key::Program`], [`Key::Process`] and [`Key::Thread`].
    pub who: Option<Key>,
    /// One of [`Key::File`], [`Key::Function`] and [`Key::Line`].
    pub what: Option<Key>,
}

/// Says who ran. The parts that the grouping does not tell apart are `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task {
    pub(crate) cpu: Option<u32>,
    /// When grouping by program, this is the first process that has the program's name.
    pub(crate) process: Option<ProcessId>,
    pub(crate) thread: Option<ThreadId>,
}

/// Says what code ran: a file, a routine in a file, or a line of a routine.
///
/// Rows store a place as a number, which is the ID of the file or the index of the routine or line,
/// depending on the grouping. [`Grouping::place`] expands the number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    pub file: FileId,
    pub routine: Option<&'a Routine>,
    /// The source file and the line number, if grouping by line and if they are known.
    pub line: Option<(&'a str, u32)>,
}

impl Grouping {
    /// Groups by all of `keys`.
    pub fn new(keys: &[Key]) -> Self {
        let finest = |from, to| keys.iter().filter(|it| (from..=to).contains(*it)).max();
        Self {
            cpu: keys.contains(&Key::Cpu),
            who: finest(Key::Program, Key::Thread).copied(),
            what: finest(Key::File, Key::Line).copied(),
        }
    }

    /// Returns whether the grouping tells any tasks apart.
    pub fn has_tasks(self) -> bool {
        self.cpu || self.who.is_some()
    }

    /// Returns a function that gives the task of a thread that ran on a CPU.
    pub fn tasks<'a>(self, view: &View<'a>) -> impl Fn(ThreadId, Option<u32>) -> Task + use<'a> {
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

    /// Returns the task of each context, so that an entry's `context` indexes the result.
    pub fn context_tasks(self, view: &View<'_>) -> Vec<Task> {
        let task = self.tasks(view);
        let contexts = view.tally.contexts.iter();
        contexts.map(|it| task(it.thread, it.cpu)).collect()
    }

    /// Returns the number of the place that holds `frame`.
    #[inline]
    pub fn place_of(self, view: &View<'_>, frame: Frame) -> u32 {
        match self.what {
            None => 0,
            Some(Key::File) => view.code.routine(frame.routine).file.0,
            Some(Key::Line) => frame.line,
            Some(_) => frame.routine,
        }
    }

    /// Expands the number `place`. Returns `None` if the grouping does not tell places apart.
    pub fn place<'a>(self, view: &View<'a>, place: u32) -> Option<Place<'a>> {
        let code = view.code;
        let (routine, line) = match self.what? {
            Key::File => (None, None),
            Key::Line => {
                let line = code.lines[place as usize];
                let source = code.source(line.source);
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

    /// Describes `task` in a few words, as in `CPU 2: make (1234)`.
    pub fn task_name(self, view: &View<'_>, task: Task) -> String {
        let mut words = Vec::new();
        if self.cpu {
            let cpu = task.cpu.map(|cpu| format!("CPU {cpu}"));
            words.push(cpu.unwrap_or("CPU unknown".to_owned()));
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

/// Returns the name of a process or thread as printable text, or `[unknown]` if it is empty.
pub(crate) fn name(name: &[u8]) -> String {
    match name {
        [] => "[unknown]".to_owned(),
        _ => printable(name).into_owned(),
    }
}

impl Task {
    pub(crate) fn process<'a>(self, view: &View<'a>) -> Option<&'a Process> {
        self.process.map(|id| &view.profile.processes[id])
    }

    pub(crate) fn thread<'a>(self, view: &View<'a>) -> Option<&'a Thread> {
        self.thread.map(|id| &view.profile.threads[id])
    }
}
