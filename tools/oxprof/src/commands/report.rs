// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report`, which turns its options into the [`Settings`] of a report.

use crate::options::{self, Filters, one_of};
use crate::{input, output};
use anyhow::Result;
use oxprof_views::report::{self, Settings, Shape};
use oxprof_views::{Key, Order};
use std::process::ExitCode;

/// The values of `--by`, with their help.
const KEYS: [(&str, Key, &str); 9] = [
    ("time", Key::Time, "A slice of the run"),
    ("state", Key::State, "Running, runnable, sleeping and so on"),
    ("cpu", Key::Cpu, "The CPU"),
    ("program", Key::Program, "All processes of one name"),
    ("process", Key::Process, "A process, with its command line"),
    ("thread", Key::Thread, "A thread"),
    (
        "file",
        Key::File,
        "A program file, library or kernel module",
    ),
    ("function", Key::Function, "A function"),
    ("line", Key::Line, "A source line"),
];

/// The values of `--sort`, with their help.
const ORDERS: [(&str, Order, &str); 4] = [
    ("self", Order::Own, "The cost in the code itself"),
    (
        "total",
        Order::Total,
        "The cost in the code and in what it calls",
    ),
    ("count", Order::Count, "The number of samples or calls"),
    ("name", Order::Name, "The name"),
];

/// Show where the time went
///
/// Without options: one screen of the costliest processes, files and functions.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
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
    /// Sort a flat report by this [default: self]
    #[arg(short, long, value_name = "ORDER", value_parser = one_of(ORDERS))]
    #[arg(conflicts_with = "shape")]
    sort: Option<Order>,
    /// Leave out what has a smaller total share [default: 0.5 in trees, else 0.1; 0 in JSON]
    #[arg(long, value_name = "PERCENT", value_parser = options::percent)]
    threshold: Option<f64>,
    /// Show at most this many rows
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
    // Any option that shapes a table asks for a flat report instead of the overview.
    let tuned = args.sort.is_some() || args.threshold.is_some() || args.limit.is_some();
    let shape = match args.callers {
        Some(function) => Shape::Callers(function),
        None if args.tree => Shape::TopDown,
        None if args.bottom_up => Shape::BottomUp,
        None if args.memory => Shape::Memory,
        None if args.by.is_empty() && !tuned && !args.json => Shape::Overview,
        None => Shape::Flat(args.sort.unwrap_or_default()),
    };
    // A source line belongs to the innermost function, even if that function was inlined.
    let detail = options::detail(args.inline || args.by.contains(&Key::Line));
    let settings = Settings {
        shape,
        by: args.by,
        threshold: args.threshold,
        limit: args.limit,
        json: args.json,
    };
    let mut tally = settings.tally(args.filters.into());
    let profile = input::read(&args.input.path, &search, &mut tally)?;
    let analysis = input::analyse(&profile, tally, detail, &search)?;
    output::show(|printer| report::write(&analysis, &settings, printer))
}
