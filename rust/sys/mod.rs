// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for what the `kernel` crate lacks. They know nothing about profiling.

pub(crate) mod file;
pub(crate) mod fs;
pub(crate) mod hooks;
pub(crate) mod hotplug;
pub(crate) mod interrupt;
pub(crate) mod kallsyms;
pub(crate) mod machine;
pub(crate) mod mm;
pub(crate) mod node;
pub(crate) mod shared;
pub(crate) mod task;
pub(crate) mod timer;
pub(crate) mod uaccess;
pub(crate) mod work;

/// `READ_ONCE(place)`. The caller's `unsafe` block must say why the place is readable.
macro_rules! read_once {
    ($place:expr) => {
        (&raw const $place).read_volatile()
    };
}
pub(crate) use read_once;
