// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof doctor`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof doctor` is not built yet")
}
