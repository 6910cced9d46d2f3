// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows the source lines and the instructions of one function, each with its cost.
//!
//! [`listings`] picks the function and gathers a [`Listing`] of it for each event, for which it
//! reads the binary, its debug information and its source files. [`write_text`] and [`write_json`]
//! then show the listings. If the binary cannot be found, as for JIT code, a listing has only the
//! sampled addresses and whatever source lines are known.

mod choice;
mod disassembly;
mod json;
mod listing;
mod source;
mod text;

pub use json::write_json;
pub use listing::Listing;
pub use text::{Parts, write_text};

use crate::Analysis;
use anyhow::Result;
use oxprof_symbols::Search;
use std::path::PathBuf;

/// Says where to find the code of a function, and how to disassemble it.
#[derive(Clone, Copy, Debug)]
pub struct Settings<'a> {
    /// Where to look for binaries and debug files.
    pub search: &'a Search,
    /// Directories in which source files are looked for first. A file that is found there is
    /// trusted to be the version that was compiled.
    pub source_dirs: &'a [PathBuf],
    /// Whether to write x86 instructions in Intel's syntax instead of AT&T's.
    pub intel: bool,
}

/// Makes a listing of the function that `wanted` names, for each event that has samples in it.
/// Without a name, the function is the one with the greatest own cost in the first event.
pub fn listings<'a>(
    analysis: &'a Analysis<'_>,
    wanted: Option<&str>,
    settings: Settings<'_>,
) -> Result<Vec<Listing<'a>>> {
    let target = choice::choose(analysis, wanted)?;
    let listings = analysis
        .views()
        .map(|view| Listing::new(view, target, settings));
    listings.filter_map(Result::transpose).collect()
}
