// SPDX-License-Identifier: MIT OR Apache-2.0

//! Chooses the events of the file that [`inject`](super::inject) writes.

use super::spec::Spec;
use crate::layout::Layout;
use oxprof_perfdata::Attr;
use perf_event_open_sys::bindings::*;

/// The input's events, then the event of instruction samples and last the event of branch samples,
/// as far as `spec` asks for these.
///
/// `own_times` says that the new samples have times even if the input's records do not, and
/// `strip` that the input's own samples are left out.
pub fn events(layout: &Layout, spec: &Spec, own_times: bool, strip: bool) -> Vec<Attr> {
    let mut events = layout.perf.attrs().to_vec();
    let targets = u32::from(spec.has_branch_samples()) * PERF_SAMPLE_ADDR;
    // `perf script` refuses to print a field that any event lacks, even an event without samples.
    // Such events are therefore made to claim the fields of the new samples.
    for event in &mut events {
        if strip || event.is_dummy() || event.pmu == layout.units[0].pmu {
            event.sample_type |= PERF_SAMPLE_IP | PERF_SAMPLE_PERIOD | targets;
        }
    }
    let has_times = own_times || events.iter().any(|event| event.has(PERF_SAMPLE_TIME));
    let time = if has_times { PERF_SAMPLE_TIME } else { 0 };
    let common = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_CPU | PERF_SAMPLE_PERIOD | time;
    if let Some(period) = spec.period {
        let fields = common | spec.depth.map_or(0, |_| PERF_SAMPLE_BRANCH_STACK);
        events.push(events[0].derive(PERF_COUNT_HW_INSTRUCTIONS, period.number(), fields));
    }
    if spec.has_branch_samples() {
        events.push(events[0].derive(PERF_COUNT_HW_BRANCH_INSTRUCTIONS, 1, common | targets));
    }
    events
}
