// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof annotate`, which shows where in one function its samples fell.

use crate::options::{self, Filters};
use crate::{input, output};
use anyhow::Result;
use oxprof_views::Tally;
use oxprof_views::annotate::{self, Parts, Settings};
use std::path::PathBuf;
use std::process::ExitCode;

/// Show the source lines and instructions of a function, with their shares
#[derive(clap::Args)]
pub struct Args {
    /// As `report` names it; scope and parameters may be left out [default: the costliest]
    #[arg(value_name = "FUNCTION")]
    wanted: Option<String>,
    // perf's word for FUNCTION, and those of its options that ask for what is printed anyway.
    #[arg(short, long, conflicts_with = "wanted", hide = true)]
    symbol: Option<String>,
    #[arg(short = 'l', long = "stdio", aliases = ["stdio2", "print-line"], action = clap::ArgAction::Count, hide = true)]
    _always: u8,
    #[command(flatten)]
    input: input::Choice,
    /// FUNCTION may have been inlined: show the function that holds it
    #[arg(long, requires = "wanted")]
    inline: bool,
    /// Print everything as JSON, one line for each event
    #[arg(long, conflicts_with_all = ["source", "disassembly"])]
    json: bool,
    /// Show only the source lines
    #[arg(long, conflicts_with = "disassembly")]
    source: bool,
    /// Show only the instructions
    #[arg(long, alias = "no-source")]
    disassembly: bool,
    /// Leave out no lines or instructions, however long the function is
    #[arg(long)]
    all: bool,
    /// Use Intel's syntax for x86, not AT&T's
    #[arg(long)]
    intel: bool,
    /// Look here first for source files, and take them to be those that were compiled
    #[arg(long = "source-dir", value_name = "DIR", value_parser = options::directory)]
    source_dirs: Vec<PathBuf>,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (search, mut inputs) = (args.search.get(), args.input.files()?);
    let mut tally = Tally::new(args.filters.resolve(&mut inputs)?);
    let profile = inputs.read(Some(&search), &mut tally)?;
    let analysis = input::analyse(&profile, tally, options::detail(args.inline), &search)?;
    let settings = Settings {
        search: &search,
        source_dirs: &args.source_dirs,
        intel: args.intel,
    };
    let listings = annotate::listings(&analysis, args.wanted.or(args.symbol).as_deref(), settings)?;
    oxprof_views::losses(&profile).iter().for_each(crate::tell);
    input::tell_warnings(&profile, listings.iter().flat_map(|it| &it.warnings));
    if args.json {
        return output::show(|printer| Ok(annotate::write_json(&listings, printer)?));
    }
    let parts = if args.source {
        Parts::Source
    } else if args.disassembly {
        Parts::Instructions
    } else {
        Parts::Both
    };
    output::show(|printer| Ok(annotate::write_text(&listings, parts, args.all, printer)?))
}
