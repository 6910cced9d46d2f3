// SPDX-License-Identifier: MIT OR Apache-2.0

//! One process that runs anonymous code: its files, and what they have said so far.

use crate::clock::{self, MILLISECOND, SECOND};
use crate::dump::{Dump, DumpOwner};
use crate::find::{Finder, Opened};
use crate::history::{History, Owner};
use crate::map::Map;
use crate::tail::{Format, Tail};
use oxprof_host::path::Identity;
use std::path::{Path, PathBuf};

/// A search for a jitdump file reads all the mappings, so the pause after one doubles up to this.
const MAX_SEARCH_PAUSE: u64 = SECOND;
const FIRST_SEARCH_PAUSE: u64 = 50 * MILLISECOND;

/// One kind of file, and all that files of that kind have said.
struct FollowedFile<F> {
    /// `None` before a file is found, and once it can say no more.
    tail: Option<Tail<F>>,
    /// The latest file.
    file: Option<(Identity, PathBuf)>,
    history: History,
    settled: u64,
    has_junk: bool,
}

impl<F: Format> FollowedFile<F> {
    fn new() -> Self {
        Self {
            tail: None,
            file: None,
            history: History::default(),
            settled: 0,
            has_junk: false,
        }
    }

    /// Whether there is no file, or another may have taken its name.
    fn is_lacking(&self) -> bool {
        self.file.is_none() || self.tail.as_ref().is_some_and(|tail| tail.is_deleted)
    }

    fn is_behind(&self, time: u64) -> bool {
        let is_behind = |tail: &Tail<F>| self.settled < time.saturating_add(tail.format.lateness());
        self.tail.as_ref().is_some_and(is_behind)
    }

    /// Follows `opened` from now on, and returns whether that is a change.
    fn follow(&mut self, opened: Opened, format: F, absent: u64) -> bool {
        let is_new = self.file.as_ref().map(|file| file.0) != Some(opened.identity);
        if is_new {
            self.tail = Some(Tail::new(opened.file, format, absent));
            self.file = Some((opened.identity, opened.path));
        }
        is_new
    }

    /// Reads on, to the end if `is_thorough`. Returns whether that end was reached.
    fn look(&mut self, is_over: bool, is_thorough: bool, fault: &mut Option<String>) -> bool {
        while let (Some(tail), Some((_, path))) = (&mut self.tail, &self.file) {
            let looked = tail.look(is_over, &mut self.history);
            self.settled = tail.settled();
            self.has_junk |= tail.format.junk() > 0;
            match looked {
                Ok(true) if is_over => self.tail = None,
                Ok(false) if is_thorough => {}
                Ok(is_all) => return is_all,
                Err(why) => {
                    *fault = Some(format!("{} {why}", path.display()));
                    self.history.wipe(self.settled);
                    (self.tail, self.settled) = (None, u64::MAX);
                }
            }
        }
        true
    }
}

pub struct Watch {
    pub finder: Finder,
    start_time: u64,
    dump: FollowedFile<Dump>,
    map: FollowedFile<Map>,
    /// The jitdump file is its parent's, so one of its own may yet appear.
    has_inherited_dump: bool,
    /// The time of its newest sample.
    pub wanted: u64,
    /// When a jitdump file was last looked for.
    searched: u64,
    search_pause: u64,
    /// When a map was last looked for.
    probed: u64,
    /// When it was last given cause to have other files: another program, or the agent.
    pub search_requested: u64,
    /// It has exited, and its files have been read to their ends.
    pub is_finished: bool,
    /// Another process writes to a file of the same name.
    is_shared: bool,
    fault: Option<String>,
}

impl Watch {
    pub fn new(finder: Finder, start_time: u64) -> Self {
        Self {
            finder,
            start_time,
            dump: FollowedFile::new(),
            map: FollowedFile::new(),
            has_inherited_dump: false,
            wanted: 0,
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

    /// Whether a map is being followed, whose lines are dated by when they are seen.
    pub fn follows_map(&self) -> bool {
        self.map.tail.is_some()
    }

    /// Whether a search has found no jitdump file.
    pub fn lacks_dump(&self) -> bool {
        self.searched > 0 && self.dump.file.is_none()
    }

    fn needs_search(&self) -> bool {
        self.has_inherited_dump || self.searched <= self.search_requested || self.dump.is_lacking()
    }

    /// Looks for files and reads on. Returns whether a file was found. `is_last`: leave nothing for
    /// later. `elsewhere`: a further place where a jitdump file may lie.
    pub fn poll(&mut self, has_exited: bool, is_last: bool, elsewhere: Option<&Path>) -> bool {
        if self.is_finished {
            return false;
        }
        let now = clock::now();
        let is_over = has_exited || ((is_last || self.searched == 0) && !self.is_alive());
        let is_due = is_over || is_last || now >= self.searched + self.search_pause;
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
        if self.map.is_lacking() && now <= self.wanted.saturating_add(SECOND).max(self.searched) {
            if let Some(opened) = self.finder.map() {
                // A map that is written at the exit must not be believed about earlier times.
                let absent = clock::created(&opened.file).max(self.probed);
                found_file |= self.map.follow(opened, Map::default(), absent);
            }
            self.probed = now;
        }

        let is_all = self.dump.look(is_over, is_last, &mut self.fault)
            & self.map.look(is_over, is_last, &mut self.fault);
        if is_over && is_all {
            (self.is_finished, self.finder.process) = (true, None);
        }
        found_file
    }

    /// The files that bear its own ID.
    pub fn own_files(&self) -> impl Iterator<Item = &(Identity, PathBuf)> {
        let dump = self.dump.file.iter().filter(|_| !self.has_inherited_dump);
        dump.chain(&self.map.file)
    }

    /// Stops believing its files, because another process has one of them as well.
    pub fn mark_shared(&mut self, path: &Path) {
        self.is_shared = true;
        self.fault = Some(format!(
            "{} is shared by processes of several PID namespaces; give each its own directory",
            path.display()
        ));
    }

    /// Whether it may have reported code that we never read. `is_replaced`: it has since begun
    /// another program, which may have emptied the files.
    pub fn may_have_missed(&self, is_replaced: bool) -> bool {
        let has_file = self.own_files().next().is_some();
        let is_faulty = self.fault.is_some() || self.finder.refusal.is_some();
        (has_file && is_replaced) || is_faulty || self.dump.has_junk || self.finder.is_out_of_reach
    }

    /// Whether waiting could change what is known about `time`.
    pub fn may_learn(&self, time: u64) -> bool {
        let is_behind = self.dump.is_behind(time) || self.map.is_behind(time);
        !self.is_finished && (is_behind || self.searched < time)
    }

    /// What lay at `address` at `time`, and whether the map said so. `None` if its files do not
    /// reach that time.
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
                found.steady.end = found.steady.end.min(source.settled);
            }
            (source.file.is_none() || time <= source.settled).then_some(owner)
        }
        match ask(&self.dump, address, since, time) {
            Some(Owner::Never) => {}
            Some(owner) => return Some((owner, false)),
            None if self.map.file.is_some() => {}
            None => return None,
        }
        let mut owner = ask(&self.map, address, since, time)?;
        if let (Owner::Code(found), Some(_)) = (&mut owner, &self.dump.file) {
            // At another time the jitdump file may have the say.
            found.steady = 0..0;
        }
        Some((owner, true))
    }

    /// Why code of this process may have no name, and what to do about it. `None` if its files are
    /// in order.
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
