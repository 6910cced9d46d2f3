// SPDX-License-Identifier: GPL-2.0

//! The machine: its clocks, size and names, and who may profile it.

use crate::ffi;
use kernel::error::to_result;
use kernel::prelude::*;

/// The architecture, as an ELF `e_machine`.
pub(crate) const ELF_MACHINE: u64 = ffi::OPROFILE_ELF_MACHINE as u64;

/// The length of a scheduler tick, in nanoseconds.
pub(crate) const TICK: u64 = ffi::OPROFILE_TICK_NSEC as u64;

/// `CLOCK_MONOTONIC` in nanoseconds. Any context.
#[inline]
pub(crate) fn now() -> u64 {
    // SAFETY: It is made for any context, NMIs included.
    unsafe { ffi::ktime_get_mono_fast_ns() }
}

/// `CLOCK_REALTIME` in nanoseconds. Any context.
#[inline]
pub(crate) fn wall_time() -> u64 {
    // SAFETY: As in `now`.
    unsafe { ffi::ktime_get_real_fast_ns() }
}

/// The bytes of memory that the kernel manages.
pub(crate) fn memory() -> u64 {
    // SAFETY: It only reads a counter.
    let pages = unsafe { ffi::oprofile_totalram_pages() };
    (pages as u64) << kernel::page::PAGE_SHIFT
}

/// Whether `cpu` can ever be online.
pub(crate) fn is_possible(cpu: u32) -> bool {
    // SAFETY: The number is within the mask.
    cpu < kernel::cpu::nr_cpu_ids() && unsafe { ffi::oprofile_cpu_possible(cpu) }
}

/// A name from `uname`, padded with NULs.
pub(crate) type Name = [u8; ffi::OPROFILE_UTS_LEN as usize];

/// The kernel's release, its version, and the host's name.
pub(crate) fn names() -> [Name; 3] {
    // SAFETY: Each is a static array, one byte longer than a `Name`. A host name that changes
    // meanwhile is merely garbled.
    unsafe {
        let names = [
            ffi::oprofile_uts_release(),
            ffi::oprofile_uts_version(),
            ffi::oprofile_uts_nodename(),
        ];
        names.map(|name| name.cast::<Name>().read_volatile())
    }
}

/// Succeeds if the caller has `CAP_SYS_ADMIN` in the initial user namespace.
pub(crate) fn require_admin() -> Result {
    // SAFETY: It may be called by any task.
    match unsafe { ffi::capable(ffi::CAP_SYS_ADMIN as c_int) } {
        true => Ok(()),
        false => Err(EPERM),
    }
}

/// Succeeds if the caller may learn what the kernel and every process are running.
pub(crate) fn require_profiler() -> Result {
    require_admin()?;
    // SAFETY: It may be called by any task.
    to_result(unsafe { ffi::oprofile_perf_allow_kernel() })?;
    // SAFETY: Likewise.
    to_result(unsafe { ffi::oprofile_locked_down() })
}
