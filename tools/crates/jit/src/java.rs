// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gets the agent into the JVMs that are recorded, and out of them again.

mod attach;
mod scratch;

use crate::resolver::{Process, Resolver};
use anyhow::{Context, Result};
use oxprof_host::path::locate;
use oxprof_host::process::ProcDir;
use oxprof_profile::ByteSlice;
use rustc_hash::FxHashSet;
use rustix::fs::CWD;
use scratch::Scratch;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

/// The agent's file name.
pub const AGENT: &str = "liboxprof_jvmti.so";

const FRAME_POINTERS: &str = "-XX:+PreserveFramePointer";

/// What came of an attempt to attach.
#[derive(Default)]
struct Outcome {
    scratch: Option<Scratch>,
    warnings: Vec<String>,
}

/// The agents that one recording has loaded. Dropping this deletes their files, which stops them.
///
/// The default touches no JVM. No failure is an error: it leaves code unnamed, with a warning.
#[derive(Default)]
pub struct Agents {
    /// The agent, or why it is missing.
    library: Option<Result<PathBuf, String>>,
    wants_callers: bool,
    attaches_when_sampled: bool,
    /// That of the command.
    scratch: Option<Scratch>,
    tried: FxHashSet<u32>,
    attaching: Vec<(Process, JoinHandle<Outcome>)>,
    outcomes: Vec<Outcome>,
}

impl Agents {
    /// `library` is the agent, or says why it is missing.
    pub fn new(library: Result<PathBuf>, wants_callers: bool) -> Self {
        Self {
            library: Some(library.map_err(|error| format!("{error:#}"))),
            wants_callers,
            ..Self::default()
        }
    }

    /// If `command` is `java`, adds the agent, and frame pointers if callers are wanted. They go
    /// first, so the user's own options prevail.
    pub fn add_to(&mut self, command: &mut Vec<OsString>) {
        let is_java =
            command.first().and_then(|it| Path::new(it).file_name()) == Some("java".as_ref());
        let Some(library) = self.library.as_ref().filter(|_| is_java) else {
            return;
        };
        let has_agent = (command.iter().map(|word| word.as_bytes()))
            .any(|word| word.starts_with(b"-agentpath:") && word.contains_str(AGENT));
        // Without the library, the first sample of the JVM leads to the warning.
        if let (Ok(library), false) = (library, has_agent) {
            match launch_option(library) {
                Ok((option, scratch)) => {
                    command.insert(1, option);
                    self.scratch = Some(scratch);
                }
                Err(error) => self.outcomes.push(Outcome {
                    scratch: None,
                    warnings: vec![format!("cannot add the agent to java: {error:#}")],
                }),
            }
        }
        if self.wants_callers {
            command.insert(1, FRAME_POINTERS.into());
        }
    }

    /// If `pid` is a JVM, loads the agent and waits until it has reported the code so far.
    pub fn attach(&mut self, pid: u32) {
        if let (Some(library), Ok(process)) = (&self.library, ProcDir::open(pid)) {
            self.outcomes
                .push(attach(pid, &process, library, self.wants_callers));
        }
    }

    /// From now on, loads the agent into each JVM that is sampled and has none.
    pub fn attach_when_sampled(&mut self) {
        self.attaches_when_sampled = true;
    }

    pub(crate) fn directory(&self) -> Option<PathBuf> {
        self.scratch.as_ref().map(|scratch| scratch.path().into())
    }

    /// Attaches to the JVMs that a script or a build tool has started, without waiting for them.
    pub(crate) fn tend(&mut self, resolver: &mut Resolver) {
        let (Some(library), true) = (&self.library, self.attaches_when_sampled) else {
            return;
        };
        for jvm in resolver
            .silent_jvms()
            .filter(|jvm| self.tried.insert(jvm.pid))
        {
            let (library, wants_callers) = (library.clone(), self.wants_callers);
            let work = move || match ProcDir::open_exactly(jvm.pid, jvm.start_time) {
                Some(process) => attach(jvm.pid, &process, &library, wants_callers),
                None => Outcome::default(),
            };
            let thread = thread::Builder::new().name("attach".into()).spawn(work);
            self.attaching.extend(thread.map(|thread| (jvm, thread)));
        }
        while let Some(done) = self.attaching.iter().position(|it| it.1.is_finished()) {
            let (jvm, thread) = self.attaching.swap_remove(done);
            self.outcomes.extend(thread.join());
            resolver.renew(jvm);
        }
    }

    /// Stops the agents, and returns what the user should know.
    pub fn finish(mut self) -> Vec<String> {
        let late = self
            .attaching
            .drain(..)
            .flat_map(|(_, thread)| thread.join());
        let outcomes = self.outcomes.drain(..).chain(late);
        outcomes.flat_map(|outcome| outcome.warnings).collect()
    }
}

fn launch_option(library: &Path) -> Result<(OsString, Scratch)> {
    let scratch = Scratch::create(&locate(CWD, "/")?)?;
    let mut option = OsString::from("-agentpath:");
    // The first `=` begins the agent's options.
    if library.as_os_str().as_bytes().contains(&b'=') {
        option.push(scratch.copy_agent(library)?);
    } else {
        option.push(library);
    }
    option.push(format!("={}", scratch.agent_options()));
    Ok((option, scratch))
}

fn attach(
    pid: u32,
    process: &ProcDir,
    library: &Result<PathBuf, String>,
    wants_callers: bool,
) -> Outcome {
    let mut outcome = Outcome::default();
    let maps = process.read("maps");
    if !maps.contains_str("/libjvm.so") {
        return outcome;
    }
    let options = [process.read("environ"), process.read("cmdline")].concat();
    if wants_callers && !options.contains_str(FRAME_POINTERS) {
        outcome.warnings.push(format!(
            "Java stacks may be cut short or lack callers; start the JVM with {FRAME_POINTERS}, \
             which JAVA_TOOL_OPTIONS can carry through a script"
        ));
    }
    if crate::find::mapped_dumps(&maps).any(|(dump, _)| !dump.is_deleted) {
        return outcome;
    }
    let library = library.clone().map_err(anyhow::Error::msg);
    let attached = library.and_then(|library| {
        attach::check(&maps, &options)?;
        let root = process.locate("root").context("cannot see its files")?;
        let scratch = outcome.scratch.insert(Scratch::create(&root)?);
        attach::load(pid, process, &root, &library, scratch)
    });
    // A JVM that exits meanwhile is nothing to complain of.
    if let (Err(error), true) = (attached, process.is_alive()) {
        outcome.warnings.push(format!(
            "cannot attach the agent to the JVM {pid}: {error:#}; start it with -agentpath:{AGENT}"
        ));
    }
    outcome
}
