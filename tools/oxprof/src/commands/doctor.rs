// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof doctor`.

use anyhow::Result;
use oxprof_live::doctor::{Verdict, examine};
use oxprof_profile::text::printable;
use std::io::{self, Write};
use std::process::ExitCode;

/// Check that this machine is ready to be profiled, and say how to fix what is not
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let mut out = io::stdout().lock();
    for (topic, verdict) in examine() {
        let (mark, text) = match verdict {
            Verdict::Good(text) => ("ok", text),
            Verdict::Limited(text) => ("note", text),
            Verdict::Bad(text) => {
                status = ExitCode::FAILURE;
                ("FAIL", text)
            }
        };
        writeln!(out, "{mark:<5} {topic:<10} {}", printable(text.as_bytes()))?;
    }
    Ok(status)
}
