// SPDX-License-Identifier: MIT OR Apache-2.0

//! The Firefox Profiler's processed format, with one track for each thread.
//!
//! The library builds a whole profile in memory before it writes any of it, and each thread has its
//! own copy of every name and stack. So the library is given a few threads at a time, and the lists
//! of threads in its outputs are joined.

use super::labels::Labels;
use crate::group::name;
use crate::report::summary;
use crate::tally::{Sum, Timed};
use crate::time::{Slicing, Span};
use crate::{Grouping, Key, View, text};
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, Profile,
    ReferenceTimestamp, SamplingInterval, ThreadHandle, Timestamp,
};
use oxprof_profile::{ByteSlice, FileKind, Id, ProcessId, ThreadState, Unit};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{self, Write};

/// What precedes the first thread in the library's output.
const THREADS: &str = "\"threads\":[";

/// The viewer draws a sample at one moment, so a long wait is cut into pieces: at most this many for a run.
const PIECES: u64 = 500;

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (profile, labels) = (view.profile, Labels::by_program(view));
    let program_of = Grouping::new(&[Key::Program]).tasks(view);
    let subject = summary::subject(profile);
    let mut timelines = vec![Vec::new(); profile.threads.len()];
    let mut slicing = Slicing::new(PIECES);
    slicing.cover(summary::wall_time(profile).unwrap_or(0));
    for &Timed { time, sum } in &view.tally.timeline {
        let context = view.tally.contexts[sum.context as usize];
        if context.event != view.event_id {
            continue;
        }
        let is_long = view.event.is_wall() && sum.weight.count > 1;
        let span = Span {
            start: time,
            length: if is_long { sum.weight.cost } else { 0 },
            weight: sum.weight,
        };
        slicing.cover(span.last());
        let pieces = slicing
            .split(span)
            .filter(|it| !is_long || it.1.weight.count > 0);
        timelines[context.thread.index()].extend(pieces.map(|(_, Span { start, weight, .. })| {
            let (time, sum) = (start, Sum { weight, ..sum });
            Timed { time, sum }
        }));
    }
    // The library tells tasks with equal IDs apart by a suffix, so those must be in one part. Most
    // parts have one process ID. The first has all that share a thread ID with another.
    let pid = |process| profile.processes[process].pid;
    let (mut owners, mut entangled) = (FxHashMap::default(), FxHashSet::default());
    for thread in profile.threads.rows() {
        let pids = [
            *owners.entry(thread.tid).or_insert(pid(thread.process)),
            pid(thread.process),
        ];
        entangled.extend(pids.iter().filter(|_| pids[0] != pids[1]).copied());
    }
    let part_of = |id| Some(pid(profile.threads[id].process)).filter(|it| !entangled.contains(it));
    let mut threads = Vec::from_iter(profile.threads.iter().map(|(id, _)| id));
    threads.retain(|id| !timelines[id.index()].is_empty());
    threads.sort_by_key(|&id| part_of(id));

    let empty = Part::new(view, &subject).json()?;
    let changed = || io::Error::other("the Firefox format has changed; report this as a bug");
    let (head, tail) = empty.split_at(empty.find(THREADS).ok_or_else(changed)? + THREADS.len());
    out.write_all(head)?;
    for (index, threads) in threads
        .chunk_by(|&a, &b| part_of(a) == part_of(b))
        .enumerate()
    {
        let (mut part, mut processes) = (Part::new(view, &subject), FxHashMap::default());
        for &id in threads {
            let mut samples = std::mem::take(&mut timelines[id.index()]);
            samples.sort_by_key(|sample| sample.time);
            let (thread, firefox) = (&profile.threads[id], &mut part.firefox);
            let process = &profile.processes[thread.process];
            let owner = *(processes.entry(thread.process))
                .or_insert_with(|| firefox.add_process(&name(&process.name), process.pid, at(0)));
            let is_main = thread.tid == process.pid;
            let track = firefox.add_thread(owner, thread.tid, at(samples[0].time), is_main);
            firefox.set_thread_name(track, &name(&thread.name));
            part.add_samples(track, &samples, &labels, program_of(id, None).process);
        }
        let json = part.json()?;
        let list = json.strip_prefix(head).and_then(|it| it.strip_suffix(tail));
        out.write_all(if index == 0 { b"" } else { b"," })?;
        out.write_all(list.ok_or_else(changed)?)?;
    }
    out.write_all(tail)
}

fn colour(state: ThreadState) -> CategoryColor {
    match state {
        ThreadState::Running => CategoryColor::Yellow,
        ThreadState::Runnable => CategoryColor::LightGreen,
        ThreadState::Sleeping => CategoryColor::LightBlue,
        ThreadState::Uninterruptible => CategoryColor::Purple,
        ThreadState::Blocked => CategoryColor::Gray,
    }
}

fn at(time: u64) -> Timestamp {
    Timestamp::from_nanos_since_reference(time)
}

/// A profile of the library's that holds some of the threads.
struct Part<'a> {
    view: &'a View<'a>,
    firefox: Profile,
    user: CategoryHandle,
    kernel: CategoryHandle,
    jit: CategoryHandle,
    /// The category of each state, if the view has states.
    states: Vec<CategoryHandle>,
}

impl<'a> Part<'a> {
    fn new(view: &'a View<'a>, subject: &str) -> Self {
        let mean_cost = view.whole.cost.checked_div(view.whole.count);
        let interval = mean_cost.filter(|&time| view.event.unit == Unit::Nanoseconds && time > 0);
        let start = view.profile.about.wall_start as f64 / 1e6;
        let mut firefox = Profile::new(
            subject,
            ReferenceTimestamp::from_millis_since_unix_epoch(start),
            SamplingInterval::from_nanos(interval.unwrap_or(1_000_000)),
        );
        Self {
            view,
            user: firefox.add_category("User", CategoryColor::Yellow),
            kernel: firefox.add_category("Kernel", CategoryColor::Orange),
            jit: firefox.add_category("JIT", CategoryColor::Green),
            states: (ThreadState::ALL.iter().filter(|_| view.measures_waiting()))
                .map(|&state| firefox.add_category(state.name(), colour(state)))
                .collect(),
            firefox,
        }
    }

    /// Adds the samples of the thread `track`, which belongs to `program`.
    fn add_samples(
        &mut self,
        track: ThreadHandle,
        samples: &[Timed],
        labels: &Labels<'_>,
        program: Option<ProcessId>,
    ) {
        let (view, profile, firefox) = (self.view, self.view.profile, &mut self.firefox);
        let add_frame = |firefox: &mut Profile, routine| {
            let category = match profile.files[view.code.routine(routine).file].kind {
                FileKind::Kernel | FileKind::Module => self.kernel,
                FileKind::Jit => self.jit,
                _ => self.user,
            };
            let info = FrameInfo {
                frame: Frame::Label(firefox.intern_string(&labels.of(program, routine))),
                category_pair: category.into(),
                flags: FrameFlags::empty(),
            };
            firefox.intern_frame(track, info)
        };
        // The format numbers stacks and frames separately for each thread.
        let (mut stacks, mut frames) = (FxHashMap::default(), FxHashMap::default());
        // A sample's stack and its callers, up to the first that the thread has had.
        let mut pending = Vec::new();
        for &Timed { time, sum } in samples {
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
                    let add = || add_frame(firefox, frame.routine);
                    let frame = *frames.entry(frame.routine).or_insert_with(add);
                    stack = Some(firefox.intern_stack(track, stack, frame));
                }
                stacks.extend(stack.map(|stack| (id, stack)));
            }
            // A wait gets one more frame, whose category gives the sample its colour.
            let state = view.tally.contexts[sum.context as usize].state;
            let category = self.states.get(state as usize);
            if let Some(&category) = category.filter(|_| state != ThreadState::Running) {
                let info = FrameInfo {
                    frame: Frame::Label(firefox.intern_string(&format!("[{}]", state.name()))),
                    category_pair: category.into(),
                    flags: FrameFlags::empty(),
                };
                let frame = firefox.intern_frame(track, info);
                stack = Some(firefox.intern_stack(track, stack, frame));
            }
            let busy = match view.event.unit {
                _ if state != ThreadState::Running => 0,
                Unit::Nanoseconds => sum.weight.cost,
                Unit::Count => 1_000_000,
            };
            let count = i32::try_from(sum.weight.count).unwrap_or(i32::MAX);
            firefox.add_sample(track, at(time), stack, CpuDelta::from_nanos(busy), count);
        }
    }

    fn json(self) -> io::Result<Vec<u8>> {
        let mut json = Vec::new();
        text::write_json(&mut json, &self.firefox)?;
        Ok(json)
    }
}
