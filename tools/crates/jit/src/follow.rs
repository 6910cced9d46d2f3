// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds and reads the jitdump and the perf map of one process. This runs in a helper.
//!
//! The recorder sends an [`Order`] for each poll, and the process's [`Follower`] answers with an
//! [`Update`], which the recorder applies to its [`Watch`](crate::watch::Watch).

use crate::clock::{self, MILLISECOND, SECOND};
use crate::dump::{Dump, DumpOwner, is_from_llvm};
use crate::find::{Finder, Opened};
use crate::journal::{Change, Journal};
use crate::map::Map;
use crate::tail::{Format, Tail};
use oxprof_host::path::{Identity, identity};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ProcessKey, Runtime};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::Path;

/// The longest pause between two searches for a jitdump. A search reads all of the process's
/// mappings, so the pause doubles after each search until it reaches this limit.
const MAX_SEARCH_PAUSE: u64 = SECOND;
const FIRST_SEARCH_PAUSE: u64 = 50 * MILLISECOND;

/// Which process to follow.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    pub process: ProcessKey,
    /// The ID in the process's own PID namespace. `None` for a parent that was never sampled.
    pub inner_pid: Option<u32>,
    /// The process's name, which is empty for such a parent.
    pub name: Vec<u8>,
    /// The ID of the process's user.
    pub user: u32,
}

/// Asks for one poll of a process, and says what the recorder knows of it by now.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub subject: Subject,
    /// The process that forked this one, if that has been reported.
    pub parent: Option<ProcessKey>,
    /// The latest time that will be asked about.
    pub wanted: u64,
    /// When the process last called exec, or 0 if no exec has been reported.
    pub exec_time: u64,
    pub has_exited: bool,
    /// An exec or the attaching of the agent calls for a new search, whatever the pause.
    pub must_search: bool,
    /// This may be the last poll, so no pause between searches applies.
    pub is_last: bool,
    /// The directory of the parent's jitdump.
    pub parents_directory: Option<OsString>,
    /// The directory in which our JVMTI agent writes.
    pub agent_directory: Option<OsString>,
}

/// How far one of a process's two files has been read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileState {
    /// The identity and path of the latest file, which are kept after the file is closed.
    pub file: Option<(Identity, OsString)>,
    /// While the file is open, its [`Format::lateness`].
    pub lateness: Option<u64>,
    /// The time up to which the changes so far give a full account.
    pub known_until: u64,
    /// Whether any bytes were skipped as invalid.
    pub has_junk: bool,
}

/// What a follower knows, apart from the code.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub dump: FileState,
    pub map: FileState,
    /// The jitdump is the parent's, so the search for one of the process's own goes on.
    pub has_inherited_dump: bool,
    /// When the last search for a jitdump was made or found to be unnecessary, or 0 before the
    /// first poll.
    pub searched: u64,
    /// The process has exited, and its files have been read to their ends.
    pub is_finished: bool,
    /// Why a file was refused or given up, as a message that begins with its path.
    pub fault: Option<String>,
    pub runtime: Option<Runtime>,
    /// See [`Finder::is_out_of_reach`].
    pub is_out_of_reach: bool,
    /// See [`Finder::dump_directory`].
    pub dump_directory: Option<OsString>,
}

/// The result of one poll.
#[derive(Serialize, Deserialize)]
pub struct Update {
    pub process: ProcessKey,
    pub state: State,
    /// What is new in the jitdump and in the perf map.
    pub changes: [Vec<Change>; 2],
    /// This answers an [`Order::is_last`], and has reached the ends of the files.
    pub is_caught_up: bool,
    /// The process whose copy this one is, if no fork has been reported. It is sent only once.
    pub earlier_parent: Option<ProcessKey>,
}

/// A process's jitdump or its perf map. If a new file replaces the old one, it is followed instead.
#[derive(Default)]
struct FollowedFile<F> {
    /// The open file. `None` before a file is found, after an error, and once the file of an exited
    /// process has been read to its end.
    tail: Option<Tail<F>>,
    state: FileState,
    changes: Vec<Change>,
}

impl<F: Format> FollowedFile<F> {
    /// Returns whether a search is worthwhile: no file has been found, or the open file was deleted
    /// and another may have taken its name.
    fn needs_file(&self) -> bool {
        self.state.file.is_none() || self.tail.as_ref().is_some_and(|tail| tail.is_deleted)
    }

    /// Switches to `opened` unless that is the current file. Nothing was written to the file before
    /// the time `absent`.
    fn follow(&mut self, opened: Opened, format: F, absent: u64) {
        if self.state.file.as_ref().map(|file| file.0) != Some(opened.identity) {
            self.tail = Some(Tail::new(opened.file, format, absent));
            self.state.file = Some((opened.identity, opened.path.into()));
        }
    }

    /// Reads one batch of new data, and returns whether nothing is left. `is_dead` says that the
    /// process has exited. If the file proves unusable, its names are invalidated and the reason is
    /// stored in `fault`.
    fn read_new(&mut self, is_dead: bool, fault: &mut Option<String>) -> bool {
        let state = &mut self.state;
        let (Some(tail), Some((_, path))) = (&mut self.tail, &state.file) else {
            return true;
        };
        let result = tail.read_new(is_dead, &mut self.changes);
        state.known_until = tail.known_until();
        state.has_junk |= tail.format.junk() > 0;
        match &result {
            Ok(true) if is_dead => self.tail = None,
            Ok(_) => {}
            Err(why) => {
                *fault = Some(format!("{} {why}", Path::new(path).display()));
                self.changes.invalidate(state.known_until);
                (self.tail, state.known_until) = (None, u64::MAX);
            }
        }
        state.lateness = self.tail.as_ref().map(|tail| tail.format.lateness());
        result != Ok(false)
    }
}

/// Searches for the files of one process, and reads them as they grow.
pub struct Follower {
    finder: Finder,
    dump: FollowedFile<Dump>,
    map: FollowedFile<Map>,
    has_inherited_dump: bool,
    searched: u64,
    search_pause: u64,
    /// When the perf map was last looked for.
    probed: u64,
    fault: Option<String>,
}

impl Follower {
    pub fn new(subject: &Subject) -> Self {
        let ProcessKey { pid, start_time } = subject.process;
        let Subject { name, user, .. } = subject;
        Self {
            finder: Finder::new(pid, start_time, subject.inner_pid, name, *user),
            dump: FollowedFile::default(),
            map: FollowedFile::default(),
            has_inherited_dump: false,
            searched: 0,
            search_pause: FIRST_SEARCH_PAUSE,
            probed: 0,
            fault: None,
        }
    }

    /// Searches for the process's files if a search is due, and reads one batch of each.
    pub fn poll(&mut self, order: &Order) -> Update {
        let (now, is_first) = (clock::now(), self.searched == 0);
        let is_alive = || self.finder.process.as_ref().is_some_and(ProcDir::is_alive);
        let is_dead = order.has_exited || ((order.is_last || is_first) && !is_alive());
        let wants_parent = is_first && order.parent.is_none() && order.subject.inner_pid.is_some();
        let earlier_parent = self.finder.process.as_ref().filter(|_| wants_parent);
        let earlier_parent = earlier_parent.and_then(forking_parent);
        if self.finder.dump_directory.is_none() {
            self.finder.dump_directory = order.parents_directory.as_ref().map(Into::into);
        }

        let must_search = is_first || order.must_search;
        let is_due = is_dead || order.is_last || now >= self.searched + self.search_pause;
        if !(must_search || self.has_inherited_dump || self.dump.needs_file()) {
            self.searched = now;
        } else if must_search || (is_due && self.searched <= order.wanted) {
            self.search_for_dump(order);
            self.searched = now;
            self.search_pause = MAX_SEARCH_PAUSE.min(2 * self.search_pause);
        }
        if self.map.needs_file() && now <= order.wanted.saturating_add(SECOND).max(self.searched) {
            if let Some(opened) = self.finder.map() {
                // No line is dated before the map was created or last found missing. Thus a map
                // that a JVM writes at its exit names no earlier samples.
                let absent = clock::created(&opened.file).max(self.probed);
                let map = Map::new(self.finder.stale_bytes(&opened, order.exec_time));
                self.map.follow(opened, map, absent);
                // Node flushes each line, so its map is whole even if it happens to end with a block.
                if let Some(tail) = &mut self.map.tail {
                    tail.is_unbuffered |= self.finder.runtime == Runtime::Node;
                }
            }
            self.probed = now;
        }

        let fault = &mut self.fault;
        let is_all = self.dump.read_new(is_dead, fault) & self.map.read_new(is_dead, fault);
        let state = State {
            dump: self.dump.state.clone(),
            map: self.map.state.clone(),
            has_inherited_dump: self.has_inherited_dump,
            searched: self.searched,
            is_finished: is_dead && is_all,
            fault: self.fault.clone().or_else(|| self.finder.refusal.clone()),
            runtime: Some(self.finder.runtime),
            is_out_of_reach: self.finder.is_out_of_reach,
            dump_directory: self.finder.dump_directory.clone().map(Into::into),
        };
        Update {
            process: order.subject.process,
            state,
            changes: [&mut self.dump.changes, &mut self.map.changes].map(std::mem::take),
            is_caught_up: order.is_last && is_all,
            earlier_parent,
        }
    }

    fn search_for_dump(&mut self, order: &Order) {
        let elsewhere = order.agent_directory.as_ref().map(Path::new);
        let Some(opened) = self.finder.dump(elsewhere) else {
            return;
        };
        self.has_inherited_dump = opened.is_inherited;
        let process = self.finder.process.as_ref();
        let dump = Dump::new(DumpOwner {
            inheriting_pid: opened.is_inherited.then_some(self.finder.inner_pid),
            start_time: if opened.is_inherited {
                0
            } else {
                order.subject.process.start_time
            },
            clock_offset: process.and_then(ProcDir::clock_offset).unwrap_or(0),
            uses_llvm: is_from_llvm(&opened.path),
        });
        self.dump.follow(opened, dump, 0);
    }
}

/// Works out from `/proc` which process `child` is a copy of, for a fork that was not reported. A
/// server's worker, for example, may have been forked before the recording began.
fn forking_parent(child: &ProcDir) -> Option<ProcessKey> {
    let pid = child.stat().filter(|stat| stat.is_fork)?.parent;
    let parent = ProcDir::open(pid).ok()?;
    // The present parent may not be the program that forked: the child may be an orphan, or the
    // parent may have called exec since. In both cases the auxiliary vectors differ, because they
    // hold randomised addresses.
    let program = |process: &ProcDir| {
        let file = identity(&process.locate("exe").ok()?)?;
        Some((file, process.read("auxv")))
    };
    if program(child)? != program(&parent)? {
        return None;
    }
    let start_time = parent.stat()?.start.saturating_sub(clock::suspended());
    Some(ProcessKey::new(pid, start_time))
}
