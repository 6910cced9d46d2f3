// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the shared libraries that come with the command: the hooks of `oxprof arcs`, and the JVMTI
//! agent.

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

/// The names and contents of the libraries that are embedded in the command. The list is empty
/// unless `cargo install --git` built the command; see `build.rs`.
const CARRIED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/carried.rs"));

/// A path to `contents` that other processes can open for as long as this one lives.
fn in_memory(name: &str, contents: &[u8]) -> io::Result<PathBuf> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    Ok(format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()).into())
}

/// The absolute path of the library `name`, such as `liboxprof_arcs.so`.
///
/// In a build tree the library lies beside the command. In an installation it lies in
/// `../lib/oxprof/`, seen from the command's folder.
pub fn find(name: &str) -> Result<PathBuf> {
    if let Some((_, contents)) = CARRIED.iter().find(|(carried, _)| *carried == name) {
        return in_memory(name, contents)
            .with_context(|| format!("cannot unpack {name}; free some memory"));
    }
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
