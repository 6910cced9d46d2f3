// SPDX-License-Identifier: MIT OR Apache-2.0

//! A profile that has been read, named and filtered, and its view for each event.

use crate::code::{Code, Detail, Lookup, Site};
use crate::filter::Absent;
use crate::tally::{Context, Entry, IbsSums, Moment};
use crate::{Tally, Weight, text};
use anyhow::{Error, Result, anyhow, bail};
use oxprof_profile::{CallArc, Event, EventId, Id, Origin, Profile, StackId, Unit};

/// What the filter left of one event.
#[derive(Debug)]
struct Selection {
    event: EventId,
    entries: Vec<Entry>,
    arcs: Vec<CallArc>,
    whole: Weight,
    base: Weight,
    offered: Weight,
}

/// Everything that views are made from.
#[derive(Debug)]
pub struct Data<'a> {
    /// The profile as it was read.
    pub profile: &'a Profile,
    /// Its names.
    pub code: Code,
    contexts: Vec<Context>,
    ibs: IbsSums,
    timeline: Vec<Moment>,
    selections: Vec<Selection>,
    /// Says which of the filter's values stand for nothing. One side of a comparison may lack some.
    pub(crate) absent: Vec<Absent>,
}

impl<'a> Data<'a> {
    /// Names the code of `profile` and finishes filtering `tally`. The result may be empty.
    pub fn new(
        profile: &'a Profile,
        mut tally: Tally,
        detail: Detail,
        lookup: Lookup<'_>,
    ) -> Result<Self> {
        let least = match tally.filter.line[..] {
            [] => Detail::Functions,
            _ => Detail::Lines,
        };
        let code = Code::new(profile, detail.max(least), lookup);
        let chosen = tally.filter.resolve(profile, &code)?;
        let mut selections: Vec<Selection> = (profile.events.iter())
            .map(|(event, _)| Selection {
                event,
                entries: Vec::new(),
                arcs: Vec::new(),
                whole: Weight::default(),
                base: Weight::default(),
                offered: tally.offered(event),
            })
            .collect();
        let entries = tally.take_entries();
        let context = |entry: &Entry| tally.contexts[entry.context as usize];
        let passes = |entry: &Entry| chosen.sample(profile, context(entry).thread, entry.stack);
        for entry in entries.filter(passes) {
            let selection = &mut selections[context(&entry).event.index()];
            selection.whole += entry.weight;
            selection.base += entry.weight;
            selection.entries.push(entry);
        }
        for arc in &profile.arcs {
            let selection = &mut selections[arc.event.index()];
            selection.offered += own_weight(arc);
            if chosen.thread(arc.thread) {
                selection.base += own_weight(arc);
            }
            if chosen.place(arc.thread, arc.callee) {
                selection.whole += own_weight(arc);
                selection.arcs.push(*arc);
            }
        }
        selections.retain(|it| chosen.event(it.event) && !it.offered.is_zero());
        for selection in &mut selections {
            // Neighbours then share their callers, so walking them stays in the cache.
            let entries = &mut selection.entries;
            entries.sort_unstable_by_key(|entry| (entry.stack, entry.context));
        }
        let mut timeline = tally.timeline.unwrap_or_default();
        timeline.retain(|moment| passes(&moment.entry));
        Ok(Self {
            profile,
            code,
            contexts: tally.contexts,
            ibs: tally.ibs,
            timeline,
            selections,
            absent: chosen.absent,
        })
    }

    /// A view of each event that has samples left.
    pub fn views(&self) -> impl Iterator<Item = View<'_>> {
        self.all_views().filter(|view| !view.whole.is_zero())
    }

    /// A view of each event that had samples, even if the filter left none.
    pub(crate) fn all_views(&self) -> impl Iterator<Item = View<'_>> {
        self.selections.iter().map(|selection| View {
            profile: self.profile,
            code: &self.code,
            event: &self.profile.events[selection.event],
            whole: selection.whole,
            base: selection.base,
            offered: selection.offered,
            event_id: selection.event,
            entries: &selection.entries,
            arcs: &selection.arcs,
            contexts: &self.contexts,
            ibs: &self.ibs,
            timeline: &self.timeline,
        })
    }

    /// The first of [`Self::views`]. Fails if there is none, or if the filter names what is not there.
    pub fn first_view(&self) -> Result<View<'_>> {
        if let Some(absent) = self.absent.first() {
            bail!("{}", absent.message);
        }
        self.views().next().ok_or_else(|| self.why_empty())
    }

    pub(crate) fn why_empty(&self) -> Error {
        let offered: Weight = self.selections.iter().map(|it| it.offered).sum();
        match (offered.count, self.profile.counts.lost()) {
            (0, _) if self.profile.counts.cut => {
                anyhow!("the input ends before its first sample; record again")
            }
            (0, 0) => anyhow!("the profile has no samples; record for longer, or raise -F"),
            (0, lost) => anyhow!(
                "the profile has no samples, and {} were lost; `oxprof info` gives the causes",
                text::number(lost)
            ),
            (count, _) => anyhow!(
                "none of the {} samples passes the filters; --time counts from the start of the \
                 run, and --through FUNCTION takes in what a function calls",
                text::number(count)
            ),
        }
    }
}

/// An arc's calls, and their cost in the callee itself.
pub(crate) fn own_weight(arc: &CallArc) -> Weight {
    Weight {
        cost: arc.self_cost,
        count: arc.calls,
    }
}

/// An arc's calls, and their whole cost.
pub(crate) fn total_weight(arc: &CallArc) -> Weight {
    Weight {
        cost: arc.total_cost,
        count: arc.calls,
    }
}

/// The samples, or the call arcs, of one event.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// The profile.
    pub profile: &'a Profile,
    /// Its names.
    pub code: &'a Code,
    /// The event.
    pub event: &'a Event,
    /// All that passed the filter.
    pub whole: Weight,
    /// What shares are shares of. It is `whole`, except that an arc's total holds its callees
    /// whether or not they passed, so for arcs it is all that their threads did.
    pub(crate) base: Weight,
    /// All that there was before the filter.
    pub offered: Weight,
    pub(crate) entries: &'a [Entry],
    pub(crate) arcs: &'a [CallArc],
    pub(crate) contexts: &'a [Context],
    pub(crate) ibs: &'a IbsSums,
    event_id: EventId,
    timeline: &'a [Moment],
}

impl<'a> View<'a> {
    pub(crate) fn context(&self, entry: &Entry) -> Context {
        self.contexts[entry.context as usize]
    }

    /// The frames of `stack`, innermost first.
    pub(crate) fn frames(&self, stack: StackId) -> impl Iterator<Item = Site> + use<'a> {
        let (profile, code) = (self.profile, self.code);
        let locations = profile.stacks.frames(stack);
        locations.flat_map(move |location| code.sites(location).iter().rev().copied())
    }

    /// For each location that is on a stack, the samples taken there and those in what it calls.
    /// Under recursion a sample counts only at the innermost frame of each function.
    pub fn by_location(&self) -> Vec<Option<(Weight, Weight)>> {
        let mut sums = vec![None::<(Weight, Weight)>; self.profile.locations.len()];
        let mut latest = vec![usize::MAX; self.code.routines.len()];
        for (index, entry) in self.entries.iter().enumerate() {
            for (depth, location) in self.profile.stacks.frames(entry.stack).enumerate() {
                let (own, calls) = sums[location.index()].get_or_insert_default();
                let function = self.code.holder(location) as usize;
                if std::mem::replace(&mut latest[function], index) != index {
                    *(if depth == 0 { own } else { calls }) += entry.weight;
                }
            }
        }
        sums
    }

    /// Each sample, if the tally kept times.
    pub(crate) fn moments(&self) -> impl Iterator<Item = &'a Moment> + '_ {
        let all = self.timeline.iter();
        all.filter(|moment| self.context(&moment.entry).event == self.event_id)
    }

    pub(crate) fn has_arcs(&self) -> bool {
        !self.profile.arcs.is_empty()
    }

    /// Whether any sample has a caller, so that total cost can differ from own cost.
    pub(crate) fn has_callers(&self) -> bool {
        let mut entries = self.entries.iter();
        self.has_arcs() || entries.any(|entry| self.frames(entry.stack).nth(1).is_some())
    }

    /// Whether the counts are exact, and not samples.
    pub fn is_exact(&self) -> bool {
        self.has_arcs() || self.profile.about.origin == Origin::Trace
    }

    /// Refuses call arcs on behalf of `what`.
    pub(crate) fn need_stacks(&self, what: &str) -> Result<()> {
        if self.has_arcs() {
            bail!(
                "{what} needs whole stacks, which call arcs do not have; use `report --callers \
                 FUNCTION`, or export as dot or callgrind"
            );
        }
        Ok(())
    }

    /// What a [`Weight::count`] counts.
    pub fn counted(&self) -> &'static str {
        match self.profile.about.origin {
            _ if self.has_arcs() => "calls",
            Origin::Trace => "executions",
            _ => "samples",
        }
    }

    /// A cost, for people.
    pub fn cost(&self, cost: u64) -> String {
        match self.event.unit {
            Unit::Nanoseconds => text::duration(cost),
            Unit::Count => text::magnitude(cost),
        }
    }

    /// The heading of a column of costs.
    pub(crate) fn cost_heading(&self) -> &'static str {
        match self.event.unit {
            Unit::Nanoseconds => "Time",
            Unit::Count => "Events",
        }
    }

    /// The share that `weight` is of the profile, in per cent.
    pub(crate) fn share(&self, weight: Weight) -> f64 {
        weight.percent_of(self.base)
    }
}
