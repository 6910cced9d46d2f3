// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers, for any process, what code lay at an address at a given time.
//!
//! Each process's own files are handled by a [`Watch`]. This module adds what involves several
//! processes or programs: a fork passes code on to the child, and an exec discards all code.
//! [`polling`] keeps the watches up to date.

mod polling;

use crate::clock::SECOND;
use crate::follow::Subject;
use crate::history::Owner;
use crate::watch::Watch;
use oxprof_abi::Task;
use oxprof_profile::{ByteSlice, ProcessKey, ProgramKey, RuntimeAddress};
use polling::Helpers;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::PathBuf;

/// A look-up asks at most this many processes: the sampled one and its ancestors.
const MAX_GENERATIONS: usize = 32;
/// How long a process is remembered after its exit, because its samples and the forks of its
/// children may arrive late.
const EXPIRY: u64 = 10 * SECOND;

/// The fork, execs and exit of one process, as far as they have been reported.
#[derive(Default)]
struct Lifecycle {
    /// The parent's program that the process was forked from, and the time of the fork.
    fork: Option<(ProgramKey, u64)>,
    /// For each exec, the exec count of the new program and the time at which that program began.
    execs: Vec<(u64, u64)>,
    /// The greatest exec count with which the process was sampled in anonymous code.
    sampled: Option<u64>,
    /// When the process exited.
    exit: Option<u64>,
}

/// The result of [`Resolver::resolve`].
#[derive(Clone, Debug)]
pub struct Answer<'a> {
    /// What lay at the address.
    pub owner: Owner<'a>,
    /// The history that gave the answer: the process whose files were read, and whether the file
    /// was its perf map rather than its jitdump.
    pub(crate) reporter: (ProcessKey, bool),
}

/// Follows the perf maps and jitdumps of all the processes that run anonymous code.
///
/// Report each [fork](Self::fork), [exec](Self::exec) and [exit](Self::exit), and announce each
/// sample in anonymous code with [`Self::want`]. Call [`Self::poll`] regularly to read the files.
/// [`Self::resolve`] then answers from memory. A forked child inherits the code that its parent had
/// at the fork, so the parent's files are followed too.
///
/// Any other process costs only a table entry, and no system call.
#[derive(Default)]
pub struct Resolver {
    lifecycles: FxHashMap<ProcessKey, Lifecycle>,
    watches: FxHashMap<ProcessKey, Watch>,
    helpers: Helpers,
    /// The directory in which our JVMTI agent writes its jitdumps. It is searched when a process
    /// has no jitdump mapped, as after its exit.
    pub agent_directory: Option<PathBuf>,
}

impl Resolver {
    /// Notes that `child` was forked at `time` from the program `parent`.
    pub fn fork(&mut self, time: u64, child: ProcessKey, parent: ProgramKey) {
        self.lifecycles.entry(child).or_default().fork = Some((parent, time));
    }

    /// Notes that a process began the program `key` at `time`.
    pub fn exec(&mut self, time: u64, key: ProgramKey) {
        let execs = &mut self.lifecycles.entry(key.process).or_default().execs;
        execs.retain(|&(count, _)| count != key.exec_count);
        execs.push((key.exec_count, time));
        self.search_again(key.process);
    }

    /// Makes the next poll search for new files of `process`, as is needed after attaching the
    /// agent.
    pub fn search_again(&mut self, process: ProcessKey) {
        if let Some(watch) = self.watches.get_mut(&process) {
            watch.must_search = true;
        }
    }

    /// Notes that `process` exited at `time`.
    pub fn exit(&mut self, time: u64, process: ProcessKey) {
        self.lifecycles.entry(process).or_default().exit = Some(time);
    }

    /// Announces that `task` has a sample at `time` with frames in anonymous code. From the next
    /// poll on, the files of its process are followed.
    pub fn want(&mut self, task: &Task, time: u64) {
        let key = ProgramKey::of(task);
        let watch = self.watches.entry(key.process).or_insert_with(|| {
            let name = task.process_name.split_str("\0").next().unwrap_or_default();
            let subject = Subject {
                process: key.process,
                inner_pid: Some(task.inner_pid),
                name: name.into(),
                user: task.user.uid,
            };
            Watch::new(subject, self.helpers.assign(task.user))
        });
        let previous = watch.wanted;
        watch.wanted = previous.max(time);

        let lifecycle = self.lifecycles.entry(key.process).or_default();
        if lifecycle.sampled >= Some(key.exec_count) {
            return;
        }
        let is_first = lifecycle.sampled.replace(key.exec_count).is_none();
        // The exec count has risen, but the exec's side-band record is lost or still to come. The
        // exec is dated at the previous sample, which is the earliest that it can have happened.
        if !is_first && !lifecycle.execs.iter().any(|exec| exec.0 == key.exec_count) {
            self.exec(previous, key);
        }
    }

    /// Yields `key` with `time`, and then each ancestor whose code `key` inherited, with the time
    /// of the fork. The chain ends at a process that has called exec since its fork.
    fn ancestry(&self, key: ProgramKey, time: u64) -> impl Iterator<Item = (ProgramKey, u64)> {
        let parent = |(key, _): &(ProgramKey, u64)| {
            let fork = self.lifecycles.get(&key.process)?.fork?;
            (fork.0.exec_count == key.exec_count).then_some(fork)
        };
        std::iter::successors(Some((key, time)), parent).take(MAX_GENERATIONS)
    }

    /// Returns whether a later poll could change an answer about the program `key` at `time`. A
    /// sample should wait while this is true.
    pub fn may_learn(&self, key: ProgramKey, time: u64) -> bool {
        self.ancestry(key, time).any(|(key, time)| {
            let watch = self.watches.get(&key.process);
            watch.is_none_or(|watch| watch.may_learn(time))
        })
    }

    /// Returns what lay at `address` in the program `key` at `time`. If the process had reported no
    /// code there, its ancestors are asked about the time of the fork.
    ///
    /// Returns `None` if the JIT's files do not reach that time. [`Self::may_learn`] says whether
    /// they still may.
    pub fn resolve(
        &self,
        key: ProgramKey,
        address: RuntimeAddress,
        time: u64,
    ) -> Option<Answer<'_>> {
        let mut own = None;
        for (key, time) in self.ancestry(key, time) {
            let execs = self.lifecycles.get(&key.process).map(|it| &it.execs);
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
                // The parent is asked only if no report of this process can have been missed, since
                // a missed load could have replaced the parent's code.
                Owner::Never | Owner::NotYet if watch.may_have_missed(is_replaced) => {
                    return own.or(Some(answer));
                }
                Owner::Never | Owner::NotYet => _ = own.get_or_insert(answer),
                Owner::Code(found) if own.is_some() => {
                    // The range holds times of the ancestor, and says nothing about the child's
                    // samples.
                    found.valid = 0..0;
                    return Some(answer);
                }
                _ => return Some(answer),
            }
        }
        own
    }

    /// Says why a frame of `process` that got `answer` has no name, if the user can do something
    /// about it.
    pub(crate) fn explain(
        &self,
        process: ProcessKey,
        answer: Option<&Answer<'_>>,
    ) -> Option<String> {
        let watch = self.watches.get(&process)?;
        watch.explain(answer.map(|answer| &answer.owner))
    }

    /// Returns whether any process is still followed, so that a poll can find something.
    pub fn is_active(&self) -> bool {
        self.watches.values().any(|watch| !watch.state.is_finished)
    }

    /// Returns whether any perf map is followed. A map's lines are dated by the polls that find
    /// them, so polls should then be frequent.
    pub fn follows_map(&self) -> bool {
        self.watches.values().any(Watch::follows_map)
    }

    /// Lists the followed JVMs that are still running and have no jitdump, and so need the agent.
    pub fn jvms_without_agent(&self) -> impl Iterator<Item = ProcessKey> {
        let watches = self.watches.iter().filter(|(_, watch)| watch.needs_agent());
        watches.map(|(&process, _)| process)
    }

    /// Returns whether `process` has had anonymous frames, and has not been forgotten since its exit.
    pub fn remembers(&self, process: ProcessKey) -> bool {
        self.watches.contains_key(&process)
    }

    fn exit_time(&self, process: ProcessKey) -> Option<u64> {
        self.lifecycles.get(&process)?.exit
    }

    /// Returns whether `process` exited more than [`EXPIRY`] before `now`.
    pub(crate) fn has_expired(&self, process: ProcessKey, now: u64) -> bool {
        let exit = self.exit_time(process);
        exit.is_some_and(|exit| exit + EXPIRY < now)
    }

    /// Forgets the processes that have expired. Those in `wanted` are kept, and so are the
    /// ancestors whose code a remaining process may have inherited.
    pub(crate) fn forget(&mut self, now: u64, wanted: impl Iterator<Item = ProcessKey>) {
        let known = self.lifecycles.keys();
        let current = known.filter(|&&it| !self.has_expired(it, now));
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
                keep.extend(self.ancestry(parent, time).map(|(key, _)| key.process));
            }
        }
        self.lifecycles.retain(|process, _| keep.contains(process));
        self.watches.retain(|process, _| keep.contains(process));
        self.dismiss_idle_helpers();
    }
}
