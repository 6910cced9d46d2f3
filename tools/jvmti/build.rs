// SPDX-License-Identifier: MIT OR Apache-2.0

//! A JVM may close an agent whose start failed halfway, and still call the callbacks that it set.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
