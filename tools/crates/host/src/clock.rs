// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine's clocks. All times are in nanoseconds.

use rustix::time::{ClockId, clock_gettime};

/// A millisecond, in nanoseconds.
pub const MILLISECOND: u64 = 1_000_000;
/// A second, in nanoseconds.
pub const SECOND: u64 = 1_000_000_000;

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

/// The time on `CLOCK_MONOTONIC`, which is the clock of the samples.
pub fn now() -> u64 {
    read(ClockId::Monotonic)
}

/// The time on `CLOCK_BOOTTIME`, which is the clock of the start times in `/proc`. Unlike the clock
/// of the samples, this clock goes on running while the machine is suspended.
pub fn since_boot() -> u64 {
    read(ClockId::Boottime)
}

/// How long the machine has been suspended since it booted.
pub fn suspended() -> u64 {
    let now = now();
    since_boot().saturating_sub(now)
}
