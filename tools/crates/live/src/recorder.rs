// SPDX-License-Identifier: MIT OR Apache-2.0

//! The recorder: runs a session into a recording until the command or process ends, the time is up,
//! or a signal arrives.

use crate::{
    Agents, Backend, Keeping, LiveSession, PipelineOptions, SamplingConfig, Store, Target,
};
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

/// What to record.
pub struct Request {
    /// What to sample and how.
    pub sampling: SamplingConfig,
    /// Whose samples are wanted, unless those of the command and its descendants are.
    pub target: Option<Target>,
    /// A program and its arguments, whose end ends the run. It may be empty.
    pub command: Vec<OsString>,
    /// The name or ID of the user as whom the command runs, if not the recorder's own.
    pub user: Option<String>,
    /// The longest that the run may last.
    pub duration: Option<Duration>,
    /// What is kept of the run.
    pub keeping: Keeping,
    /// The path of the recording, or of the folder for its pieces.
    pub output: PathBuf,
    /// Whether the recording goes to standard output, so that the command must write elsewhere.
    pub takes_stdout: bool,
    /// Whether the user is told only of what is wrong.
    pub is_quiet: bool,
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

/// What ends a run, besides signals.
struct Ends<'a> {
    deadline: Option<Instant>,
    /// Becomes readable when the command has ended.
    command: Option<BorrowedFd<'a>>,
    /// One for each process or thread that was named and is still running. The last to go ends the run.
    watched: Vec<BorrowedFd<'a>>,
}

/// Makes a recording. `agents` is used on the JVMs that the request covers, and `tell` is given the
/// messages that the user should see during the run.
///
/// This blocks the signals that end a run and never unblocks them, so call it before starting any
/// thread.
pub fn record(request: &Request, mut agents: Agents, tell: &dyn Fn(&str)) -> Result<Outcome> {
    let (outside, is_own) = (request.target.as_ref(), request.target.is_none());
    let inform = |line: &str| {
        if !request.is_quiet {
            tell(line)
        }
    };
    let backend = request.sampling.backend.choose()?;
    let sampling = SamplingConfig {
        backend,
        ..request.sampling.clone()
    };
    let watched = outside.map_or(Ok(Vec::new()), Target::watch_exits)?;
    let mut store = Store::create(&request.output, request.keeping.clone())?;
    // SIGXFSZ would kill the recorder when the file reaches its size limit. With the signal
    // blocked, the write fails instead, as on a full disk.
    let wanted = [SIGINT, SIGTERM, SIGUSR2, SIGXFSZ];
    let hangup = (!signals::is_ignored(SIGHUP)).then_some(SIGHUP);
    let signals = Signals::catch(wanted.into_iter().chain(hangup))?;

    let command = request.prepare_java(&mut agents);
    let mut options = PipelineOptions {
        command: request.command_line(),
        agents,
        // Perf events keep no file within reach, and a flight recorder must be ready at any moment.
        is_patient: backend != Backend::Perf && matches!(request.keeping, Keeping::All),
        prepares: backend != Backend::Perf && is_own,
        keeps_kernel_code: !matches!(request.keeping, Keeping::Pieces(_)),
        ..PipelineOptions::default()
    };
    let start = |target: &Target, options| {
        let session = LiveSession::start(&sampling, target, options)?;
        if backend != request.sampling.backend && backend == Backend::Perf {
            inform(
                "recording with perf events; the driver costs less, and has deeper stacks and more \
                 names (see `oxprof doctor`)",
            );
        }
        if session.fell_back {
            inform("this machine has no cycle counter to sample, so the timer is used");
        }
        anyhow::Ok(session)
    };
    let (mut child, mut session) = match command.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            if request.takes_stdout {
                command.stdout(std::io::stderr());
            }
            if let Some(name) = &request.user {
                user::run_as(&mut command, name)?;
            } else if let Some((caller, _)) = sudo::caller().filter(|it| !it.0.is_root()) {
                inform(&format!(
                    "the command runs as root; to run it as yourself, add --user {}",
                    caller.as_raw()
                ));
            }
            let prepare = |pid| {
                if outside == Some(&Target::Machine) && request.user.is_some() {
                    options.agents.attach_when_sampled(Some(pid));
                }
                start(outside.unwrap_or(&Target::Command(pid)), options)
            };
            let (child, session) = Child::spawn(command, &signals, prepare)?;
            (Some(child), session)
        }
        None => (None, start(outside.unwrap_or(&Target::Machine), options)?),
    };
    let deadline = request
        .duration
        .and_then(|it| Instant::now().checked_add(it.saturating_add(sampling.delay)));
    deadline.into_iter().for_each(ending::ask_at);
    session.pump(&mut store)?;
    store.begin(session.pipeline().profile())?;
    request.announce(&inform);

    let ends = Ends {
        deadline,
        command: child.as_ref().map(AsFd::as_fd),
        watched: watched.iter().map(AsFd::as_fd).collect(),
    };
    let end = run(ends, &mut session, &mut store, &signals, tell)?;
    session.stop()?;
    let ended_by_us = child.as_mut().map(|child| end_command(child, &end));
    let ended_by_us = ended_by_us.transpose()? == Some(true);
    if is_own && matches!(end, End::ByItself) {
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
    /// Gets the agent into the JVM that is the command, or into those that are named. Returns the command to run.
    fn prepare_java(&self, agents: &mut Agents) -> Vec<OsString> {
        let mut command = self.command.clone();
        let named = Vec::from_iter(self.target.iter().flat_map(Target::named_processes));
        named.iter().for_each(|&pid| agents.attach(pid));
        // A JVM does not start if it cannot read the agent, and another user may be unable to. That JVM is
        // attached to later.
        if named.is_empty() && self.user.is_none() {
            agents.add_to(&mut command);
        }
        if self.target != Some(Target::Machine) {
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
        if matches!(self.keeping, Keeping::Last(_)) {
            let pid = std::process::id();
            tell(&format!("`kill -USR2 {pid}` writes the latest samples"));
        }
        if self.command.is_empty() && self.duration.is_none() {
            tell(match self.target {
                Some(Target::Processes(_)) => {
                    "recording until the process ends; press Ctrl-C to stop"
                }
                Some(Target::Threads(_)) => "recording until the thread ends; press Ctrl-C to stop",
                Some(Target::Machine) => "recording the whole machine; press Ctrl-C to stop",
                _ => "recording; press Ctrl-C to stop",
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

/// The recorder's event loop. Stores samples until one of `ends` or a signal ends the run.
fn run(
    mut ends: Ends<'_>,
    session: &mut LiveSession,
    store: &mut Store,
    signals: &Signals,
    tell: &dyn Fn(&str),
) -> Result<End> {
    let (began, deadline) = (Instant::now(), ends.deadline);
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
        let cut_in = Some(store.due())
            .filter(|&due| due != u64::MAX)
            .map(|due| due.saturating_sub(clock::now()));
        let cut_at = cut_in.and_then(|it| Instant::now().checked_add(Duration::from_nanos(it)));
        let wake_at = [deadline, flush_at, poll_at, cut_at]
            .into_iter()
            .flatten()
            .min();
        let timeout = wake_at.map(|at| at.saturating_duration_since(Instant::now()));
        let ready = wait_readable(
            &[
                &[session.as_fd(), signals.as_fd()],
                ends.command.as_slice(),
                &ends.watched,
            ]
            .concat(),
            timeout,
        )?;
        let (command, watched) = ready[2..].split_at(ends.command.iter().len());
        let (signalled, ended) = (
            ready[1],
            command == [true] || (!watched.is_empty() && !watched.contains(&false)),
        );
        let mut watched = watched.iter();
        ends.watched.retain(|_| watched.next() == Some(&false));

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
        if store.due() <= clock::now() {
            snapshot(session, store, tell)?;
        } else if flush_at.take_if(|at| *at <= now).is_some() {
            store.flush(session.pipeline())?;
        }
        store.take_messages().iter().for_each(|it| tell(it));
    }
}

/// Acts on `SIGUSR2`: a flight recorder writes a snapshot, a rotating one begins a piece, and any other
/// flushes.
fn snapshot(session: &mut LiveSession, store: &mut Store, tell: &dyn Fn(&str)) -> Result<()> {
    let now = clock::now();
    session.flush()?;
    session.catch_up(store)?;
    // The samples that are waiting for names go into the next piece.
    if store.cut(session.pipeline()) {
        return Ok(());
    }
    session.pipeline().release_all(false, store)?;
    // The samples are still in memory, so a failure here need not end the run.
    match store.snapshot(session.pipeline(), now) {
        Ok(Some(path)) => tell(&format!("wrote the latest samples to {}", path.display())),
        Ok(None) => store.flush(session.pipeline())?,
        Err(error) => tell(&format!("{error:#}")),
    }
    Ok(())
}
