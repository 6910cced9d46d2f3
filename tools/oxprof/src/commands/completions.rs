// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof completions`, which generates a shell's completion script from the options' definitions.

use clap::CommandFactory;
use std::process::ExitCode;

/// Print the script that teaches a shell to complete oxprof's options
#[derive(clap::Args)]
pub struct Args {
    /// Which shell
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails, so it writes to memory and not to standard output.
    let (mut command, mut script) = (crate::Cli::command(), Vec::new());
    clap_complete::generate(args.shell, &mut command, "oxprof", &mut script);
    crate::output::print(|out| Ok(out.write_all(&script)?))
}
