// SPDX-License-Identifier: MIT OR Apache-2.0

//! The Firefox Profiler's processed format, with one track for each thread.

use super::labels::Labels;
use crate::group::name;
use crate::report::summary;
use crate::tally::Timed;
use crate::{Grouping, Key, View, text};
use fxprof_processed_profile::{
    CategoryColor, CpuDelta, Frame, FrameFlags, FrameInfo, Profile, ReferenceTimestamp,
    SamplingInterval, Timestamp,
};
use oxprof_profile::{FileKind, Id, Unit};
use rustc_hash::FxHashMap;
use std::io::{self, Write};

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let profile = view.profile;
    let is_time = view.event.unit == Unit::Nanoseconds;
    let mean_cost = view.whole.cost.checked_div(view.whole.count);
    let interval = mean_cost.filter(|&time| is_time && time > 0);
    let mut firefox = Profile::new(
        &summary::subject(profile),
        ReferenceTimestamp::from_millis_since_unix_epoch(profile.about.wall_start as f64 / 1e6),
        SamplingInterval::from_nanos(interval.unwrap_or(1_000_000)),
    );
    let user = firefox.add_category("User", CategoryColor::Yellow);
    let kernel = firefox.add_category("Kernel", CategoryColor::Orange);
    let jit = firefox.add_category("JIT", CategoryColor::Green);
    let labels = Labels::by_program(view);
    let program_of = Grouping::new(&[Key::Program]).tasks(view);

    let mut samples = Vec::from_iter(&view.tally.timeline);
    let context = |sample: &Timed| view.tally.contexts[sample.sum.context as usize];
    samples.retain(|sample| context(sample).event == view.event_id);
    let thread_of = |sample: &Timed| context(sample).thread;
    samples.sort_by_cached_key(|sample| (thread_of(sample), sample.time));
    // The name and the category of each routine whose name is the same in every program.
    let mut described = vec![None; view.code.routines.len()];
    let mut processes = FxHashMap::default();
    for run in samples.chunk_by(|a, b| thread_of(a) == thread_of(b)) {
        let id = thread_of(run[0]);
        let (thread, program) = (&profile.threads[id], program_of(id, None).process);
        let process = &profile.processes[thread.process];
        let at = Timestamp::from_nanos_since_reference;
        let owner = *processes
            .entry(thread.process.index())
            .or_insert_with(|| firefox.add_process(&name(&process.name), process.pid, at(0)));
        let is_main = thread.tid == process.pid;
        let track = firefox.add_thread(owner, thread.tid, at(run[0].time), is_main);
        firefox.set_thread_name(track, &name(&thread.name));
        let mut add_frame = |firefox: &mut Profile, routine| {
            let mut describe = || {
                let category = match profile.files[view.code.routine(routine).file].kind {
                    FileKind::Kernel | FileKind::Module => kernel,
                    FileKind::Jit => jit,
                    _ => user,
                };
                (
                    firefox.intern_string(&labels.of(program, routine)),
                    category,
                )
            };
            let (name, category) = if labels.is_shared(routine) {
                describe()
            } else {
                *described[routine as usize].get_or_insert_with(describe)
            };
            let info = FrameInfo {
                frame: Frame::Label(name),
                category_pair: category.into(),
                flags: FrameFlags::empty(),
            };
            firefox.intern_frame(track, info)
        };
        // The format numbers stacks and frames separately for each thread.
        let (mut stacks, mut frames) = (FxHashMap::default(), FxHashMap::default());
        // The callers of a sample's stack, inside out, up to the first that the thread has had.
        let mut pending = Vec::new();
        for &&Timed { time, sum } in run {
            let (mut next, mut stack) = (Some(sum.stack), None);
            while let Some(id) = next {
                stack = stacks.get(&id).copied();
                if stack.is_some() {
                    break;
                }
                pending.push(id);
                next = profile.stacks.caller(id);
            }
            while let Some(id) = pending.pop() {
                for frame in view.code.frames(profile.stacks.location(id)) {
                    let add = || add_frame(&mut firefox, frame.routine);
                    let frame = *frames.entry(frame.routine).or_insert_with(add);
                    stack = Some(firefox.intern_stack(track, stack, frame));
                }
                stacks.extend(stack.map(|stack| (id, stack)));
            }
            let weight = sum.weight;
            let busy = CpuDelta::from_nanos(if is_time { weight.cost } else { 1_000_000 });
            let count = i32::try_from(weight.count).unwrap_or(i32::MAX);
            firefox.add_sample(track, at(time), stack, busy, count);
        }
    }
    text::write_json(out, &firefox)
}
