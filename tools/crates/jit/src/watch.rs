// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the recorder knows of the jitdump and the perf map of one process, and their combined answers.

use crate::code::Texts;
use crate::follow::{FileState, State, Subject, Update};
use crate::history::{History, Owner};
use oxprof_abi::User;
use oxprof_host::path::Identity;
use oxprof_profile::Runtime;
use std::ffi::OsString;
use std::path::Path;

/// The reason for a process whose poll does not return.
pub const STALLED: &str = "its files could not be read in time; check their file system";

/// The code of one process, as far as a helper has reported it.
///
/// The [`Resolver`](crate::Resolver) makes a watch for each process that was sampled in anonymous
/// code, and for the ancestors from which such a process inherited code. [`Self::apply`] takes in
/// what the process's [`Follower`](crate::follow::Follower) has read, and [`Self::owner`] answers
/// from that. A watch does not look at other processes; the resolver handles inheritance.
pub struct Watch {
    pub subject: Subject,
    /// The user whose helper follows the process.
    pub helper: User,
    pub state: State,
    /// The histories of the jitdump and of the perf map.
    histories: [History; 2],
    texts: Texts,
    /// The latest time that will be asked about: that of the process's newest sample, or of the
    /// fork of a sampled child.
    pub wanted: u64,
    /// A search for new files is needed, and has not been ordered yet.
    pub must_search: bool,
    /// The files have been read to their ends since the resolver last asked for that.
    pub is_caught_up: bool,
    /// The latest poll has not returned.
    pub is_stalled: bool,
    /// A process in another PID namespace writes to one of the same files, which has this path.
    pub shared: Option<OsString>,
}

impl Watch {
    pub fn new(subject: Subject, helper: User) -> Self {
        Self {
            subject,
            helper,
            state: State::default(),
            histories: Default::default(),
            texts: Texts::default(),
            wanted: 0,
            must_search: false,
            is_caught_up: false,
            is_stalled: false,
            shared: None,
        }
    }

    /// Takes in the result of a poll, and returns whether that has found a new file.
    pub fn apply(&mut self, update: Update) -> bool {
        if self.state.is_finished {
            return false;
        }
        for (history, changes) in self.histories.iter_mut().zip(update.changes) {
            for change in changes {
                change.apply(history, &mut self.texts);
            }
        }
        let old = std::mem::replace(&mut self.state, update.state);
        // The poll began before the need for a search was known, so it does not count as one.
        if self.must_search {
            self.state.searched = old.searched;
        }
        (self.is_caught_up, self.is_stalled) = (update.is_caught_up && !self.must_search, false);
        (old.dump.file, old.map.file) != (self.state.dump.file.clone(), self.state.map.file.clone())
    }

    /// Stops following the process, for the reason `why`. What has been read keeps its answers.
    pub fn give_up(&mut self, why: &str) {
        let state = &mut self.state;
        (state.is_finished, state.fault) = (true, Some(why.into()));
        for file in [&mut state.dump, &mut state.map] {
            file.lateness = None;
            file.known_until = file.known_until.min(state.searched);
        }
    }

    /// Gives the process up, and forgets its code too.
    pub fn discard(&mut self, why: &str) {
        self.give_up(why);
        (self.histories, self.texts) = Default::default();
    }

    /// An estimate of the memory that the process's code takes.
    pub fn bytes(&self) -> usize {
        self.histories.iter().map(History::bytes).sum()
    }

    /// Returns whether a perf map is open. Its lines are dated by the polls that find them.
    pub fn follows_map(&self) -> bool {
        self.state.map.lateness.is_some()
    }

    /// Returns whether this is a running JVM in which a search has found no jitdump.
    pub fn needs_agent(&self) -> bool {
        let state = &self.state;
        state.runtime == Some(Runtime::Java) && state.dump.file.is_none() && !state.is_finished
    }

    /// Lists the files that are named after this process, which excludes an inherited jitdump.
    pub fn own_files(&self) -> impl Iterator<Item = &(Identity, OsString)> {
        let state = &self.state;
        let dump = state.dump.file.iter().filter(|_| !state.has_inherited_dump);
        dump.chain(&state.map.file)
    }

    /// Returns whether the process may have reported code that was never read. `is_replaced` says
    /// that the process has since begun another program, which may have truncated the files.
    pub fn may_have_missed(&self, is_replaced: bool) -> bool {
        let (state, has_file) = (&self.state, self.own_files().next().is_some());
        let is_faulty = state.fault.is_some() || self.shared.is_some();
        (has_file && is_replaced) || is_faulty || state.dump.has_junk || state.is_out_of_reach
    }

    /// Returns whether a later poll could change what is known about `time`.
    pub fn may_learn(&self, time: u64) -> bool {
        let state = &self.state;
        let is_behind = |file: &FileState| {
            (file.lateness).is_some_and(|lateness| file.known_until < time.saturating_add(lateness))
        };
        !state.is_finished
            && (is_behind(&state.dump) || is_behind(&state.map) || state.searched < time)
    }

    /// Returns what lay at `address` at `time`, and whether that answer comes from the perf map.
    /// Returns `None` if the files do not reach that time. `since` is when the program began.
    ///
    /// The jitdump is asked first, since its times are more exact. The perf map answers if the
    /// jitdump has never named the address or does not reach the time.
    pub fn owner(&self, address: u64, since: u64, time: u64) -> Option<(Owner<'_>, bool)> {
        let (state, [dump, map]) = (&self.state, &self.histories);
        if self.shared.is_some() {
            return Some((Owner::Gone, false));
        }
        if state.searched < time && !state.is_finished {
            return None;
        }
        let ask = |file: &FileState, history| {
            let mut owner = History::owner(history, address, since, time);
            if let Owner::Code(found) = &mut owner {
                found.valid.end = found.valid.end.min(file.known_until);
            }
            (file.file.is_none() || time <= file.known_until).then_some(owner)
        };
        match ask(&state.dump, dump) {
            Some(Owner::Never) => {}
            Some(owner) => return Some((owner, false)),
            None if state.map.file.is_some() => {}
            None => return None,
        }
        let mut owner = ask(&state.map, map)?;
        if let (Owner::Code(found), Some(_)) = (&mut owner, &state.dump.file) {
            // The jitdump may answer for another time, so this answer must not be cached.
            found.valid = 0..0;
        }
        Some((owner, true))
    }

    /// Says why a frame for which [`Self::owner`] gave `owner` has no name, and what the user can
    /// do about it. Returns `None` if the process has a valid jitdump that just does not list the
    /// code.
    pub fn explain(&self, owner: Option<&Owner<'_>>) -> Option<String> {
        let state = &self.state;
        let remedy = state.runtime.unwrap_or(Runtime::Other).remedy();
        if let Some(path) = &self.shared {
            return Some(format!(
                "{} is shared by processes of several PID namespaces; give each its own directory",
                Path::new(path).display()
            ));
        }
        if state.fault.is_some() {
            return state.fault.clone();
        }
        if let (true, Some((_, path))) = (state.dump.has_junk, &state.dump.file) {
            let path = Path::new(path).display();
            return Some(format!("{path} is damaged; {remedy}"));
        }
        let why = match owner {
            None if self.is_stalled => return Some(STALLED.into()),
            None => "its JIT had not written out the names yet",
            Some(_) if state.dump.file.is_some() => return None,
            Some(Owner::NotYet) => "its perf map was written only afterwards",
            Some(_) if state.map.file.is_some() => "its perf map does not list that code",
            Some(_) if state.is_out_of_reach => {
                return Some("its container had ended before its files were looked for".into());
            }
            Some(_) => "it has no perf map or jitdump file",
        };
        Some(format!("{why}; {remedy}"))
    }
}
