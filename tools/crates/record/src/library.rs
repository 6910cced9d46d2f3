// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the shared libraries that come with the command.

use anyhow::{Context, Result};
use std::path::PathBuf;

/// The absolute path of the library `name`, such as `liboxprof_arcs.so`.
///
/// It lies beside the command in a build, and in `../lib/oxprof/` from there once installed.
pub fn library(name: &str) -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find oxprof itself; mount /proc")?;
    let beside = command.with_file_name(name);
    let installed = command.with_file_name("../lib/oxprof").join(name);
    let found = beside.canonicalize().or_else(|_| installed.canonicalize());
    found.ok().with_context(|| {
        let package = name
            .trim_start_matches("lib")
            .trim_end_matches(".so")
            .replace('_', "-");
        format!(
            "{name} is neither beside {} nor in ../lib/oxprof from there; in oxprof's source, run \
             `make install`, or `cargo build --release -p {package}` in tools/ and copy \
             target/release/{name} beside the command",
            command.display()
        )
    })
}
