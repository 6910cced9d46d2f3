// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report`.

use crate::input::{self, name};
use crate::output::print;
use anyhow::Result;
use oxprof_symbols::Search;
use oxprof_views::text::Screen;
use oxprof_views::{Filter, report};
use std::process::ExitCode;

/// Show where the time went
///
/// Without options: one screen of the costliest processes, files and functions.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    #[command(flatten)]
    options: report::Options,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut tally = args.options.tally(&args.filter);
    let profile = input::read(&args.input.path, &args.search, &mut tally)?;
    let data = name(&profile, tally, args.options.detail(), &args.search)?;
    print(|out| report::write(&data, &args.options, &Screen::of_stdout(), out))
}
