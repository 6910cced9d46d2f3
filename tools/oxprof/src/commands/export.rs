// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof export`.

use crate::input::{self, name};
use crate::output::{create, print, save};
use anyhow::{Result, bail};
use oxprof_symbols::Search;
use oxprof_views::Filter;
use oxprof_views::export::{self, Format};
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
    #[command(flatten)]
    options: export::Options,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = args
        .output
        .as_deref()
        .filter(|&path| path != Path::new("-"));
    if path.is_none() && args.options.format == Format::Pprof && io::stdout().is_terminal() {
        bail!("pprof's format is not text; name a file with -o");
    }
    let output = path
        .map(|path| create(path, &[&args.input.path]))
        .transpose()?;
    let mut tally = args.options.tally(&args.filter);
    let profile = input::read(&args.input.path, &args.search, &mut tally)?;
    let data = name(&profile, tally, args.options.detail(), &args.search)?;
    let view = data.first_view()?;
    if data.views().nth(1).is_some() {
        let event = &view.event.name;
        crate::tell(format_args!(
            "exporting only {event}; choose another event with --event"
        ));
    }
    oxprof_views::losses(&profile).iter().for_each(crate::tell);
    let write = |out: &mut dyn Write| export::write(&view, &args.options, out);
    match output {
        Some(output) => save(output, write),
        None => print(write),
    }
}
