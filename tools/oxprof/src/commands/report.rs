// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report`, which turns its options into the [`Settings`] of a report.

mod perf_words;

use crate::options::{self, Filters, KEYS, one_of};
use crate::{input, output};
use anyhow::{Result, ensure};
use oxprof_views::report::{self, Settings, Shape};
use oxprof_views::{Key, Tally};
use perf_words::{PerfWords, SortWord, sort_word};
use std::path::PathBuf;
use std::process::ExitCode;

/// Show where the time went
///
/// Without options: one screen of the costliest processes, files and functions.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "paths")]
    files: Vec<PathBuf>,
    /// Browse the profile in the terminal, with a call tree and annotated functions
    #[arg(long, conflicts_with_all = ["json", "callers", "memory"])]
    tui: bool,
    /// Group by these, as in `--by process,function`
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = one_of(KEYS))]
    by: Vec<Key>,
    /// Show the call tree, from the outermost callers down
    #[arg(short, long, visible_alias = "top-down", group = "shape")]
    tree: bool,
    /// Show the call tree, from the sampled functions up
    #[arg(long, group = "shape")]
    bottom_up: bool,
    /// Show the callers and the callees of a function
    #[arg(short, long, visible_alias = "callees", value_name = "FUNCTION")]
    #[arg(group = "shape", conflicts_with = "by")]
    callers: Option<String>,
    /// Show cache and TLB misses, mispredicted branches and slow fetches, from AMD IBS
    #[arg(long, group = "shape", conflicts_with = "threshold")]
    memory: bool,
    /// Sort a flat report by self, total, count or name [default: self]
    #[arg(short, long, value_name = "ORDER", value_delimiter = ',', value_parser = sort_word)]
    sort: Vec<SortWord>,
    /// Leave out what has a smaller total share [default: 0.5 in trees, else 0.1; 0 in JSON]
    #[arg(long, alias = "percent-limit", value_name = "PERCENT", value_parser = options::percent)]
    threshold: Option<f64>,
    /// Show at most this many rows
    #[arg(short = 'n', long, value_name = "ROWS")]
    // perf's -n has no value, and asks for the numbers of samples, which are always shown.
    limit: Option<Option<usize>>,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    inline: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    perf: PerfWords,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let search = args.search.get();
    let mut inputs = if args.files.is_empty() {
        args.input.files()?
    } else {
        input::Inputs::new(&args.files)?
    };
    let filter = args.filters.resolve(&mut inputs)?;
    if args.tui {
        let mut tally = Tally::new(filter);
        tally.keep_activity();
        let profile = inputs.read(Some(&search), &mut tally)?;
        let analysis = input::analyse(&profile, tally, options::detail(args.inline), &search)?;
        let tree = (args.tree || args.bottom_up).then_some(args.bottom_up);
        return super::top::browse(&analysis, tree, search);
    }
    let mut order = None;
    for word in args.sort {
        match word {
            SortWord::Order(given) => order = Some(given),
            SortWord::Key(key) => args.by.push(key),
        }
    }
    let (threshold, limit) = (
        args.threshold
            .or(args.perf.call_graph.and_then(|it| it.threshold)),
        args.limit.flatten(),
    );
    let shape = match args.callers {
        Some(function) => Some(Shape::Callers(function)),
        None if args.tree => Some(Shape::TopDown),
        None if args.bottom_up => Some(Shape::BottomUp),
        None if args.memory => Some(Shape::Memory),
        None => args.perf.tree(),
    };
    ensure!(
        shape.is_none() || order.is_none(),
        "only a flat table can be sorted; leave out --sort"
    );
    // Any option that shapes a table asks for a flat report instead of the overview.
    let order = order.or(args.perf.order());
    let is_tuned = order.is_some()
        || threshold.is_some()
        || limit.is_some()
        || !args.by.is_empty()
        || args.json;
    let shape = shape.unwrap_or(if is_tuned {
        Shape::Flat(order.unwrap_or_default())
    } else {
        Shape::Overview
    });
    // A source line belongs to the innermost function, even if that function was inlined.
    let detail = options::detail(args.inline || args.by.contains(&Key::Line));
    let settings = Settings {
        shape,
        by: args.by,
        threshold,
        limit,
        json: args.json,
    };
    let mut tally = settings.tally(filter);
    let profile = inputs.read(Some(&search), &mut tally)?;
    let analysis = input::analyse(&profile, tally, detail, &search)?;
    output::show(|printer| report::write(&analysis, &settings, printer))
}
