// SPDX-License-Identifier: GPL-2.0

//! arm64, whose only hardware source is the counters of the Armv8 PMU.

mod backtrace;

use crate::ffi;
use crate::sampler::Interrupted;
use crate::sources::counters::{self, Pmu};
use crate::sources::{directory::Counter, Architecture, Sources};
use kernel::prelude::*;

/// The arm64 architecture.
pub(crate) struct Native;

impl Architecture for Native {
    fn sources() -> Result<Sources> {
        let pmu = Pmu {
            name: "arm/armv8",
            // SAFETY: The helper reads a capability that was fixed at boot, and has no
            // precondition.
            nmi: unsafe { ffi::oprofile_has_pseudo_nmi() },
            raw_config,
            other_cores: &[],
        };
        let mut found = Sources::new();
        counters::probe::<Self>(pmu, &mut found)?;
        Ok(found)
    }

    #[inline]
    fn registers(saved: &ffi::pt_regs) -> impl Interrupted {
        backtrace::Registers(saved)
    }

    #[cfg(CONFIG_KPROBES)]
    fn registers_at_entry(saved: &ffi::pt_regs) -> impl Interrupted {
        backtrace::AtEntry(backtrace::Registers(saved))
    }

    fn follows_call(address: u64) -> bool {
        backtrace::follows_call(address)
    }
}

/// The `config` of a raw event, which on arm64 is a 16-bit number without a unit mask or flags.
fn raw_config(counter: &Counter) -> Option<u64> {
    let plain = counter.unit_mask == 0 && counter.extra == 0;
    (plain && counter.event <= 0xffff).then_some(counter.event)
}
