// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof diff`, which reads two profiles with the same filters and compares them.

use crate::options::{self, Filters, one_of};
use crate::{input, output};
use anyhow::{Context, Result};
use oxprof_views::Tally;
use oxprof_views::diff::{self, By, Settings};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// The values of `--by`, with their help.
const KEYS: [(&str, By, &str); 4] = [
    ("function", By::Function, "Functions"),
    (
        "file",
        By::File,
        "Program files, libraries and kernel modules",
    ),
    ("program", By::Program, "All processes of one name"),
    ("state", By::State, "Running, runnable, sleeping and so on"),
];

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
    /// What to compare
    #[arg(short, long, value_name = "KEY", default_value = "function", value_parser = one_of(KEYS))]
    by: By,
    /// Compare the cost with callees, instead of the cost in the code itself
    #[arg(long)]
    total: bool,
    /// Compare shares instead of costs, for runs that did unlike amounts of work
    #[arg(long)]
    shares: bool,
    /// Leave out smaller changes, as a share of the larger run [default: 0.1; 0 in JSON]
    #[arg(long, value_name = "PERCENT", value_parser = options::percent)]
    threshold: Option<f64>,
    /// Show at most this many rows [default: 30; all in JSON]
    #[arg(short = 'n', long, value_name = "ROWS")]
    limit: Option<usize>,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    inline: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let search = args.search.get();
    let settings = Settings {
        by: args.by,
        total: args.total,
        shares: args.shares,
        threshold: args.threshold,
        limit: args.limit,
        json: args.json,
    };
    let picture = (args.flamegraph).map(|path| output::create(&path, &[&args.old, &args.new]));
    let picture = picture.transpose()?;
    let mut old_tally = Tally::new(args.filters.into());
    let mut new_tally = old_tally.clone();
    let old = input::read(&args.old, &search, &mut old_tally)?;
    let new = input::read(&args.new, &search, &mut new_tally)?;
    let analyse = |profile, tally, path: &Path| {
        let analysis = input::analyse(profile, tally, options::detail(args.inline), &search);
        analysis.with_context(|| path.display().to_string())
    };
    let old = analyse(&old, old_tally, &args.old)?;
    let new = analyse(&new, new_tally, &args.new)?;
    let comparisons = diff::compare(&old, &new, &|line| crate::tell(line))?;
    if let Some(file) = picture {
        output::save(file, |out| comparisons[0].write_flame_graph(&settings, out))?;
    }
    output::show(|printer| diff::write(&comparisons, &settings, printer))
}
