// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report`, and the steps that the other views share with it.

use crate::input;
use anyhow::Result;
use oxprof_profile::Profile;
use oxprof_symbols::{Search, Sources};
use oxprof_views::text::Screen;
use oxprof_views::{Data, Detail, Filter, Tally, report};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

/// Show where the time went
///
/// Without options: one screen of the costliest processes, files and functions.
#[derive(clap::Args)]
pub struct Args {
    /// A recording, a raw stream, a perf.data file or a trace
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    input: PathBuf,
    #[command(flatten)]
    options: report::Options,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut tally = args.options.tally(&args.filter);
    let profile = input::read(&args.input, &args.search, &mut tally)?;
    let data = name(&profile, tally, args.options.detail(), &args.search)?;
    print(|out| report::write(&data, &args.options, &Screen::of_stdout(), out))
}

/// Names and filters what was read, and tells the user of debug files that could not be used.
pub(super) fn name<'a>(
    profile: &'a Profile,
    tally: Tally,
    detail: Detail,
    search: &Search,
) -> Result<Data<'a>> {
    let mut sources = Sources::new(search);
    let data = Data::new(profile, tally, detail, &mut |profile, at| {
        sources.frames(profile, at)
    });
    let warnings = sources.take_warnings().into_iter();
    warnings
        .filter(|it| !profile.warnings.contains(it))
        .for_each(crate::tell);
    data
}

/// Lets `write` write to standard output.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
