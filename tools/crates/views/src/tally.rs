// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sums samples as they stream past, so that memory follows distinct stacks and not samples.

use crate::{Filter, Weight};
use oxprof_profile::{EventId, Id, Profile, Sample, Sink, StackEnd, StackId, ThreadId};
use rustc_hash::FxHashMap;

/// All that tells samples apart, other than their stacks and times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context {
    pub event: EventId,
    pub thread: ThreadId,
    pub cpu: Option<u32>,
    pub end: StackEnd,
}

/// The samples that have one stack and context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// Indexes [`Tally::contexts`].
    pub context: u32,
    pub stack: StackId,
    pub weight: Weight,
}

/// A sample with its time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub time: u64,
    pub entry: Entry,
}

/// The samples of a stretch of time.
#[derive(Debug)]
pub(crate) struct Period {
    entries: Vec<Entry>,
    offered: Vec<Weight>,
}

/// What the IBS registers of an [`Entry`]'s samples say, by its context and stack.
pub(crate) type IbsSums = FxHashMap<(u32, StackId), oxprof_ibs::Sums>;

/// The [`Sink`] of every view.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(crate) filter: Filter,
    pub(crate) contexts: Vec<Context>,
    context_index: FxHashMap<Context, u32>,
    sums: FxHashMap<(u32, StackId), Weight>,
    pub(crate) ibs: IbsSums,
    /// For each event, before any filter.
    offered: Vec<Weight>,
    pub(crate) timeline: Option<Vec<Moment>>,
    keep_cpus: bool,
    /// The time of the first sample, for an input that does not say when it began.
    first: Option<u64>,
}

impl Tally {
    /// An empty tally of the samples that pass `filter`.
    pub fn new(filter: &Filter) -> Self {
        Self {
            filter: filter.clone(),
            ..Self::default()
        }
    }

    /// Whether to keep the samples of each CPU apart, which takes more memory.
    pub fn by_cpu(self, keep_cpus: bool) -> Self {
        Self { keep_cpus, ..self }
    }

    /// Whether to keep each sample's time, so that memory grows with samples.
    pub fn with_times(self, keep: bool) -> Self {
        let timeline = keep.then(Vec::new);
        Self { timeline, ..self }
    }

    /// Takes the samples so far out of the tally.
    pub(crate) fn cut(&mut self) -> Period {
        Period {
            entries: self.take_entries().collect(),
            offered: std::mem::take(&mut self.offered),
        }
    }

    /// A tally of just `periods`, which were cut from this one.
    pub(crate) fn of<'a>(&self, periods: impl Iterator<Item = &'a Period>) -> Self {
        let mut tally = Self {
            contexts: self.contexts.clone(),
            ..Self::default()
        };
        for period in periods {
            for entry in &period.entries {
                *tally.sums.entry((entry.context, entry.stack)).or_default() += entry.weight;
            }
            for (event, &weight) in period.offered.iter().enumerate() {
                tally.offer(event, weight);
            }
        }
        tally
    }

    #[inline]
    fn offer(&mut self, event: usize, weight: Weight) {
        if self.offered.len() <= event {
            self.offered.resize(event + 1, Weight::default());
        }
        self.offered[event] += weight;
    }

    pub(crate) fn offered(&self, event: EventId) -> Weight {
        self.offered.get(event.index()).copied().unwrap_or_default()
    }

    pub(crate) fn take_entries(&mut self) -> impl Iterator<Item = Entry> + use<> {
        let sums = std::mem::take(&mut self.sums).into_iter();
        sums.map(|((context, stack), weight)| Entry {
            context,
            stack,
            weight,
        })
    }
}

impl Sink for Tally {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()> {
        let weight = Weight {
            cost: sample.cost,
            count: sample.count,
        };
        self.offer(sample.event.index(), weight);
        let start = match profile.about.start {
            0 => *self.first.get_or_insert(sample.time),
            start => start,
        };
        if !self.filter.admits(sample, start) {
            return Ok(());
        }
        let context = Context {
            event: sample.event,
            thread: sample.thread,
            cpu: sample.cpu.filter(|_| self.keep_cpus),
            end: sample.end,
        };
        let context = *self.context_index.entry(context).or_insert_with(|| {
            self.contexts.push(context);
            self.contexts.len() as u32 - 1
        });
        *self.sums.entry((context, sample.stack)).or_default() += weight;
        let record = sample.record;
        if let Some(record) = record.and_then(|it| oxprof_ibs::Record::new(it.kind, it.words)) {
            let sums = self.ibs.entry((context, sample.stack)).or_default();
            sums.add(&record);
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.push(Moment {
                time: sample.time.saturating_sub(start),
                entry: Entry {
                    context,
                    stack: sample.stack,
                    weight,
                },
            });
        }
        Ok(())
    }
}
