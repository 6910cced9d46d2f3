// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof dump` for a raw stream: prints each record as the driver wrote it, without naming frames.

use super::{add_arch_record, hex};
use crate::input::Input;
use anyhow::Result;
use oxprof_abi::{Frame, Loss, Periods, StackEnd, attachment, cookie};
use oxprof_profile::ArchRecord;
use oxprof_stream::{RawSample, Record, attachments, each_record, split_arguments, until_nul};
use serde_json::{Value, json};

/// Hands `print` one JSON object for each record of the stream.
pub fn dump(input: Input<'_>, print: &mut dyn FnMut(&Value) -> Result<()>) -> Result<()> {
    if !each_record(input.bytes(), |record| print(&object(record)))? {
        crate::tell("the stream was cut short: it has no end record");
    }
    Ok(())
}

#[rustfmt::skip]
fn object(record: &Record<'_>) -> Value {
    match *record {
        Record::Header { machine, cpus, release, version, host } => json!({
            "type": "header", "machine": machine, "cpus": cpus, "release": release.to_string(),
            "version": version.to_string(), "host": host.to_string(),
        }),
        Record::Start { time, wall_time } => json!({
            "type": "start", "time": time, "wall_time": wall_time,
        }),
        Record::Event { number, period, name } => json!({
            "type": "event", "event": number, "period": period, "name": name.to_string(),
        }),
        Record::Cpu(cpu) => json!({ "type": "cpu", "cpu": cpu }),
        Record::Task(task) => json!({
            "type": "task", "pid": task.pid, "tid": task.tid, "inner_pid": task.inner_pid,
            "start_time": task.start_time, "exec_count": task.exec_count, "cgroup": task.cgroup,
            "process": until_nul(&task.process_name).to_string(),
            "thread": until_nul(&task.thread_name).to_string(),
        }),
        Record::Sample(sample) => sample_object(&sample),
        Record::Cookie(it) => json!({
            "type": "cookie", "cookie": it.cookie.0, "path": it.path.to_string(),
            "deleted": it.flags & cookie::DELETED != 0, "fresh": it.flags & cookie::FRESH != 0,
            "device": it.device, "inode": it.inode, "size": it.stamp.size,
            "seconds": it.stamp.seconds, "nanoseconds": it.stamp.nanoseconds,
        }),
        Record::Symbol { address, size, name, module } => json!({
            "type": "symbol", "address": hex(address.0), "size": size, "name": name.to_string(),
            "module": module.to_string(),
        }),
        Record::Fork { time, child, parent } => json!({
            "type": "fork", "time": time, "pid": child.pid, "parent": parent.process.pid,
            "start_time": child.start_time, "parent_start_time": parent.process.start_time,
            "exec_count": parent.exec_count,
        }),
        Record::Exec { time, program, parent, arguments } => json!({
            "type": "exec", "time": time, "pid": program.process.pid, "parent": parent,
            "start_time": program.process.start_time, "exec_count": program.exec_count,
            "arguments": Value::from_iter(split_arguments(arguments).iter().map(|it| it.to_string())),
        }),
        Record::Exit { time, process } => json!({
            "type": "exit", "time": time, "pid": process.pid, "start_time": process.start_time,
        }),
        Record::Cgroup { id, path } => json!({
            "type": "cgroup", "cgroup": id, "path": path.to_string(),
        }),
        Record::OverQuota { pid, name } => json!({
            "type": "over_quota", "pid": pid, "name": name.to_string(),
        }),
        Record::Module { time, loaded, name } => json!({
            "type": "module", "time": time, "loaded": loaded, "name": name.to_string(),
        }),
        Record::Loss { time, cause, count } => json!({
            "type": "loss", "time": time, "cause": Loss::from_code(cause).map(Loss::name),
            "count": count,
        }),
        Record::EventTime { number, enabled, running } => json!({
            "type": "event_time", "event": number, "enabled_ns": enabled, "running_ns": running,
        }),
        Record::End(it) => json!({
            "type": "end", "time": it.time, "taken": it.taken, "idle": it.idle,
            "unrelated": it.unrelated, "overruns": it.overruns, "lost_notices": it.lost_side_band,
        }),
        Record::Other(head) => json!({
            "type": "unknown", "kind": head.kind(), "words": head.words(),
        }),
    }
}

fn sample_object(sample: &RawSample<'_>) -> Value {
    let kernel = sample.kernel.iter();
    let kernel = kernel.map(|&address| json!({ "space": "kernel", "address": hex(address) }));
    let mut object = json!({
        "type": "sample",
        "event": sample.event,
        "time": sample.time,
        "stack_end": StackEnd::from_code(sample.end).map(StackEnd::name),
        "frames": Value::from_iter(kernel.chain(sample.user.iter().map(user_frame))),
    });
    if let Some((_, periods)) = Periods::split_off(sample.attachments) {
        object["begin"] = periods.begin.into();
        object["periods"] = periods
            .phases()
            .map(|(it, count)| (it.name(), count))
            .collect();
    }
    for (head, words) in attachments(sample.attachments) {
        let kind = head.detail() as u8;
        match head.kind() {
            attachment::ARCH => add_arch_record(&mut object, ArchRecord { kind, words }),
            attachment::LINK => object["link"] = words.first().map(user_frame).into(),
            _ => {}
        }
    }
    object
}

fn user_frame(word: &u64) -> Value {
    match Frame::of(*word) {
        Frame::File { cookie, offset } => {
            json!({ "space": "file", "cookie": cookie.0, "offset": hex(offset.0) })
        }
        Frame::Anonymous(address) => json!({ "space": "anonymous", "address": hex(address.0) }),
        Frame::Unknown(address) => json!({ "space": "unknown", "address": hex(address.0) }),
    }
}
