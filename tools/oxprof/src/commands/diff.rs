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

/// The exit status for a regression. 1 is that of an error, and 2 that of a wrong option.
const REGRESSION: u8 = 3;

/// Parses a growth, written as `5` or `5%`. It may exceed 100%.
fn growth(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    (percent.filter(|it: &f64| it.is_finite() && *it >= 0.0))
        .ok_or("expected a percentage, such as 5")
}

/// Show what grew and what shrank from one profile to another
#[derive(clap::Args)]
pub struct Args {
    /// The profile from before
    #[arg(default_value = "oxprof.data.old")]
    old: PathBuf,
    /// The profile from after
    #[arg(default_value = input::DEFAULT)]
    new: PathBuf,
    /// Several runs from before, whose spread says what is noise
    #[arg(long = "old", value_name = "FILE", num_args = 1.., conflicts_with_all = ["old", "new"], requires = "news")]
    olds: Vec<PathBuf>,
    /// Several runs from after
    #[arg(long = "new", value_name = "FILE", num_args = 1.., conflicts_with_all = ["old", "new"], requires = "olds")]
    news: Vec<PathBuf>,
    /// Exit with status 3 if a row or the whole has grown by more than this, and more than the noise
    #[arg(long, value_name = "PERCENT", value_parser = growth)]
    fail_above: Option<f64>,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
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
        markdown: args.markdown,
        fail_above: args.fail_above,
    };
    let [old, new] = [(args.olds, args.old), (args.news, args.new)]
        .map(|(runs, one)| if runs.is_empty() { vec![one] } else { runs });
    let picture = (args.flamegraph).map(|path| {
        output::create(
            &path,
            &Vec::from_iter(old.iter().chain(&new).map(PathBuf::as_path)),
        )
    });
    let picture = picture.transpose()?;
    let read = |paths: &[PathBuf]| {
        let mut inputs = input::Inputs::new(paths)?;
        inputs.are_runs = true;
        let mut tally = Tally::new(args.filters.clone().resolve(&mut inputs)?);
        anyhow::Ok((inputs.read(Some(&search), &mut tally)?, tally))
    };
    let ((old_profile, old_tally), (new_profile, new_tally)) = (read(&old)?, read(&new)?);
    let analyse = |profile, tally, path: &Path| {
        let analysis = input::analyse(profile, tally, options::detail(args.inline), &search);
        analysis.with_context(|| path.display().to_string())
    };
    let old = analyse(&old_profile, old_tally, &old[0])?;
    let new = analyse(&new_profile, new_tally, &new[0])?;
    let comparisons = diff::compare(&old, &new, &|line| crate::tell(line))?;
    if let Some(file) = picture {
        output::save(file, |out| comparisons[0].write_flame_graph(&settings, out))?;
    }
    let found = args
        .fail_above
        .map(|percent| diff::regressions(&comparisons, &settings, percent));
    let shown = output::show(|printer| diff::write(&comparisons, &settings, printer));
    for (name, change) in found.iter().flatten() {
        crate::tell(format_args!("regression in {name}: {change}"));
    }
    // A reader that has closed its pipe must not make the gate pass.
    if found.is_some_and(|it| !it.is_empty()) {
        Ok(ExitCode::from(REGRESSION))
    } else {
        shown
    }
}
