// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a trace as a profile in which each instruction's count is how often it ran.

use crate::etm;
use crate::flow::{Flow, Lane, Moment, Run, Site};
use crate::layout::Layout;
use anyhow::{Context, Result};
use object::elf::EM_AARCH64;
use oxprof_perfdata::Task;
use oxprof_profile::{Event, Location, Origin, Profile, Sample, Sink, StackEnd, ThreadId, Unit};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::Path;

/// Decodes the trace at `path`, and sends `sink` one sample for each combination of instruction,
/// thread and CPU. The sample's count is how often the instruction ran there. The samples have no
/// callers and no times.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let name = || path.display().to_string();
    let layout = Layout::open(path).with_context(name)?;
    let mut counter = Counter {
        layout: &layout,
        moment: Moment::default(),
        contexts: BTreeMap::new(),
        current: vec![None; layout.units.len()],
        runs: FxHashMap::default(),
    };
    let warnings = etm::decode(&layout, search, None, &mut counter).with_context(name)?;
    let (contexts, runs) = (counter.contexts, counter.runs);
    let mut counts = vec![BTreeMap::<_, u64>::new(); contexts.len()];
    for ((context, site, instructions, narrow), count) in runs {
        for n in 0..instructions {
            let offset = site.offset.0 + Run::size(n, narrow);
            *counts[context].entry((site.file, offset)).or_default() += count;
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
    for (&(cpu, task, thread), &context) in &contexts {
        let thread = thread.unwrap_or_else(|| add_unnamed_thread(&mut profile, task));
        for (&(file, offset), &count) in &counts[context] {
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
                state: oxprof_profile::ThreadState::Running,
                record: None,
            };
            profile.counts.recorded += count;
            sink.sample(&profile, &sample)?;
        }
    }
    oxprof_symbols::name_profile(&mut profile, search);
    Ok(profile)
}

/// Adds a thread that occurs in the trace but in no record. As in perf, its name is its ID after a
/// colon.
fn add_unnamed_thread(profile: &mut Profile, Task { pid, tid }: Task) -> ThreadId {
    profile.add_placeholder_thread(pid, tid, format!(":{}", tid as i32).into())
}

/// The [`Flow`] that counts runs. A run is split into its instructions only at the end, because the
/// same few runs recur many times.
struct Counter<'a> {
    layout: &'a Layout,
    moment: Moment,
    /// Numbers the contexts in which code ran. A context is a CPU, a task, and the task's row in
    /// the profile if it has one.
    contexts: BTreeMap<(u32, Task, Option<ThreadId>), usize>,
    /// The number of each lane's context. A gap clears it, because the task may then change.
    current: Vec<Option<usize>>,
    /// How often each run occurred, by its context, site, length and narrow instructions.
    runs: FxHashMap<(usize, Site, u32, u64), u64>,
}

impl Flow for Counter<'_> {
    fn begin(&mut self, moment: Moment) {
        self.moment = moment;
    }

    #[inline]
    fn run(&mut self, lane: &Lane, run: &Run) {
        let context = *self.current[lane.index].get_or_insert_with(|| {
            let (task, next) = (lane.task, self.contexts.len());
            let key = (lane.cpu, task, self.layout.thread(task.tid, self.moment));
            *self.contexts.entry(key).or_insert(next)
        });
        let key = (context, run.site, run.instructions, run.narrow);
        *self.runs.entry(key).or_default() += 1;
    }

    fn gap(&mut self, lane: &Lane) {
        self.current[lane.index] = None;
    }
}
