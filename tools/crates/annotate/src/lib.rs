// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows the source and instructions of a function with their costs.
//!
//! [`choose`] picks the function, [`Listing::new`] gathers what is known of it, and [`write_text`]
//! and [`write_json`] show that.

#![forbid(unsafe_code)]

mod choice;
mod disassembly;
mod json;
mod listing;
mod source;
mod text;

pub use choice::{Target, choose};
pub use json::write_json;
pub use listing::Listing;
pub use text::write_text;

use std::path::PathBuf;

/// What to show.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Show only the source lines
    #[arg(long, conflicts_with = "disassembly")]
    pub source: bool,
    /// Show only the instructions
    #[arg(long)]
    pub disassembly: bool,
    /// Leave out no lines or instructions, however long the function is
    #[arg(long)]
    pub all: bool,
    /// Use Intel's syntax for x86, not AT&T's
    #[arg(long)]
    pub intel: bool,
    /// Look here first for source files, and take them to be those that were compiled
    #[arg(long = "source-dir", value_name = "DIR", value_parser = oxprof_symbols::directory)]
    pub source_dirs: Vec<PathBuf>,
}
