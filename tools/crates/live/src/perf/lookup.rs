// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads from `/proc` what perf's records do not say about a process.
//!
//! Those reads wait for locks that the process may hold for as long as a file system hangs, so
//! background threads make them.

use super::inbox::{Inbox, Item};
use oxprof_abi::limit::MAX_ARGUMENT_BYTES;
use oxprof_helper::{Strand, Strands};
use oxprof_host::clock;
use oxprof_host::process::{ProcDir, Stat};
use std::sync::mpsc::Sender;

/// A process as `/proc` has shown it.
pub struct Facts {
    pub pid: u32,
    /// When the reading began. What changed after that may or may not show.
    pub since: u64,
    pub stat: Stat,
    pub arguments: Vec<u8>,
    /// The text of its list of mappings, if that was asked for.
    pub maps: Option<Vec<u8>>,
}

pub struct Lookups {
    strands: Strands,
    inbox: Inbox,
    pub wants_arguments: bool,
}

impl Lookups {
    pub fn new(inbox: Inbox, wants_arguments: bool) -> Self {
        Self {
            strands: Strands::default(),
            inbox,
            wants_arguments,
        }
    }

    /// Has the [`Facts`] of `pid` delivered to the inbox, unless the process has gone. The process
    /// belongs to `account`. `done` is dropped afterwards.
    pub fn request(&self, pid: u32, account: u32, wants_maps: bool, done: Option<Sender<()>>) {
        let inbox = self.inbox.clone();
        let limit = u64::from(self.wants_arguments) * MAX_ARGUMENT_BYTES as u64;
        let read = move || {
            let (since, process) = (clock::now(), ProcDir::open(pid).ok()?);
            Some(Facts {
                pid,
                since,
                maps: wants_maps.then(|| maps_of(&process, pid)),
                arguments: process.read_at_most("cmdline", limit),
                stat: process.stat()?,
            })
        };
        let resource = (pid % 2).into();
        self.strands.run(Strand { account, resource }, move || {
            let item = read().map(|facts| (clock::now(), Item::Facts(facts.into())));
            inbox.deliver(item.into_iter().collect(), 0);
            drop(done);
        });
    }
}

/// A process whose first thread has exited shows its mappings only through its other threads.
fn maps_of(process: &ProcDir, pid: u32) -> Vec<u8> {
    let threads = std::iter::once_with(|| std::fs::read_dir(format!("/proc/{pid}/task")));
    let threads = threads.flatten().flatten().flatten();
    let others = threads.map(|it| format!("task/{}/maps", it.file_name().to_string_lossy()));
    let mut texts = ["maps".to_owned()]
        .into_iter()
        .chain(others)
        .map(|it| process.read(&it));
    texts.find(|text| !text.is_empty()).unwrap_or_default()
}
