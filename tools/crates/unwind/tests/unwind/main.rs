// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares the rules with those of binutils and the stacks with a program's real calls, and feeds
//! random input to both the rule compiler and the unwinder.

mod analysis;
mod binutils;
mod junk;
#[cfg(target_arch = "x86_64")]
mod stepping;

use oxprof_symbols::Image;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

const LIBRARIES: [&str; 5] = [
    "/usr/lib32/libc.so.6",
    "/usr/lib/x86_64-linux-gnu/libc.so.6",
    "/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2",
    "/usr/aarch64-linux-gnu/lib/libc.so.6",
    "/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1",
];

fn image(path: impl AsRef<Path>) -> Arc<Image> {
    Arc::new(Image::read(&std::fs::File::open(path).unwrap()).unwrap())
}

/// Builds the workload `shapes` in `folder`, without frame pointers.
fn shapes(folder: &Path, compiler: &str, flags: &[&str]) -> PathBuf {
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../testing/workloads/shapes.c"
    );
    let program = folder.join("shapes");
    let mut cc = Command::new(compiler);
    cc.args([
        "-O2",
        "-fomit-frame-pointer",
        "-fno-optimize-sibling-calls",
        "-pthread",
        source,
    ]);
    assert!(
        cc.args(flags)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    program
}
