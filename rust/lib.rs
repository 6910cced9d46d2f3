// SPDX-License-Identifier: GPL-2.0

//! A whole-system sampling profiler, with the control files and the stream of OProfile.
//!
//! A source raises an interrupt, in which the sampler writes a sample into a lockless per-CPU ring.
//! A worker moves the samples into the event buffer, and user space reads them from oprofilefs.
//! The modules are layers, and each uses only those below it in this table:
//!
//! | Layer | What it does |
//! |---|---|
//! | [`control`] | oprofilefs, and the lifetimes of the driver, an open stream and a run |
//! | [`arch`] | the registers, the stacks and the sources of each architecture |
//! | [`sources`] | the trait of a sample source; the timer and the hardware counters |
//! | [`sampler`], [`worker`] | the interrupt's and the worker's halves; neither uses the other |
//! | [`channel`] | what lies between those two: the rings, the cookie cache and the statistics |
//! | [`unwind`] | walks a stack by frame pointers or by unwind tables |
//! | [`sys`], [`ffi`] | safe wrappers for the kernel's C interfaces |
//! | [`abi`] | the formats of the streams, which the tools compile too |
//!
//! `Documentation/architecture.rst` gives the reasons for the design.

#[allow(dead_code, unreachable_pub)] // The tools compile it too, and use more of it.
mod abi;
#[path = "../arch/mod.rs"]
// A build for the AVR32 model leaves the sources of the real machine unused.
#[cfg_attr(oprofile_avr32_model, allow(dead_code))]
mod arch;
#[cfg(oprofile_avr32_model)]
#[path = "../tools/testing/modules/avr32/mod.rs"]
mod avr32_model;
mod channel;
mod control;
mod ffi;
mod sampler;
mod sources;
mod sys;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
mod unwind;
mod worker;

#[cfg(not(oprofile_avr32_model))]
use arch::Native;
#[cfg(oprofile_avr32_model)]
use avr32_model::Native;
use core::marker::PhantomData;
use kernel::prelude::*;
use sources::{probes::Probes, timer::Timer, wall::Wall, Architecture};
use sys::{fs::FileSystem, notify::UnloadBarrier};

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

/// The loaded module. Its file system holds the driver, so unloading drops everything.
struct Oprofile {
    _file_system: FileSystem,
    /// This is dropped after the driver.
    _marks: UnloadBarrier,
}

impl kernel::Module for Oprofile {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let mut sources = match module_parameters::timer.value() {
            0 => Native::sources()?,
            _ => KVec::new(),
        };
        let wall = KBox::new(Wall::<Native>(PhantomData), GFP_KERNEL)?;
        sources.push(wall, GFP_KERNEL)?;
        sources.push(KBox::new(Probes::<Native>::new()?, GFP_KERNEL)?, GFP_KERNEL)?;
        let timer = KBox::new(Timer::<Native>(PhantomData), GFP_KERNEL)?;
        sources.push(timer, GFP_KERNEL)?;
        let root = control::files::tree(&control::Driver::new(sources)?)?;
        Ok(Self {
            // SAFETY: This is the last step of initialisation, and the module keeps the result.
            _file_system: unsafe { FileSystem::register(c"oprofilefs", abi::FS_MAGIC, root) }?,
            _marks: UnloadBarrier,
        })
    }
}
