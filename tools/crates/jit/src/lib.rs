// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code that JIT compilers generate, by address and time.
//!
//! JIT code lies in anonymous memory, so no ELF file has symbols for it. Instead, the JIT lists its
//! code in a perf map (`/tmp/perf-PID.map`) or a jitdump (`jit-PID.dump`). An address alone does
//! not identify a function, because a JIT frees code and compiles other code to the same address.
//! The files also lag behind the program, because a JIT may report a change late or through a
//! buffer.
//!
//! A [`Resolver`] finds each process's files, reads them as they grow, and answers what code lay at
//! an address at a given time. [`JitNames`] turns those answers into functions and locations of a
//! profile. Where several functions remain possible, the frame is named [`AMBIGUOUS`]. Where none
//! is known, the frame stays an address in `[anon]`.
//!
//! The files belong to the profiled users, so the resolver does not read them itself. Each user has
//! a helper process that does, and that sends back the changes that it finds.
//!
//! This crate keeps no samples. The live pipeline holds each sample back until
//! [`Resolver::may_learn`] says that the JIT's files have reached the sample's time. All times are
//! `CLOCK_MONOTONIC` nanoseconds. `Documentation/jit.rst` gives the user's view.
//!
//! # Examples
//!
//! A JIT has reused an address, so the name depends on the time of the sample:
//!
//! ```
//! use oxprof_abi::{RuntimeAddress, Task};
//! use oxprof_jit::JitNames;
//! use oxprof_profile::Profile;
//!
//! // No process can have this ID, so the JIT counts as one that has exited.
//! let pid = (1 << 30) + std::process::id();
//! let folder = tempfile::tempdir()?;
//! # let mut jitdump = [0x4a69_5444, 1, 40, 0, 0, pid, 0, 0, 0, 0].map(u32::to_ne_bytes).concat();
//! # let mut load = |time: u64, address: u64, name: &str| {
//! #     jitdump.extend([0, 57 + name.len() as u32].map(u32::to_ne_bytes).concat());
//! #     jitdump.extend(time.to_ne_bytes());
//! #     jitdump.extend([pid, pid].map(u32::to_ne_bytes).concat());
//! #     jitdump.extend([address, address, 64, time].map(u64::to_ne_bytes).concat());
//! #     jitdump.extend(name.bytes().chain([0]));
//! # };
//! // `load` appends a record to `jitdump`, with a time, an address and a name.
//! load(100, 0x5000, "parse");
//! load(200, 0x5000, "render");
//! std::fs::write(folder.path().join(format!("jit-{pid}.dump")), jitdump)?;
//!
//! let user = oxprof_helper::own_user();
//! let task = Task { pid, inner_pid: pid, user, ..Task::default() };
//! let (mut jit, mut profile) = (JitNames::default(), Profile::default());
//! jit.resolver.agent_directory = Some(folder.path().into());
//! jit.resolver.want(&task, 250);
//! jit.resolver.poll_to_end();
//!
//! for (time, name) in [(150, "parse"), (250, "render")] {
//!     let location = jit.namer(&task, time).locate(&mut profile, RuntimeAddress(0x5010));
//!     let function = profile.locations[location].function.unwrap();
//!     assert_eq!(profile.functions[function].name, name);
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]

mod clock;
mod code;
mod dump;
mod find;
mod follow;
mod format;
mod helper;
mod history;
mod journal;
mod locations;
mod map;
mod resolver;
mod tail;
mod watch;

pub use code::{Code, Unwind, without_tier};
pub use find::{check_owner, mapped_dumps};
pub use format::WAKE_TIME;
pub use history::{Found, Owner};
pub use locations::{AMBIGUOUS, FrameNamer, JitNames};
pub use map::fields as map_line;
pub use resolver::{Answer, Resolver};
