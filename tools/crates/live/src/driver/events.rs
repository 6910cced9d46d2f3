// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out which events the driver can sample on this machine.

use super::Control;
use oxprof_counter::HARDWARE;
use perf_event_open_sys as perf;

/// The name and a description of each event that this machine can sample.
pub fn offered_events(control: &Control) -> Vec<(&'static str, &'static str)> {
    let mut events = vec![("timer", "CPU time, by a high-resolution timer")];
    if control.counters() > 0 {
        let all = HARDWARE.iter().enumerate();
        let working = all.filter(|&(index, _)| can_sample(index));
        events.extend(working.map(|(_, event)| (event.names[0], event.about)));
    }
    if events.len() > 1 {
        events.push((
            "rNNN",
            "the event with this hexadecimal code in the processor's manual",
        ));
    }
    let ibs = [
        (
            "ibs_op",
            "AMD IBS: what an operation did, and how long its memory took",
        ),
        ("ibs_fetch", "AMD IBS: how an instruction fetch went"),
    ];
    events.extend(ibs.into_iter().filter(|(name, _)| control.has(name)));
    events
}

/// Whether the kernel can sample the entry `index` of [`HARDWARE`] on this machine.
///
/// The driver gets its counters from perf events. Asking those directly gives the same answer as
/// asking the driver, and does not disturb a recording that is under way.
fn can_sample(index: usize) -> bool {
    let mut attributes = perf::bindings::perf_event_attr {
        type_: perf::bindings::PERF_TYPE_HARDWARE,
        size: size_of::<perf::bindings::perf_event_attr>() as u32,
        config: index as u64,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = 1_000_000;
    attributes.set_disabled(1);
    attributes.set_exclude_kernel(1);
    // SAFETY: `attributes` is as long as its `size` says, and outlives the call.
    let fd = unsafe { perf::perf_event_open(&mut attributes, 0, -1, -1, 0) };
    fd >= 0 && nix::unistd::close(fd).is_ok()
}
