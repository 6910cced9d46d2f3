// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof export`. The formats are listed in [`FORMATS`], and this command offers all of them.

use crate::options::{self, Filters, one_of};
use crate::{input, output, tell};
use anyhow::{Result, bail};
use oxprof_views::export::{FORMATS, Format, Need};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Write a profile for another viewer: a flame graph, pprof, Graphviz and more
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The format to write
    #[arg(short, long, value_parser = one_of(FORMATS.iter().map(|it| (it.name, it, it.about))))]
    format: &'static Format,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    inline: bool,
    /// In pictures, leave out what has a smaller share [default: 0.5 in dot, 0.01 in flamegraph]
    #[arg(long, value_name = "PERCENT", value_parser = options::percent)]
    threshold: Option<f64>,
    #[command(flatten)]
    search: options::SearchOptions,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let search = args.search.get();
    let (format, path) = (args.format, args.output.filter(|it| it != Path::new("-")));
    if path.is_none() && format.needs.contains(&Need::BinaryOutput) && io::stdout().is_terminal() {
        bail!("{}'s format is not text; name a file with -o", format.name);
    }
    let file = path.map(|path| output::create(&path, &[&args.input.path]));
    let file = file.transpose()?;
    let mut tally = format.tally(args.filters.into());
    let profile = input::read(&args.input.path, &search, &mut tally)?;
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
