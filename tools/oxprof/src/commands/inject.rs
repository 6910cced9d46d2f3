// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof inject`, which turns a trace into samples. The work is done by
//! [`oxprof_trace::inject`](mod@oxprof_trace::inject).

use crate::output::keep_apart;
use anyhow::{Result, ensure};
use oxprof_host::Output;
use oxprof_trace::inject::{Spec, inject};
use std::io::Seek;
use std::path::PathBuf;
use std::process::ExitCode;

/// Turn an Arm CoreSight trace into samples with branch stacks
///
/// The result is a perf.data file for `perf script`, `llvm-profgen` and `oxprof autofdo`.
#[derive(clap::Args)]
#[command(after_help = "Example: oxprof inject --itrace=i1000il128 --strip -o injected.data")]
pub struct Args {
    /// Which samples to make, as for perf
    ///
    /// iPERIOD: one in each period, whose unit is i (instructions), t (ticks), ns, us or ms.
    /// lDEPTH: with that many of the last branches, up to 1024. b, c, r: one for each branch,
    /// call or return. Z: ignore the trace's timestamps.
    #[arg(long, value_name = "SPEC")]
    itrace: Spec,
    /// Leave out the input's own samples, and its records about the trace
    #[arg(long)]
    strip: bool,
    /// What `perf record -e cs_etm//u` wrote
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,
    /// The file to write; an earlier one is kept as FILE.old
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    search: crate::options::SearchOptions,
}

/// Writes the new perf.data file, which takes the place of the output only once it is whole.
pub fn run(args: Args) -> Result<ExitCode> {
    keep_apart(&args.output, &[&args.input])?;
    let mut output = Output::recording(&args.output)?;
    ensure!(
        output.stream_position().is_ok(),
        "a perf.data file cannot be written to a pipe; name a file with -o"
    );
    let (spec, strip) = (args.itrace, args.strip);
    let result = inject(&args.input, spec, strip, &args.search.get(), &mut output);
    // An I/O error without context comes from the output, which can name itself and a remedy.
    let warnings = result.map_err(|error| match error.chain().count() {
        1 => error
            .downcast()
            .map_or_else(|other| other, |io| output.explain(io)),
        _ => error,
    })?;
    output.publish()?;
    warnings.iter().for_each(crate::tell);
    Ok(ExitCode::SUCCESS)
}
