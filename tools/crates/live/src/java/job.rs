// SPDX-License-Identifier: MIT OR Apache-2.0

//! The helper that attaches the agent to one JVM. It runs as the JVM's user, in the JVM's `/tmp`.

use super::scratch::Scratch;
use super::{AGENT, FRAME_POINTERS, attach, hotspot};
use anyhow::Context;
use oxprof_helper::{Job, Rights};
use oxprof_host::process::ProcDir;
use oxprof_jit::mapped_dumps;
use oxprof_profile::ByteSlice;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::time::Duration;

/// Takes a [`Request`], and replies with its warnings and with whether it has made a directory for
/// the agent. It removes that directory at the next message, and replies again, or when the link
/// is closed.
pub static ATTACH: Job = Job {
    name: c"oxprof-attach",
    rights: Rights::Inspect,
    is_urgent: true,
    timeout: Duration::from_secs(90),
    serve: |link| {
        let request: Request = link.receive()?;
        let process = match request.start_time {
            Some(time) => ProcDir::open_exactly(request.pid, time),
            None => ProcDir::open(request.pid).ok(),
        };
        let outcome = process.map(|it| attach(&request, &it)).unwrap_or_default();
        link.send(&(outcome.warnings, outcome.scratch.is_some()))?;
        link.receive::<()>()?;
        drop(outcome.scratch);
        link.send(&())
    },
};

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub pid: u32,
    /// When the process was created, if that is known.
    pub start_time: Option<u64>,
    /// The path of the agent, or why it is missing.
    pub library: Result<OsString, String>,
    pub wants_callers: bool,
}

/// What came of an attempt to attach.
#[derive(Default)]
struct Outcome {
    scratch: Option<Scratch>,
    warnings: Vec<String>,
}

/// Loads the agent into `process` if that is a JVM which writes no jitdump file yet.
fn attach(request: &Request, process: &ProcDir) -> Outcome {
    let Request { pid, library, .. } = request;
    let mut outcome = Outcome::default();
    let maps = process.read("maps");
    // A program may link the JVM's library without starting a JVM. A launcher is about to start one.
    let is_started =
        || hotspot::is_launcher(process, &maps) || hotspot::has_thread(process, "VM Thread");
    if !maps.contains_str("/libjvm.so") || !is_started() {
        return outcome;
    }
    let options = [process.read("environ"), process.read("cmdline")].concat();
    if request.wants_callers && !options.contains_str(FRAME_POINTERS) {
        outcome.warnings.push(format!(
            "Java stacks may be cut short or lack callers; start the JVM with {FRAME_POINTERS}, \
             which JAVA_TOOL_OPTIONS can carry through a script"
        ));
    }
    if mapped_dumps(&maps).any(|(dump, _)| !dump.is_deleted) {
        return outcome;
    }
    let library = library.clone().map_err(anyhow::Error::msg);
    let attached = library.and_then(|library| {
        hotspot::check(&maps, &options)?;
        let root = process.locate("root").context("cannot see its files")?;
        let scratch = outcome.scratch.insert(Scratch::create(&root)?);
        attach::load(*pid, process, &root, library.as_ref(), scratch)
    });
    // If the JVM has exited meanwhile, the failure is not worth a warning.
    if let (Err(error), true) = (attached, process.is_alive()) {
        outcome.warnings.push(format!(
            "cannot attach the agent to the JVM {pid}: {error:#}; start it with -agentpath:{AGENT}"
        ));
    }
    outcome
}
