// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof diff`.

use crate::input::{self, name};
use crate::output::{create, print, save};
use anyhow::{Context, Result};
use oxprof_symbols::Search;
use oxprof_views::text::Screen;
use oxprof_views::{Filter, Tally, diff};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Show what grew and what shrank from one profile to another
#[derive(clap::Args)]
pub struct Args {
    /// The profile from before
    #[arg(default_value = "oxprof.data.old")]
    old: PathBuf,
    /// The profile from after
    #[arg(default_value = input::DEFAULT)]
    new: PathBuf,
    /// Also write a differential flame graph of the first event to this file
    #[arg(long, value_name = "SVG")]
    flamegraph: Option<PathBuf>,
    #[command(flatten)]
    options: diff::Options,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let paths: [&Path; 2] = [&args.old, &args.new];
    let picture = args
        .flamegraph
        .as_deref()
        .map(|path| create(path, &paths))
        .transpose()?;
    let mut tallies = paths.map(|_| Tally::new(&args.filter));
    let old = input::read(paths[0], &args.search, &mut tallies[0])?;
    let new = input::read(paths[1], &args.search, &mut tallies[1])?;
    let named = |profile, tally, path: &Path| {
        let data = name(profile, tally, args.options.detail(), &args.search);
        data.with_context(|| path.display().to_string())
    };
    let [old_tally, new_tally] = tallies;
    let (old, new) = (
        named(&old, old_tally, paths[0])?,
        named(&new, new_tally, paths[1])?,
    );
    let comparisons = diff::compare(&old, &new, &|line| crate::tell(line))?;
    if let Some(picture) = picture {
        save(picture, |out| {
            comparisons[0].write_flame_graph(&args.options, out)
        })?;
    }
    print(|out| diff::write(&comparisons, &args.options, &Screen::of_stdout(), out))
}
