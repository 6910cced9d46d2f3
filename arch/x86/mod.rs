// SPDX-License-Identifier: GPL-2.0

//! x86-64, with its hardware [`counters`] and AMD's instruction-based sampling ([`ibs`]).

mod backtrace;
mod counters;
mod ibs;

use crate::ffi;
use crate::sampler::Interrupted;
use crate::sources::{self, Architecture, Sources};
use crate::sys::interrupt::Interrupt;
use kernel::prelude::*;

/// The x86-64 architecture.
pub(crate) struct Native;

impl Architecture for Native {
    fn sources() -> Result<Sources> {
        let mut found = Sources::new();
        sources::counters::probe::<Self>(counters::pmu(), &mut found)?;
        ibs::probe(&mut found)?;
        Ok(found)
    }

    #[inline]
    fn registers(saved: &ffi::pt_regs) -> impl Interrupted {
        backtrace::Registers(saved)
    }

    fn find_registers(
        irq: &Interrupt,
        is_wanted: impl Fn(&ffi::pt_regs) -> bool,
    ) -> Option<&ffi::pt_regs> {
        backtrace::find_registers(irq, is_wanted)
    }

    fn follows_call(address: u64) -> bool {
        backtrace::follows_call(address)
    }
}
