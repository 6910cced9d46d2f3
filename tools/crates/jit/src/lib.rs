// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names JIT code by address and time.
//!
//! A JIT frees code and compiles other code to the same address, and it reports each change late or
//! through a buffer. A [`Resolver`] finds and follows each process's perf map and jitdump file,
//! and answers what code lay at an address at a given time. [`JitNames`] turns those answers into
//! rows of a profile. This crate keeps no samples: the live pipeline makes each one wait until
//! [`Resolver::may_learn`] says that the JIT's files have reached the sample's time.
//!
//! Where two functions remain possible the answer is [`AMBIGUOUS`], and where none is known the
//! frame stays an address in `[anon]`.

#![forbid(unsafe_code)]

mod clock;
mod code;
mod dump;
mod find;
mod format;
mod history;
mod locations;
mod map;
mod resolver;
mod tail;
mod watch;

pub use code::{Code, Unwind};
pub use find::{check_owner, mapped_dumps};
pub use format::WAKE_TIME;
pub use history::{Found, Owner};
pub use locations::{AMBIGUOUS, FrameNamer, JitNames};
pub use map::fields as map_line;
pub use resolver::{Answer, Resolver};
