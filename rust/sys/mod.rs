// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for the kernel interfaces that the `kernel` crate lacks.
//!
//! Nearly all of the driver's `unsafe` code is here. Each file wraps one interface, in the style of
//! `rust/kernel`, and knows nothing about samples, rings or streams. The central type is
//! [`interrupt::Interrupt`], a token that proves that interrupts are off. Everything that may be
//! read without a lock only in that state, such as the current [`task`] and its mappings ([`mm`]),
//! borrows from the token.

pub(crate) mod cgroup;
pub(crate) mod compat;
pub(crate) mod cpus;
pub(crate) mod file;
pub(crate) mod fs;
pub(crate) mod hooks;
pub(crate) mod hotplug;
pub(crate) mod interrupt;
pub(crate) mod kallsyms;
#[cfg(CONFIG_KPROBES)]
pub(crate) mod kprobe;
pub(crate) mod machine;
pub(crate) mod mapping_cache;
pub(crate) mod migration;
pub(crate) mod mm;
pub(crate) mod modules;
pub(crate) mod node;
pub(crate) mod notifier;
pub(crate) mod notify;
pub(crate) mod path;
pub(crate) mod perf;
pub(crate) mod perf_template;
pub(crate) mod scheduler;
pub(crate) mod shared;
pub(crate) mod sparse;
pub(crate) mod task;
pub(crate) mod thread;
pub(crate) mod timer;
pub(crate) mod uaccess;
#[cfg(CONFIG_UPROBES)]
pub(crate) mod uprobe;
pub(crate) mod walks;
pub(crate) mod work;

/// `READ_ONCE(place)`. The caller's `unsafe` block must say why the place is readable.
///
/// The `kernel` crate's `atomic_load` does the same with a call into C, which is too slow for the
/// reads that every sample makes.
macro_rules! read_once {
    ($place:expr) => {
        (&raw const $place).read_volatile()
    };
}
pub(crate) use read_once;
