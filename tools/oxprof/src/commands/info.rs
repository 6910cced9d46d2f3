// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof info`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof info` is not built yet")
}
