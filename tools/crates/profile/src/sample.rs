// SPDX-License-Identifier: MIT OR Apache-2.0

//! The two kinds of measurement. Samples are passed to a [`Sink`] and are not kept in the profile.
//! Call arcs are already totals, and are kept.

use crate::{EventId, LocationId, Profile, StackEnd, StackId, ThreadId, ThreadState};

/// One sample, or several identical ones that were merged.
///
/// A sample says which thread was running which stack, and what cost to charge to that stack. Its
/// IDs refer to the [`Profile`] that is passed along with it. Samples need not arrive in the order
/// of their times, least of all those of different CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample<'a> {
    /// When the sample was taken, in nanoseconds on the clock of
    /// [`About::start`](crate::About::start). A sample of the [wall clock](crate::Event::is_wall) covers
    /// the `cost` nanoseconds from then on.
    pub time: u64,
    /// The CPU on which the sample was taken, if known.
    pub cpu: Option<u32>,
    /// The event that caused the sample.
    pub event: EventId,
    /// The thread that was running.
    pub thread: ThreadId,
    /// What the thread was doing. Only events that measure waiting find it in any state but running.
    pub state: ThreadState,
    /// The stack that was running. Any kernel frames are the innermost, and the user frames are
    /// their callers.
    pub stack: StackId,
    /// Whether the stack is whole, and if not, why the walk ended.
    pub end: StackEnd,
    /// How many samples this stands for.
    pub count: u64,
    /// The cost of all `count` samples together, in the event's unit.
    pub cost: u64,
    /// Further data from the source, such as the registers of AMD IBS.
    pub record: Option<ArchRecord<'a>>,
}

/// Data that a source attaches to a sample. Generic code stores the words unchanged, and only the code
/// for that source interprets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArchRecord<'a> {
    /// The type of the record: one of [`oxprof_abi::arch_record`].
    pub kind: u8,
    /// The data, whose layout depends on `kind`.
    pub words: &'a [u64],
}

/// The fields that change from sample to sample while one thread keeps running on a CPU.
///
/// A reader can pass a series of such samples to [`Sink::repeats`] as one [`Sample`] and a slice of
/// repeats, so that the sink handles the common fields only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    /// The sample's [`Sample::time`].
    pub time: u64,
    /// The sample's [`Sample::stack`].
    pub stack: StackId,
    /// The sample's [`Sample::end`].
    pub end: StackEnd,
}

impl Sample<'_> {
    /// Returns a copy of this sample with the fields of a [`Repeat`], and without an
    /// [`ArchRecord`].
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

/// The receiver of the samples that a reader finds.
///
/// A view implements this trait to add up the costs that it needs, and the writer of recordings
/// implements it to store the samples. A closure with the arguments of [`Self::sample`] is a sink
/// too.
pub trait Sink {
    /// Takes one sample, whose IDs refer to `profile`. An error makes the reader stop.
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()>;

    /// Takes one sample for each of `repeats`, namely `model` [with](Sample::with) that repeat's
    /// fields. A sink overrides this method if it can handle the series faster as a whole.
    fn repeats(
        &mut self,
        profile: &Profile,
        model: &Sample<'_>,
        repeats: &[Repeat],
    ) -> anyhow::Result<()> {
        let mut samples = repeats.iter().map(|repeat| model.with(repeat));
        samples.try_for_each(|sample| self.sample(profile, &sample))
    }

    /// About how many bytes the sink keeps of the samples so far. A reader of compressed input
    /// counts them against its [`Allowance`](crate::Allowance).
    fn bytes_kept(&self) -> usize {
        0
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
    /// The event in whose unit the costs are counted.
    pub event: EventId,
    /// The thread that made the calls.
    pub thread: ThreadId,
    /// The entry point of the calling function, or `None` for the thread's outermost calls.
    pub caller: Option<LocationId>,
    /// The entry point of the called function.
    pub callee: LocationId,
    /// The number of calls.
    pub calls: u64,
    /// The cost of the calls in the callee's own code.
    pub self_cost: u64,
    /// The cost of the calls, including all that the callee called. A recursive call, made while
    /// the callee was already on the stack, adds nothing. The sum over a function's callers is
    /// therefore that function's total cost.
    pub total_cost: u64,
}
