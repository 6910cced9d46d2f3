// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof bundle`, which copies a profile and the files that annotating it needs into one
//! directory.

use crate::input::{self, Inputs};
use crate::shell;
use anyhow::{Context, Result, bail, ensure};
use oxprof_profile::{Profile, Sample};
use oxprof_symbols::Bundle;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// The folder within a bundle that holds the inputs, if there are several.
const MANY: &str = "recordings";

/// Gather a recording with its binaries and debug files, to be read on another machine
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "paths")]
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
    if let Some(file) = args.file.take() {
        args.input.paths = vec![file];
    }
    let first = args.input.paths[0].components().as_path();
    let beside_input = || oxprof_host::path::with_suffix(first, ".bundle");
    let output = args.output.clone().unwrap_or_else(beside_input);
    let shown = output.display();
    let is_empty = output.read_dir().is_ok_and(|mut it| it.next().is_none());
    ensure!(
        is_empty || output.symlink_metadata().is_err(),
        "{shown} exists already; remove it, or name another directory with -o"
    );
    let mut ignore = |_: &Profile, _: &Sample<'_>| Ok(());
    let mut inputs = args.input.files()?;
    let is_folder = |path: &&Path| inputs.single().is_none() && path.is_dir();
    if let Some(folder) = inputs.paths().into_iter().find(is_folder) {
        bail!(
            "{} is one recording in a folder of perf's; bundle it alone",
            folder.display()
        );
    }
    let profile = inputs.read(Some(&args.search.get()), &mut ignore)?;
    let name = inputs.single().map(file_name);
    let name = name.unwrap_or(MANY.as_ref());
    let (files, size) = write(&args, &profile, &inputs, &output)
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

fn file_name(path: &Path) -> &Path {
    Path::new(path.file_name().unwrap_or(input::DEFAULT.as_ref()))
}

/// Copies the inputs. Several go into one folder, and are numbered because they can have the same name.
fn add_inputs(bundle: &mut Bundle<'_>, inputs: &Inputs) -> Result<()> {
    if let Some(path) = inputs.single() {
        return bundle.add_input(path, file_name(path));
    }
    let mut number = 0;
    inputs.each_path(|path| {
        number += 1;
        let name = format!("{number}-{}", file_name(path).display());
        bundle.add_input(path, &Path::new(MANY).join(name))
    })
}

/// Writes the bundle, and returns its number of files and its size in bytes.
///
/// The files go into a temporary directory, which is renamed to `output` only when it is complete.
fn write(args: &Args, profile: &Profile, inputs: &Inputs, output: &Path) -> Result<(usize, u64)> {
    let parent = output.parent().filter(|it| !it.as_os_str().is_empty());
    let mut builder = tempfile::Builder::new();
    let root = (builder.prefix(".oxprof-")).tempdir_in(parent.unwrap_or(Path::new(".")))?;
    let search = args.search.get();
    let mut bundle = Bundle::new(root.path(), &search);
    add_inputs(&mut bundle, inputs)?;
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
