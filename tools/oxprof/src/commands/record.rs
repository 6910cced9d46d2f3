// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof record`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof record` is not built yet")
}
