// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the tables that `liboxprof_arcs.so` leaves: one for each program that a process has run.

#![deny(unsafe_code)]

mod convert;
#[allow(unsafe_code, reason = "declares its records to be plain data")]
pub mod layout;
mod table;

pub use convert::profile;
pub use layout::MAGIC;
pub use table::{Moment, Table};

use anyhow::{Context, Result};
use oxprof_profile::{Profile, Sink};
use oxprof_symbols::Search;
use std::path::Path;

/// Reads one table, whose process may still be running. It has no samples for `_sink`.
pub fn read(path: &Path, search: &Search, _sink: &mut dyn Sink) -> Result<Profile> {
    let profile = Table::open(path).and_then(|table| profile(&[table], None, search));
    profile.with_context(|| path.display().to_string())
}
