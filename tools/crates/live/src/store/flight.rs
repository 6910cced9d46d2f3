// SPDX-License-Identifier: MIT OR Apache-2.0

//! The flight recorder: keeps the latest samples in memory, and writes them when asked.

use super::copier::Copier;
use super::kept::Samples;
use crate::Pipeline;
use anyhow::Result;
use oxprof_profile::{Counts, Holder, ProcessId, Profile, Sample, Sink, Stacks, Sweep};
use oxprof_recording::Writer;
use std::collections::VecDeque;
use std::time::Duration;

/// How many generations make up a window. One more is kept, so that the window is always covered.
const GENERATIONS: u64 = 4;

/// The samples of one stretch of time, with the stacks that they use.
#[derive(Default)]
struct Generation {
    samples: Samples,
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
        self.present.samples.push(sample);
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
            self.discarded += old.samples.count();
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
        part.warnings.clone_from(&all.warnings);
        part.counts = self.counts_since(all, start);

        let mut discarded = self.discarded;
        let past = self.past.iter().map(|past| (past, &past.stacks));
        for (generation, stacks) in past.chain([(&self.present, &all.stacks)]) {
            copy.stacks.clear();
            for mut sample in generation.samples.iter(all) {
                // A wait may have begun before the window, and then only its later periods are kept.
                let period = all.events[sample.event].period;
                let early = start.saturating_sub(sample.time).div_ceil(period.max(1));
                let early = early.min(sample.count);
                discarded += early;
                sample.count -= early;
                (sample.time, sample.cost) = (sample.time + early * period, sample.count * period);
                if sample.count > 0 {
                    let sample = copy.sample(all, stacks, &sample);
                    writer.sample(&copy.part, &sample)?;
                }
            }
        }
        copy.copy_code(all);
        let counts = &mut copy.part.counts;
        // The window's share of the samples taken: all, but for those that were left out on
        // purpose.
        let left_out = discarded.saturating_add(all.counts.lost() - counts.lost());
        counts.taken_by_producer = (counts.taken_by_producer).map(|it| it.saturating_sub(left_out));
        super::close(writer, copy.part)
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
        for generation in &self.past {
            generation.samples.mark(sweep, false);
            generation.stacks.mark(sweep);
        }
        self.present.samples.mark(sweep, true);
    }

    fn renumber(&mut self, sweep: &Sweep) {
        for generation in &mut self.past {
            generation.samples.renumber(sweep, false);
            generation.stacks.renumber(sweep);
        }
        self.present.samples.renumber(sweep, true);
        for generation in self.past.iter_mut().chain([&mut self.present]) {
            (generation.exited).retain_mut(|id| sweep.processes.update(id));
        }
    }
}
