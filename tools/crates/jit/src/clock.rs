// SPDX-License-Identifier: MIT OR Apache-2.0

//! Times, which are `CLOCK_MONOTONIC` nanoseconds throughout this crate.

pub use oxprof_host::clock::{MILLISECOND, SECOND, now, suspended};
use std::fs::{File, Metadata};
use std::io;
use std::time::SystemTime;

/// How much older than the write a modification time may look. The kernel takes it from the last
/// timer tick, which may itself be a few ticks late.
pub const STAMP_ERROR: u64 = 30 * MILLISECOND;

/// A file's time on our clock; 0 if it has none, or that is from before the machine booted.
fn convert(stamp: io::Result<SystemTime>) -> u64 {
    let now = now();
    let nanoseconds = |span: std::time::Duration| span.as_nanos().min(1 << 62) as u64;
    match stamp.map(|stamp| stamp.elapsed()) {
        Ok(Ok(age)) => now.saturating_sub(nanoseconds(age)),
        Ok(Err(ahead)) => now + nanoseconds(ahead.duration()),
        Err(_) => 0,
    }
}

/// When a file was last written, or a little earlier.
pub fn modified(file: &Metadata) -> u64 {
    convert(file.modified())
}

/// A time at which a file did not exist yet.
pub fn created(file: &File) -> u64 {
    let time = convert(file.metadata().and_then(|file| file.created()));
    if time <= now() { time } else { 0 }
}
