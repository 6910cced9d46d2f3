// SPDX-License-Identifier: MIT OR Apache-2.0

//! Measurements: samples, which stream past a view, and call arcs, which are kept.

use crate::{EventId, LocationId, Profile, StackEnd, StackId, ThreadId};

/// One sample, or several alike. Samples of different CPUs need not come in the order of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample<'a> {
    /// In nanoseconds, on the clock of [`About::start`](crate::About::start).
    pub time: u64,
    /// Where it was taken, if known.
    pub cpu: Option<u32>,
    /// What caused it.
    pub event: EventId,
    /// Who was running.
    pub thread: ThreadId,
    /// What was running: kernel frames on top of user frames.
    pub stack: StackId,
    /// Whether the stack is whole.
    pub end: StackEnd,
    /// How many samples this stands for.
    pub count: u64,
    /// What they stand for together, in the event's unit.
    pub cost: u64,
    /// What else the hardware said.
    pub record: Option<ArchRecord<'a>>,
}

/// Words that only their architecture's decoder understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArchRecord<'a> {
    /// One of [`oxprof_abi::arch_record`].
    pub kind: u8,
    /// As that type says.
    pub words: &'a [u64],
}

/// What sets a sample apart from the one before, when one thread keeps running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    /// As in [`Sample`].
    pub time: u64,
    /// Likewise.
    pub stack: StackId,
    /// Likewise.
    pub end: StackEnd,
}

impl Sample<'_> {
    /// The sample that differs from this one by `repeat`, and has no record.
    #[inline]
    pub fn with(&self, &Repeat { time, stack, end }: &Repeat) -> Sample<'static> {
        Sample {
            time,
            stack,
            end,
            record: None,
            ..*self
        }
    }
}

/// Where a reader sends samples.
pub trait Sink {
    /// Takes one sample. An error ends the reading.
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()>;

    /// Takes `model` [with](Sample::with) each of `repeats`. Some sinks do that faster all at once.
    fn repeats(
        &mut self,
        profile: &Profile,
        model: &Sample<'_>,
        repeats: &[Repeat],
    ) -> anyhow::Result<()> {
        let mut samples = repeats.iter().map(|repeat| model.with(repeat));
        samples.try_for_each(|sample| self.sample(profile, &sample))
    }
}

impl<F: FnMut(&Profile, &Sample<'_>) -> anyhow::Result<()>> Sink for F {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()> {
        self(profile, sample)
    }
}

/// All calls that one thread made from one function to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallArc {
    /// What the costs count.
    pub event: EventId,
    /// Who made the calls.
    pub thread: ThreadId,
    /// The entry of the calling function; `None` for the thread's outermost calls.
    pub caller: Option<LocationId>,
    /// The entry of the called function.
    pub callee: LocationId,
    /// How many calls.
    pub calls: u64,
    /// Their cost in the callee itself.
    pub self_cost: u64,
    /// Their whole cost. A call made while the callee was already on the stack adds nothing, so
    /// the sum over a function's callers is that function's total.
    pub total_cost: u64,
}
