// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof export`. The formats are listed in [`FORMATS`], and this command offers all of them.

use crate::options::{self, Filters, one_of};
use crate::{input, output, tell};
use anyhow::{Context, Result, bail};
use oxprof_views::export::{FORMATS, Format, Need, Shape};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Write a profile for another viewer: a flame graph, pprof, Graphviz and more
#[derive(clap::Args)]
pub struct Args {
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The format to write [default: the one that the name of OUT suggests]
    #[arg(short, long, value_parser = one_of(FORMATS.iter().map(|it| (it.name, it, it.about))))]
    format: Option<&'static Format>,
    #[command(flatten)]
    contents: Contents,
}

/// The options that say what an export shows, which `oxprof view` shares.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Contents {
    #[command(flatten)]
    input: input::Choice,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    inline: bool,
    /// In pictures, leave out what has a smaller share [default: 0.5 in dot, 0.01 in flamegraph]
    #[arg(long, value_name = "PERCENT", value_parser = options::percent)]
    threshold: Option<f64>,
    /// Give flame graphs and folded stacks a root for each of these [default: program]
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',',
          value_parser = one_of(options::KEYS.into_iter().filter(|it| it.1.is_of_tasks() && it.0 != "time")))]
    by: Vec<oxprof_views::Key>,
    /// Put the sampled functions first in each stack, and their callers after them
    #[arg(long, alias = "reverse")]
    bottom_up: bool,
    /// Show a function once in each stack, however often it has called itself
    #[arg(long)]
    fold_recursion: bool,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = args.output.as_deref().filter(|&it| it != Path::new("-"));
    let format = args
        .format
        .or_else(|| Format::of_file(path?))
        .with_context(|| {
            let endings = FORMATS.iter().map(|it| it.endings[0]);
            format!(
                "choose a format with --format, or give -o a name that ends in {}",
                Vec::from_iter(endings).join(", ")
            )
        })?;
    write(args.contents, format, path)
}

/// Writes an export to `path`, or else to standard output.
pub fn write(args: Contents, format: &Format, path: Option<&Path>) -> Result<ExitCode> {
    let (search, mut inputs) = (args.search.get(), args.input.files()?);
    if path.is_none() && format.needs.contains(&Need::BinaryOutput) && io::stdout().is_terminal() {
        bail!("{}'s format is not text; name a file with -o", format.name);
    }
    let shape = Shape {
        roots: args.by,
        bottom_up: args.bottom_up,
        folds_recursion: args.fold_recursion,
    };
    let file = path
        .map(|path| output::create(path, &inputs.paths()))
        .transpose()?;
    let mut tally = format.tally(args.filters.resolve(&mut inputs)?, shape)?;
    let profile = inputs.read(Some(&search), &mut tally)?;
    let detail = options::detail(args.inline).max(format.detail());
    let analysis = input::analyse(&profile, tally, detail, &search)?;
    let view = analysis.first_view()?;
    if analysis.views().nth(1).is_some() {
        let event = &view.event.name;
        tell(format!(
            "exporting only {event}; choose another event with --event"
        ));
    }
    oxprof_views::losses(&profile).iter().for_each(tell);
    let write = |out: &mut dyn Write| format.export(&view, args.threshold, out);
    match file {
        Some(file) => output::save(file, write),
        None => output::print(write),
    }
}
