// SPDX-License-Identifier: GPL-2.0

//! All that differs between the `kernel` crates of the supported series. `ffi/compat.h` is its partner in C.

use kernel::prelude::*;

#[cfg(not(linux_7_2))]
mod series {
    use crate::ffi;
    use kernel::sync::barrier::{self, Read, Write};

    pub(crate) const HRTIMER_RESTART: ffi::hrtimer_restart = ffi::hrtimer_restart::HRTIMER_RESTART;
    pub(crate) const THIS_MODULE: *mut ffi::module =
        kernel::module::this_module::<crate::LocalModule>().as_ptr();

    #[inline]
    pub(crate) fn smp_mb() {
        barrier::smp_mb(barrier::Full);
    }

    #[inline]
    pub(crate) fn smp_rmb() {
        barrier::smp_mb(Read);
    }

    #[inline]
    pub(crate) fn smp_wmb() {
        barrier::smp_mb(Write);
    }
}

#[cfg(linux_7_2)]
mod series {
    use crate::ffi;

    pub(crate) use kernel::sync::barrier::{smp_mb, smp_rmb, smp_wmb};

    pub(crate) const HRTIMER_RESTART: ffi::hrtimer_restart = ffi::hrtimer_restart_HRTIMER_RESTART;
    pub(crate) const THIS_MODULE: *mut ffi::module = (&raw mut ffi::__this_module).cast();
}

pub(super) use series::*;

/// The error with this number. Linux 7.2 lacks constants for a few.
pub(crate) fn error(number: u32) -> Error {
    Error::from_errno(-(number as c_int))
}
