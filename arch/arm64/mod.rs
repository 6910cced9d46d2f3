// SPDX-License-Identifier: GPL-2.0

//! arm64.

mod backtrace;

pub(crate) use backtrace::Registers;

use super::directory::Counter;
use super::perf::{self, Pmu};
use crate::ffi;
use crate::ops::BackEnds;
use kernel::prelude::*;

/// The hardware's sources of samples.
pub(crate) fn back_ends() -> Result<BackEnds> {
    let pmu = Pmu {
        name: "arm/armv8",
        // SAFETY: It only reads a capability of the processor.
        nmi: unsafe { ffi::oprofile_has_pseudo_nmi() },
        raw_config,
        other_cores: &[],
    };
    let mut back_ends = KVec::new();
    perf::probe(pmu, &mut back_ends)?;
    Ok(back_ends)
}

/// An event is a number of 16 bits, and has no qualifiers.
fn raw_config(counter: &Counter) -> Option<u64> {
    let plain = counter.unit_mask == 0 && counter.extra == 0;
    (plain && counter.event <= 0xffff).then_some(counter.event)
}
