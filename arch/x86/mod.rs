// SPDX-License-Identifier: GPL-2.0

//! x86-64.

mod backtrace;
mod counters;
mod ibs;

pub(crate) use backtrace::Registers;

use crate::ops::BackEnds;
use kernel::prelude::*;

/// The hardware's sources of samples.
pub(crate) fn back_ends() -> Result<BackEnds> {
    let mut back_ends = KVec::new();
    super::perf::probe(counters::pmu(), &mut back_ends)?;
    ibs::probe(&mut back_ends)?;
    Ok(back_ends)
}
