// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers, for any process: what code lay at this address at that time?

use crate::clock::{self, SECOND};
use crate::find::Finder;
use crate::history::Owner;
use crate::watch::Watch;
use oxprof_abi::Task;
use oxprof_host::path::identity;
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, Runtime};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::PathBuf;

/// Code is inherited through this many forks at most.
const MAX_GENERATIONS: usize = 32;
/// How long after its exit a process's samples and children may still be heard of.
const LINGER: u64 = 10 * SECOND;

/// A process. Its ID is that of the initial PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Process {
    /// Its ID, which others may have had.
    pub pid: u32,
    /// When it was created.
    pub start_time: u64,
}

impl Process {
    /// The process with this ID that began at this time.
    pub fn new(pid: u32, start_time: u64) -> Self {
        Self { pid, start_time }
    }

    /// One of its programs.
    pub fn image(self, exec_count: u64) -> Image {
        Image {
            process: self,
            exec_count,
        }
    }
}

/// A process while it runs one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Image {
    /// Which process.
    pub process: Process,
    /// Rises at each exec. A fork copies it.
    pub exec_count: u64,
}

impl Image {
    /// The program that `task` was running.
    pub fn of(task: &Task) -> Self {
        Process::new(task.pid, task.start_time).image(task.exec_count)
    }
}

/// What has been heard of a process.
#[derive(Default)]
struct Life {
    /// The program that it is a copy of, and when the copy was made.
    fork: Option<(Image, u64)>,
    /// Exec counts, and when each began.
    execs: Vec<(u64, u64)>,
    /// The greatest exec count that was sampled.
    sampled: Option<u64>,
    exit: Option<u64>,
}

/// What is known of an address at some time.
#[derive(Clone, Debug)]
pub struct Answer<'a> {
    /// What lay there.
    pub owner: Owner<'a>,
    /// Which process said so, and whether in its map.
    pub(crate) witness: (Process, bool),
}

/// Follows the files of the processes that run anonymous code. Others cost a table entry at a fork
/// or exec, and no system call.
#[derive(Default)]
pub struct Resolver {
    lives: FxHashMap<Process, Life>,
    watches: FxHashMap<Process, Watch>,
    /// Where the agent of a JVM that we started writes.
    pub(crate) agent_directory: Option<PathBuf>,
}

impl Resolver {
    /// Notes that `child` began as a copy of `parent`.
    pub fn fork(&mut self, time: u64, child: Process, parent: Image) {
        self.lives.entry(child).or_default().fork = Some((parent, time));
    }

    /// Notes that a process began the program `image`.
    pub fn exec(&mut self, time: u64, image: Image) {
        let execs = &mut self.lives.entry(image.process).or_default().execs;
        execs.retain(|&(count, _)| count != image.exec_count);
        execs.push((image.exec_count, time));
        self.renew(image.process);
    }

    /// Has the next poll look for new files of `process`.
    pub(crate) fn renew(&mut self, process: Process) {
        if let Some(watch) = self.watches.get_mut(&process) {
            watch.renewed = clock::now();
        }
    }

    /// Notes that a process is gone.
    pub fn exit(&mut self, time: u64, process: Process) {
        self.lives.entry(process).or_default().exit = Some(time);
    }

    /// Notes that `task` was in anonymous code at `time`, which will be asked about.
    pub fn want(&mut self, task: &Task, time: u64) {
        let image = Image::of(task);
        let Process { pid, start_time } = image.process;
        let watch = self.watches.entry(image.process).or_insert_with(|| {
            let name = task.process_name.split_str("\0").next().unwrap_or_default();
            let finder = Finder::new(pid, start_time, Some(task.inner_pid), name);
            Watch::new(finder, start_time)
        });
        let previous = watch.wanted;
        watch.wanted = previous.max(time);

        let life = self.lives.entry(image.process).or_default();
        if life.sampled >= Some(image.exec_count) {
            return;
        }
        let is_first = life.sampled.replace(image.exec_count).is_none();
        if is_first && life.fork.is_none() {
            life.fork = earlier_fork(watch, image);
        }
        // The notice of an exec may be lost, or still to come.
        if !is_first && !life.execs.iter().any(|exec| exec.0 == image.exec_count) {
            self.exec(previous, image);
        }
    }

    /// `image` at `time`, and then each program that it is a copy of, at the time of the copy.
    fn lineage(&self, image: Image, time: u64) -> impl Iterator<Item = (Image, u64)> {
        let parent = |(image, _): &(Image, u64)| {
            let fork = self.lives.get(&image.process)?.fork?;
            (fork.0.exec_count == image.exec_count).then_some(fork)
        };
        std::iter::successors(Some((image, time)), parent).take(MAX_GENERATIONS)
    }

    /// Looks for files, and reads what is new in them.
    pub fn poll(&mut self) {
        self.poll_all(false);
    }

    /// Likewise, and leaves nothing unread.
    pub fn poll_to_end(&mut self) {
        self.poll_all(true);
    }

    fn poll_all(&mut self, is_last: bool) {
        let forks = self.watches.keys().filter_map(|&process| {
            let exec_count = self.lives.get(&process)?.sampled?;
            Some(self.lineage(process.image(exec_count), 0).skip(1))
        });
        for (parent, time) in forks.flatten().collect::<Vec<_>>() {
            let Process { pid, start_time } = parent.process;
            let new = || Watch::new(Finder::new(pid, start_time, None, b""), start_time);
            let watch = self.watches.entry(parent.process).or_insert_with(new);
            watch.wanted = watch.wanted.max(time);
        }

        let mut finders = Vec::new();
        let unfinished = self.watches.iter().filter(|(_, watch)| !watch.is_finished);
        let mut processes: Vec<_> = unfinished.map(|(&process, _)| process).collect();
        // Parents come first: a child that has exited may have left a file beside theirs.
        processes.sort_unstable_by_key(|process| (process.start_time, process.pid));
        for process in processes {
            let life = self.lives.get(&process);
            let has_exited = life.is_some_and(|life| life.exit.is_some());
            let home_of = |process| self.watches.get(&process)?.finder.home.as_ref();
            let homeless = life.filter(|_| home_of(process).is_none());
            let inherited = homeless.and_then(|life| home_of(life.fork?.0.process).cloned());
            let Some(watch) = self.watches.get_mut(&process) else {
                continue;
            };
            watch.finder.home = watch.finder.home.take().or(inherited);
            if watch.poll(has_exited, is_last, self.agent_directory.as_deref()) {
                finders.push(process);
            }
        }
        for process in finders {
            self.check_sharing(process);
        }
    }

    /// Containers that share `/tmp` can have processes with one ID, and so one file.
    fn check_sharing(&mut self, process: Process) {
        let outlives = |one: &Process, other: &Process| {
            let exit = self.lives.get(one).and_then(|life| life.exit);
            exit.map_or_else(
                || self.watches[one].is_alive(),
                |exit| exit > other.start_time,
            )
        };
        let mut shared = Vec::new();
        for (file, path) in self.watches[&process].own_files() {
            for (other, watch) in self
                .watches
                .iter()
                .filter(|(other, _)| other.pid != process.pid)
            {
                let is_same = watch.own_files().any(|theirs| theirs.0 == *file);
                if is_same && outlives(other, &process) && outlives(&process, other) {
                    shared.extend([(process, path.clone()), (*other, path.clone())]);
                }
            }
        }
        for (process, path) in shared {
            (self.watches.entry(process)).and_modify(|watch| watch.distrust(&path));
        }
    }

    /// Whether a later poll could change an answer about `time`.
    pub fn may_learn(&self, image: Image, time: u64) -> bool {
        self.lineage(image, time).any(|(image, time)| {
            let watch = self.watches.get(&image.process);
            watch.is_none_or(|watch| watch.may_learn(time))
        })
    }

    /// What lay at `address` in `image` at `time`, with its source and its unwind record.
    ///
    /// `None` if the JIT's files do not reach that time, or not yet: see [`Self::may_learn`].
    pub fn resolve(&self, image: Image, address: u64, time: u64) -> Option<Answer<'_>> {
        let mut own = None;
        for (image, time) in self.lineage(image, time) {
            let execs = self.lives.get(&image.process).map(|life| &life.execs);
            let exec = execs.and_then(|execs| execs.iter().find(|it| it.0 == image.exec_count));
            let since = exec.map_or(image.process.start_time, |exec| exec.1);
            let is_replaced = execs.is_some_and(|all| all.iter().any(|it| it.0 > image.exec_count));
            let Some(watch) = self.watches.get(&image.process) else {
                break;
            };
            let (owner, is_map) = watch.owner(address, since, time)?;
            let mut answer = Answer {
                owner,
                witness: (image.process, is_map),
            };
            match &mut answer.owner {
                // Its parent's names hold only if its own cannot have been missed.
                Owner::Never | Owner::NotYet if watch.may_have_missed(is_replaced) => {
                    return own.or(Some(answer));
                }
                Owner::Never | Owner::NotYet => _ = own.get_or_insert(answer),
                Owner::Code(found) if own.is_some() => {
                    // Those are times in the parent's life.
                    found.steady = 0..0;
                    return Some(answer);
                }
                _ => return Some(answer),
            }
        }
        own
    }

    /// Why an address that got `answer` has no name, if the user can do something about it.
    pub(crate) fn explain(&self, process: Process, answer: Option<&Answer<'_>>) -> Option<String> {
        let watch = self.watches.get(&process)?;
        watch.explain(answer.map(|answer| &answer.owner))
    }

    /// Whether any process is still followed, and whether any map is.
    pub(crate) fn activity(&self) -> (bool, bool) {
        let mut watches = self.watches.values();
        (
            watches.clone().any(|watch| !watch.is_finished),
            watches.any(Watch::is_timing),
        )
    }

    /// The running JVMs that have no agent.
    pub(crate) fn silent_jvms(&self) -> impl Iterator<Item = Process> {
        let watches = self.watches.iter().filter(|(_, watch)| {
            watch.finder.runtime == Runtime::Java && watch.lacks_dump() && !watch.is_finished
        });
        watches.map(|(&process, _)| process)
    }

    /// Whether a process exited so long ago that no more will be heard of it.
    pub(crate) fn is_history(&self, process: Process, now: u64) -> bool {
        let exit = self.lives.get(&process).and_then(|life| life.exit);
        exit.is_some_and(|exit| exit + LINGER < now)
    }

    /// Forgets the processes that are history, but for `wanted` and those whose code lives on.
    pub(crate) fn forget(&mut self, now: u64, wanted: impl Iterator<Item = Process>) {
        let current = self.lives.keys().filter(|&&it| !self.is_history(it, now));
        let mut keep = FxHashSet::default();
        for process in current.copied().chain(wanted) {
            keep.insert(process);
            let life = self.lives.get(&process);
            let is_copy = |life: &&Life| life.execs.is_empty() || life.sampled.is_some();
            if let Some((parent, time)) = life.filter(is_copy).and_then(|life| life.fork) {
                keep.extend(self.lineage(parent, time).map(|(image, _)| image.process));
            }
        }
        self.lives.retain(|process, _| keep.contains(process));
        self.watches.retain(|process, _| keep.contains(process));
    }
}

/// The fork that made a process, if that came before the recording: a server's worker, say.
fn earlier_fork(watch: &Watch, image: Image) -> Option<(Image, u64)> {
    let child = watch.finder.process.as_ref()?;
    let pid = child.stat().filter(|stat| stat.is_fork)?.parent;
    let parent = ProcDir::open(pid).ok()?;
    // An orphan has another parent, and a parent may have begun another program. Either way, its
    // auxiliary vector, which holds random addresses, differs.
    let program = |process: &ProcDir| {
        Some((
            identity(&process.locate("exe").ok()?)?,
            process.read("auxv"),
        ))
    };
    if program(child)? != program(&parent)? {
        return None;
    }
    let start_time = parent.stat()?.start.saturating_sub(clock::suspended());
    let parent = Process::new(pid, start_time).image(image.exec_count);
    Some((parent, image.process.start_time))
}
