// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof autofdo`, which makes a compiler's profile from perf.data files. The work is done by
//! [`oxprof_trace::autofdo`].

use crate::output::{create, save};
use anyhow::{Result, bail};
use oxprof_trace::autofdo::{Format, convert};
use std::path::PathBuf;
use std::process::ExitCode;

/// Make a profile for GCC or clang from a CoreSight trace or from branch stacks
#[derive(clap::Args)]
#[command(after_help = "Example: oxprof autofdo --binary sort --format gcov -o sort.afdo")]
pub struct Args {
    /// The program or library that ran, built with -g
    #[arg(long, value_name = "ELF")]
    binary: PathBuf,
    /// Whom the profile is for
    #[arg(long)]
    format: Compiler,
    /// The version of GCC's format: 2 for GCC 12 to 14, 3 for GCC 16 [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=3))]
    gcov_version: Option<u32>,
    /// A perf.data file with a trace or branch stacks; the counts of several are added
    #[arg(short, long, value_name = "FILE", default_value = "perf.data", num_args = 1..)]
    input: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    search: crate::options::SearchOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Compiler {
    /// gcc -fauto-profile=FILE
    Gcov,
    /// clang -fprofile-sample-use=FILE
    Llvm,
}

/// Converts the inputs. The output file is replaced only if that succeeds.
pub fn run(args: Args) -> Result<ExitCode> {
    let format = match (args.format, args.gcov_version) {
        (Compiler::Gcov, version) => Format::Gcov(version.unwrap_or(2)),
        (Compiler::Llvm, None) => Format::Llvm,
        (Compiler::Llvm, Some(_)) => bail!("--gcov-version is for --format gcov; leave it out"),
    };
    let inputs = args.input.iter().chain([&args.binary]);
    let output = create(&args.output, &Vec::from_iter(inputs.map(PathBuf::as_path)))?;
    let (profile, warnings) = convert(&args.binary, &args.input, format, &args.search.get())?;
    save(output, |out| Ok(out.write_all(&profile)?))?;
    warnings.iter().for_each(crate::tell);
    Ok(ExitCode::SUCCESS)
}
