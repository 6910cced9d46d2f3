// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `oxprof` command.
//!
//! This crate holds what faces the user: the options and their help, the messages on standard
//! error, and the terminal. The work is done by the library crates. A typical command reads a
//! profile through [`input`], hands it to a view from [`oxprof_views`], and writes the result
//! through [`output`]. Each subcommand is a module of [`commands`].

mod commands;
mod habits;
mod input;
mod options;
mod output;
mod shell;
mod times;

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

/// Writes `message` as one line on standard error. Control characters in it are escaped, because it
/// may quote names from a profile.
fn tell(message: impl std::fmt::Display) {
    let message = message.to_string();
    let _ = writeln!(io::stderr(), "oxprof: {}", printable(message.as_bytes()));
}

/// Returns whether `error` only means that the reader of our output has gone, as `head` does once
/// it has enough lines. That is not a failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    oxprof_host::signals::keep_exit_statuses();
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let command = std::env::args_os().nth(1).unwrap_or_default();
        let Some(advice) = habits::advice(&error, &command.to_string_lossy()) else {
            error.exit()
        };
        tell(advice);
        std::process::exit(error.exit_code())
    });
    match cli.command.run() {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            tell(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
