// SPDX-License-Identifier: MIT OR Apache-2.0

//! Points each exported name at its entry point in assembly.
//!
//! rustc exports only functions that Rust defines, and Rust 1.85 has no naked functions. So
//! `entry.rs` defines an empty Rust function under each name, and this script tells the linker to
//! give that name the address of the assembly instead.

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
