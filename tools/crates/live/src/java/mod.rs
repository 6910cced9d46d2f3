// SPDX-License-Identifier: MIT OR Apache-2.0

//! Loads oxprof's JVMTI agent into the JVMs that are profiled, and stops it afterwards.
//!
//! A JVM does not report its compiled code unless an agent asks for it. The agent gets in by one of
//! two ways: an option on the command line if oxprof starts `java` itself, or else HotSpot's
//! [`mod@attach`] protocol. The agent writes a jitdump file in a [`scratch`] directory, and the
//! crate `oxprof-jit` reads that file as it would any other JIT's.

mod attach;
mod hotspot;
mod job;
mod probe;
mod scratch;

use anyhow::Result;
use job::{ATTACH, Request};
use oxprof_helper::{Link, Strand, Strands};
use oxprof_host::ending::{Stage, Wait};
use oxprof_host::path::locate;
use oxprof_host::process::ProcDir;
use oxprof_jit::Resolver;
use oxprof_profile::{ByteSlice, ProcessKey, Profile};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::CWD;
use scratch::Scratch;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};

/// The agent's file name.
pub const AGENT: &str = "liboxprof_jvmti.so";

const FRAME_POINTERS: &str = "-XX:+PreserveFramePointer";

/// The ID of a process, and what came of the attempt to attach to it: the warnings, and the link to
/// the helper if that keeps a directory for the agent.
type Outcome = (u32, io::Result<(Vec<String>, Option<Link>)>);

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
    /// The sampled JVMs that an attach has been tried on.
    tried: FxHashSet<ProcessKey>,
    /// The attaches that are under way, by their process IDs, each with the process's start time.
    attaching: FxHashMap<u32, Option<u64>>,
    strands: Strands,
    outcomes: Outcomes,
    /// The helpers that keep a directory for an agent, each with its JVM if that was found by sampling.
    helpers: Vec<(Link, Option<ProcessKey>)>,
    warnings: Vec<String>,
}

struct Outcomes(Sender<Outcome>, Receiver<Outcome>);

impl Default for Outcomes {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self(sender, receiver)
    }
}

impl Agents {
    /// `library` is the path of the agent, or the reason why it is missing. `wants_callers` says
    /// whether stacks are recorded, for which a JVM must keep frame pointers.
    pub fn new(library: Result<PathBuf>, wants_callers: bool) -> Self {
        let mut agents = Self::default();
        agents.library = Some(library.map_err(|error| format!("{error:#}")));
        agents.wants_callers = wants_callers;
        agents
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
            match launch_option(&command[0], library) {
                Ok((option, scratch)) => {
                    command.insert(1, option);
                    self.scratch = Some(scratch);
                }
                Err(error) => (self.warnings).push(format!(
                    "java runs without the agent, which it cannot load: {error:#}"
                )),
            }
        }
        if self.wants_callers {
            command.insert(1, FRAME_POINTERS.into());
        }
    }

    /// If `pid` is a JVM, loads the agent and waits until it has reported the code so far.
    pub fn attach(&mut self, pid: u32) {
        self.begin(pid, None);
        self.wait(&Wait::new(Stage::Attach));
    }

    /// Has a helper attach to `pid`, without waiting for it.
    fn begin(&mut self, pid: u32, start_time: Option<u64>) {
        let status = || ProcDir::open(pid).ok()?.status();
        let Some((library, status)) = self.library.clone().and_then(|it| Some((it, status()?)))
        else {
            return;
        };
        let request = Request {
            pid,
            start_time,
            library: library.map(Into::into),
            wants_callers: self.wants_callers,
        };
        let (user, sender) = (status.user(), self.outcomes.0.clone());
        let exchange = move || {
            let mut link = ATTACH.start(user)?;
            link.send(&request)?;
            let (warnings, has_directory): (_, bool) = link.receive()?;
            Ok((warnings, has_directory.then_some(link)))
        };
        let (account, resource) = (user.uid, pid.into());
        let task = move || drop(sender.send((pid, exchange())));
        self.strands.run(Strand { account, resource }, task);
        self.attaching.insert(pid, start_time);
    }

    /// Takes in an outcome. Returns the JVM, if it is one that was found by sampling.
    fn accept(&mut self, (pid, outcome): Outcome) -> Option<ProcessKey> {
        let (warnings, link) = outcome.unwrap_or_else(|error| {
            let warning = format!("cannot attach the agent to the process {pid}: {error}");
            (vec![warning], None)
        });
        self.warnings.extend(warnings);
        let start_time = self.attaching.remove(&pid).flatten();
        let jvm = start_time.map(|start_time| ProcessKey::new(pid, start_time));
        self.helpers.extend(link.map(|link| (link, jvm)));
        jvm
    }

    /// Waits for the attaches that are under way.
    fn wait(&mut self, wait: &Wait) {
        while !self.attaching.is_empty() {
            let Some(outcome) = wait.receive(&self.outcomes.1) else {
                return;
            };
            self.accept(outcome);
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
    /// started, and adds the warnings of the finished attaches to `profile`. This does not wait.
    pub(crate) fn poll(&mut self, resolver: &mut Resolver, profile: &mut Profile) {
        for jvm in resolver.jvms_without_agent() {
            let is_wanted = self.attaches_when_sampled && self.only.is_none_or(|it| it == jvm.pid);
            if is_wanted && self.tried.insert(jvm) {
                self.begin(jvm.pid, Some(jvm.start_time));
            }
        }
        while let Ok(outcome) = self.outcomes.1.try_recv() {
            if let Some(jvm) = self.accept(outcome) {
                resolver.search_again(jvm);
            }
        }
        self.warnings.drain(..).for_each(|it| profile.warn(it));
    }

    /// Ends the helpers of the JVMs whose files `resolver` is done with, which removes those files.
    pub(crate) fn forget_exited(&mut self, resolver: &Resolver) {
        self.tried.retain(|&jvm| resolver.remembers(jvm));
        (self.helpers).retain(|(_, jvm)| jvm.is_none_or(|jvm| resolver.remembers(jvm)));
    }

    /// Stops the agents, and returns what the user should know.
    pub fn finish(mut self) -> Vec<String> {
        self.wait(&Wait::new(Stage::Agents));
        std::mem::take(&mut self.warnings)
    }
}

impl Drop for Agents {
    /// Waits for the helpers to remove their directories, so that none outlasts the command.
    fn drop(&mut self) {
        let (sender, done) = mpsc::channel();
        for (account, (mut link, _)) in (0..).zip(self.helpers.drain(..)) {
            let (sender, resource) = (sender.clone(), u64::MAX);
            self.strands.run(Strand { account, resource }, move || {
                let _ = sender.send(link.send(&()).and_then(|()| link.receive::<()>()));
            });
        }
        drop(sender);
        let wait = Wait::new(Stage::Agents);
        while wait.receive(&done).is_some() {}
    }
}

/// The `-agentpath` option that loads `library`, with the directory in which the agent will write.
fn launch_option(java: &OsStr, library: &Path) -> Result<(OsString, Scratch)> {
    let scratch = Scratch::create(&locate(CWD, "/")?)?;
    let mut option = OsString::from("-agentpath:");
    // The JVM takes the first `=` as the start of the agent's options, so a path that contains one
    // cannot be used.
    let library = if library.as_os_str().as_bytes().contains(&b'=') {
        scratch.copy_agent(library)?
    } else {
        library.to_owned()
    };
    probe::check(java, &library)?;
    option.push(library);
    option.push(format!("={}", scratch.agent_options()));
    Ok((option, scratch))
}
