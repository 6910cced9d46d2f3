// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof list`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof list` is not built yet")
}
