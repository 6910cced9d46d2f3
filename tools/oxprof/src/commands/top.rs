// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top`.

use crate::input::{self, name};
use anyhow::Result;
use oxprof_jit::{AGENT, Agents};
use oxprof_profile::{CallGraph, Profile, Sink, Stacks};
use oxprof_record::{Sampling, Session, library, machine};
use oxprof_symbols::Search;
use oxprof_views::top::{self, Feed, Pace};
use oxprof_views::{Detail, Tally};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// How long a sample in JIT code may wait for its name.
const JIT_PATIENCE: Duration = Duration::from_secs(2);

/// Watch where the time goes, live, or browse a profile
///
/// Callers are found by frame pointers unless --call-graph says otherwise. Without a terminal, it
/// prints one page and ends.
#[derive(clap::Args)]
pub struct Args {
    /// Browse this file instead of sampling
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["pid", "all", "Sampling", "Pace"])]
    input: Option<PathBuf>,
    /// Sample the whole system, which is the default
    #[arg(short, long, conflicts_with = "pid")]
    all: bool,
    /// Sample only this process, and those that it starts
    #[arg(short, long)]
    pid: Option<u32>,
    /// Do not load the JVMTI agent into the Java program that -p names
    #[arg(long, requires = "pid")]
    no_java_agent: bool,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    search: Search,
}

struct Live(Session);

impl Feed for Live {
    fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        self.0.pump(sink)
    }

    fn hurry(&mut self) -> Result<()> {
        self.0.hurry()
    }

    fn forget_stacks(&mut self) {
        let decoder = &mut self.0.pipeline.decoder;
        decoder.profile.stacks = Stacks::default();
        decoder.stacks_were_taken();
    }

    fn profile(&mut self) -> &Profile {
        self.0.name();
        self.0.profile()
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if let Some(path) = &args.input {
        let mut tally = Tally::default();
        let profile = input::read(path, &args.search, &mut tally)?;
        top::browse(&name(&profile, tally, Detail::Functions, &args.search)?)?;
    } else {
        args.sampling
            .call_graph
            .get_or_insert(CallGraph::FramePointers);
        let pid = args.pid.map(machine::process_of).transpose()?;
        Session::check()?;
        let wants_callers = args.sampling.method() != CallGraph::None;
        let mut agents = Agents::new(library(AGENT), wants_callers);
        if let Some(pid) = pid.filter(|_| !args.no_java_agent) {
            agents.attach(pid);
        }
        let mut session = Session::start(&args.sampling, pid)?;
        session.pipeline.set_symbol_dirs(args.search.symbol_dirs);
        session.pipeline.jit.set_agents(agents);
        session.pipeline.jit.set_patience(JIT_PATIENCE);
        top::live(&mut Live(session), args.pace)?;
    }
    Ok(ExitCode::SUCCESS)
}
