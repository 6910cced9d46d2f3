// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds stacks that have no frame pointers.
//!
//! [`Rules`] turns a file's `.eh_frame` into [`rule`]s: one at a time, or all as a table for the
//! driver. Where the driver lacks a table it sends a [`Snapshot`], which is unwound here by the
//! same rules and the same [`cursor`] code.

#![forbid(unsafe_code)]

mod cfi;
#[rustfmt::skip] // The driver's edition formats these two.
#[path = "../../../../rust/unwind/cursor.rs"]
pub mod cursor;
#[rustfmt::skip]
#[path = "../../../../rust/unwind/rule.rs"]
pub mod rule;
mod rules;
mod snapshot;

use oxprof_abi as abi;
pub use rules::{Rules, jit_rule, machine};
pub use snapshot::{RuleSource, Snapshot};
