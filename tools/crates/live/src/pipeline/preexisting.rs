// SPDX-License-Identifier: MIT OR Apache-2.0

//! Looks up the parents and command lines of the processes that were running before sampling began,
//! and the paths of cgroups.
//!
//! Reading those from `/proc` waits for locks that the process may hold for as long as a file
//! system hangs, so background threads do it. Unlike a read of a file, that wait can be killed.

use oxprof_abi::limit::MAX_ARGUMENT_BYTES;
use oxprof_helper::{Strand, Strands};
use oxprof_host::ending::Wait;
use oxprof_host::process::ProcDir;
use oxprof_host::{cgroup, clock};
use oxprof_profile::ProgramKey;
use oxprof_stream::{Decoder, Preexisting};
use std::sync::mpsc::{self, Receiver, Sender};

/// The processes are spread over this many strands, so that one that hangs holds up only some.
const STRANDS: u32 = 4;

/// A program, the ID of its parent, and its arguments. `None` if the program has gone.
type Description = Option<(ProgramKey, u32, Vec<u8>)>;

pub struct Describer {
    /// How many bytes of a command line are kept.
    limit: u64,
    /// When sampling began, on the clock of the start times in `/proc`.
    created: u64,
    strands: Strands,
    sender: Sender<Description>,
    descriptions: Receiver<Description>,
    pending: usize,
}

impl Describer {
    pub fn new(wants_arguments: bool) -> Self {
        let (sender, descriptions) = mpsc::channel();
        Self {
            limit: u64::from(wants_arguments) * MAX_ARGUMENT_BYTES as u64,
            created: clock::since_boot(),
            strands: Strands::default(),
            sender,
            descriptions,
            pending: 0,
        }
    }

    /// Begins to look up the processes that `decoder` has newly seen, and tells it of those that have
    /// been looked up. With `wait`, this waits for all of them.
    pub fn poll(&mut self, decoder: &mut Decoder, wait: Option<&Wait>) {
        if decoder.take_new_cgroups() {
            for cgroup in cgroup::all() {
                decoder.name_cgroup(cgroup.id, cgroup.path.as_os_str().as_encoded_bytes());
            }
        }
        for process in decoder.take_preexisting() {
            let (account, resource) = (0, (process.key.process.pid % STRANDS).into());
            let (sender, limit, created) = (self.sender.clone(), self.limit, self.created);
            let task = move || drop(sender.send(describe(process, limit, created)));
            self.strands.run(Strand { account, resource }, task);
            self.pending += 1;
        }
        while self.pending > 0 {
            let ready = self.descriptions.try_recv().ok();
            let Some(description) = ready.or_else(|| wait?.receive(&self.descriptions)) else {
                return;
            };
            self.pending -= 1;
            if let Some((key, parent, arguments)) = description {
                decoder.describe_preexisting(key, parent, &arguments);
            }
        }
    }
}

fn describe(Preexisting { key, name }: Preexisting, limit: u64, created: u64) -> Description {
    let process = ProcDir::open(key.process.pid).ok()?;
    let arguments = process.read_at_most("cmdline", limit);
    // `stat` is read second, so it shows whether the ID had passed to another process or program by
    // the time that the arguments were read.
    let stat = process.stat()?;
    let is_same = stat.start <= created && name.is_none_or(|name| stat.name.starts_with(&name));
    is_same.then_some((key, stat.parent, arguments))
}
