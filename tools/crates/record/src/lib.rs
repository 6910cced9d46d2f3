// SPDX-License-Identifier: MIT OR Apache-2.0

//! Drives oprofilefs.

mod library;

pub use library::library;
