// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the hooks themselves add to the counter, which is taken off every cost.
//!
//! [`calibrate`](crate::calibrate) measures the overhead once, by running two probe functions
//! through the hooks.

/// How many of the low bits of an [`Overhead`] are a binary fraction.
pub const FRACTION: u32 = 4;
/// The address that the looping probe gives the hooks. No real function has this address.
pub const LOOP: usize = 1;
/// The address that the empty probe gives the hooks. No real function has this address.
pub const EMPTY: usize = 2;

/// The result of the calibration, once there is one.
pub static MEASURED: std::sync::OnceLock<Overhead> = std::sync::OnceLock::new();

/// What the counter gains from one hook's reading to the next, if the program does nothing between.
#[derive(Clone, Copy, Default)]
pub struct Overhead {
    /// The gain from an enter hook to the next hook.
    pub after_enter: i64,
    /// The gain from an exit hook to the next hook.
    pub after_exit: i64,
}

/// The function number of the probe at `address`, or `None` for a real function.
///
/// A probe has no record in the table, so its number is one that no cell has.
pub fn probe(address: usize) -> Option<u32> {
    matches!(address, LOOP | EMPTY).then(|| !(address as u32))
}
