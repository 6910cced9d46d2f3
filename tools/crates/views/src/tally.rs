// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sums samples while they are read, so that memory grows with the number of distinct stacks and
//! not with the number of samples.

use crate::activity::Activity;
use crate::time::{Slicing, Span};
use crate::waits::is_asleep;
use crate::wakers::Wakers;
use crate::{Filter, IndexSet, Weight};
use oxprof_profile::{ArchRecord, Event, EventId, Holder, Id, Profile, Sample, Sink};
use oxprof_profile::{StackEnd, StackId, Sweep, ThreadId, ThreadState};
use rustc_hash::FxHashMap;

/// The properties by which a [`Tally`] keeps samples apart, other than their stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context {
    pub event: EventId,
    pub thread: ThreadId,
    /// `None` if the CPU is unknown, or if the tally does not keep CPUs apart.
    pub cpu: Option<u32>,
    pub end: StackEnd,
    pub state: ThreadState,
    /// A millisecond in the sample's slice of time, or 0 if the tally does not keep slices apart.
    pub slice: u32,
}

/// The most sums that a tally keeps in its hash table. A larger table would not fit in the
/// processor's cache, and sorting is then quicker.
const MAX_RECENT: usize = 28_000;

/// The sum of some samples that have the same stack and the same [`Context`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum {
    /// An index into [`Tally::contexts`].
    pub context: u32,
    pub stack: StackId,
    pub weight: Weight,
}

/// The sum of all the samples that have the same stack and the same [`Context`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// An index into [`Tally::contexts`].
    pub context: u32,
    pub stack: StackId,
    /// The index of the stack's innermost frame in the [`Layout`](crate::walk::Layout).
    pub leaf: u32,
    pub weight: Weight,
}

/// A single sample with its time, for exports that show a timeline.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timed {
    /// In nanoseconds since the start of the run.
    pub time: u64,
    pub sum: Sum,
}

/// The [`Sink`] that collects samples for every view.
///
/// A tally keeps one sum for each distinct combination of event, thread and stack. It drops the
/// samples that fail the filter's tests of CPU, state and time at once. The filter's other tests need
/// names, so [`Analysis::new`](crate::Analysis::new) applies those when the input has ended.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(crate) filter: Filter,
    pub(crate) contexts: IndexSet<Context>,
    /// The weight of the latest samples, by the index of their context and by their stack.
    recent: FxHashMap<(u32, StackId), Weight>,
    /// The sums of the earlier samples. The first `merged` have distinct keys, and the others may
    /// repeat those or each other.
    earlier: Vec<Sum>,
    merged: usize,
    /// The sums of the samples' AMD IBS registers, under the same keys as `recent`.
    pub(crate) ibs: FxHashMap<(u32, StackId), oxprof_ibs::Sums>,
    /// The weight of all samples before any filter, indexed by event.
    pub(crate) unfiltered: Vec<Weight>,
    /// Every sample, if `keep_times` is set.
    pub(crate) timeline: Vec<Timed>,
    /// Whether to keep each sample with its time. Memory then grows with the number of samples.
    pub(crate) keep_times: bool,
    /// Whether to keep the samples of different CPUs apart, which takes more memory.
    pub(crate) keep_cpus: bool,
    /// How an export arranges the stacks.
    pub(crate) shape: crate::export::Shape,
    /// The slices of time that are kept apart, if any are.
    pub(crate) slicing: Option<Slicing>,
    /// What ran and waited in each slice of the run, if that is wanted.
    pub(crate) activity: Option<Activity>,
    /// The longest sleep of each thread, if the filter leaves idle threads out.
    pub(crate) longest: FxHashMap<ThreadId, u64>,
    /// The waits and wake-ups, if the filter asks for wakers. Memory then grows with their number.
    pub(crate) wakers: Wakers,
    /// The time of the first sample. It stands for the start of a run that does not state its own.
    first_time: Option<u64>,
}

impl Tally {
    /// Makes an empty tally for the samples that pass `filter`.
    pub fn new(mut filter: Filter) -> Self {
        filter.merge_times();
        Self {
            filter,
            ..Self::default()
        }
    }

    /// Also keeps what it takes to show the activity of the whole run over time.
    pub fn keep_activity(&mut self) {
        self.activity = self.filter.passes_all_work().then(Activity::new);
    }

    /// Adds the sums of `other`, which must be a tally of the same profile. Its timeline and its
    /// IBS sums are left out.
    pub fn merge(&mut self, other: &Self) {
        for sum in other.earlier.iter().copied().chain(other.recent_sums()) {
            self.add(other.contexts[sum.context as usize], sum.stack, sum.weight);
        }
        for (event, &weight) in other.unfiltered.iter().enumerate() {
            self.add_unfiltered(event, weight);
        }
    }

    /// Adds `weight` to the sum for `context` and `stack`, and returns the index of the context.
    #[inline]
    fn add(&mut self, context: Context, stack: StackId, weight: Weight) -> u32 {
        let context = self.contexts.insert_full(context).0 as u32;
        *self.recent.entry((context, stack)).or_default() += weight;
        if self.recent.len() == MAX_RECENT {
            self.spill();
        }
        context
    }

    fn recent_sums(&self) -> impl Iterator<Item = Sum> {
        self.recent.iter().map(|(&(context, stack), &weight)| Sum {
            context,
            stack,
            weight,
        })
    }

    /// Empties `recent` into `earlier`, and merges that whenever its length has tripled.
    #[cold]
    fn spill(&mut self) {
        let mut sums = std::mem::take(&mut self.earlier);
        sums.extend(self.recent_sums());
        self.recent.clear();
        if sums.len() > 3 * self.merged {
            merge_equal(
                &mut sums,
                |it| (it.stack.0, it.context),
                |it| &mut it.weight,
            );
            self.merged = sums.len();
        }
        self.earlier = sums;
    }

    #[inline]
    fn add_unfiltered(&mut self, event: usize, weight: Weight) {
        if self.unfiltered.len() <= event {
            self.unfiltered.resize(event + 1, Weight::default());
        }
        self.unfiltered[event] += weight;
    }

    /// Moves the sums out of the tally, in no particular order. Several may have the same stack and
    /// context.
    pub(crate) fn take_sums(&mut self) -> Vec<Sum> {
        let mut sums = std::mem::take(&mut self.earlier);
        sums.extend(self.recent_sums());
        (self.recent, self.merged) = Default::default();
        sums
    }
}

/// Sorts `items` by `key`, and replaces those with equal keys by one that has the sum of their
/// weights.
pub(crate) fn merge_equal<T>(
    items: &mut Vec<T>,
    key: impl Fn(&T) -> (u32, u32),
    weight: impl Fn(&mut T) -> &mut Weight,
) {
    let word = |(high, low)| (u64::from(high) << 32) | u64::from(low);
    items.sort_unstable_by_key(|item| word(key(item)));
    items.dedup_by(|next, first| {
        let is_equal = key(next) == key(first);
        if is_equal {
            *weight(first) += *weight(next);
        }
        is_equal
    });
}

/// Only a tally of sums can go through a sweep. Its timeline and its IBS sums are dropped.
impl Holder for Tally {
    fn mark(&self, sweep: &mut Sweep) {
        (self.contexts.iter()).for_each(|context| sweep.threads.keep(context.thread));
        let sums = self.earlier.iter().copied().chain(self.recent_sums());
        sums.for_each(|sum| sweep.stacks.keep(sum.stack));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        let renumber = |mut context: Context| {
            sweep.threads.update(&mut context.thread);
            context
        };
        self.contexts = self.contexts.drain(..).map(renumber).collect();
        self.earlier = self.take_sums();
        (self.earlier).retain_mut(|sum| sweep.stacks.update(&mut sum.stack));
        (self.ibs, self.timeline) = Default::default();
    }
}

impl Sink for Tally {
    fn bytes_kept(&self) -> usize {
        // A sum is later copied into an entry, and that into the list of one task.
        self.earlier.len() * (size_of::<Sum>() + 2 * size_of::<Entry>())
            + self.contexts.len() * 2 * size_of::<Context>()
            + self.ibs.len() * size_of::<oxprof_ibs::Sums>()
            + size_of_val(&self.timeline[..])
            + self.activity.as_ref().map_or(0, Activity::bytes)
            + self.wakers.bytes()
    }

    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()> {
        let (cost, count) = (sample.cost, sample.count);
        let is_wakeup = |it: &ArchRecord<'_>| it.kind == oxprof_abi::arch_record::WAKEUP;
        // Wake-ups explain waits, and make a view of their own only if that is asked for.
        if let Some(record) = sample.record.filter(is_wakeup) {
            if !self.filter.wakers.is_empty() {
                self.wakers.add_wakeup(sample, record);
            }
            if self.filter.event.as_deref() != Some(Event::WAKEUP) {
                return Ok(());
            }
        }
        let weight = Weight { cost, count };
        self.add_unfiltered(sample.event.index(), weight);
        if !self.filter.admits(sample.cpu, sample.state) {
            return Ok(());
        }
        let start = sample.time.saturating_sub(match profile.about.start {
            0 => *self.first_time.get_or_insert(sample.time),
            start => start,
        });
        let is_long = count > 1 && profile.events[sample.event].is_wall();
        let span = Span {
            start,
            length: if is_long { cost } else { 0 },
            weight,
        };
        if self.filter.times.is_empty() {
            self.add_span(profile, sample, span);
        }
        for index in 0..self.filter.times.len() {
            let part = span.clip(&self.filter.times[index]);
            part.into_iter()
                .for_each(|it| self.add_span(profile, sample, it));
        }
        Ok(())
    }
}

impl Tally {
    /// Adds `span`, which is all of `sample` or the part that has passed the filter.
    #[inline]
    fn add_span(&mut self, profile: &Profile, sample: &Sample<'_>, span: Span) {
        if let Some(activity) = &mut self.activity {
            activity.add(profile, sample, span);
        }
        if self.filter.working && is_asleep(sample.state) {
            let longest = self.longest.entry(sample.thread).or_default();
            *longest = span.weight.cost.max(*longest);
        }
        let Some(slicing) = &mut self.slicing else {
            return self.add_part(profile, sample, 0, span);
        };
        slicing.cover(span.last());
        for (slice, part) in slicing.split(span) {
            self.add_part(profile, sample, slice, part);
        }
    }

    /// Adds `span`, which is the part of `sample` that lies in `slice`.
    #[inline]
    fn add_part(&mut self, profile: &Profile, sample: &Sample<'_>, slice: u32, span: Span) {
        let (stack, weight) = (sample.stack, span.weight);
        let context = Context {
            event: sample.event,
            thread: sample.thread,
            cpu: sample.cpu.filter(|_| self.keep_cpus),
            end: sample.end,
            state: sample.state,
            slice,
        };
        let context = self.add(context, stack, weight);
        let record = sample.record;
        if let Some(record) = record.and_then(|it| oxprof_ibs::Record::new(it.kind, it.words)) {
            self.ibs.entry((context, stack)).or_default().add(&record);
        }
        let sum = Sum {
            context,
            stack,
            weight,
        };
        if self.keep_times {
            let time = span.start;
            self.timeline.push(Timed { time, sum });
        }
        let is_blocked = !matches!(sample.state, ThreadState::Running | ThreadState::Runnable);
        if is_blocked && !self.filter.wakers.is_empty() {
            self.wakers.add_wait(profile, sample, sum);
        }
    }
}
