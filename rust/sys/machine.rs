// SPDX-License-Identifier: GPL-2.0

//! Facts about the machine: its clocks, memory, CPUs and names, and who may profile it.

use crate::ffi;
use kernel::alloc::NumaNode;
use kernel::cpu::CpuId;
use kernel::cpumask::Cpumask;
use kernel::error::to_result;
use kernel::prelude::*;

/// The architecture, as an ELF `e_machine`.
pub(crate) const ELF_MACHINE: u64 = ffi::OPROFILE_ELF_MACHINE as u64;

/// The length of a scheduler tick, in nanoseconds.
pub(crate) const TICK: u64 = ffi::OPROFILE_TICK_NSEC as u64;

/// `CLOCK_MONOTONIC` in nanoseconds. It may be called in any context.
#[inline]
pub(crate) fn now() -> u64 {
    // SAFETY: The fast clock takes no lock, so any context may read it, NMIs included.
    unsafe { ffi::ktime_get_mono_fast_ns() }
}

/// `CLOCK_REALTIME` in nanoseconds. It may be called in any context.
#[inline]
pub(crate) fn wall_time() -> u64 {
    // SAFETY: The fast wall clock takes no lock, so any context may read it, NMIs included.
    unsafe { ffi::ktime_get_real_fast_ns() }
}

/// The bytes of memory that the kernel manages.
pub(crate) fn memory() -> u64 {
    // SAFETY: `totalram_pages()` reads a global atomic, and has no precondition.
    let pages = unsafe { ffi::oprofile_totalram_pages() };
    (pages as u64) << kernel::page::PAGE_SHIFT
}

/// Whether `cpu` can ever be online.
pub(crate) fn is_possible(cpu: u32) -> bool {
    // SAFETY: The mask is a static that is not written after boot.
    let possible = unsafe { Cpumask::from_raw(&raw const ffi::__cpu_possible_mask) };
    CpuId::from_u32(cpu).is_some_and(|cpu| possible.test(cpu))
}

pub(crate) fn is_online(cpu: u32) -> bool {
    // SAFETY: The helper tests a bit of a static mask, and the number is in that mask's range.
    is_possible(cpu) && unsafe { ffi::oprofile_cpu_online(cpu) }
}

/// The NUMA node whose memory is nearest to `cpu`.
pub(super) fn node_of(cpu: u32) -> NumaNode {
    // SAFETY: The helper reads a per-CPU variable, which every possible CPU has.
    let node = is_possible(cpu).then(|| unsafe { ffi::oprofile_cpu_to_node(cpu) });
    (node.and_then(|node| NumaNode::new(node).ok())).unwrap_or(NumaNode::NO_NODE)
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
    // SAFETY: `capable()` examines the current task, and the number is a valid capability.
    let capable = unsafe { ffi::capable(ffi::CAP_SYS_ADMIN as c_int) };
    capable.then_some(()).ok_or(EPERM)
}

/// Succeeds if the caller may learn what the kernel and every process are running.
pub(crate) fn require_profiler() -> Result {
    require_admin()?;
    // SAFETY: `perf_allow_kernel()` takes no argument, and examines only the current task.
    to_result(unsafe { ffi::oprofile_perf_allow_kernel() })?;
    // SAFETY: The same is true of `perf_allow_cpu()`, which perf asks for events of a whole CPU.
    to_result(unsafe { ffi::oprofile_perf_allow_cpu() })?;
    // SAFETY: The helper asks the security modules about a constant, valid lockdown reason.
    to_result(unsafe { ffi::oprofile_locked_down() })
}
