// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records until the command or process ends, the time is up, or a signal says so.

use crate::{Sampling, Session, Store, library};
use anyhow::Result;
use oxprof_host::signals::{self, Received, Signals};
use oxprof_host::{Child, process};
use oxprof_jit::{AGENT, Agents};
use oxprof_profile::{BString, CallGraph, Profile};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// How long samples wait to be written: a quarter of the run so far, within these bounds. Each
/// flush costs a set of compression tables, and a kill loses what has not been flushed.
const FLUSH_DELAY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(4)];
/// How long a command that has been told to end is waited for.
const GRACE: Duration = Duration::from_secs(5);

/// Whose samples are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The command and its descendants.
    Command,
    /// The process that has this thread, and the descendants that it starts from now on.
    Process(u32),
    /// Everything.
    Machine,
}

/// What to record.
pub struct Request {
    /// What to sample and how.
    pub sampling: Sampling,
    /// Whose samples are wanted.
    pub scope: Scope,
    /// A program and its arguments, whose end ends the run. It may be empty.
    pub command: Vec<OsString>,
    /// The longest that the run may last.
    pub duration: Option<Duration>,
    /// Keep only this much of the end of the run, and write it on `SIGUSR2` as well.
    pub keep_last: Option<Duration>,
    /// Leave JVMs as they are.
    pub no_java_agent: bool,
    /// The recording.
    pub output: PathBuf,
}

/// What came of a run.
pub struct Outcome {
    /// What the recording holds, but for its samples and perhaps its stacks.
    pub profile: Profile,
    /// Its size.
    pub bytes: u64,
    /// How the command ended, unless we ended it because the time was up.
    pub status: Option<ExitStatus>,
}

/// Why a run ends.
enum End {
    /// The command or process ended, or someone stopped the driver.
    ByItself,
    TimeUp,
    Signal(Received),
}

/// Makes a recording. `tell` is given the lines that cannot wait for the end.
///
/// It blocks signals for good, and must be called before any other thread is started.
pub fn record(request: &Request, tell: &dyn Fn(&str)) -> Result<Outcome> {
    let process = match request.scope {
        Scope::Process(tid) => Some(process::of_thread(tid)?),
        Scope::Command | Scope::Machine => None,
    };
    Session::check()?;
    let watched = process.map(process::watch_exit).transpose()?;
    let mut store = Store::create(&request.output, request.keep_last)?;
    // With SIGXFSZ blocked, a file that is too large is an error like a full disk.
    let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGUSR2, libc::SIGXFSZ];
    let hangup = (!signals::is_ignored(libc::SIGHUP)).then_some(libc::SIGHUP);
    let signals = Signals::catch(wanted.into_iter().chain(hangup))?;

    let (agents, command) = request.prepare_java(process);
    let start = |pid| {
        let session = Session::start(&request.sampling, pid)?;
        if session.fell_back {
            tell("this machine has no cycle counter to sample, so the timer is used");
        }
        anyhow::Ok(session)
    };
    let (mut child, mut session) = match command.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            let own = request.scope == Scope::Command;
            let prepare = |pid| start(if own { Some(pid) } else { process });
            let (child, session) = Child::spawn(command, &signals, prepare)?;
            (Some(child), session)
        }
        None => (None, start(process)?),
    };
    session.pipeline.decoder.profile.about.command = request.command_line();
    session.pipeline.jit.set_agents(agents);
    session.pump(&mut store)?;
    store.begin(session.profile())?;
    request.announce(tell);

    let ends = child.iter().map(AsFd::as_fd);
    let ends: Vec<_> = ends.chain(watched.iter().map(AsFd::as_fd)).collect();
    let end = run(request, &mut session, &mut store, &signals, &ends, tell)?;
    session.stop()?;
    let ended_by_us = child.as_mut().map(|child| end_command(child, &end));
    let ended_by_us = ended_by_us.transpose()? == Some(true);
    let profile = session.finish(&mut store)?;
    let (profile, bytes) = store.finish(profile)?;

    let status = child.as_mut().map(|child| child.wait(GRACE)).transpose()?;
    if status == Some(None) {
        tell("the command has been asked to end, and is still running");
    }
    Ok(Outcome {
        profile,
        bytes,
        status: status.flatten().filter(|_| !ended_by_us),
    })
}

impl Request {
    /// Gets the agent into the JVMs that were asked about. Returns the command to run.
    fn prepare_java(&self, process: Option<u32>) -> (Agents, Vec<OsString>) {
        let mut command = self.command.clone();
        if self.no_java_agent {
            return (Agents::default(), command);
        }
        let wants_callers = self.sampling.method() != CallGraph::None;
        let mut agents = Agents::new(library(AGENT), wants_callers);
        match process {
            Some(pid) => agents.attach(pid),
            None => agents.add_to(&mut command),
        }
        if self.scope != Scope::Machine {
            agents.attach_when_sampled();
        }
        (agents, command)
    }

    fn command_line(&self) -> Vec<BString> {
        let kept = if self.sampling.no_arguments {
            1
        } else {
            usize::MAX
        };
        let words = self.command.iter().take(kept);
        words.map(|word| word.as_bytes().into()).collect()
    }

    fn announce(&self, tell: &dyn Fn(&str)) {
        if self.keep_last.is_some() {
            let pid = std::process::id();
            tell(&format!("`kill -USR2 {pid}` writes the latest samples"));
        }
        if self.command.is_empty() && self.duration.is_none() {
            tell(match self.scope {
                Scope::Process(_) => "recording until the process ends; press Ctrl-C to stop",
                _ => "recording the whole machine; press Ctrl-C to stop",
            });
        }
    }
}

/// Tells the command to end, unless it has or was told. Returns whether that was our own idea.
fn end_command(child: &mut Child, end: &End) -> Result<bool> {
    if child.wait(Duration::ZERO)?.is_some() {
        return Ok(false);
    }
    match end {
        End::Signal(received) => child.forward(*received),
        End::ByItself | End::TimeUp => child.signal(Signal::TERM),
    }
    Ok(!matches!(end, End::Signal(_)))
}

/// Stores samples until the run ends, which it does when one of `ends` becomes readable.
fn run(
    request: &Request,
    session: &mut Session,
    store: &mut Store,
    signals: &Signals,
    ends: &[BorrowedFd<'_>],
    tell: &dyn Fn(&str),
) -> Result<End> {
    let began = Instant::now();
    let deadline = request.duration.and_then(|it| began.checked_add(it));
    let mut flush_at = None;
    loop {
        if store.is_behind() {
            let delay = (began.elapsed() / 4).clamp(FLUSH_DELAY[0], FLUSH_DELAY[1]);
            flush_at = flush_at.or_else(|| Some(Instant::now() + delay));
        } else {
            flush_at = None;
        }
        // With nothing to write, no JIT to follow and no deadline, there is no timer.
        let follow_at = session.pipeline.pause().map(|it| Instant::now() + it);
        let wake_at = [deadline, flush_at, follow_at].into_iter().flatten().min();
        let timeout = wake_at.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = timeout.map(Timespec::try_from).transpose()?;
        let fds = [session.as_fd(), signals.as_fd()].into_iter();
        let fds = fds.chain(ends.iter().copied());
        let mut fds: Vec<_> = fds
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let is_ready = |fd: &PollFd<'_>| !fd.revents().is_empty();
        let (signalled, ended) = (is_ready(&fds[1]), fds[2..].iter().any(is_ready));

        match signalled.then(|| signals.next()).flatten() {
            Some(arrival) if arrival.number == libc::SIGUSR2 => snapshot(session, store, tell)?,
            Some(arrival) if arrival.number != libc::SIGXFSZ => return Ok(End::Signal(arrival)),
            _ => {}
        }
        let now = Instant::now();
        if deadline.is_some_and(|deadline| deadline <= now) {
            return Ok(End::TimeUp);
        }
        if ended {
            return Ok(End::ByItself);
        }
        if !session.pump(store)? {
            tell("something else has stopped the driver, so the recording ends here");
            return Ok(End::ByItself);
        }
        store.tidy(&mut session.pipeline)?;
        if flush_at.is_some_and(|at| at <= now) {
            store.flush(&mut session.pipeline)?;
        }
    }
}

fn snapshot(session: &mut Session, store: &mut Store, tell: &dyn Fn(&str)) -> Result<()> {
    let now = clock_gettime(ClockId::Monotonic);
    let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
    session.hurry()?;
    session.pump(store)?;
    session.pipeline.hurry(store)?;
    // The samples are still in memory, so a failure here need not end the run.
    match store.snapshot(&mut session.pipeline, now) {
        Ok(Some(path)) => tell(&format!("wrote the latest samples to {}", path.display())),
        Ok(None) => store.flush(&mut session.pipeline)?,
        Err(error) => tell(&format!("{error:#}")),
    }
    Ok(())
}
