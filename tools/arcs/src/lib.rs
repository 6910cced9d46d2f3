// SPDX-License-Identifier: MIT OR Apache-2.0

//! `liboxprof_arcs.so`: the library that counts the calls of a `-finstrument-functions` program.
//!
//! With that flag, the compiler makes every function call an *enter hook* when it begins and an
//! *exit hook* before it returns. `oxprof arcs` preloads this library, which defines both hooks.
//! They keep a *shadow stack* of the calls in progress in each thread, and count the calls and the
//! cost of each *arc*, which is a pair of caller and callee. The counts live in a shared mapping of
//! a file, the *arc table*, so nothing has to be written out when the process ends or is killed.
//! The crate `oxprof-arcfile` reads that file.
//!
//! A hook takes one of two paths. The *fast path* handles a call that the thread has made before,
//! and touches only memory that the thread owns. Everything else takes the *slow path*, which runs
//! with signals blocked and the hooks switched off. The slow path has the library's own stacks, heap
//! and locks. It is therefore safe wherever a hook may be called: in the program's `malloc`, in a
//! signal handler, in a small coroutine or in the dynamic loader.
//!
//! # Layers
//!
//! Each module uses only modules that come later in this table.
//!
//! | Layer | Modules | Job |
//! |---|---|---|
//! | Entry | [`entry`], [`hooks`], [`intercept`], [`sandbox`], [`filter`] | What the program calls |
//! | Set-up | [`lifecycle`], [`calibrate`] | Starts counting in a process or a thread |
//! | Thread | [`slow_path`], [`thread`], [`stacks`], [`shadow`] | Follows one thread's calls |
//! | Process | [`process`], [`images`], [`elf`], [`table`] | Names functions; owns the file |
//! | State | [`unloading`], [`epoch`], [`settings`], [`overhead`] | What all threads consult |
//! | Base | [`gate`], [`side_stack`], [`heap`], [`sys`], [`arch`], [`layout`] | Memory, the kernel and the formats |
//!
//! Control flows upwards in one place: to measure the hooks, [`calibrate`] calls their entry points
//! in assembly, just as the program does.

#![allow(rustdoc::private_intra_doc_links, reason = "no Rust item is public")]

mod arch;
mod calibrate;
mod elf;
mod entry;
mod epoch;
mod filter;
mod gate;
mod heap;
mod hooks;
mod images;
mod intercept;
#[allow(dead_code, reason = "the reader uses the rest")]
#[path = "../../crates/arcfile/src/layout.rs"]
mod layout;
mod lifecycle;
mod overhead;
mod process;
mod sandbox;
mod settings;
mod shadow;
mod side_stack;
mod slow_path;
mod stacks;
mod sys;
mod table;
mod thread;
mod unloading;
