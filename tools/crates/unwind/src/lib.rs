// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds user stacks, whether or not their code keeps frame pointers.
//!
//! [`Rules`] reduces what a file says about its frames to fixed-size [`rule`]s, each of which says how
//! to get from one instruction's frame to its caller's. They come from DWARF's call frame
//! information, from Go's table of functions, and otherwise from the instructions themselves. The
//! recorder can ask for a single rule, or for a file's whole unwind table, which it loads into the
//! driver.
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
//! let rules = Rules::new(Arc::new(image)).expect("the program is for x86 or arm64");
//! let table = rules.table().unwrap();
//!
//! // Most functions keep their return address on the stack.
//! let row = table.iter().find(|row| row.rule.kind() == form::PLAIN).unwrap();
//! assert_eq!(rules.at(FileOffset(row.start.into())), row.rule);
//! ```

#![forbid(unsafe_code)]

mod analysis;
mod cfi;
#[rustfmt::skip] // The driver's edition formats these two.
#[path = "../../../../rust/unwind/cursor.rs"]
pub mod cursor;
pub mod generated;
mod instructions;
mod rows;
#[rustfmt::skip]
#[path = "../../../../rust/unwind/rule.rs"]
pub mod rule;
mod rules;
mod sources;
mod stack_copy;

use oxprof_abi as abi;
pub use rules::{Rules, jit_rule, machine, prepare};
pub use stack_copy::{RuleSource, StackCopy};
