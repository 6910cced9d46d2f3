// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers, for any process: what code lay at this address at that time?

use crate::clock::{self, SECOND};
use crate::find::Finder;
use crate::history::Owner;
use crate::watch::Watch;
use oxprof_abi::Task;
use oxprof_host::path::identity;
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, ProcessKey, ProgramKey, Runtime, RuntimeAddress};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::PathBuf;

/// Code is inherited through this many forks at most.
const MAX_GENERATIONS: usize = 32;
/// How long after its exit a process's samples and children may still be heard of.
const EXPIRY: u64 = 10 * SECOND;

/// What has been heard of a process.
#[derive(Default)]
struct Lifecycle {
    /// The program that it is a copy of, and when the copy was made.
    fork: Option<(ProgramKey, u64)>,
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
    pub(crate) reporter: (ProcessKey, bool),
}

/// Follows the files of the processes that run anonymous code. Others cost a table entry at a fork
/// or exec, and no system call.
#[derive(Default)]
pub struct Resolver {
    lifecycles: FxHashMap<ProcessKey, Lifecycle>,
    watches: FxHashMap<ProcessKey, Watch>,
    /// Where the agent of a JVM that we started writes.
    pub agent_directory: Option<PathBuf>,
}

impl Resolver {
    /// Notes that `child` began as a copy of `parent`.
    pub fn fork(&mut self, time: u64, child: ProcessKey, parent: ProgramKey) {
        self.lifecycles.entry(child).or_default().fork = Some((parent, time));
    }

    /// Notes that a process began the program `key`.
    pub fn exec(&mut self, time: u64, key: ProgramKey) {
        let execs = &mut self.lifecycles.entry(key.process).or_default().execs;
        execs.retain(|&(count, _)| count != key.exec_count);
        execs.push((key.exec_count, time));
        self.search_again(key.process);
    }

    /// Has the next poll look for new files of `process`.
    pub fn search_again(&mut self, process: ProcessKey) {
        if let Some(watch) = self.watches.get_mut(&process) {
            watch.search_requested = clock::now();
        }
    }

    /// Notes that a process is gone.
    pub fn exit(&mut self, time: u64, process: ProcessKey) {
        self.lifecycles.entry(process).or_default().exit = Some(time);
    }

    /// Notes that `task` was in anonymous code at `time`, which will be asked about.
    pub fn want(&mut self, task: &Task, time: u64) {
        let key = ProgramKey::of(task);
        let ProcessKey { pid, start_time } = key.process;
        let watch = self.watches.entry(key.process).or_insert_with(|| {
            let name = task.process_name.split_str("\0").next().unwrap_or_default();
            let finder = Finder::new(pid, start_time, Some(task.inner_pid), name);
            Watch::new(finder, start_time)
        });
        let previous = watch.wanted;
        watch.wanted = previous.max(time);

        let lifecycle = self.lifecycles.entry(key.process).or_default();
        if lifecycle.sampled >= Some(key.exec_count) {
            return;
        }
        let is_first = lifecycle.sampled.replace(key.exec_count).is_none();
        if is_first && lifecycle.fork.is_none() {
            lifecycle.fork = earlier_fork(watch, key);
        }
        // The notice of an exec may be lost, or still to come.
        if !is_first && !lifecycle.execs.iter().any(|exec| exec.0 == key.exec_count) {
            self.exec(previous, key);
        }
    }

    /// `key` at `time`, and then each program that it is a copy of, at the time of the copy.
    fn lineage(&self, key: ProgramKey, time: u64) -> impl Iterator<Item = (ProgramKey, u64)> {
        let parent = |(key, _): &(ProgramKey, u64)| {
            let fork = self.lifecycles.get(&key.process)?.fork?;
            (fork.0.exec_count == key.exec_count).then_some(fork)
        };
        std::iter::successors(Some((key, time)), parent).take(MAX_GENERATIONS)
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
            let exec_count = self.lifecycles.get(&process)?.sampled?;
            Some(self.lineage(process.program(exec_count), 0).skip(1))
        });
        for (parent, time) in forks.flatten().collect::<Vec<_>>() {
            let ProcessKey { pid, start_time } = parent.process;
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
            let lifecycle = self.lifecycles.get(&process);
            let has_exited = lifecycle.is_some_and(|lifecycle| lifecycle.exit.is_some());
            let directory_of = |process| self.watches.get(&process)?.finder.dump_directory.as_ref();
            let without_directory = lifecycle.filter(|_| directory_of(process).is_none());
            let inherited = without_directory
                .and_then(|lifecycle| directory_of(lifecycle.fork?.0.process).cloned());
            let Some(watch) = self.watches.get_mut(&process) else {
                continue;
            };
            watch.finder.dump_directory = watch.finder.dump_directory.take().or(inherited);
            if watch.poll(has_exited, is_last, self.agent_directory.as_deref()) {
                finders.push(process);
            }
        }
        for process in finders {
            self.check_sharing(process);
        }
    }

    /// Containers that share `/tmp` can have processes with one ID, and so one file.
    fn check_sharing(&mut self, process: ProcessKey) {
        let outlives = |one: &ProcessKey, other: &ProcessKey| {
            let exit = self
                .lifecycles
                .get(one)
                .and_then(|lifecycle| lifecycle.exit);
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
            (self.watches.entry(process)).and_modify(|watch| watch.mark_shared(&path));
        }
    }

    /// Whether a later poll could change an answer about `time`.
    pub fn may_learn(&self, key: ProgramKey, time: u64) -> bool {
        self.lineage(key, time).any(|(key, time)| {
            let watch = self.watches.get(&key.process);
            watch.is_none_or(|watch| watch.may_learn(time))
        })
    }

    /// What lay at `address` in `key` at `time`, with its source and its unwind record.
    ///
    /// `None` if the JIT's files do not reach that time, or not yet: see [`Self::may_learn`].
    pub fn resolve(
        &self,
        key: ProgramKey,
        address: RuntimeAddress,
        time: u64,
    ) -> Option<Answer<'_>> {
        let mut own = None;
        for (key, time) in self.lineage(key, time) {
            let execs = self
                .lifecycles
                .get(&key.process)
                .map(|lifecycle| &lifecycle.execs);
            let exec = execs.and_then(|execs| execs.iter().find(|it| it.0 == key.exec_count));
            let since = exec.map_or(key.process.start_time, |exec| exec.1);
            let is_replaced = execs.is_some_and(|all| all.iter().any(|it| it.0 > key.exec_count));
            let Some(watch) = self.watches.get(&key.process) else {
                break;
            };
            let (owner, is_map) = watch.owner(address.0, since, time)?;
            let mut answer = Answer {
                owner,
                reporter: (key.process, is_map),
            };
            match &mut answer.owner {
                // Its parent's names hold only if its own cannot have been missed.
                Owner::Never | Owner::NotYet if watch.may_have_missed(is_replaced) => {
                    return own.or(Some(answer));
                }
                Owner::Never | Owner::NotYet => _ = own.get_or_insert(answer),
                Owner::Code(found) if own.is_some() => {
                    // Those are times in the parent's lifecycle.
                    found.steady = 0..0;
                    return Some(answer);
                }
                _ => return Some(answer),
            }
        }
        own
    }

    /// Why an address that got `answer` has no name, if the user can do something about it.
    pub(crate) fn explain(
        &self,
        process: ProcessKey,
        answer: Option<&Answer<'_>>,
    ) -> Option<String> {
        let watch = self.watches.get(&process)?;
        watch.explain(answer.map(|answer| &answer.owner))
    }

    /// Whether any process is still followed, so that a poll can find something.
    pub fn is_active(&self) -> bool {
        self.watches.values().any(|watch| !watch.is_finished)
    }

    /// Whether any perf map is followed. A map's lines are dated by the polls that find them.
    pub fn follows_map(&self) -> bool {
        self.watches.values().any(Watch::follows_map)
    }

    /// The running JVMs that have no agent.
    pub fn jvms_without_agent(&self) -> impl Iterator<Item = ProcessKey> {
        let watches = self.watches.iter().filter(|(_, watch)| {
            watch.finder.runtime == Runtime::Java && watch.lacks_dump() && !watch.is_finished
        });
        watches.map(|(&process, _)| process)
    }

    /// Whether a process exited so long ago that no more will be heard of it.
    pub(crate) fn has_expired(&self, process: ProcessKey, now: u64) -> bool {
        let exit = self
            .lifecycles
            .get(&process)
            .and_then(|lifecycle| lifecycle.exit);
        exit.is_some_and(|exit| exit + EXPIRY < now)
    }

    /// Forgets the processes that are history, but for `wanted` and those whose code lifecycles on.
    pub(crate) fn forget(&mut self, now: u64, wanted: impl Iterator<Item = ProcessKey>) {
        let current = self
            .lifecycles
            .keys()
            .filter(|&&it| !self.has_expired(it, now));
        let mut keep = FxHashSet::default();
        for process in current.copied().chain(wanted) {
            keep.insert(process);
            let lifecycle = self.lifecycles.get(&process);
            let is_copy =
                |lifecycle: &&Lifecycle| lifecycle.execs.is_empty() || lifecycle.sampled.is_some();
            if let Some((parent, time)) = lifecycle
                .filter(is_copy)
                .and_then(|lifecycle| lifecycle.fork)
            {
                keep.extend(self.lineage(parent, time).map(|(key, _)| key.process));
            }
        }
        self.lifecycles.retain(|process, _| keep.contains(process));
        self.watches.retain(|process, _| keep.contains(process));
    }
}

/// The fork that made a process, if that came before the recording: a server's worker, say.
fn earlier_fork(watch: &Watch, key: ProgramKey) -> Option<(ProgramKey, u64)> {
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
    let parent = ProcessKey::new(pid, start_time).program(key.exec_count);
    Some((parent, key.process.start_time))
}
