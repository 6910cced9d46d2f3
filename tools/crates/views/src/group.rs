// SPDX-License-Identifier: MIT OR Apache-2.0

//! Groups samples into rows. A row stands for a [`Task`], which says who ran, and a [`Place`],
//! which says what code ran.

use crate::code::{Frame, Routine};
use crate::tally::Context;
use crate::{View, time};
use oxprof_profile::text::printable;
use oxprof_profile::{
    BString, CgroupName, FileId, Id, Process, ProcessId, Profile, Thread, ThreadId, ThreadState,
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A property by which samples can be grouped.
///
/// The keys from `Program` to `Thread` say who ran, and those from `File` to `Line` say what ran.
/// Within each of the two series, a later key is finer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// A slice of the run.
    Time,
    /// What the thread was doing.
    State,
    /// The CPU that took the sample.
    Cpu,
    /// The machine that a process ran on.
    Host,
    /// The cgroup of a process.
    Cgroup,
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

impl Key {
    /// Whether the key says who ran or when, rather than what ran.
    pub fn is_of_tasks(self) -> bool {
        self < Self::File
    }
}

/// The keys by which a view is grouped.
///
/// Only the finest key of each series is kept, because it implies the coarser ones: a thread
/// belongs to one process, and a line to one function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Grouping {
    pub time: bool,
    pub state: bool,
    pub cpu: bool,
    pub host: bool,
    pub cgroup: bool,
    /// Whether the runs of a joined profile are kept apart.
    pub run: bool,
    /// One of [`Key::Program`], [`Key::Process`] and [`Key::Thread`].
    pub who: Option<Key>,
    /// One of [`Key::File`], [`Key::Function`] and [`Key::Line`].
    pub what: Option<Key>,
}

/// Says who ran, when and in what state. The parts that the grouping does not tell apart are `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task {
    /// The start of the slice, in milliseconds.
    pub(crate) slice: Option<u32>,
    pub(crate) state: Option<ThreadState>,
    pub(crate) cpu: Option<u32>,
    /// The first process of the host, and the first of the cgroup.
    pub(crate) host: Option<ProcessId>,
    pub(crate) cgroup: Option<ProcessId>,
    pub(crate) run: u32,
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
    /// The kernel function that the line was inlined into.
    pub holder: Option<&'a Routine>,
}

impl Grouping {
    /// Groups by all of `keys`.
    pub fn new(keys: &[Key]) -> Self {
        let finest = |from, to| keys.iter().filter(|it| (from..=to).contains(*it)).max();
        Self {
            time: keys.contains(&Key::Time),
            state: keys.contains(&Key::State),
            cpu: keys.contains(&Key::Cpu),
            host: keys.contains(&Key::Host),
            cgroup: keys.contains(&Key::Cgroup),
            run: false,
            who: finest(Key::Program, Key::Thread).copied(),
            what: finest(Key::File, Key::Line).copied(),
        }
    }

    /// Returns whether the grouping tells any tasks apart.
    pub fn has_tasks(self) -> bool {
        self.time
            || self.state
            || self.cpu
            || self.host
            || self.cgroup
            || self.run
            || self.who.is_some()
    }

    /// Returns a function that gives the task of a thread that ran on a CPU.
    pub fn tasks<'a>(self, view: &View<'a>) -> impl Fn(ThreadId, Option<u32>) -> Task + use<'a> {
        let profile = view.profile;
        // For each process, the first that has the same text. It is empty unless it `is_needed`.
        let firsts = |is_needed: bool, text: fn(&Process) -> &BString| {
            let (mut first, all) = (
                FxHashMap::default(),
                profile.processes.iter().filter(|_| is_needed),
            );
            Vec::from_iter(all.map(|(id, process)| *first.entry(text(process)).or_insert(id)))
        };
        let programs = firsts(self.who == Some(Key::Program), |it| &it.name);
        let (hosts, cgroups) = (
            firsts(self.host, |it| &it.host),
            firsts(self.cgroup, |it| &it.cgroup),
        );
        move |thread, cpu| {
            let process = profile.threads[thread].process;
            Task {
                cpu: cpu.filter(|_| self.cpu),
                host: hosts.get(process.index()).copied(),
                cgroup: cgroups.get(process.index()).copied(),
                run: if self.run {
                    profile.processes[process].run
                } else {
                    0
                },
                process: self.who.map(|key| match key {
                    Key::Program => programs[process.index()],
                    _ => process,
                }),
                thread: (self.who == Some(Key::Thread)).then_some(thread),
                ..Task::default()
            }
        }
    }

    /// Returns the task of each context, so that an entry's `context` indexes the result.
    pub fn context_tasks(self, view: &View<'_>) -> Vec<Task> {
        let (task, slicing) = (self.tasks(view), view.tally.slicing.filter(|_| self.time));
        let task = |context: &Context| Task {
            slice: slicing.map(|it| it.start_of(context.slice)),
            state: self.state.then_some(context.state),
            ..task(context.thread, context.cpu)
        };
        view.tally.contexts.iter().map(task).collect()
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
            holder: (self.what == Some(Key::Line))
                .then(|| Some(code.routine(code.lines[place as usize].holder?)))
                .flatten(),
        })
    }

    /// Describes `task` in a few words, as in `CPU 2: make (1234)`.
    pub fn task_name(self, view: &View<'_>, task: Task) -> String {
        let mut words = Vec::from_iter(task.times(view).as_ref().map(time::spell));
        words.extend(task.state.map(|state| state.name().to_owned()));
        if self.cpu {
            let cpu = task.cpu.map(|cpu| format!("CPU {cpu}"));
            words.push(cpu.unwrap_or("CPU unknown".to_owned()));
        }
        words.extend(task.host(view));
        words.extend(task.cgroup(view).map(|it| it.0));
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

/// The name of the machine that `process` ran on.
pub(crate) fn host_name(profile: &Profile, process: &Process) -> String {
    name(if process.host.is_empty() {
        &profile.about.host
    } else {
        &process.host
    })
}

impl Task {
    pub(crate) fn host(self, view: &View<'_>) -> Option<String> {
        Some(host_name(view.profile, &view.profile.processes[self.host?]))
    }

    /// The short name and the path of the task's cgroup.
    pub(crate) fn cgroup(self, view: &View<'_>) -> Option<(String, String)> {
        let path = &view.profile.processes[self.cgroup?].cgroup;
        Some((
            name(CgroupName::of(path).to_string().as_bytes()),
            printable(path).into(),
        ))
    }

    /// The nanoseconds since the start of the run that the task's slice covers.
    pub(crate) fn times(self, view: &View<'_>) -> Option<Range<u64>> {
        Some(view.tally.slicing?.range(self.slice?))
    }

    pub(crate) fn process<'a>(self, view: &View<'a>) -> Option<&'a Process> {
        self.process.map(|id| &view.profile.processes[id])
    }

    pub(crate) fn thread<'a>(self, view: &View<'a>) -> Option<&'a Thread> {
        self.thread.map(|id| &view.profile.threads[id])
    }
}
