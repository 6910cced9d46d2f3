// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof top` is not built yet")
}
