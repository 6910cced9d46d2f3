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
mod targets;
mod text;

pub use json::write_json;
pub use listing::Listing;
pub use text::{Parts, write_text};

use crate::text::{Printer, Screen};
use crate::{Analysis, View};
use anyhow::Result;
use oxprof_profile::text::printable;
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

/// The lines of text that annotate the routine with this index in `view`, with what the user should know first.
pub(crate) fn lines_of(
    view: View<'_>,
    routine: u32,
    settings: Settings<'_>,
) -> Result<Vec<String>> {
    let locations = view.profile.locations.iter().map(|it| it.0);
    let mut own = locations.filter(|&id| {
        view.code
            .all_frames(id)
            .iter()
            .any(|it| it.routine == routine)
    });
    let target = own.next().map(|id| choice::Target::of(&view, id));
    let listings = Vec::from_iter(
        target
            .map(|it| Listing::new(view, it, settings))
            .transpose()?
            .flatten(),
    );
    let mut text = Vec::new();
    write_text(
        &listings,
        Parts::Both,
        false,
        &mut Printer::new(&mut text, Screen::default()),
    )?;
    let warnings = listings
        .iter()
        .flat_map(|it| &it.warnings)
        .map(|it| format!("! {}", printable(it.as_bytes())));
    Ok(warnings
        .chain(String::from_utf8_lossy(&text).lines().map(str::to_owned))
        .collect())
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
