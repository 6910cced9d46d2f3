// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps the library from ever being unloaded.
//!
//! A JVM may close an agent whose start failed halfway, and still call the callbacks that the agent
//! had set.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
