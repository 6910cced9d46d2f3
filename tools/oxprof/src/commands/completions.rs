// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof completions`.

use clap::CommandFactory;
use std::io::{self, Write};
use std::process::ExitCode;

/// Print the script that teaches a shell to complete oxprof's options
#[derive(clap::Args)]
pub struct Args {
    /// Which shell
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut crate::Cli::command(),
        "oxprof",
        &mut script,
    );
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
