// SPDX-License-Identifier: MIT OR Apache-2.0

//! The live samples that `oxprof top` shows.

use super::Feed;
use crate::commands::record::java_agents;
pub use crate::commands::record::sampling::Sampling;
use anyhow::Result;
use oxprof_live::{LiveSession, PipelineOptions, Target};
use oxprof_profile::{Holder, Profile, Sink};
use std::path::PathBuf;
use std::time::Duration;

/// How long a sample in JIT code may wait for its name. A live view must not lag far behind.
const MAX_JIT_WAIT: Duration = Duration::from_secs(2);

impl Feed for LiveSession {
    fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        LiveSession::pump(self, sink)
    }

    fn flush(&mut self) -> Result<()> {
        LiveSession::flush(self)
    }

    fn sweep(&mut self, holders: &mut [&mut dyn Holder]) {
        self.pipeline().sweep(holders);
    }

    fn profile(&mut self) -> &Profile {
        self.pipeline().name()
    }
}

/// Starts sampling `target`, or else the whole machine.
pub fn start(
    sampling: Sampling,
    target: Option<Target>,
    no_java_agent: bool,
    symbol_dirs: Vec<PathBuf>,
) -> Result<LiveSession> {
    let mut config = sampling.into_config()?;
    let target = target.unwrap_or(Target::Machine);
    // Attaching to a JVM takes a while, and is pointless if sampling cannot start.
    config.backend = config.backend.choose()?;
    let mut agents = java_agents(&config, no_java_agent);
    target
        .named_processes()
        .into_iter()
        .for_each(|pid| agents.attach(pid));
    let options = PipelineOptions {
        symbol_dirs,
        agents,
        max_jit_wait: Some(MAX_JIT_WAIT),
        ..PipelineOptions::default()
    };
    LiveSession::start(&config, &target, options)
}
