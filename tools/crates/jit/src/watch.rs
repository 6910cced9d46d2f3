// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the jitdump and the perf map of one process, and combines their answers.

use crate::clock::{self, MILLISECOND, SECOND};
use crate::dump::{Dump, DumpOwner};
use crate::find::{Finder, Opened};
use crate::history::{History, Owner};
use crate::map::Map;
use crate::tail::{Format, Tail};
use oxprof_host::path::Identity;
use std::path::{Path, PathBuf};

/// The longest pause between two searches for a jitdump. A search reads all of the process's
/// mappings, so the pause doubles after each search until it reaches this limit.
const MAX_SEARCH_PAUSE: u64 = SECOND;
const FIRST_SEARCH_PAUSE: u64 = 50 * MILLISECOND;

/// A process's jitdump or its perf map, and the history that has been read from it. If a new file
/// replaces the old one, the new file adds to the same history.
#[derive(Default)]
struct FollowedFile<F> {
    /// The open file. `None` before a file is found, after an error, and once the file of an exited
    /// process has been read to its end.
    tail: Option<Tail<F>>,
    /// The identity and path of the latest file, which are kept after the file is closed.
    file: Option<(Identity, PathBuf)>,
    history: History,
    /// The time up to which `history` can answer.
    known_until: u64,
    /// Whether any bytes were skipped as invalid.
    has_junk: bool,
}

impl<F: Format> FollowedFile<F> {
    /// Returns whether a search is worthwhile: no file has been found, or the open file was deleted
    /// and another may have taken its name.
    fn needs_file(&self) -> bool {
        self.file.is_none() || self.tail.as_ref().is_some_and(|tail| tail.is_deleted)
    }

    /// Returns whether the file is still open and has not been read far enough to name a sample at
    /// `time`.
    fn is_behind(&self, time: u64) -> bool {
        let lateness = self.tail.as_ref().map(|tail| tail.format.lateness());
        lateness.is_some_and(|lateness| self.known_until < time.saturating_add(lateness))
    }

    /// Switches to `opened` unless that is the current file, and returns whether it switched.
    /// Nothing was written to the file before the time `absent`.
    fn follow(&mut self, opened: Opened, format: F, absent: u64) -> bool {
        let is_new = self.file.as_ref().map(|file| file.0) != Some(opened.identity);
        if is_new {
            self.tail = Some(Tail::new(opened.file, format, absent));
            self.file = Some((opened.identity, opened.path));
        }
        is_new
    }

    /// Reads one batch of new data, or all of it if `to_end`, and returns whether nothing is left.
    /// `is_dead` says that the process has exited. If the file proves unusable, its names are
    /// invalidated and the reason is stored in `fault`.
    fn read_new(&mut self, is_dead: bool, to_end: bool, fault: &mut Option<String>) -> bool {
        while let (Some(tail), Some((_, path))) = (&mut self.tail, &self.file) {
            let result = tail.read_new(is_dead, &mut self.history);
            self.known_until = tail.known_until();
            self.has_junk |= tail.format.junk() > 0;
            match result {
                Ok(true) if is_dead => self.tail = None,
                Ok(false) if to_end => {}
                Ok(is_all) => return is_all,
                Err(why) => {
                    *fault = Some(format!("{} {why}", path.display()));
                    self.history.invalidate(self.known_until);
                    (self.tail, self.known_until) = (None, u64::MAX);
                }
            }
        }
        true
    }
}

/// Follows the files of one process.
///
/// The [`Resolver`](crate::Resolver) makes a watch for each process that was sampled in anonymous
/// code, and for the ancestors from which such a process inherited code. [`Self::poll`] searches
/// for the files and reads them, and [`Self::owner`] answers from what has been read. A watch does
/// not look at other processes; the resolver handles inheritance.
pub struct Watch {
    pub finder: Finder,
    start_time: u64,
    dump: FollowedFile<Dump>,
    map: FollowedFile<Map>,
    /// The jitdump is the parent's, so the search for one of the process's own goes on.
    has_inherited_dump: bool,
    /// The latest time that will be asked about: that of the process's newest sample, or of the
    /// fork of a sampled child.
    pub wanted: u64,
    /// When the process last called exec, or 0 if no exec has been reported.
    pub exec_time: u64,
    /// When the last search for a jitdump was made or found to be unnecessary, or 0 before the
    /// first poll.
    searched: u64,
    search_pause: u64,
    /// When the perf map was last looked for.
    probed: u64,
    /// When an exec or the attaching of the agent last called for a new search, whatever the pause.
    pub search_requested: u64,
    /// The process has exited, and its files have been read to their ends.
    pub is_finished: bool,
    /// A process in another PID namespace writes to one of the same files.
    is_shared: bool,
    /// Why a file was given up, as a message that begins with its path.
    fault: Option<String>,
}

impl Watch {
    pub fn new(finder: Finder, start_time: u64) -> Self {
        Self {
            finder,
            start_time,
            dump: FollowedFile::default(),
            map: FollowedFile::default(),
            has_inherited_dump: false,
            wanted: 0,
            exec_time: 0,
            searched: 0,
            search_pause: FIRST_SEARCH_PAUSE,
            probed: 0,
            search_requested: 0,
            is_finished: false,
            is_shared: false,
            fault: None,
        }
    }

    pub fn is_alive(&self) -> bool {
        self.finder.process.as_ref().is_some_and(|it| it.is_alive())
    }

    /// Returns whether a perf map is open. Its lines are dated by the polls that find them.
    pub fn follows_map(&self) -> bool {
        self.map.tail.is_some()
    }

    /// Returns whether a search has been made and no jitdump was found.
    pub fn lacks_dump(&self) -> bool {
        self.searched > 0 && self.dump.file.is_none()
    }

    fn needs_search(&self) -> bool {
        self.has_inherited_dump || self.searched <= self.search_requested || self.dump.needs_file()
    }

    /// Searches for the process's files if a search is due, and reads what is new in them. Returns
    /// whether a new file was found.
    ///
    /// `has_exited` says that the process's exit was reported. `is_last` ignores the pause between
    /// searches and reads the files to their ends. `elsewhere` is a further directory in which to
    /// search for a jitdump.
    pub fn poll(&mut self, has_exited: bool, is_last: bool, elsewhere: Option<&Path>) -> bool {
        if self.is_finished {
            return false;
        }
        let now = clock::now();
        let is_dead = has_exited || ((is_last || self.searched == 0) && !self.is_alive());
        let is_due = is_dead || is_last || now >= self.searched + self.search_pause;
        let mut found_file = false;
        if !self.needs_search() {
            self.searched = now;
        } else if self.searched <= self.search_requested || (is_due && self.searched <= self.wanted)
        {
            if let Some(opened) = self.finder.dump(elsewhere) {
                self.has_inherited_dump = opened.is_inherited;
                let process = self.finder.process.as_ref();
                let dump = Dump::new(DumpOwner {
                    inheriting_pid: self.has_inherited_dump.then_some(self.finder.inner_pid),
                    start_time: if self.has_inherited_dump {
                        0
                    } else {
                        self.start_time
                    },
                    clock_offset: process.and_then(|it| it.clock_offset()).unwrap_or(0),
                });
                found_file |= self.dump.follow(opened, dump, 0);
            }
            self.searched = now;
            self.search_pause = MAX_SEARCH_PAUSE.min(2 * self.search_pause);
        }
        if self.map.needs_file() && now <= self.wanted.saturating_add(SECOND).max(self.searched) {
            if let Some(opened) = self.finder.map() {
                // No line is dated before the map was created or last found missing. Thus a map
                // that a JVM writes at its exit names no earlier samples.
                let absent = clock::created(&opened.file).max(self.probed);
                let map = Map::new(self.finder.stale_bytes(&opened, self.exec_time));
                found_file |= self.map.follow(opened, map, absent);
            }
            self.probed = now;
        }

        let is_all = self.dump.read_new(is_dead, is_last, &mut self.fault)
            & self.map.read_new(is_dead, is_last, &mut self.fault);
        if is_dead && is_all {
            (self.is_finished, self.finder.process) = (true, None);
        }
        found_file
    }

    /// Lists the files that are named after this process, which excludes an inherited jitdump.
    pub fn own_files(&self) -> impl Iterator<Item = &(Identity, PathBuf)> {
        let dump = self.dump.file.iter().filter(|_| !self.has_inherited_dump);
        dump.chain(&self.map.file)
    }

    /// Stops trusting the process's files, because another process writes to `path` as well.
    pub fn mark_shared(&mut self, path: &Path) {
        self.is_shared = true;
        self.fault = Some(format!(
            "{} is shared by processes of several PID namespaces; give each its own directory",
            path.display()
        ));
    }

    /// Returns whether the process may have reported code that was never read. `is_replaced` says
    /// that the process has since begun another program, which may have truncated the files.
    pub fn may_have_missed(&self, is_replaced: bool) -> bool {
        let has_file = self.own_files().next().is_some();
        let is_faulty = self.fault.is_some() || self.finder.refusal.is_some();
        (has_file && is_replaced) || is_faulty || self.dump.has_junk || self.finder.is_out_of_reach
    }

    /// Returns whether a later poll could change what is known about `time`.
    pub fn may_learn(&self, time: u64) -> bool {
        let is_behind = self.dump.is_behind(time) || self.map.is_behind(time);
        !self.is_finished && (is_behind || self.searched < time)
    }

    /// Returns what lay at `address` at `time`, and whether that answer comes from the perf map.
    /// Returns `None` if the files do not reach that time. `since` is when the program began.
    ///
    /// The jitdump is asked first, since its times are more exact. The perf map answers if the
    /// jitdump has never named the address or does not reach the time.
    pub fn owner(&self, address: u64, since: u64, time: u64) -> Option<(Owner<'_>, bool)> {
        if self.is_shared {
            return Some((Owner::Gone, false));
        }
        if self.searched < time && !self.is_finished {
            return None;
        }
        fn ask<F>(
            source: &FollowedFile<F>,
            address: u64,
            since: u64,
            time: u64,
        ) -> Option<Owner<'_>> {
            let mut owner = source.history.owner(address, since, time);
            if let Owner::Code(found) = &mut owner {
                found.valid.end = found.valid.end.min(source.known_until);
            }
            (source.file.is_none() || time <= source.known_until).then_some(owner)
        }
        match ask(&self.dump, address, since, time) {
            Some(Owner::Never) => {}
            Some(owner) => return Some((owner, false)),
            None if self.map.file.is_some() => {}
            None => return None,
        }
        let mut owner = ask(&self.map, address, since, time)?;
        if let (Owner::Code(found), Some(_)) = (&mut owner, &self.dump.file) {
            // The jitdump may answer for another time, so this answer must not be cached.
            found.valid = 0..0;
        }
        Some((owner, true))
    }

    /// Says why a frame for which [`Self::owner`] gave `owner` has no name, and what the user can
    /// do about it. Returns `None` if the process has a valid jitdump that just does not list the
    /// code.
    pub fn explain(&self, owner: Option<&Owner<'_>>) -> Option<String> {
        let remedy = self.finder.runtime.remedy();
        if let Some(fault) = self.fault.as_ref().or(self.finder.refusal.as_ref()) {
            return Some(fault.clone());
        }
        if let (true, Some((_, path))) = (self.dump.has_junk, &self.dump.file) {
            return Some(format!("{} is damaged; {remedy}", path.display()));
        }
        let why = match owner {
            None => "its JIT had not written out the names yet",
            Some(_) if self.dump.file.is_some() => return None,
            Some(Owner::NotYet) => "its perf map was written only afterwards",
            Some(_) if self.map.file.is_some() => "its perf map does not list that code",
            Some(_) => "it has no perf map or jitdump file",
        };
        Some(format!("{why}; {remedy}"))
    }
}
