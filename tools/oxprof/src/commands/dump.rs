// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof dump`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("`oxprof dump` is not built yet")
}
