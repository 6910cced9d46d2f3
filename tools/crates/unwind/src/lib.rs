// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds user stacks without frame pointers, from the call frame information in `.eh_frame`.
//!
//! `.eh_frame` holds a small DWARF program for each function, which the driver does not run.
//! [`Rules`] reduces those programs to fixed-size [`rule`]s, each of which says how to get from one
//! instruction's frame to its caller's. The recorder can ask for a single rule, or for a file's
//! whole unwind table, which it loads into the driver.
//!
//! When the driver meets a frame for which it has no table, it attaches the registers and a copy of
//! the stack to the sample. A [`StackCopy`] continues the walk in that copy. The [`cursor`] and
//! [`rule`] modules are the driver's own source files, so both walks take the same steps.
//!
//! # Examples
//!
//! Compile the unwind table of the running program, and compare it with single look-ups:
//!
//! ```
//! use oxprof_abi::FileOffset;
//! use oxprof_symbols::Image;
//! use oxprof_unwind::{Rules, rule::form};
//! use std::{fs::File, sync::Arc};
//!
//! let image = Image::read(&File::open("/proc/self/exe").unwrap()).unwrap();
//! let rules = Rules::new(Arc::new(image)).expect("the program is for x86-64 or arm64");
//! let table = rules.table().unwrap();
//!
//! // Most functions keep their return address on the stack.
//! let row = table.iter().find(|row| row.rule.kind() == form::PLAIN).unwrap();
//! assert_eq!(rules.at(FileOffset(row.start.into())), row.rule);
//! ```

#![forbid(unsafe_code)]

mod cfi;
#[rustfmt::skip] // The driver's edition formats these two.
#[path = "../../../../rust/unwind/cursor.rs"]
pub mod cursor;
#[rustfmt::skip]
#[path = "../../../../rust/unwind/rule.rs"]
pub mod rule;
mod rules;
mod stack_copy;

use oxprof_abi as abi;
pub use rules::{Rules, jit_rule, machine};
pub use stack_copy::{RuleSource, StackCopy};
