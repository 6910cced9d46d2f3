// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a trace as a profile in which each instruction's count is how often it ran.

use crate::flow::{Flow, Lane, Moment, Run, Site, Task};
use crate::layout::{self, Layout};
use crate::{EM_AARCH64, etm};
use anyhow::{Context, Result};
use oxprof_profile::{
    Event, Location, Origin, Process, Profile, Sample, Sink, StackEnd, Thread, ThreadId, Unit,
};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::Path;

/// Decodes the trace at `path`, and sends `sink` a sample for each instruction, thread and CPU.
/// The samples have no callers and no times of their own.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let name = || path.display().to_string();
    let layout = layout::open(path).and_then(|perf| Layout::new(perf, path));
    let layout = layout.with_context(name)?;
    let mut counter = Counter {
        layout: &layout,
        moment: Moment::default(),
        runners: BTreeMap::new(),
        current: vec![None; layout.units.len()],
        runs: FxHashMap::default(),
    };
    let warnings = etm::decode(&layout, search, None, &mut counter).with_context(name)?;
    let (runners, runs) = (counter.runners, counter.runs);
    let mut counts = BTreeMap::<_, u64>::new();
    for ((runner, site, instructions, narrow), count) in runs {
        for n in 0..instructions {
            let offset = site.offset + Run::size(n, narrow);
            *counts.entry((runner, site.file, offset)).or_default() += count;
        }
    }

    let mut profile = layout.profile;
    profile.warnings = warnings;
    profile.about.origin = Origin::Trace;
    if profile.about.machine == 0 {
        profile.about.machine = EM_AARCH64;
    }
    let event = profile.events.push(Event {
        name: "instructions".into(),
        unit: Unit::Count,
        period: 1,
        ..Event::default()
    });
    let mut locations = FxHashMap::default();
    for (&(cpu, pid, tid, thread), &runner) in &runners {
        let thread = thread.unwrap_or_else(|| stranger(&mut profile, Task { pid, tid }));
        let first = (runner, oxprof_profile::FileId(0), 0);
        let own = counts.range(first..).take_while(|(key, _)| key.0 == runner);
        for (&(_, file, offset), &count) in own {
            let add = || profile.locations.push(Location::new(file, offset));
            let location = *locations.entry((file, offset)).or_insert_with(add);
            let sample = Sample {
                time: 0,
                cpu: Some(cpu),
                event,
                thread,
                stack: profile.stacks.intern(None, location),
                end: StackEnd::NotWalked,
                count,
                cost: count,
                record: None,
            };
            profile.counts.recorded += count;
            sink.sample(&profile, &sample)?;
        }
    }
    oxprof_symbols::name_profile(&mut profile, search);
    Ok(profile)
}

/// A thread that no record mentions.
fn stranger(profile: &mut Profile, Task { pid, tid }: Task) -> ThreadId {
    let name = oxprof_profile::BString::from(format!(":{}", tid as i32));
    let process = profile.processes.push(Process {
        pid,
        name: name.clone(),
        ..Process::default()
    });
    profile.threads.push(Thread { process, tid, name })
}

struct Counter<'a> {
    layout: &'a Layout,
    moment: Moment,
    /// Numbers each CPU, process, thread and name of that thread.
    runners: BTreeMap<(u32, u32, u32, Option<ThreadId>), usize>,
    /// Each lane's runner since its last gap.
    current: Vec<Option<usize>>,
    runs: FxHashMap<(usize, Site, u32, u64), u64>,
}

impl Flow for Counter<'_> {
    fn begin(&mut self, moment: Moment) {
        self.moment = moment;
    }

    #[inline]
    fn run(&mut self, lane: &Lane, run: &Run) {
        let runner = *self.current[lane.index].get_or_insert_with(|| {
            let (Task { pid, tid }, next) = (lane.task, self.runners.len());
            let key = (lane.cpu, pid, tid, self.layout.thread(tid, self.moment));
            *self.runners.entry(key).or_insert(next)
        });
        let key = (runner, run.site, run.instructions, run.narrow);
        *self.runs.entry(key).or_default() += 1;
    }

    fn gap(&mut self, lane: &Lane) {
        self.current[lane.index] = None;
    }
}
