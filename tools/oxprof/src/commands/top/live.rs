// SPDX-License-Identifier: MIT OR Apache-2.0

//! The live samples that `oxprof top` shows.

use super::Feed;
use anyhow::Result;
use oxprof_jit::{AGENT, Agents};
pub use oxprof_live::Sampling;
use oxprof_live::{Session, library};
use oxprof_profile::{CallGraph, Profile, Sink, Stacks};
use std::path::PathBuf;
use std::time::Duration;

/// How long a sample in JIT code may wait for its name.
const JIT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Live(Session);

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

/// Starts sampling process `pid`, or else the whole machine.
pub fn start(
    mut sampling: Sampling,
    pid: Option<u32>,
    no_java_agent: bool,
    symbol_dirs: Vec<PathBuf>,
) -> Result<Live> {
    sampling.call_graph.get_or_insert(CallGraph::FramePointers);
    let pid = pid.map(oxprof_host::process::of_thread).transpose()?;
    Session::check()?;
    let wants_callers = sampling.method() != CallGraph::None;
    let mut agents = Agents::new(library(AGENT), wants_callers);
    if let Some(pid) = pid.filter(|_| !no_java_agent) {
        agents.attach(pid);
    }
    let mut session = Session::start(&sampling, pid)?;
    session.pipeline.set_symbol_dirs(symbol_dirs);
    session.pipeline.jit.set_agents(agents);
    session.pipeline.jit.set_patience(JIT_PATIENCE);
    Ok(Live(session))
}
