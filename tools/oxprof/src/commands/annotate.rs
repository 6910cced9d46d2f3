// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof annotate`.

use crate::input::{self, name};
use crate::output::print;
use anyhow::Result;
use oxprof_annotate::{Listing, Options, choose, write_json, write_text};
use oxprof_symbols::Search;
use oxprof_views::text::Screen;
use oxprof_views::{Detail, Filter, Tally};
use std::collections::HashSet;
use std::process::ExitCode;

/// Show the source lines and instructions of a function, with their shares
#[derive(clap::Args)]
pub struct Args {
    /// As `report` names it; scope and parameters may be left out [default: the costliest]
    #[arg(value_name = "FUNCTION")]
    wanted: Option<String>,
    #[command(flatten)]
    input: input::Choice,
    /// FUNCTION may have been inlined: show the function that holds it
    #[arg(long, requires = "wanted")]
    inline: bool,
    /// Print everything as JSON, one line for each event
    #[arg(long, conflicts_with_all = ["source", "disassembly"])]
    json: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut tally = Tally::new(&args.filter);
    let profile = input::read(&args.input.path, &args.search, &mut tally)?;
    let detail = match args.inline {
        true => Detail::Inlined,
        false => Detail::Functions,
    };
    let data = name(&profile, tally, detail, &args.search)?;
    data.first_view()?;
    let target = choose(&data.views().collect::<Vec<_>>(), args.wanted.as_deref())?;
    let mut listings = Vec::new();
    for view in data.views() {
        listings.extend(Listing::new(view, target, &args.search, &args.options)?);
    }
    oxprof_views::losses(&profile).iter().for_each(crate::tell);
    let mut told: HashSet<_> = profile.warnings.iter().collect();
    let warnings = listings.iter().flat_map(|listing| &listing.warnings);
    warnings.filter(|it| told.insert(it)).for_each(crate::tell);
    print(|out| {
        for (index, listing) in listings.iter().enumerate() {
            if args.json {
                write_json(out, listing)?;
                continue;
            }
            if index > 0 {
                writeln!(out)?;
            }
            write_text(out, listing, &Screen::of_stdout(), &args.options)?;
        }
        Ok(())
    })
}
