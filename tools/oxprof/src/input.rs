// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises an input file and hands it to its reader.

use anyhow::Result;
use oxprof_profile::{Profile, Sink};
use std::path::Path;

/// The file that commands read and write unless they are given another.
pub const DEFAULT: &str = "oxprof.data";

/// Reads any kind of input, names its code, and tells the user its warnings.
pub fn read(path: &Path, search: &oxprof_symbols::Search, sink: &mut dyn Sink) -> Result<Profile> {
    oxprof_perfdata::read(path, search, sink)
}
