// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof manual`, which generates the manual pages from the options' definitions.

use anyhow::Context;
use clap::CommandFactory;
use std::path::PathBuf;
use std::process::ExitCode;

/// Write the manual pages of oxprof and its commands
#[derive(clap::Args)]
pub struct Args {
    /// Where to put them, such as ~/.local/share/man/man1
    directory: PathBuf,
}

pub fn run(Args { directory }: Args) -> anyhow::Result<ExitCode> {
    let shown = directory.display();
    std::fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(crate::Cli::command(), &directory))
        .with_context(|| format!("cannot write into {shown}; choose a folder of yours"))?;
    Ok(ExitCode::SUCCESS)
}
