// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises an input file and hands it to its reader.

use anyhow::Result;
use oxprof_profile::{Profile, Sink};
use std::path::Path;

/// Reads any kind of input, names its code, and tells the user its warnings.
pub fn read(path: &Path, sink: &mut dyn Sink) -> Result<Profile> {
    let _ = sink;
    anyhow::bail!("{}: no reader knows this file", path.display())
}
