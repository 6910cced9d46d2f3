// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof bundle`, which copies a profile and the files that annotating it needs into one
//! directory.

use crate::{input, shell};
use anyhow::{Context, Result, ensure};
use oxprof_profile::{Profile, Sample};
use oxprof_symbols::Bundle;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Gather a recording with its binaries and debug files, to be read on another machine
#[derive(clap::Args)]
pub struct Args {
    /// The recording, the raw stream or the perf.data file
    #[arg(short, long, value_name = "FILE", default_value = input::DEFAULT)]
    input: PathBuf,
    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "input")]
    file: Option<PathBuf>,
    /// The directory to make [default: FILE.bundle]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Also take the source files that have samples
    #[arg(long)]
    sources: bool,
    #[command(flatten)]
    search: crate::options::SearchOptions,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.input = args.file.take().unwrap_or(args.input);
    let beside_input = || oxprof_host::path::with_suffix(&args.input, ".bundle");
    let output = args.output.clone().unwrap_or_else(beside_input);
    let shown = output.display();
    let is_empty = output.read_dir().is_ok_and(|mut it| it.next().is_none());
    ensure!(
        is_empty || output.symlink_metadata().is_err(),
        "{shown} exists already; remove it, or name another directory with -o"
    );
    let mut ignore = |_: &Profile, _: &Sample<'_>| Ok(());
    let profile = input::Input::open(&args.input)?.read(Some(&args.search.get()), &mut ignore)?;
    let name = args.input.file_name();
    let name = Path::new(name.unwrap_or(input::DEFAULT.as_ref()));
    let (files, size) = write(&args, &profile, name, &output)
        .map_err(|error| anyhow::anyhow!("{error:#}; name another directory with -o"))
        .with_context(|| format!("cannot write {shown}"))?;
    crate::tell(format_args!(
        "wrote {files} files, {}, to {shown}; read it with `oxprof annotate -i {} --symbol-dir {}`",
        indicatif::HumanBytes(size),
        shell::quote(&output.join(name)),
        shell::quote(&output)
    ));
    Ok(ExitCode::SUCCESS)
}

/// Writes the bundle, and returns its number of files and its size in bytes. The profile gets the
/// file name `name`.
///
/// The files go into a temporary directory, which is renamed to `output` only when it is complete.
fn write(args: &Args, profile: &Profile, name: &Path, output: &Path) -> Result<(usize, u64)> {
    let parent = output.parent().filter(|it| !it.as_os_str().is_empty());
    let mut builder = tempfile::Builder::new();
    let root = (builder.prefix(".oxprof-")).tempdir_in(parent.unwrap_or(Path::new(".")))?;
    let search = args.search.get();
    let mut bundle = Bundle::new(root.path(), &search);
    bundle.add_file(&args.input, name)?;
    let used: BTreeSet<_> = profile.locations.rows().iter().map(|it| it.file).collect();
    let progress = indicatif::ProgressBar::new(used.len() as u64);
    for file in progress.wrap_iter(used.into_iter()) {
        bundle.add_binary(&profile.files[file], &profile.about.kernel.to_string())?;
    }
    progress.finish_and_clear();
    if args.sources {
        bundle.add_sources(profile)?;
    }
    input::tell_warnings(profile, &bundle.warnings);
    std::fs::rename(root.path(), output)?;
    Ok((bundle.files, bundle.size))
}
