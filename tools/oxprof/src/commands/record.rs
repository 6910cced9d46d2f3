// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof record`: its options and its summary. The work is done by [`oxprof_live::record`].

pub mod library;
pub mod sampling;

use crate::{input, shell, tell};
use anyhow::{Context, Result};
use indicatif::HumanBytes;
use oxprof_live::{AGENT, Agents, HelperServer, Outcome, Request, SamplingConfig, Scope};
use oxprof_profile::CallGraph;
use sampling::Sampling;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

/// Record a profile of a command, a running process or the whole machine
#[derive(clap::Args)]
pub struct Args {
    /// Profile the whole machine: the default without -p or a command
    #[arg(short, long = "all-cpus", conflicts_with = "pid")]
    all: bool,
    /// Profile this running process, and those that it starts from now on
    #[arg(short, long)]
    pid: Option<u32>,
    #[command(flatten)]
    sampling: Sampling,
    /// Stop after this time, such as 10s, 500ms or 2min, and end the command
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Be a flight recorder: keep only the last TIME, and also write it to FILE.N on SIGUSR2
    #[arg(long, value_name = "TIME", value_parser = duration)]
    keep_last: Option<Duration>,
    /// Do not load the JVMTI agent into Java programs, nor give them frame pointers
    #[arg(long)]
    no_java_agent: bool,
    /// Run the command as this user, given by name or ID, instead of as root
    #[arg(long, value_name = "NAME", requires = "command")]
    user: Option<String>,
    /// Write the recording here; an earlier file is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    output: PathBuf,
    /// The command to profile; with -a or -p, it only sets how long to record
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,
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
    let scope = match args.pid {
        Some(pid) => Scope::Process(pid),
        None if args.all || args.sampling.cpus.is_some() || args.command.is_empty() => {
            Scope::Machine
        }
        None => Scope::Command,
    };
    let request = Request {
        sampling: args.sampling.into_config(),
        scope,
        command: args.command,
        user: args.user,
        duration: args.duration,
        keep_last: args.keep_last,
        output: args.output,
    };
    let _helpers = start_helpers()?;
    let agents = java_agents(&request.sampling, args.no_java_agent);
    let outcome = oxprof_live::record(&request, agents, &|line| tell(line))?;
    summarise(&request, &outcome);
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
    if let ([event], 1..) = (profile.events.rows(), counts.recorded) {
        let cost = event.period.saturating_mul(counts.recorded);
        let note = oxprof_views::waiting_note(profile, [(event, cost)]);
        note.iter()
            .filter(|_| request.scope != Scope::Machine)
            .for_each(tell);
    }
    tell(format_args!(
        "recorded {} samples and lost {} in {:.2} s; wrote {} to {}",
        counts.recorded,
        counts.lost(),
        profile.about.end.saturating_sub(profile.about.start) as f64 / 1e9,
        HumanBytes(outcome.bytes),
        path.display()
    ));
    if counts.recorded > 0 && path == Path::new(input::DEFAULT) {
        tell("next: oxprof report");
    } else if counts.recorded > 0 {
        tell(format_args!(
            "next: oxprof report -i {}",
            shell::quote(path)
        ));
    } else if counts.lost() == 0 {
        tell(match request.scope {
            Scope::Machine => "no samples: the machine was idle; record it at work, or add --idle",
            _ => {
                "no samples: it hardly used a CPU; let it work for longer, raise -F, or use -e wall"
            }
        });
    }
}
