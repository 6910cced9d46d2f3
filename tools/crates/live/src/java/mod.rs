// SPDX-License-Identifier: MIT OR Apache-2.0

//! Loads oxprof's JVMTI agent into the JVMs that are profiled, and stops it afterwards.
//!
//! A JVM does not report its compiled code unless an agent asks for it. The agent gets in by one of
//! two ways: an option on the command line if oxprof starts `java` itself, or else HotSpot's
//! [`mod@attach`] protocol. The agent writes a jitdump file in a [`scratch`] directory, and the
//! crate `oxprof-jit` reads that file as it would any other JIT's.

mod attach;
mod hotspot;
mod scratch;

use anyhow::{Context, Result};
use oxprof_host::path::locate;
use oxprof_host::process::ProcDir;
use oxprof_jit::{Resolver, mapped_dumps};
use oxprof_profile::{ByteSlice, ProcessKey};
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

/// The agents that one run has loaded into JVMs.
///
/// Make this before sampling starts, use it on the command or the process to be profiled, and then
/// give it to the pipeline. Dropping it deletes the agents' files, which tells the agents to stop.
///
/// The default value touches no JVM. A failure never ends the run: it leaves Java code unnamed, and
/// adds a warning.
#[derive(Default)]
pub struct Agents {
    /// The path of the agent, or why it is missing. `None` if JVMs are to be left alone.
    library: Option<Result<PathBuf, String>>,
    wants_callers: bool,
    attaches_when_sampled: bool,
    /// The only process that is attached to when it is sampled, if not all are.
    only: Option<u32>,
    /// The directory of the agent that was added to the command line.
    scratch: Option<Scratch>,
    /// The IDs of the sampled JVMs that an attach has been tried on.
    tried: FxHashSet<u32>,
    /// The attaches that are under way, each on a thread of its own.
    attaching: Vec<(ProcessKey, JoinHandle<Outcome>)>,
    outcomes: Vec<Outcome>,
}

impl Agents {
    /// `library` is the path of the agent, or the reason why it is missing. `wants_callers` says
    /// whether stacks are recorded, for which a JVM must keep frame pointers.
    pub fn new(library: Result<PathBuf>, wants_callers: bool) -> Self {
        Self {
            library: Some(library.map_err(|error| format!("{error:#}"))),
            wants_callers,
            ..Self::default()
        }
    }

    /// If `command` is `java`, adds the options for the agent and, if callers are wanted, for frame
    /// pointers. They go first, so that the user's own options override them.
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

    /// From now on, loads the agent into each JVM that is sampled and has none, or `only` into that
    /// process.
    pub fn attach_when_sampled(&mut self, only: Option<u32>) {
        (self.attaches_when_sampled, self.only) = (true, only);
    }

    /// Where the agent that was added to the command line writes.
    pub(crate) fn directory(&self) -> Option<PathBuf> {
        self.scratch.as_ref().map(|scratch| scratch.path().into())
    }

    /// Begins to attach to each sampled JVM that has no agent, such as one that a script has
    /// started, and collects the attaches that have finished. This does not wait.
    pub(crate) fn poll(&mut self, resolver: &mut Resolver) {
        let (Some(library), true) = (&self.library, self.attaches_when_sampled) else {
            return;
        };
        for jvm in resolver
            .jvms_without_agent()
            .filter(|jvm| self.only.is_none_or(|pid| pid == jvm.pid) && self.tried.insert(jvm.pid))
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
            resolver.search_again(jvm);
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

/// The `-agentpath` option that loads `library`, with the directory in which the agent will write.
fn launch_option(library: &Path) -> Result<(OsString, Scratch)> {
    let scratch = Scratch::create(&locate(CWD, "/")?)?;
    let mut option = OsString::from("-agentpath:");
    // The JVM takes the first `=` as the start of the agent's options, so a path that contains one
    // cannot be used.
    if library.as_os_str().as_bytes().contains(&b'=') {
        option.push(scratch.copy_agent(library)?);
    } else {
        option.push(library);
    }
    option.push(format!("={}", scratch.agent_options()));
    Ok((option, scratch))
}

/// Loads the agent into `process` if that is a JVM which writes no jitdump file yet.
fn attach(
    pid: u32,
    process: &ProcDir,
    library: &Result<PathBuf, String>,
    wants_callers: bool,
) -> Outcome {
    let mut outcome = Outcome::default();
    let maps = process.read("maps");
    // A program may link the JVM's library without starting a JVM. A launcher is about to start one.
    let is_started =
        || hotspot::is_launcher(process, &maps) || hotspot::has_thread(process, "VM Thread");
    if !maps.contains_str("/libjvm.so") || !is_started() {
        return outcome;
    }
    let options = [process.read("environ"), process.read("cmdline")].concat();
    if wants_callers && !options.contains_str(FRAME_POINTERS) {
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
        attach::load(pid, process, &root, &library, scratch)
    });
    // If the JVM has exited meanwhile, the failure is not worth a warning.
    if let (Err(error), true) = (attached, process.is_alive()) {
        outcome.warnings.push(format!(
            "cannot attach the agent to the JVM {pid}: {error:#}; start it with -agentpath:{AGENT}"
        ));
    }
    outcome
}
