// SPDX-License-Identifier: GPL-2.0

//! What is particular to x86 about its hardware counters: their names, and the layout of a raw
//! event.

use crate::ffi;
use crate::sources::{counters::Pmu, directory::Counter};

/// The bits of a directory's `extra` that are used: edge detection, inversion and the threshold.
const EXTRA: u64 = (1 << 18) | (1 << 23) | (0xff << 24);

/// The family and the model of the processor.
pub(super) fn processor() -> (u8, u8) {
    // SAFETY: Both helpers read fields of `boot_cpu_data` that are not written after boot.
    unsafe { (ffi::oprofile_x86_family(), ffi::oprofile_x86_model()) }
}

/// The name, among those that classic clients know, that is nearest to this processor.
pub(super) fn cpu_type() -> &'static str {
    // SAFETY: The helper reads the vendor in `boot_cpu_data`, which is not written after boot.
    let amd = unsafe { ffi::oprofile_x86_is_amd() };
    match processor().0 {
        _ if !amd => "i386/arch_perfmon",
        0x0f => "x86-64/hammer",
        0x10 => "x86-64/family10",
        0x11 => "x86-64/family11h",
        0x12 => "x86-64/family12h",
        0x14 => "x86-64/family14h",
        0x15 => "x86-64/family15h",
        _ => "x86-64/generic",
    }
}

pub(super) fn pmu() -> Pmu {
    Pmu {
        name: cpu_type(),
        nmi: true,
        raw_config,
        other_cores: &[c"cpu_atom", c"cpu_lowpower"],
    }
}

/// The `config` of a raw event: the event-select register, without the bits that the perf core
/// sets.
fn raw_config(counter: &Counter) -> Option<u64> {
    let (event, unit_mask) = (counter.event, counter.unit_mask);
    let config = (event & 0xff) | ((event >> 8) << 32) | (unit_mask << 8) | (counter.extra & EXTRA);
    (event <= 0xfff && unit_mask <= 0xff).then_some(config)
}
