// SPDX-License-Identifier: MIT OR Apache-2.0

//! The tests of `stock_losses.rs`, on arm64.

#[path = "stock_losses.rs"]
mod losses;
