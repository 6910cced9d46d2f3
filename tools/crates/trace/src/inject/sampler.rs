// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes samples from a decoded trace, at the places where perf takes them.

use super::spec::{Period, Spec};
use super::writer::{Branch, Kind, Sample, Writer};
use crate::flow::{Exit, Flow, Lane, Moment, Run, Site};
use crate::layout::Clock;
use anyhow::Result;
use oxprof_perfdata::Record;
use std::collections::VecDeque;

/// How many runs of a lane may wait for a timestamp. Hardware sends one every few thousand.
const MAX_WAITING: usize = 1 << 18;

pub struct Sampler<'a, 'w> {
    rules: Rules,
    writer: &'a mut Writer<'w>,
    lanes: Vec<LaneSampler>,
}

/// What all lanes have in common.
#[derive(Clone, Copy)]
struct Rules {
    spec: Spec,
    /// Turns ticks into perf's time.
    clock: Option<Clock>,
    /// Runs wait for the next timestamp, so that each instruction can be given a time.
    timed: bool,
    /// The time of samples that have none of their own.
    fallback_time: u64,
}

#[derive(Default)]
struct LaneSampler {
    waiting: Vec<Run>,
    /// The latest timestamp since the last gap.
    ticks: Option<u64>,
    /// The latest run that was sampled since the last gap.
    previous: Option<Run>,
    /// Newest first.
    history: VecDeque<Branch>,
    /// Instructions since the last sample.
    unsampled: u64,
    /// With a period in time: the next sample is due then.
    due: Option<u64>,
}

/// The times, in ticks, at which a run began and ended.
type Span = Option<(u64, u64)>;

impl<'a, 'w> Sampler<'a, 'w> {
    pub fn new(spec: Spec, clock: Option<Clock>, lanes: usize, writer: &'a mut Writer<'w>) -> Self {
        let by_time = spec.period.is_some_and(Period::is_time);
        let rules = Rules {
            spec,
            clock,
            timed: by_time || clock.is_some(),
            fallback_time: 0,
        };
        Self {
            rules,
            writer,
            lanes: (0..lanes).map(|_| LaneSampler::default()).collect(),
        }
    }

    fn with<'s>(&'s mut self, lane: &'s Lane) -> Sampling<'s, 'w> {
        Sampling {
            rules: &self.rules,
            writer: self.writer,
            state: &mut self.lanes[lane.index],
            lane,
        }
    }
}

impl Flow for Sampler<'_, '_> {
    fn begin(&mut self, moment: Moment) {
        self.rules.fallback_time = moment.time;
    }

    fn record(&mut self, record: &Record<'_>) -> Result<()> {
        self.writer.record(record)
    }

    #[inline]
    fn run(&mut self, lane: &Lane, run: &Run) {
        let mut this = self.with(lane);
        if !this.rules.timed {
            return this.sample(run, None);
        }
        if this.state.waiting.len() == MAX_WAITING {
            this.release(None);
        }
        this.state.waiting.push(*run);
    }

    fn exception(&mut self, lane: &Lane, _resume: Option<Site>) {
        let state = &mut self.lanes[lane.index];
        let latest = state.waiting.last_mut().or(state.previous.as_mut());
        if let Some(run) = latest.filter(|run| run.exit == Exit::Next) {
            run.exit = Exit::Jump;
        }
    }

    fn timestamp(&mut self, lane: &Lane, ticks: u64) {
        if self.rules.timed {
            self.with(lane).release(Some(ticks));
        }
    }

    fn gap(&mut self, lane: &Lane) {
        self.with(lane).stop(Some(0));
    }

    fn end(&mut self, lane: &Lane, next: Option<(u64, Site)>) {
        self.with(lane).stop(next.map(|(address, _)| address));
    }

    fn check(&mut self) -> Result<()> {
        self.writer.check()
    }
}

/// A [`Sampler`] at work on one lane.
struct Sampling<'s, 'w> {
    rules: &'s Rules,
    writer: &'s mut Writer<'w>,
    state: &'s mut LaneSampler,
    lane: &'s Lane,
}

impl Sampling<'_, '_> {
    /// Samples the waiting runs, spread evenly from the last timestamp to this one.
    fn release(&mut self, ticks: Option<u64>) {
        let mut runs = std::mem::take(&mut self.state.waiting);
        let to = ticks.or(self.state.ticks);
        let whole = to.map(|to| (self.state.ticks.map_or(to, |from| from.min(to)), to));
        let total = runs.iter().map(|run| u64::from(run.instructions)).sum();
        let mut done = 0;
        for run in runs.drain(..) {
            let before = done;
            done += u64::from(run.instructions);
            let span = whole.map(|all| (part(all, before, total), part(all, done, total)));
            self.sample(&run, span);
        }
        self.state.waiting = runs;
        self.state.ticks = to;
    }

    #[inline]
    fn sample(&mut self, run: &Run, span: Span) {
        let began = span.map(|(began, _)| began);
        match self.state.previous.replace(*run) {
            None => self.branch(Exit::Next, 0, run.start, began),
            Some(previous) if previous.exit != Exit::Next => {
                let (from, to) = (previous.last(), run.start);
                if let Some(depth) = self.rules.spec.depth {
                    self.state.history.truncate(depth - 1);
                    self.state.history.push_front(Branch { from, to });
                }
                self.branch(previous.exit, from, to, began);
            }
            Some(_) => {}
        }
        match self.rules.spec.period {
            None => {}
            Some(Period::Instructions(period)) => self.sample_by_count(run, span, period),
            Some(period) => self.sample_by_time(run, span, period),
        }
    }

    #[inline]
    fn sample_by_count(&mut self, run: &Run, span: Span, period: u64) {
        let instructions = u64::from(run.instructions);
        let mut done = 0;
        while instructions - done >= period - self.state.unsampled {
            done += period - self.state.unsampled;
            self.state.unsampled = period;
            let ticks = span.map(|span| part(span, done, instructions));
            self.instruction(run.address(done as u32 - 1), ticks);
        }
        self.state.unsampled += instructions - done;
    }

    /// Samples each instruction that is the first to end at or after a multiple of the period.
    fn sample_by_time(&mut self, run: &Run, span: Span, period: Period) {
        let instructions = u64::from(run.instructions);
        let Some(span) = span else {
            self.state.unsampled += instructions;
            return;
        };
        let clock = self.rules.clock;
        let reading = |ticks| match (period, clock) {
            (Period::Nanoseconds(_), Some(clock)) => clock.time(ticks),
            _ => ticks,
        };
        let after = |now: u64| (now - now % period.number()).saturating_add(period.number());
        let mut due = self.state.due.unwrap_or_else(|| after(reading(span.0)));
        // Another piece of this lane's trace may have come later than this one.
        due = due.min(after(reading(span.0)));
        if reading(span.1) < due {
            self.state.unsampled += instructions;
        } else {
            for n in 0..run.instructions {
                self.state.unsampled += 1;
                let ticks = part(span, u64::from(n) + 1, instructions);
                if reading(ticks) >= due {
                    due = after(reading(ticks));
                    self.instruction(run.address(n), Some(ticks));
                }
            }
        }
        self.state.due = Some(due);
    }

    /// Saves what the history holds and empties it. `to` is 0 where the trace breaks off.
    fn stop(&mut self, to: Option<u64>) {
        self.release(None);
        let ticks = self.state.ticks.take();
        if let Some(run) = self.state.previous.take() {
            if self.rules.spec.depth.is_some() {
                self.instruction(run.last(), ticks);
            }
            match to {
                Some(0) => self.branch(Exit::Next, run.last(), 0, ticks),
                Some(to) if run.exit != Exit::Next => self.branch(run.exit, run.last(), to, ticks),
                _ => {}
            }
        }
        self.state.history.clear();
    }

    fn instruction(&mut self, ip: u64, ticks: Option<u64>) {
        let period = std::mem::take(&mut self.state.unsampled);
        self.writer.sample(&Sample {
            lane: self.lane,
            ip,
            time: self.time(ticks),
            period,
            kind: Kind::Instructions(&self.state.history),
        });
    }

    #[inline]
    fn branch(&mut self, exit: Exit, from: u64, to: u64, ticks: Option<u64>) {
        let spec = &self.rules.spec;
        let wanted = match exit {
            Exit::Call => spec.calls || spec.branches,
            Exit::Return => spec.returns || spec.branches,
            Exit::Jump => spec.branches,
            Exit::Next => spec.has_branch_samples(),
        };
        if wanted {
            self.writer.sample(&Sample {
                lane: self.lane,
                ip: from,
                time: self.time(ticks),
                period: 1,
                kind: Kind::Branch(to),
            });
        }
    }

    fn time(&self, ticks: Option<u64>) -> u64 {
        let time = self.rules.clock.zip(ticks);
        time.map_or(self.rules.fallback_time, |(clock, ticks)| clock.time(ticks))
    }
}

/// The point that lies `done / total` of the way through a span.
fn part((from, to): (u64, u64), done: u64, total: u64) -> u64 {
    from + (u128::from(to - from) * u128::from(done) / u128::from(total)) as u64
}
