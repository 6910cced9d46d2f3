// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the arc tables that `liboxprof_arcs.so` leaves, and turns them into profiles.
//!
//! An *arc* is all calls of one thread from one function to another. While a program runs, the
//! library counts its arcs in a mapped file whose format is [`layout`]. A process leaves one such
//! table for each program that it has run. [`ArcTable`] holds one table, and [`profile()`] merges the
//! tables of a process. A table is readable at any moment, so it may come from a process that was
//! killed or is still running.
//!
//! # Examples
//!
//! This table was left by a program whose `outer` called `leaf` 1,000 times:
//!
//! ```
//! use oxprof_arcfile::ArcTable;
//! use oxprof_symbols::Search;
//!
//! let table = ArcTable::open("tests/version-1.arcs".as_ref())?;
//! let profile = oxprof_arcfile::profile(&[table], None, &Search::default())?;
//!
//! let busiest = profile.arcs.iter().max_by_key(|arc| arc.calls).unwrap();
//! let callee = profile.locations[busiest.callee].function.unwrap();
//! assert_eq!(busiest.calls, 1000);
//! assert_eq!(profile.functions[callee].name, "leaf");
//! # anyhow::Ok(())
//! ```

#![deny(unsafe_code)]

mod convert;
#[allow(unsafe_code, reason = "declares its records to be plain data")]
pub mod layout;
mod table;

pub use convert::profile;
pub use layout::MAGIC;
pub use table::{ArcTable, Moment};

use anyhow::{Context, Result};
use oxprof_profile::{Profile, Sink};
use oxprof_symbols::Search;
use std::path::Path;

/// Reads one table, whose process may still be running. A table holds no samples, so `_sink` gets
/// none.
pub fn read(path: &Path, search: &Search, _sink: &mut dyn Sink) -> Result<Profile> {
    let profile = ArcTable::open(path).and_then(|table| profile(&[table], None, search));
    profile.with_context(|| path.display().to_string())
}
