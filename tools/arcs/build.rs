// SPDX-License-Identifier: MIT OR Apache-2.0

//! Points each exported name at its entry in assembly.
//!
//! rustc exports only what Rust defines, and Rust 1.85 has no naked functions. So `entry.rs`
//! defines a placeholder under each name, and the linker moves the name.

macro_rules! exports {
    ($($name:ident: $kind:ident($action:path),)*) => {
        const NAMES: &[&str] = &[$(stringify!($name)),*];
    };
}

include!("src/exports.rs");

fn main() {
    for name in NAMES {
        println!("cargo::rustc-link-arg-cdylib=-Wl,--defsym={name}=oxprof_arcs_{name}");
    }
    println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=rust_eh_personality");
    // Threads hold pointers into the library until they end.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=src/exports.rs");
}
