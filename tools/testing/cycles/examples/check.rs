// SPDX-License-Identifier: MIT OR Apache-2.0

//! Usage: `check ROOT...`, where each `ROOT` is the root file of a crate.
//!
//! Prints each import cycle, and fails if there is one. `make lint` runs it.

use std::process::ExitCode;

fn main() -> anyhow::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for root in std::env::args().skip(1) {
        for cycle in oxprof_cycles::find(root.as_ref())? {
            eprintln!("{root}: modules import each other: {cycle}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
