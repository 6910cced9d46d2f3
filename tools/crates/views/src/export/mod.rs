// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof export`: one event of a profile in the format of another viewer.

mod callgrind;
mod dot;
mod firefox;
pub(crate) mod flame;
mod folded;
mod labels;
mod pprof;

use crate::report::parse_percent;
use crate::{Detail, Filter, Tally, View};
use anyhow::{Result, ensure};
use std::io::Write;

/// A format to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A line for each stack: `process;outer;...;leaf count`
    Folded,
    /// An SVG picture to search and zoom in a browser
    Flamegraph,
    /// For KCachegrind and callgrind_annotate, with source lines
    Callgrind,
    /// A call graph for Graphviz
    Dot,
    /// For pprof, with source lines
    Pprof,
    /// For the Firefox Profiler, with a timeline of each thread
    Firefox,
}

/// What to export.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The format to write
    #[arg(short, long)]
    pub format: Format,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    pub inline: bool,
    /// In pictures, leave out what has a smaller share [default: 0.5 in dot, 0.01 in flamegraph]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    pub threshold: Option<f64>,
}

impl Options {
    /// The sink that keeps what this format needs.
    pub fn tally(&self, filter: &Filter) -> Tally {
        Tally::new(filter).with_times(self.format == Format::Firefox)
    }

    /// How closely it looks at code.
    pub fn detail(&self) -> Detail {
        match self.format {
            _ if self.inline => Detail::Inlined,
            Format::Callgrind | Format::Pprof => Detail::Lines,
            _ => Detail::Functions,
        }
    }
}

/// Writes `view` as `options` say.
pub fn write(view: &View<'_>, options: &Options, out: &mut dyn Write) -> Result<()> {
    if !matches!(options.format, Format::Callgrind | Format::Dot) {
        view.need_stacks("this format")?;
    }
    ensure!(
        options.threshold.is_none() || matches!(options.format, Format::Flamegraph | Format::Dot),
        "--threshold is for flamegraph and dot; the other formats hold every sample"
    );
    match options.format {
        Format::Folded => folded::write(view, out),
        Format::Flamegraph => flame::write(view, options.threshold, out),
        Format::Callgrind => callgrind::write(view, out),
        Format::Dot => dot::write(view, options.threshold, out),
        Format::Pprof => pprof::write(view, out),
        Format::Firefox => firefox::write(view, out),
    }?;
    Ok(())
}
