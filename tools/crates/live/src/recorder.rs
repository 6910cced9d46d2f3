// SPDX-License-Identifier: MIT OR Apache-2.0

//! The recorder: runs a session into a recording until the command or process ends, the time is up,
//! or a signal arrives.

use crate::{Agents, Backend, LiveSession, PipelineOptions, SamplingConfig, Store, Target};
use anyhow::Result;
use oxprof_host::ending::{self, Stage, Wait};
use oxprof_host::signals::Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR2, SIGXFSZ};
use oxprof_host::signals::{self, Received, Signals};
use oxprof_host::{Child, clock, process, sudo, user, wait_readable};
use oxprof_profile::{BString, Profile};
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// The least and the most time for which samples wait to be written. Between these bounds they wait
/// for a quarter of the run so far. Rare flushes make a smaller file, because each flush adds a set
/// of compression tables, but a recorder that is killed loses what it has not flushed.
const FLUSH_DELAY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(4)];

/// Whose samples are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The command and its descendants.
    Command,
    /// The process that has this thread, and the descendants that it starts from now on.
    Process(u32),
    /// Every process, and the kernel.
    Machine,
}

/// What to record.
pub struct Request {
    /// What to sample and how.
    pub sampling: SamplingConfig,
    /// Whose samples are wanted.
    pub scope: Scope,
    /// A program and its arguments, whose end ends the run. It may be empty.
    pub command: Vec<OsString>,
    /// The name or ID of the user as whom the command runs, if not the recorder's own.
    pub user: Option<String>,
    /// The longest that the run may last.
    pub duration: Option<Duration>,
    /// Keep only this much of the end of the run, and write it on `SIGUSR2` as well.
    pub keep_last: Option<Duration>,
    /// The recording's path.
    pub output: PathBuf,
}

/// What came of a run.
pub struct Outcome {
    /// The recording's profile. Its stacks may be incomplete, because a long run forgets them.
    pub profile: Profile,
    /// The recording's size in bytes.
    pub bytes: u64,
    /// The command's exit status. `None` if there is no command, if it is still running, or if the
    /// recorder chose to end it.
    pub status: Option<ExitStatus>,
}

/// Why a run ends.
enum End {
    /// The command or process ended, or someone stopped the driver.
    ByItself,
    /// The requested duration has passed.
    TimeUp,
    /// The recorder has received this signal.
    Signal(Received),
}

/// Makes a recording. `agents` is used on the JVMs that the request covers, and `tell` is given the
/// messages that the user should see during the run.
///
/// This blocks the signals that end a run and never unblocks them, so call it before starting any
/// thread.
pub fn record(request: &Request, mut agents: Agents, tell: &dyn Fn(&str)) -> Result<Outcome> {
    let process = match request.scope {
        Scope::Process(tid) => Some(process::of_thread(tid)?),
        Scope::Command | Scope::Machine => None,
    };
    let backend = request.sampling.backend.choose()?;
    let sampling = SamplingConfig {
        backend,
        ..request.sampling.clone()
    };
    let watched = process.map(process::watch_exit).transpose()?;
    let mut store = Store::create(&request.output, request.keep_last)?;
    // SIGXFSZ would kill the recorder when the file reaches its size limit. With the signal
    // blocked, the write fails instead, as on a full disk.
    let wanted = [SIGINT, SIGTERM, SIGUSR2, SIGXFSZ];
    let hangup = (!signals::is_ignored(SIGHUP)).then_some(SIGHUP);
    let signals = Signals::catch(wanted.into_iter().chain(hangup))?;

    let command = request.prepare_java(&mut agents, process);
    let mut options = PipelineOptions {
        command: request.command_line(),
        agents,
        // Perf events keep no file within reach, and a flight recorder must be ready at any moment.
        is_patient: backend != Backend::Perf && request.keep_last.is_none(),
        prepares: backend != Backend::Perf && request.scope == Scope::Command,
        ..PipelineOptions::default()
    };
    let outside = process.map_or(Target::Machine, Target::Process);
    let start = |target, options| {
        let session = LiveSession::start(&sampling, target, options)?;
        if backend != request.sampling.backend && backend == Backend::Perf {
            tell(
                "recording with perf events; the driver costs less, and has deeper stacks and more \
                 names (see `oxprof doctor`)",
            );
        }
        if session.fell_back {
            tell("this machine has no cycle counter to sample, so the timer is used");
        }
        anyhow::Ok(session)
    };
    let (mut child, mut session) = match command.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            if let Some(name) = &request.user {
                user::run_as(&mut command, name)?;
            } else if let Some((caller, _)) = sudo::caller().filter(|it| !it.0.is_root()) {
                tell(&format!(
                    "the command runs as root; to run it as yourself, add --user {}",
                    caller.as_raw()
                ));
            }
            let own = request.scope == Scope::Command;
            let prepare = |pid| {
                if request.scope == Scope::Machine && request.user.is_some() {
                    options.agents.attach_when_sampled(Some(pid));
                }
                start(if own { Target::Command(pid) } else { outside }, options)
            };
            let (child, session) = Child::spawn(command, &signals, prepare)?;
            (Some(child), session)
        }
        None => (None, start(outside, options)?),
    };
    let deadline = request
        .duration
        .and_then(|it| Instant::now().checked_add(it));
    deadline.into_iter().for_each(ending::ask_at);
    session.pump(&mut store)?;
    store.begin(session.pipeline().profile())?;
    request.announce(tell);

    let ends = child.iter().map(AsFd::as_fd);
    let ends: Vec<_> = ends.chain(watched.iter().map(AsFd::as_fd)).collect();
    let end = run(deadline, &mut session, &mut store, &signals, &ends, tell)?;
    session.stop()?;
    let ended_by_us = child.as_mut().map(|child| end_command(child, &end));
    let ended_by_us = ended_by_us.transpose()? == Some(true);
    if request.scope == Scope::Command && matches!(end, End::ByItself) {
        session.drain(&mut store)?;
        let survivors = Vec::from_iter(session.pipeline().survivors());
        // A daemon forks twice, so the survivor may have handed over to a child that was not seen.
        let alive = survivors.iter().find(|it| process::is_running(it.pid));
        if !survivors.is_empty() {
            let option = alive.map_or("-a".into(), |it| format!("-p {}", it.pid));
            tell(&format!(
                "the command ended with {} of its descendants still running; to record their \
                 later work, use {option}",
                survivors.len()
            ));
        }
    }
    let profile = session.finish(&mut store)?;
    let (profile, bytes) = store.finish(profile)?;

    let status = child.as_mut().map(wait_for_exit).transpose()?;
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
    /// Gets the agent into the JVM that is the command or `process`. Returns the command to run.
    fn prepare_java(&self, agents: &mut Agents, process: Option<u32>) -> Vec<OsString> {
        let mut command = self.command.clone();
        match process {
            Some(pid) => agents.attach(pid),
            // A JVM does not start if it cannot read the agent, and another user may be unable to.
            // That JVM is attached to later.
            None if self.user.is_some() => {}
            None => agents.add_to(&mut command),
        }
        if self.scope != Scope::Machine {
            agents.attach_when_sampled(None);
        }
        command
    }

    /// The command as the recording gives it.
    fn command_line(&self) -> Vec<BString> {
        let kept = if self.sampling.arguments {
            usize::MAX
        } else {
            1
        };
        let words = self.command.iter().take(kept);
        words.map(|word| word.as_bytes().into()).collect()
    }

    /// Tells the user how to end the run, or how to get a snapshot.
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

/// Asks the command to end, if it is still running. Returns whether that was the recorder's own
/// decision, in which case the command's exit status says nothing about the command.
fn end_command(child: &mut Child, end: &End) -> Result<bool> {
    if child.wait(Duration::ZERO)?.is_some() {
        return Ok(false);
    }
    match end {
        End::Signal(received) => child.forward(*received),
        End::ByItself | End::TimeUp => child.signal(SIGTERM),
    }
    Ok(!matches!(end, End::Signal(_)))
}

/// The exit status of a command that has ended or has been told to, if it does so in time.
fn wait_for_exit(child: &mut Child) -> Result<Option<ExitStatus>> {
    let wait = Wait::new(Stage::Command);
    loop {
        let slice = wait.slice();
        let status = child.wait(slice.unwrap_or_default())?;
        if status.is_some() || slice.is_none() {
            return Ok(status);
        }
    }
}

/// The recorder's event loop. Stores samples until one of `ends` becomes readable, the time is up,
/// or a signal ends the run.
fn run(
    deadline: Option<Instant>,
    session: &mut LiveSession,
    store: &mut Store,
    signals: &Signals,
    ends: &[BorrowedFd<'_>],
    tell: &dyn Fn(&str),
) -> Result<End> {
    let began = Instant::now();
    let mut flush_at = None;
    loop {
        if store.is_behind() {
            let delay = (began.elapsed() / 4).clamp(FLUSH_DELAY[0], FLUSH_DELAY[1]);
            flush_at = flush_at.or_else(|| Some(Instant::now() + delay));
        } else {
            flush_at = None;
        }
        // With nothing to write, nothing to poll and no deadline, an idle recorder is never woken.
        let poll_at = session
            .pipeline()
            .poll_interval()
            .map(|it| Instant::now() + it);
        let wake_at = [deadline, flush_at, poll_at].into_iter().flatten().min();
        let timeout = wake_at.map(|at| at.saturating_duration_since(Instant::now()));
        let ready = wait_readable(
            &[&[session.as_fd(), signals.as_fd()], ends].concat(),
            timeout,
        )?;
        let (signalled, ended) = (ready[1], ready[2..].contains(&true));

        match signalled.then(|| signals.next()).flatten() {
            Some(received) if received.signal == SIGUSR2 => snapshot(session, store, tell)?,
            Some(received) if received.signal != SIGXFSZ => {
                ending::ask_at(Instant::now());
                return Ok(End::Signal(received));
            }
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
        store.tidy(session.pipeline())?;
        if flush_at.is_some_and(|at| at <= now) {
            store.flush(session.pipeline())?;
        }
    }
}

/// Acts on `SIGUSR2`: a flight recorder writes a snapshot, and any other recorder flushes.
fn snapshot(session: &mut LiveSession, store: &mut Store, tell: &dyn Fn(&str)) -> Result<()> {
    let now = clock::now();
    session.flush()?;
    session.catch_up(store)?;
    session.pipeline().release_all(false, store)?;
    // The samples are still in memory, so a failure here need not end the run.
    match store.snapshot(session.pipeline(), now) {
        Ok(Some(path)) => tell(&format!("wrote the latest samples to {}", path.display())),
        Ok(None) => store.flush(session.pipeline())?,
        Err(error) => tell(&format!("{error:#}")),
    }
    Ok(())
}
