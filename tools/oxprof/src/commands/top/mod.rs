// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top`.

mod live;

use crate::input::{self, name};
use anyhow::Result;
use live::Sampling;
use oxprof_symbols::Search;
use oxprof_views::top::{self, Feed, Pace};
use oxprof_views::{Detail, Tally};
use std::path::PathBuf;
use std::process::ExitCode;

/// Watch where the time goes, live, or browse a profile
///
/// Callers are found by frame pointers unless --call-graph says otherwise. Without a terminal, it
/// prints one page and ends.
#[derive(clap::Args)]
pub struct Args {
    /// Browse this file instead of sampling
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["pid", "all", "Sampling", "Pace"])]
    input: Option<PathBuf>,
    /// Sample the whole system, which is the default
    #[arg(short, long, conflicts_with = "pid")]
    all: bool,
    /// Sample only this process, and those that it starts
    #[arg(short, long)]
    pid: Option<u32>,
    /// Do not load the JVMTI agent into the Java program that -p names
    #[arg(long, requires = "pid")]
    no_java_agent: bool,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    search: Search,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(path) = &args.input {
        let mut tally = Tally::default();
        let profile = input::read(path, &args.search, &mut tally)?;
        top::browse(&name(&profile, tally, Detail::Functions, &args.search)?)?;
    } else {
        let dirs = args.search.symbol_dirs;
        let mut feed = live::start(args.sampling, args.pid, args.no_java_agent, dirs)?;
        top::live(&mut feed, args.pace)?;
    }
    Ok(ExitCode::SUCCESS)
}
