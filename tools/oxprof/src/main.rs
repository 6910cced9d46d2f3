// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `oxprof` command.

mod commands;
mod input;
mod output;
mod shell;

use clap::Parser;
use oxprof_profile::text::printable;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

/// A whole-system sampling profiler for Linux.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

/// Tells the user something, on one line of standard error.
fn tell(message: impl std::fmt::Display) {
    let message = message.to_string();
    let _ = writeln!(io::stderr(), "oxprof: {}", printable(message.as_bytes()));
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    shell::keep_exit_statuses();
    match Cli::parse().command.run() {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            tell(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
