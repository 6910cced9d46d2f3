// SPDX-License-Identifier: MIT OR Apache-2.0

//! Encodes and decodes the section that holds samples.
//!
//! Consecutive samples with the same CPU, event, thread, state, count and cost form a *run*, for which
//! those fields are stored once. Each sample then needs only its time, its stack, the reason why
//! its stack ends, and any architecture record. A time is stored as its difference from the
//! expected time, which is small when samples come at a steady rate.

use crate::ids::Tables;
use crate::rows::get_event;
use crate::wire::{Column, Cursor};
use anyhow::{Context, Result};
use oxprof_profile::{ArchRecord, EventId, Profile, Repeat, Sample, Sink};
use oxprof_profile::{StackEnd, ThreadState, Unit};

/// The unit of stored times, in nanoseconds.
const TICK: u64 = 1000;

/// The fields that the samples of a run share, packed so that they are quick to compare. The
/// default value matches no sample, so the first sample of a batch always begins a run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Run {
    /// Bit 0 is set if the samples have architecture records. The other bits hold the CPU plus 2,
    /// or 1 if the CPU is unknown.
    cpu_and_record: u64,
    /// The event's ID in the high half, and the thread's ID in the low half.
    event_and_thread: u64,
    count: u64,
    cost: u64,
    state: u8,
}

impl Run {
    #[inline(always)]
    fn of(sample: &Sample<'_>) -> Self {
        let cpu = sample.cpu.map_or(1, |cpu| u64::from(cpu) + 2);
        Self {
            cpu_and_record: (cpu << 1) | u64::from(sample.record.is_some()),
            event_and_thread: (u64::from(sample.event.0) << 32) | u64::from(sample.thread.0),
            count: sample.count,
            cost: sample.cost,
            state: sample.state as u8,
        }
    }
}

/// The samples that wait for the next chunk, already encoded as the columns of their section.
#[derive(Default)]
pub struct Batch {
    runs: Column,
    lengths: Column,
    times: Column,
    stacks: Column,
    /// One byte for each sample, so the length of this column is the number of samples.
    ends: Column,
    records: Column,
    /// One byte for each run.
    states: Column,
    /// The current run.
    run: Run,
    /// How many samples came before the current run.
    run_start: usize,
    /// The sum of the samples' counts in the runs that have ended.
    total: u64,
    /// The ticks expected between two samples of the current run.
    step: u64,
    /// The time of the previous sample, in ticks.
    time: u64,
    /// One more than the greatest stack row in the batch so far. A stack that is new to the profile
    /// usually has this row or one just above, so such rows are stored relative to it.
    next_stack: u64,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.ends.0.is_empty()
    }

    /// Returns whether the batch is large enough to be written as a chunk.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.ends.0.len() + self.records.0.len() / 8 >= 1 << 16
    }

    /// Adds one sample. `base` is the file's row number for the profile's stack 0.
    pub fn push(&mut self, profile: &Profile, sample: &Sample<'_>, base: u64) {
        let &Sample {
            time, stack, end, ..
        } = sample;
        self.extend(profile, sample, &[Repeat { time, stack, end }], base);
        if let Some(record) = sample.record {
            self.put_record(record);
        }
    }

    /// Adds one sample for each of `repeats`, with the other fields of `model`. If `model` has an
    /// architecture record, the caller must add that record for each sample.
    #[inline(always)]
    pub fn extend(&mut self, profile: &Profile, model: &Sample<'_>, repeats: &[Repeat], base: u64) {
        let run = Run::of(model);
        if self.run != run {
            self.begin(profile, run);
        }
        let (mut latest, step) = (self.time, self.step);
        for time in repeats.iter().map(|repeat| repeat.time / TICK) {
            self.times.difference(time.wrapping_sub(latest + step));
            latest = time;
        }
        let mut next = self.next_stack;
        for stack in repeats.iter().map(|it| base + u64::from(it.stack.0)) {
            if stack >= next {
                self.stacks.number(((stack - next) << 1) | 1);
                next = stack + 1;
            } else {
                self.stacks.number(stack << 1);
            }
        }
        self.ends.0.extend(repeats.iter().map(|it| it.end as u8));
        (self.time, self.next_stack) = (latest, next);
    }

    #[inline(never)]
    fn put_record(&mut self, record: ArchRecord<'_>) {
        self.records.number(record.kind);
        self.records.count(record.words.len());
        for &word in record.words {
            self.records.number(word);
        }
    }

    /// Ends the current run, and stores the shared fields of the next.
    #[inline(never)]
    fn begin(&mut self, profile: &Profile, run: Run) {
        self.end_run();
        let event = EventId((run.event_and_thread >> 32) as u32);
        self.step = match profile.events[event].unit {
            Unit::Nanoseconds if run.count == 1 => run.cost / TICK,
            _ => 0,
        };
        self.runs.number((run.cpu_and_record >> 1) - 1);
        self.runs.number(event.0);
        self.runs.number(run.event_and_thread as u32);
        self.runs.number(run.count);
        self.runs.number(run.cost);
        self.runs
            .number((self.step << 1) | (run.cpu_and_record & 1));
        self.states.0.push(run.state);
        self.run = run;
    }

    fn end_run(&mut self) {
        let length = self.ends.0.len() - self.run_start;
        if length > 0 {
            self.lengths.count(length);
            self.total = self.samples();
            self.run_start += length;
        }
    }

    /// The sum of the samples' counts.
    pub fn samples(&self) -> u64 {
        let length = (self.ends.0.len() - self.run_start) as u64;
        (self.total).saturating_add(self.run.count.saturating_mul(length))
    }

    /// Ends the last run and returns the section's columns.
    pub fn finish(mut self) -> [Column; 7] {
        self.end_run();
        let last_waiting = self.states.0.iter().rposition(|&state| state != 0);
        self.states.0.truncate(last_waiting.map_or(0, |it| it + 1));
        [
            self.runs,
            self.lengths,
            self.times,
            self.stacks,
            self.ends,
            self.records,
            self.states,
        ]
    }
}

/// An error that ends the reading of a recording.
pub enum Stop {
    /// A chunk has a valid checksum, but its contents break the format.
    Malformed(anyhow::Error),
    /// The sink returned this error.
    Sink(anyhow::Error),
}

impl From<anyhow::Error> for Stop {
    fn from(error: anyhow::Error) -> Self {
        Self::Malformed(error)
    }
}

/// Hands a section's samples to `sink`, and returns the sum of their counts.
pub fn get(section: Cursor<'_>, tables: &mut Tables, sink: &mut dyn Sink) -> Result<u64, Stop> {
    let [
        mut runs,
        mut lengths,
        mut times,
        mut stacks,
        mut ends,
        mut records,
    ] = section.columns()?;
    // The runs for which this column has no entry are running. Version 0.1.0 did not write it.
    let states = section
        .columns::<7>()
        .map_or(&[][..], |[.., states]| states.0);
    let mut states = states.iter().copied();
    let (mut total, mut time, mut next_stack) = (0u64, 0u64, 0u64);
    let mut words;
    while !runs.is_empty() {
        let cpu = runs.optional()?;
        let event = get_event(&mut runs, &tables.profile)?;
        let thread = tables.thread(runs.number()?)?;
        let (count, cost, step) = (runs.number()?, runs.number()?, runs.number()?);
        let (step, has_record) = (step >> 1, step & 1 != 0);
        let state = ThreadState::from_code(states.next().unwrap_or(0));
        let state = state.unwrap_or(ThreadState::Blocked);
        for _ in 0..lengths.number()? {
            time = time.wrapping_add(step).wrapping_add(times.difference()?);
            let code = stacks.number()?;
            let row = (code >> 1) + if code & 1 != 0 { next_stack } else { 0 };
            let stack = tables.stack(row)?;
            next_stack = next_stack.max(row + 1);
            let mut record = None;
            if has_record {
                let kind = records.small()?;
                words = records.list(&mut { tables.allowance }, Cursor::number)?;
                record = Some(ArchRecord {
                    kind,
                    words: &words,
                });
            }
            let sample = Sample {
                time: time.checked_mul(TICK).context("a time is too great")?,
                cpu,
                event,
                thread,
                state,
                stack,
                // An unknown code comes from a later release. It can only be another reason why a
                // stack is broken.
                end: StackEnd::from_code(ends.small()?).unwrap_or(StackEnd::Unreadable),
                count,
                cost,
                record,
            };
            sink.sample(&tables.profile, &sample).map_err(Stop::Sink)?;
            total = total.saturating_add(count);
            let kept = tables.allowance.check(sink.bytes_kept());
            kept.map_err(anyhow::Error::from)?;
        }
    }
    Ok(total)
}
