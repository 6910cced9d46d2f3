// SPDX-License-Identifier: MIT OR Apache-2.0

//! `liboxprof_arcs.so`: the hooks that count the calls of a `-finstrument-functions` program.
//!
//! The counts live in a shared mapping of a file ([`table`]), so however the process ends, nothing
//! has to be written out.
//!
//! There are two paths. The *fast path* ([`hooks`], [`shadow`]) handles a call that it has seen
//! before, and touches only what its thread owns. Everything else happens in a [`session`], with
//! signals blocked and the hooks switched off. A session allocates from our own [`heap`] and waits
//! for no lock but ours, so it may begin anywhere: in `malloc`, in a signal handler, in the loader.

mod arch;
mod calibrate;
mod elf;
mod entry;
mod heap;
mod hooks;
mod images;
mod index;
#[allow(dead_code, reason = "the reader uses the rest")]
#[path = "../../crates/arcfile/src/layout.rs"]
mod layout;
mod notices;
mod process;
mod session;
mod settings;
mod shadow;
mod stacks;
mod sys;
mod table;
mod thread;
mod unloading;
