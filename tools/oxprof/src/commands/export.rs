// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof export`.

use super::report::{name, print};
use crate::input;
use anyhow::{Result, bail};
use oxprof_recording::Output;
use oxprof_symbols::Search;
use oxprof_views::Filter;
use oxprof_views::export::{self, Format};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Write a profile for another viewer: a flame graph, pprof, Graphviz and more
#[derive(clap::Args)]
pub struct Args {
    /// A recording, a raw stream, a perf.data file or a trace
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    input: PathBuf,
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
    let output = path.map(|path| create(path, &[&args.input])).transpose()?;
    let mut tally = args.options.tally(&args.filter);
    let profile = input::read(&args.input, &args.search, &mut tally)?;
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

/// Begins an output, unless it would take the place of one of the `inputs`.
pub(super) fn create(path: &Path, inputs: &[&Path]) -> Result<Output> {
    let identity = |path: &Path| {
        let found = path.metadata().ok().filter(|found| found.is_file())?;
        Some((found.dev(), found.ino()))
    };
    if identity(path).is_some() && inputs.iter().any(|input| identity(input) == identity(path)) {
        bail!(
            "{} is the input; name another file to write",
            path.display()
        );
    }
    Output::plain(path)
}

/// Lets `write` fill `output`, which replaces an earlier file only if that succeeds.
pub(super) fn save(
    mut output: Output,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<ExitCode> {
    let written = {
        let mut out = BufWriter::new(&mut output);
        write(&mut out).and_then(|()| Ok(out.flush()?))
    };
    written.map_err(|error| match error.downcast::<io::Error>() {
        Ok(error) if error.kind() == io::ErrorKind::BrokenPipe => error.into(),
        Ok(error) => output.explain(error),
        Err(error) => error,
    })?;
    output.publish()?;
    Ok(ExitCode::SUCCESS)
}
