// SPDX-License-Identifier: MIT OR Apache-2.0

//! Converts the times of files to `CLOCK_MONOTONIC` nanoseconds, the clock of the samples.

pub use oxprof_host::clock::{MILLISECOND, SECOND, now, since_boot, suspended};
use std::fs::{File, Metadata};
use std::io;
use std::time::SystemTime;

/// How much earlier than the write itself a file's modification time may be. The kernel takes that
/// time from the last timer tick, which may itself be a few ticks late.
pub const STAMP_ERROR: u64 = 30 * MILLISECOND;

/// Converts a file's wall-clock time. Returns 0 if the file has no such time, or if the time is
/// from before the machine booted.
fn convert(stamp: io::Result<SystemTime>) -> u64 {
    let now = now();
    let nanoseconds = |span: std::time::Duration| span.as_nanos().min(1 << 62) as u64;
    match stamp.map(|stamp| stamp.elapsed()) {
        Ok(Ok(age)) => now.saturating_sub(nanoseconds(age)),
        Ok(Err(ahead)) => now + nanoseconds(ahead.duration()),
        Err(_) => 0,
    }
}

/// Returns when a file was last written. The result may be up to [`STAMP_ERROR`] too early.
pub fn modified(file: &Metadata) -> u64 {
    convert(file.modified())
}

/// Returns a time before which the file did not exist: its creation time, or 0 if that is unknown
/// or lies in the future.
pub fn created(file: &File) -> u64 {
    let time = convert(file.metadata().and_then(|file| file.created()));
    if time <= now() { time } else { 0 }
}
