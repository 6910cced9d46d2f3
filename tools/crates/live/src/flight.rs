// SPDX-License-Identifier: MIT OR Apache-2.0

//! The flight recorder: keeps the latest samples in memory, and writes them when asked.

use crate::{Pipeline, store};
use anyhow::Result;
use oxprof_profile::{ArchRecord, Counts, Id, LocationId, ProcessId, Profile, Sample, Sink};
use oxprof_profile::{EventId, FileId, FunctionId, StackEnd, StackId, Stacks, ThreadId};
use oxprof_profile::{Holder, Sweep, ThreadState};
use oxprof_recording::Writer;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::time::Duration;

/// How many generations make up a window. One more is kept, so that the window is always covered.
const GENERATIONS: u64 = 4;

/// A sample in compact form. It stands for `count` periods of its event, so its cost is not stored.
struct Kept {
    time: u64,
    count: u32,
    cpu: u16,
    event: u8,
    state: ThreadState,
    thread: ThreadId,
    stack: StackId,
    end: StackEnd,
    /// The kind and the length in words of the sample's architecture record.
    record: Option<(u8, u16)>,
}

const _: () = assert!(size_of::<Kept>() == 32);

/// The samples of one stretch of time, with the stacks that they use.
#[derive(Default)]
struct Generation {
    samples: Vec<Kept>,
    /// The samples' architecture records, one after the other.
    words: Vec<u64>,
    /// The samples' stacks. The present generation has none: its stacks are still in the profile.
    stacks: Stacks,
    /// The time of the latest sample before this generation.
    start: u64,
    /// The processes that exited in this generation. Their command lines are freed with it.
    exited: Vec<ProcessId>,
}

/// Keeps the samples of a sliding window of time, in bounded memory.
///
/// Stacks form a tree from which single stacks cannot be removed. So time is cut into generations,
/// each with its own tree, and a generation is discarded whole once it has left the window. The rows
/// that only discarded samples needed go in the pipeline's next [sweep](Pipeline::sweep).
#[derive(Default)]
pub struct FlightRecorder {
    /// The length of the window, in nanoseconds.
    window: u64,
    past: VecDeque<Generation>,
    present: Generation,
    /// How many samples were in the generations that have been discarded.
    discarded: u64,
    /// The counts at each time when the losses changed. The first entry is from before the window.
    counts: VecDeque<(u64, Counts)>,
}

impl FlightRecorder {
    pub fn new(window: Duration) -> Self {
        Self {
            window: window.as_nanos().try_into().unwrap_or(u64::MAX),
            counts: [(0, Counts::default())].into(),
            ..Self::default()
        }
    }

    pub fn push(&mut self, sample: &Sample<'_>) {
        let record = sample.record.map(|record| {
            self.present.words.extend(record.words);
            (record.kind, record.words.len() as u16)
        });
        // At the highest rate, a wait must last for a day to have more periods than fit.
        let count = u32::try_from(sample.count).unwrap_or(u32::MAX);
        let early = sample.count - u64::from(count);
        self.discarded += early;
        self.present.samples.push(Kept {
            time: sample.time + early * (sample.cost / sample.count.max(1)),
            count,
            // Linux has at most 8,192 CPUs, and a stream at most 256 events.
            cpu: sample.cpu.unwrap_or(0) as u16,
            event: sample.event.0 as u8,
            state: sample.state,
            thread: sample.thread,
            stack: sample.stack,
            end: sample.end,
            record,
        });
    }

    /// Discards the generations that have left the window, and begins a new one when it is time.
    pub fn age(&mut self, pipeline: &mut Pipeline) {
        pipeline.sweep(&mut [self]);
        self.present.exited.extend(pipeline.take_exited());
        let profile = pipeline.profile();
        let now = profile.about.end;
        let oldest = now.saturating_sub(self.window);
        if self
            .counts
            .back()
            .is_some_and(|last| last.1.lost != profile.counts.lost)
        {
            self.counts.push_back((now, profile.counts.clone()));
        }
        while self.counts.get(1).is_some_and(|(time, _)| *time < oldest) {
            self.counts.pop_front();
        }
        if now.saturating_sub(self.present.start) < self.window / GENERATIONS {
            return;
        }
        self.present.stacks = pipeline.take_stacks();
        self.present.stacks.freeze();
        self.present.samples.shrink_to_fit();
        self.past.push_back(std::mem::take(&mut self.present));
        self.present.start = now;
        // A generation has left the window when the next one began before the window.
        let expired = (self.past.iter().skip(1)).take_while(|next| next.start < oldest);
        for old in self.past.drain(..expired.count()) {
            self.discarded += old
                .samples
                .iter()
                .map(|it| u64::from(it.count))
                .sum::<u64>();
            for process in old.exited {
                pipeline.profile_mut().processes[process].arguments = Vec::new();
            }
        }
    }

    /// Writes the window that ends at `end`, with only the names that it needs. Returns the
    /// profile that was written, and the recording's size.
    pub fn write(&self, all: &Profile, end: u64, mut writer: Writer) -> Result<(Profile, u64)> {
        let start = end.saturating_sub(self.window).max(all.about.start);
        let mut copy = Copier::new(all);
        let part = &mut copy.part;
        (part.about.start, part.about.end) = (start, end);
        part.about.wall_start += start - all.about.start;
        part.counts = self.counts_since(all, start);

        let mut discarded = self.discarded;
        let past = self.past.iter().map(|past| (past, &past.stacks));
        for (generation, stacks) in past.chain([(&self.present, &all.stacks)]) {
            copy.stacks.clear();
            let mut words = &generation.words[..];
            for kept in &generation.samples {
                let record = kept.record.map(|(kind, length)| {
                    let own;
                    (own, words) = words.split_at(length.into());
                    ArchRecord { kind, words: own }
                });
                // A wait may have begun before the window, and then only its later periods are kept.
                let event = EventId(kept.event.into());
                let period = all.events[event].period;
                let early = start.saturating_sub(kept.time).div_ceil(period.max(1));
                let count = u64::from(kept.count).saturating_sub(early);
                discarded += u64::from(kept.count) - count;
                if count == 0 {
                    continue;
                }
                let sample = Sample {
                    time: kept.time + early * period,
                    cpu: Some(kept.cpu.into()),
                    event,
                    state: kept.state,
                    thread: copy.thread(kept.thread),
                    stack: copy.stack(stacks, kept.stack),
                    end: kept.end,
                    count,
                    cost: count * period,
                    record,
                };
                writer.sample(&copy.part, &sample)?;
            }
        }
        let counts = &mut copy.part.counts;
        // The window's share of the samples taken: all, but for those that were left out on
        // purpose.
        let left_out = discarded.saturating_add(all.counts.lost() - counts.lost());
        counts.taken_by_producer = (counts.taken_by_producer).map(|it| it.saturating_sub(left_out));
        store::close(writer, copy.part)
    }

    /// The counts for a window that begins at `start`: the losses that were reported since then.
    ///
    /// Idle, unrelated and overrun counts are known only for the whole run. A part has none of the
    /// first two. It gets its share of the overruns by time, because they make its CPU time too
    /// low.
    fn counts_since(&self, all: &Profile, start: u64) -> Counts {
        let mut counts = all.counts.clone();
        if start > all.about.start {
            (counts.idle, counts.unrelated) = (0, 0);
            let [part, whole] = [start, all.about.start].map(|it| all.about.end.saturating_sub(it));
            counts.overruns = (counts.overruns as f64 * part as f64 / whole as f64) as u64;
            let earlier = self.counts.iter().rfind(|(time, _)| *time < start);
            for (cause, count) in earlier.into_iter().flat_map(|(_, counts)| &counts.lost) {
                counts
                    .lost
                    .entry(*cause)
                    .and_modify(|total| *total -= count);
            }
            counts.lost.retain(|_, count| *count > 0);
        }
        counts
    }
}

impl Holder for FlightRecorder {
    fn mark(&self, sweep: &mut Sweep) {
        for generation in self.past.iter().chain([&self.present]) {
            (generation.samples.iter()).for_each(|kept| sweep.threads.keep(kept.thread));
            generation.stacks.mark(sweep);
        }
        (self.present.samples.iter()).for_each(|kept| sweep.stacks.keep(kept.stack));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        for generation in self.past.iter_mut().chain([&mut self.present]) {
            for kept in &mut generation.samples {
                sweep.threads.update(&mut kept.thread);
            }
            generation.stacks.renumber(sweep);
            (generation.exited).retain_mut(|id| sweep.processes.update(id));
        }
        for kept in &mut self.present.samples {
            sweep.stacks.update(&mut kept.stack);
        }
    }
}

/// Copies rows from the whole run's profile into the window's, as the window's samples need them.
/// Each map gives the new row for an old one.
struct Copier<'a> {
    all: &'a Profile,
    part: Profile,
    processes: FxHashMap<ProcessId, ProcessId>,
    threads: FxHashMap<ThreadId, ThreadId>,
    files: FxHashMap<FileId, FileId>,
    functions: FxHashMap<FunctionId, FunctionId>,
    locations: Vec<Option<LocationId>>,
    stacks: FxHashMap<StackId, StackId>,
}

impl<'a> Copier<'a> {
    fn new(all: &'a Profile) -> Self {
        Self {
            all,
            part: Profile {
                about: all.about.clone(),
                events: all.events.clone(),
                warnings: all.warnings.clone(),
                ..Profile::default()
            },
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            files: FxHashMap::default(),
            functions: FxHashMap::default(),
            locations: vec![None; all.locations.len()],
            stacks: FxHashMap::default(),
        }
    }

    fn thread(&mut self, id: ThreadId) -> ThreadId {
        *self.threads.entry(id).or_insert_with(|| {
            let mut thread = self.all.threads[id].clone();
            let process = &self.all.processes[thread.process];
            let new = || self.part.processes.push(process.clone());
            thread.process = *self.processes.entry(thread.process).or_insert_with(new);
            self.part.threads.push(thread)
        })
    }

    fn file(&mut self, id: FileId) -> FileId {
        let new = || self.part.files.push(self.all.files[id].clone());
        *self.files.entry(id).or_insert_with(new)
    }

    fn function(&mut self, id: FunctionId) -> FunctionId {
        let file = self.file(self.all.functions[id].file);
        *self.functions.entry(id).or_insert_with(|| {
            let mut function = self.all.functions[id].clone();
            function.file = file;
            self.part.functions.push(function)
        })
    }

    fn location(&mut self, id: LocationId) -> LocationId {
        if let Some(copied) = self.locations[id.index()] {
            return copied;
        }
        let mut location = self.all.locations[id].clone();
        location.file = self.file(location.file);
        location.function = location.function.map(|function| self.function(function));
        *self.locations[id.index()].insert(self.part.locations.push(location))
    }

    fn stack(&mut self, stacks: &Stacks, id: StackId) -> StackId {
        if let Some(&copied) = self.stacks.get(&id) {
            return copied;
        }
        let caller = stacks.caller(id).map(|caller| self.stack(stacks, caller));
        let location = self.location(stacks.location(id));
        let copied = self.part.stacks.intern(caller, location);
        self.stacks.insert(id, copied);
        copied
    }
}
