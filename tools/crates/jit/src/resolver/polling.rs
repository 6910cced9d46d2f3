// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sends rounds of polls to the helpers, and applies their replies to the watches.

use super::Resolver;
use crate::follow::{Order, Subject, Update};
use crate::helper::{FOLLOW, Reply, Round};
use crate::watch::{STALLED, Watch};
use oxprof_helper::{Link, Strand, Strands, UNUSED_USER, User};
use oxprof_host::ending::{Stage, Wait};
use oxprof_host::process::{self, ProcDir};
use oxprof_profile::ProcessKey;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};

/// How many users get a helper of their own. Any further users share one.
const MAX_HELPERS: usize = 64;
/// The most memory that the code of all JITs may take, which is enough for millions of loads.
const MAX_BYTES: usize = 1 << 30;
/// How many replies may wait to be applied.
const MAX_WAITING: usize = 16;

enum Helper {
    NotStarted,
    Idle(Link),
    /// A thread has the link, and is waiting for the answer to a round.
    Busy,
}

/// What that thread passes on.
enum Message {
    Reply(Reply),
    /// The round is over. If the helper has survived it, here is the link again.
    Over(User, io::Result<Link>),
}

/// The helper of each user who has a process that is followed.
pub struct Helpers {
    by_user: FxHashMap<User, Helper>,
    strands: Strands,
    sender: SyncSender<Message>,
    messages: Receiver<Message>,
}

impl Default for Helpers {
    fn default() -> Self {
        let (sender, messages) = mpsc::sync_channel(MAX_WAITING);
        Self {
            by_user: FxHashMap::default(),
            strands: Strands::default(),
            sender,
            messages,
        }
    }
}

impl Helpers {
    /// Returns the user whose helper is to follow a process of `user`.
    pub fn assign(&mut self, user: User) -> User {
        let has_room = self.by_user.len() < MAX_HELPERS || self.by_user.contains_key(&user);
        let user = if has_room { user } else { UNUSED_USER };
        self.by_user.entry(user).or_insert(Helper::NotStarted);
        user
    }

    fn is_busy(&self, user: User) -> bool {
        matches!(self.by_user.get(&user), Some(Helper::Busy))
    }

    fn begin(&mut self, user: User, round: Round) {
        let helper = self.by_user.insert(user, Helper::Busy);
        let sender = self.sender.clone();
        let exchange = move |sender: &SyncSender<Message>| {
            let mut link = match helper {
                Some(Helper::Idle(link)) => link,
                _ => FOLLOW.start(user)?,
            };
            link.send(&round)?;
            loop {
                let reply: Reply = link.receive()?;
                let is_last = reply.stalled.is_some();
                if sender.send(Message::Reply(reply)).is_err() || is_last {
                    return Ok(link);
                }
            }
        };
        let (account, resource) = (user.uid, user.gid.into());
        self.strands.run(Strand { account, resource }, move || {
            let _ = sender.send(Message::Over(user, exchange(&sender)));
        });
    }
}

impl Resolver {
    /// Takes in what the helpers have read, and has them read on. This does not wait, so what is
    /// in the files now is known after the next call at the earliest.
    pub fn poll(&mut self) {
        for message in Vec::from_iter(self.helpers.messages.try_iter().take(2 * MAX_WAITING)) {
            self.accept(message);
        }
        self.watch_ancestors();
        self.begin_rounds(false);
    }

    /// Has each file read to its end, whatever the pauses between searches, for as long as `wait`
    /// allows.
    pub fn catch_up(&mut self, wait: &Wait) {
        // The rounds that are under way began too early to count.
        let mut early = FxHashSet::from_iter(self.helpers.by_user.keys().copied());
        early.retain(|&user| self.helpers.is_busy(user));
        self.watches
            .values_mut()
            .for_each(|it| it.is_caught_up = false);
        loop {
            self.watch_ancestors();
            if self.watches.values().all(|it| !is_due(it, true)) {
                return;
            }
            self.begin_rounds(true);
            let Some(message) = wait.receive(&self.helpers.messages) else {
                return;
            };
            if let Message::Over(user, _) = &message {
                early.remove(user);
            }
            self.accept(message);
            let watches = self.watches.values_mut();
            for watch in watches.filter(|it| early.contains(&it.helper)) {
                watch.is_caught_up = false;
            }
        }
    }

    /// [Catches up](Self::catch_up) at the end of a run, and gives up on the files that hang.
    pub fn poll_to_end(&mut self) {
        self.catch_up(&Wait::new(Stage::Jits));
        let late = self.watches.values_mut().filter(|it| is_due(it, true));
        late.for_each(|watch| watch.give_up(STALLED));
    }

    /// Follows the ancestors from which the sampled processes have inherited code.
    fn watch_ancestors(&mut self) {
        let forks = self.watches.iter().filter_map(|(&process, watch)| {
            let exec_count = self.lifecycles.get(&process)?.sampled?;
            let ancestors = self.ancestry(process.program(exec_count), 0).skip(1);
            Some(ancestors.map(|(parent, time)| (parent.process, time, watch.helper)))
        });
        for (process, time, childs_user) in Vec::from_iter(forks.flatten()) {
            let watch = self.watches.entry(process).or_insert_with(|| {
                let status = ProcDir::open(process.pid).ok().and_then(|it| it.status());
                let user = status.map_or(childs_user, |status| status.user());
                let subject = Subject {
                    process,
                    inner_pid: None,
                    name: Vec::new(),
                    // Only the helper can tell whether the status is that of this process.
                    user: childs_user.uid,
                };
                Watch::new(subject, self.helpers.assign(user))
            });
            watch.wanted = watch.wanted.max(time);
        }
    }

    /// Gives a round to each helper that has none.
    fn begin_rounds(&mut self, is_last: bool) {
        let watches = self.watches.iter();
        let due = watches.filter(|(_, it)| is_due(it, is_last) && !self.helpers.is_busy(it.helper));
        let mut processes = Vec::from_iter(due.map(|(&process, _)| process));
        processes.sort_unstable_by_key(|process| (process.start_time, process.pid));
        let mut rounds = FxHashMap::<User, Round>::default();
        for process in processes {
            let lifecycle = self.lifecycles.get(&process);
            let parent = lifecycle.and_then(|it| Some(it.fork?.0.process));
            let parents_watch = parent.and_then(|parent| self.watches.get(&parent));
            let parents_directory = parents_watch.and_then(|it| it.state.dump_directory.clone());
            let execs = lifecycle.iter().flat_map(|lifecycle| &lifecycle.execs);
            let Some(watch) = self.watches.get_mut(&process) else {
                continue;
            };
            let round = rounds.entry(watch.helper).or_default();
            round.is_complete = !is_last;
            round.orders.push(Order {
                subject: watch.subject.clone(),
                parent,
                wanted: watch.wanted,
                exec_time: execs.map(|exec| exec.1).max().unwrap_or(0),
                has_exited: lifecycle.is_some_and(|it| it.exit.is_some()),
                must_search: watch.must_search,
                is_last,
                parents_directory,
                agent_directory: self.agent_directory.clone().map(Into::into),
            });
            // The helper drops the order of a process whose earlier poll has not returned.
            watch.must_search &= watch.is_stalled;
        }
        for (user, round) in rounds {
            self.helpers.begin(user, round);
        }
    }

    fn accept(&mut self, message: Message) {
        match message {
            Message::Reply(reply) => {
                reply.updates.into_iter().for_each(|it| self.update(it));
                for process in reply.stalled.into_iter().flatten() {
                    self.watches
                        .entry(process)
                        .and_modify(|it| it.is_stalled = true);
                }
                self.limit_memory();
            }
            Message::Over(user, Ok(link)) => {
                self.helpers.by_user.insert(user, Helper::Idle(link));
            }
            Message::Over(user, Err(error)) => {
                self.helpers.by_user.insert(user, Helper::NotStarted);
                let watches = self.watches.values_mut();
                for watch in watches.filter(|it| it.helper == user && is_due(it, false)) {
                    watch.give_up(&format!("its files could not be read: {error}"));
                }
            }
        }
    }

    fn update(&mut self, update: Update) {
        let process = update.process;
        if let (Some(parent), Some(it)) = (update.earlier_parent, self.lifecycles.get_mut(&process))
        {
            // The process had not called exec when it was looked at, so it still had the count with
            // which it was forked and sampled.
            let fork = it
                .sampled
                .map(|it| (parent.program(it), process.start_time));
            it.fork = it.fork.or(fork);
        }
        if (self.watches.get_mut(&process)).is_some_and(|watch| watch.apply(update)) {
            self.check_sharing(process);
        }
    }

    /// While the JITs' code takes too much memory, discards that of the largest process of the user
    /// who has most.
    fn limit_memory(&mut self) {
        while self.watches.values().map(Watch::bytes).sum::<usize>() > MAX_BYTES {
            let mut by_user = FxHashMap::<User, usize>::default();
            for watch in self.watches.values() {
                *by_user.entry(watch.helper).or_default() += watch.bytes();
            }
            let watches = self.watches.values_mut();
            if let Some(watch) = watches.max_by_key(|it| (by_user[&it.helper], it.bytes())) {
                watch.discard("it has the most code, and all JITs together have over 1 GiB");
            }
        }
    }

    /// Ends the helpers that have no process left to follow.
    pub(super) fn dismiss_idle_helpers(&mut self) {
        let due = self.watches.values().filter(|it| is_due(it, false));
        let wanted = FxHashSet::from_iter(due.map(|watch| watch.helper));
        let helpers = &mut self.helpers.by_user;
        helpers.retain(|user, helper| wanted.contains(user) || matches!(helper, Helper::Busy));
    }

    /// Stops trusting `process` and any other process that has one of the same files and ran at the
    /// same time. That happens when containers share `/tmp` and their processes have the same inner
    /// ID.
    fn check_sharing(&mut self, process: ProcessKey) {
        let outlives = |one: &ProcessKey, other: &ProcessKey| match self.exit_time(*one) {
            Some(exit) => exit > other.start_time,
            None => !self.watches[one].state.is_finished && process::is_running(one.pid),
        };
        let mut shared = Vec::new();
        for (file, path) in self.watches[&process].own_files() {
            let others = self.watches.iter().filter(|it| it.0.pid != process.pid);
            for (other, watch) in others {
                let is_same = watch.own_files().any(|theirs| theirs.0 == *file);
                if is_same && outlives(other, &process) && outlives(&process, other) {
                    shared.extend([(process, path.clone()), (*other, path.clone())]);
                }
            }
        }
        for (process, path) in shared {
            (self.watches.entry(process)).and_modify(|watch| watch.shared = Some(path));
        }
    }
}

/// Whether `watch` needs a poll, or with `is_last` one that reads to the end.
fn is_due(watch: &Watch, is_last: bool) -> bool {
    !(watch.state.is_finished || (is_last && watch.is_caught_up))
}
