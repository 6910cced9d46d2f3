// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof list`: prints the events that `oxprof record -e` can sample on this machine.

use anyhow::Result;
use oxprof_counter::HARDWARE;
use oxprof_live::driver::Control;
use oxprof_live::{offered_events, perf};
use std::io::{self, Write};
use std::process::ExitCode;

/// List the events that this machine can sample
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    let control = Control::mount().ok();
    if control.is_none() {
        perf::Access::probe()?;
    }
    let mut out = io::stdout().lock();
    let events = offered_events(control.as_ref());
    for (name, about) in &events {
        writeln!(out, "{name:<24} {about}")?;
    }
    let counted = |name: &str| HARDWARE.iter().any(|event| event.names[0] == name);
    if events.iter().any(|(name, _)| counted(name)) {
        crate::tell("add :u to a counter for user space alone, or :k for the kernel alone");
    } else {
        crate::tell("no hardware counter can be sampled here, as in most virtual machines");
    }
    Ok(ExitCode::SUCCESS)
}
