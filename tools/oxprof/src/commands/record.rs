// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof record`: its options and its summary. The work is done by [`oxprof_live::record`].

mod events;
mod keeping;
pub mod library;
pub mod sampling;
pub mod scope;

use crate::{input, shell, tell};
use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use oxprof_abi::limit::MAX_START_DELAY;
use oxprof_live::{AGENT, Agents, HelperServer, Outcome, Request, SamplingConfig, Target};
use oxprof_profile::CallGraph;
use sampling::Sampling;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

/// Record a profile of a command, running processes or the whole machine
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: scope::Scope,
    #[command(flatten)]
    sampling: Sampling,
    /// Stop after this time, such as 10s, 500ms or 2min, and end the command
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Begin to sample only after this many milliseconds, or after a time such as 2s
    #[arg(short = 'D', long, value_name = "MS", value_parser = delay)]
    delay: Option<Duration>,
    /// Do not load the JVMTI agent into Java programs, nor give them frame pointers
    #[arg(long)]
    no_java_agent: bool,
    /// Run the command as this user, given by name or ID, instead of as root
    #[arg(long, value_name = "NAME", requires = "command")]
    user: Option<String>,
    /// Write the recording here, or to standard output for -; an earlier file is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    output: PathBuf,
    /// Say nothing, unless samples are lost or something else is wrong
    #[arg(short, long, hide_short_help = true)]
    quiet: bool,
    /// perf's options for what every recording has: timestamps, periods, CPUs, cgroups and compression
    #[arg(short = 'T', long = "timestamp", short_aliases = ['P', 'z'], aliases = ["sample-cpu", "all-cgroups"],
          action = clap::ArgAction::Count, hide = true)]
    _always: u8,
    /// The command to profile; with -a, -p or the like, it only sets how long to record
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    long_run: keeping::LongRun,
}

/// Parses the value of `-D`.
fn delay(text: &str) -> Result<Duration, &'static str> {
    let time = text
        .parse()
        .map(Duration::from_millis)
        .or_else(|_| humantime::parse_duration(text));
    let time = time
        .ok()
        .filter(|it| it.as_nanos() <= MAX_START_DELAY.into());
    time.ok_or("give milliseconds or a time such as 2s, up to a day")
}

/// Parses a time. A number without a unit is in seconds.
fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let time = time.filter(|time| !time.is_zero());
    time.ok_or("give a time above zero, such as 10s, 500ms or 2min")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_whole = args.sampling.cpus.is_some() || args.command.is_empty();
    let takes_stdout = args.output == Path::new("-");
    ensure!(
        !(takes_stdout && std::io::stdout().is_terminal()),
        "a recording is not text; send it into a pipe, or name a file with -o"
    );
    let (keeping, mut pusher) = args.long_run.plan()?;
    let request = Request {
        sampling: SamplingConfig {
            delay: args.delay.unwrap_or_default(),
            ..args.sampling.into_config()?
        },
        target: args.scope.target()?.or(is_whole.then_some(Target::Machine)),
        command: args.command,
        user: args.user,
        duration: args.duration,
        keeping,
        output: if takes_stdout {
            "/dev/stdout".into()
        } else {
            args.output
        },
        takes_stdout,
        is_quiet: args.quiet,
    };
    let _helpers = start_helpers()?;
    let agents = java_agents(&request.sampling, args.no_java_agent);
    if let Some(pusher) = &mut pusher {
        pusher.start(|line| tell(line))?;
    }
    let outcome = oxprof_live::record(&request, agents, &|line| tell(line))?;
    summarise(&request, &outcome);
    if let Some(tally) = pusher.map(oxprof_push::Pusher::finish) {
        (!request.is_quiet || !tally.is_complete()).then(|| tell(tally));
    }
    Ok(outcome.status.map_or(ExitCode::SUCCESS, shell::exit_code))
}

/// Starts the server of the helper processes. Call this before any thread is started.
pub fn start_helpers() -> Result<HelperServer> {
    HelperServer::start().context("cannot start the helper processes")
}

/// What loads the JVMTI agent into JVMs during a run, unless `no_java_agent` forbids that.
pub fn java_agents(config: &SamplingConfig, no_java_agent: bool) -> Agents {
    if no_java_agent {
        return Agents::default();
    }
    Agents::new(library::find(AGENT), config.call_graph != CallGraph::None)
}

/// Tells the user what was recorded, what was lost, and what to do next.
fn summarise(request: &Request, outcome: &Outcome) {
    let (profile, path) = (&outcome.profile, &request.output);
    let counts = &profile.counts;
    profile.warnings.iter().for_each(tell);
    oxprof_views::losses(profile).iter().for_each(tell);
    if request.is_quiet {
        return;
    }
    let is_of_programs = matches!(
        request.target,
        None | Some(Target::Processes(_) | Target::Threads(_))
    );
    if let ([event], 1..) = (profile.events.rows(), counts.recorded) {
        let cost = event.period.saturating_mul(counts.recorded);
        let note = oxprof_views::waiting_note(profile, [(event, cost)]);
        note.iter().filter(|_| is_of_programs).for_each(tell);
    }
    tell(format_args!(
        "recorded {} samples and lost {} in {:.2} s; wrote {} to {}",
        counts.recorded,
        counts.lost(),
        profile.about.end.saturating_sub(profile.about.start) as f64 / 1e9,
        HumanBytes(outcome.bytes),
        path.display()
    ));
    if counts.recorded > 0 && request.takes_stdout {
        tell("`oxprof report -i -` reads such a recording from a pipe");
    } else if counts.recorded > 0 && path == Path::new(input::DEFAULT) {
        tell("next: oxprof report");
    } else if counts.recorded > 0 {
        tell(format_args!(
            "next: oxprof report -i {}",
            shell::quote(path)
        ));
    } else if counts.lost() == 0 {
        tell(match request.target {
            _ if profile.about.end <= profile.about.start => {
                "no samples: the run ended within the delay of -D"
            }
            _ if request
                .sampling
                .events
                .iter()
                .any(|it| it.source.is_probe()) =>
            {
                "no samples: the event did not occur in what was recorded; -a records everything"
            }
            Some(Target::Machine) => {
                "no samples: the machine was idle; record it at work, or add --idle"
            }
            _ => {
                "no samples: it hardly used a CPU; let it work for longer, raise -F, or use -e wall"
            }
        });
    }
}
