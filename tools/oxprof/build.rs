// SPDX-License-Identifier: MIT OR Apache-2.0

//! Embeds oxprof's two shared libraries in the command when `cargo install --git` builds it.
//!
//! `cargo install` installs only executables, so the libraries would be missing. For that build
//! this script compiles them, and writes `carried.rs`, a list that includes their bytes. In any
//! other build the list is empty, and the command finds the libraries on disk.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut carried = String::new();
    // cargo leaves this mark in a checkout that it has fetched itself.
    if workspace.join("../.cargo-ok").exists() {
        let target = env::var("TARGET")?;
        let status = Command::new(env::var("CARGO")?)
            .args(["build", "--release", "--locked", "--target", &target])
            .args(["-p", "oxprof-arcs", "-p", "oxprof-jvmti", "--target-dir"])
            .arg(&out)
            .current_dir(workspace)
            .status()?;
        if !status.success() {
            return Err("cannot build oxprof's libraries".into());
        }
        for name in ["liboxprof_arcs.so", "liboxprof_jvmti.so"] {
            let path = out.join(&target).join("release").join(name);
            carried += &format!("({name:?}, include_bytes!({path:?})),");
        }
    }
    Ok(fs::write(out.join("carried.rs"), format!("&[{carried}]"))?)
}
