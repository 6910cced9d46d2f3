// SPDX-License-Identifier: GPL-2.0

//! x86-64.

mod backtrace;

pub(crate) use backtrace::Registers;

use crate::ops::BackEnds;
use kernel::prelude::*;

/// The hardware's sources of samples.
pub(crate) fn back_ends() -> Result<BackEnds> {
    Ok(KVec::new())
}
