// SPDX-License-Identifier: MIT OR Apache-2.0

//! Dumps the processes, samples and call arcs of any input, with the names of their code.

use super::{add_arch_record, hex};
use anyhow::Result;
use oxprof_profile::{
    CallArc, EventId, KeptSamples, LocationId, Process, Profile, Sample, ThreadId,
};
use oxprof_symbols::demangle;
use serde_json::{Value, json};

/// Has the input `read`, and calls `print` with a JSON object for each process, sample and arc.
pub fn dump(
    read: impl FnOnce(&mut KeptSamples) -> Result<Profile>,
    print: &mut dyn FnMut(&Value) -> Result<()>,
) -> Result<()> {
    // Names may come only at the end, and the input may be a pipe, which cannot be read twice.
    let mut kept = KeptSamples::default();
    let profile = read(&mut kept)?;
    oxprof_views::losses(&profile).iter().for_each(crate::tell);
    for process in profile.processes.rows() {
        print(&process_object(process))?;
    }
    for sample in kept.iter() {
        let mut object = sample_object(&profile, &sample);
        sample
            .record
            .inspect(|&record| add_arch_record(&mut object, record));
        print(&object)?;
    }
    let mut arcs = profile.arcs.iter();
    arcs.try_for_each(|arc| print(&arc_object(&profile, arc)))
}

fn process_object(process: &Process) -> Value {
    json!({
        "type": "process",
        "pid": process.pid,
        "parent": process.parent,
        "process": process.name.to_string(),
        "cgroup": Some(process.cgroup.to_string()).filter(|it| !it.is_empty()),
        "arguments": Value::from_iter(process.arguments.iter().map(ToString::to_string)),
    })
}

/// Makes an object of the type `kind`, with the fields that samples and arcs share.
fn object(profile: &Profile, kind: &str, event: EventId, thread: ThreadId) -> Value {
    let thread = &profile.threads[thread];
    let process = &profile.processes[thread.process];
    json!({
        "type": kind,
        "event": profile.events[event].name,
        "pid": process.pid,
        "tid": thread.tid,
        "process": process.name.to_string(),
        "thread": thread.name.to_string(),
    })
}

fn sample_object(profile: &Profile, sample: &Sample<'_>) -> Value {
    let mut object = object(profile, "sample", sample.event, sample.thread);
    object["time"] = sample.time.into();
    object["since_start"] = sample.time.saturating_sub(profile.about.start).into();
    object["state"] = sample.state.name().into();
    object["cpu"] = sample.cpu.into();
    object["count"] = sample.count.into();
    object["cost"] = sample.cost.into();
    object["stack_end"] = sample.end.name().into();
    let frames = profile.stacks.frames(sample.stack);
    object["frames"] = frames.map(|location| frame(profile, location)).collect();
    object
}

fn arc_object(profile: &Profile, arc: &CallArc) -> Value {
    let mut object = object(profile, "arc", arc.event, arc.thread);
    object["calls"] = arc.calls.into();
    object["self_cost"] = arc.self_cost.into();
    object["total_cost"] = arc.total_cost.into();
    let frames = [arc.callee].into_iter().chain(arc.caller);
    object["frames"] = frames.map(|location| frame(profile, location)).collect();
    object
}

fn frame(profile: &Profile, location: LocationId) -> Value {
    let location = &profile.locations[location];
    let file = &profile.files[location.file];
    let name = location.function.map(|id| &profile.functions[id].name);
    let name = name.filter(|name| !name.is_empty());
    json!({
        "function": name.map(|name| String::from_utf8_lossy(&demangle(name)).into_owned()),
        "file": file.path.to_string(),
        "offset": hex(location.offset),
        "kernel": file.kind.is_kernel(),
    })
}
