// SPDX-License-Identifier: GPL-2.0

//! A whole-system sampling profiler, with the control files and stream of OProfile.
//!
//! A back end ([`ops`]) calls the [`sampler`] from an interrupt, which writes into its CPU's
//! [`ring`]. The [`sync`] worker moves the records into the event buffer of the open [`session`],
//! and [`files`] lets user space control all that through the [`driver`].
//!
//! `Documentation/architecture.rst` gives the reasons.

#[allow(dead_code, unreachable_pub)] // The tools compile it too, and use more of it.
mod abi;
mod driver;
mod ffi;
mod files;
mod known;
mod ops;
mod record;
mod ring;
mod run;
mod sampler;
mod session;
mod settings;
mod stats;
mod sync;
mod sys;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod timer;
mod unwind;
mod walker;

#[path = "../arch/mod.rs"]
mod arch;

use kernel::prelude::*;
use sys::fs::FileSystem;

module! {
    type: Oprofile,
    name: "oprofile",
    authors: ["The oxprof developers"],
    description: "Whole-system sampling profiler",
    license: "GPL",
    alias: ["fs-oprofilefs"],
    params: {
        timer: u32 {
            default: 0,
            description: "Offer only the timer, even if there are hardware counters",
        },
    },
}

struct Oprofile {
    _file_system: FileSystem,
}

impl kernel::Module for Oprofile {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let mut back_ends = match module_parameters::timer.value() {
            0 => arch::back_ends()?,
            _ => KVec::new(),
        };
        back_ends.push(KBox::new(timer::Timer, GFP_KERNEL)?, GFP_KERNEL)?;
        let root = files::tree(&driver::Driver::new(back_ends)?)?;
        Ok(Self {
            // SAFETY: This is the last step of initialisation, and the module keeps the result.
            _file_system: unsafe { FileSystem::register(c"oprofilefs", abi::FS_MAGIC, root) }?,
        })
    }
}
