// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes samples from a decoded trace, at the same places as `perf inject --itrace`.
//!
//! A trace has a timestamp only every so often. If samples need times, the runs of instructions
//! wait for the next timestamp, and the instructions are then spread evenly over the interval.

use super::spec::{Period, Spec};
use crate::flow::{Exit, Flow, Lane, Moment, Run, Site};
use crate::layout::Layout;
use anyhow::Result;
use oxprof_abi::RuntimeAddress;
use oxprof_perfdata::{Branch, RawRecord, SampleId, TimeConv, Writer};
use perf_event_open_sys::bindings::*;
use std::collections::VecDeque;

/// How many runs of a lane may wait for a timestamp. Hardware sends one every few thousand runs.
const MAX_WAITING: usize = 1 << 18;
/// The source of the branch that starts a trace, and the target of the branch that breaks it off.
const NOWHERE: RuntimeAddress = RuntimeAddress(0);
/// The records that `--strip` leaves out.
const STRIPPED: [u32; 4] = [
    PERF_RECORD_SAMPLE,
    PERF_RECORD_AUX,
    PERF_RECORD_ITRACE_START,
    PERF_RECORD_AUX_OUTPUT_HW_ID,
];

/// The [`Flow`] that writes samples, and the input's records between them.
pub struct Sampler<'a> {
    pub writer: Writer<'a>,
    /// How many new samples have been written.
    pub samples: u64,
    spec: Spec,
    strip: bool,
    /// The index of the first new event among the writer's events.
    first_event: usize,
    /// Converts the trace's ticks to perf's time, if the samples have times of their own.
    clock: Option<TimeConv>,
    /// Whether runs wait for the next timestamp.
    timed: bool,
    /// The time of samples that have none of their own: that of the record after their fragment.
    fallback_time: u64,
    lanes: Vec<LaneState>,
}

/// What the sampler remembers about one CPU's trace.
#[derive(Default)]
struct LaneState {
    /// The runs since the latest timestamp.
    waiting: Vec<Run>,
    /// The latest timestamp since the last gap.
    ticks: Option<u64>,
    /// The latest run that was sampled since the last gap.
    previous: Option<Run>,
    /// The latest taken branches, newest first.
    history: VecDeque<Branch>,
    /// How many instructions have run since the last instruction sample.
    unsampled: u64,
    /// If the period is a time, when the next sample is due.
    due: Option<u64>,
}

/// The times, in ticks, at which a run began and ended, if they are known.
type Span = Option<(u64, u64)>;

impl Flow for Sampler<'_> {
    fn begin(&mut self, moment: Moment) {
        self.fallback_time = moment.time;
    }

    fn record(&mut self, record: &RawRecord<'_>) -> Result<()> {
        if self.strip && STRIPPED.contains(&record.kind) {
            return Ok(());
        }
        self.writer.copy(record)
    }

    #[inline]
    fn run(&mut self, lane: &Lane, run: &Run) {
        if !self.timed {
            return self.sample(lane, run, None);
        }
        if self.lanes[lane.index].waiting.len() == MAX_WAITING {
            self.release(lane, None);
        }
        self.lanes[lane.index].waiting.push(*run);
    }

    /// Counts the exception as a taken branch from the last instruction, as perf does.
    fn exception(&mut self, lane: &Lane, _resume: Option<Site>) {
        let state = &mut self.lanes[lane.index];
        let latest = state.waiting.last_mut().or(state.previous.as_mut());
        if let Some(run) = latest.filter(|run| run.exit == Exit::Next) {
            run.exit = Exit::Jump;
        }
    }

    fn timestamp(&mut self, lane: &Lane, ticks: u64) {
        if self.timed {
            self.release(lane, Some(ticks));
        }
    }

    fn gap(&mut self, lane: &Lane) {
        self.stop(lane, Some(NOWHERE));
    }

    fn end(&mut self, lane: &Lane, next: Option<(RuntimeAddress, Site)>) {
        self.stop(lane, next.map(|(address, _)| address));
    }

    fn check(&mut self) -> Result<()> {
        self.writer.check()
    }
}

impl<'a> Sampler<'a> {
    /// `writer` must have the events that [`events`](super::events::events) gives for `spec`.
    pub fn new(
        layout: &Layout,
        spec: Spec,
        strip: bool,
        clock: Option<TimeConv>,
        writer: Writer<'a>,
    ) -> Self {
        Self {
            writer,
            samples: 0,
            spec,
            strip,
            first_event: layout.perf.attrs().len(),
            clock,
            timed: clock.is_some() || spec.period.is_some_and(Period::is_time),
            fallback_time: 0,
            lanes: layout.units.iter().map(|_| LaneState::default()).collect(),
        }
    }

    /// Samples the waiting runs, spread evenly from the previous timestamp to `ticks`.
    fn release(&mut self, lane: &Lane, ticks: Option<u64>) {
        let state = &mut self.lanes[lane.index];
        let mut runs = std::mem::take(&mut state.waiting);
        let to = ticks.or(state.ticks);
        let whole = to.map(|to| (state.ticks.map_or(to, |from| from.min(to)), to));
        state.ticks = to;
        let total = runs.iter().map(|run| u64::from(run.instructions)).sum();
        let mut done = 0;
        for run in runs.drain(..) {
            let before = done;
            done += u64::from(run.instructions);
            let span = whole.map(|all| (part(all, before, total), part(all, done, total)));
            self.sample(lane, &run, span);
        }
        // The emptied vector is put back so that its memory is reused.
        self.lanes[lane.index].waiting = runs;
    }

    /// Takes the samples that fall on the branch into `run`, and then those within `run`.
    #[inline]
    fn sample(&mut self, lane: &Lane, run: &Run, span: Span) {
        let (state, began) = (&mut self.lanes[lane.index], span.map(|(began, _)| began));
        let to = run.start;
        match state.previous.replace(*run) {
            None => self.branch(lane, Exit::Next, Branch { from: NOWHERE, to }, began),
            Some(previous) if previous.exit != Exit::Next => {
                let from = previous.last();
                if let Some(depth) = self.spec.depth {
                    state.history.truncate(depth - 1);
                    state.history.push_front(Branch { from, to });
                }
                self.branch(lane, previous.exit, Branch { from, to }, began);
            }
            Some(_) => {}
        }
        match self.spec.period {
            None => {}
            Some(Period::Instructions(period)) => self.sample_by_count(lane, run, span, period),
            Some(period) => self.sample_by_time(lane, run, span, period),
        }
    }

    /// Samples every `period`th instruction.
    #[inline]
    fn sample_by_count(&mut self, lane: &Lane, run: &Run, span: Span, period: u64) {
        let (instructions, mut done) = (u64::from(run.instructions), 0);
        let mut unsampled = &mut self.lanes[lane.index].unsampled;
        while instructions - done >= period - *unsampled {
            done += period - std::mem::replace(unsampled, period);
            let ticks = span.map(|span| part(span, done, instructions));
            self.instruction(lane, run.address(done as u32 - 1), ticks);
            unsampled = &mut self.lanes[lane.index].unsampled;
        }
        *unsampled += instructions - done;
    }

    /// Samples each instruction that is the first to end at or after a multiple of the period.
    fn sample_by_time(&mut self, lane: &Lane, run: &Run, span: Span, period: Period) {
        let (state, instructions) = (&mut self.lanes[lane.index], u64::from(run.instructions));
        let Some(span) = span else {
            state.unsampled += instructions;
            return;
        };
        let in_nanoseconds = matches!(period, Period::Nanoseconds(_));
        let clock = self.clock.filter(|_| in_nanoseconds);
        let reading = |ticks| clock.map_or(ticks, |clock| clock.time(ticks));
        let after = |now: u64| (now - now % period.number()).saturating_add(period.number());
        // Fragments are not decoded strictly in the order of time, so the remembered time may lie
        // too far ahead.
        let mut due = after(reading(span.0)).min(state.due.unwrap_or(u64::MAX));
        if reading(span.1) < due {
            state.unsampled += instructions;
        } else {
            for n in 0..run.instructions {
                self.lanes[lane.index].unsampled += 1;
                let ticks = part(span, u64::from(n) + 1, instructions);
                if reading(ticks) >= due {
                    due = after(reading(ticks));
                    self.instruction(lane, run.address(n), Some(ticks));
                }
            }
        }
        self.lanes[lane.index].due = Some(due);
    }

    /// Ends a stretch of trace. A last sample saves the branches in the history, which is then
    /// emptied so that no branch stack spans a gap. `to` is where execution went on, if that is
    /// known, or [`NOWHERE`] if the trace breaks off.
    fn stop(&mut self, lane: &Lane, to: Option<RuntimeAddress>) {
        self.release(lane, None);
        let ticks = self.lanes[lane.index].ticks.take();
        if let Some(run) = self.lanes[lane.index].previous.take() {
            let from = run.last();
            if self.spec.depth.is_some() {
                self.instruction(lane, from, ticks);
            }
            match to.map(|to| Branch { from, to }) {
                Some(last) if last.to == NOWHERE => self.branch(lane, Exit::Next, last, ticks),
                Some(last) if run.exit != Exit::Next => self.branch(lane, run.exit, last, ticks),
                _ => {}
            }
        }
        self.lanes[lane.index].history.clear();
    }

    /// Writes an instruction sample, which stands for all instructions since the previous one.
    fn instruction(&mut self, lane: &Lane, ip: RuntimeAddress, ticks: Option<u64>) {
        let period = std::mem::take(&mut self.lanes[lane.index].unsampled);
        let (from, to) = (ip, NOWHERE);
        self.write(lane, self.first_event, Branch { from, to }, period, ticks);
    }

    /// Writes a branch sample, if branches of this kind were asked for. [`Exit::Next`] stands for
    /// a start or a break of the trace.
    #[inline]
    fn branch(&mut self, lane: &Lane, exit: Exit, branch: Branch, ticks: Option<u64>) {
        let spec = &self.spec;
        let wanted = match exit {
            Exit::Call => spec.calls || spec.branches,
            Exit::Return => spec.returns || spec.branches,
            Exit::Jump => spec.branches,
            Exit::Next => spec.has_branch_samples(),
        };
        if wanted {
            let event = self.first_event + usize::from(spec.period.is_some());
            self.write(lane, event, branch, 1, ticks);
        }
    }

    /// Writes a sample of the writer's event number `event`. See [`Writer::sample`] for `at`.
    fn write(&mut self, lane: &Lane, event: usize, at: Branch, period: u64, ticks: Option<u64>) {
        let time = ticks.and_then(|ticks| Some(self.clock?.time(ticks)));
        let id = SampleId {
            event: 0,
            attr: event,
            task: lane.task,
            time: time.or(Some(self.fallback_time)),
            cpu: Some(lane.cpu),
        };
        let stack = &self.lanes[lane.index].history;
        self.writer.sample(id, at, period, stack);
        self.samples += 1;
    }
}

/// The time that lies `done / total` of the way through a span.
fn part((from, to): (u64, u64), done: u64, total: u64) -> u64 {
    from + (u128::from(to - from) * u128::from(done) / u128::from(total)) as u64
}
