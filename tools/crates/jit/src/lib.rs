// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names JIT code by address and time.
//!
//! A JIT frees code and compiles other code to the same address, and it reports each change late or
//! through a buffer. So a recorder gives the samples that have anonymous frames to a [`Jit`], which
//! holds them until the JIT's files reach their time, and then names each frame for good. The
//! [`Resolver`] under it finds and follows those files, and [`Agents`] makes a JVM write one.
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
mod hold;
mod java;
mod locations;
mod map;
mod resolver;
mod tail;
mod watch;

pub use clock::now;
pub use code::{Code, Unwind};
pub use find::check_owner;
pub use history::{Found, Owner};
pub use hold::Jit;
pub use java::{AGENT, Agents};
pub use locations::{AMBIGUOUS, Namer};
pub use map::fields as map_line;
pub use resolver::{Answer, Image, Process, Resolver};
