// SPDX-License-Identifier: MIT OR Apache-2.0

//! The samples or call arcs of one event, from which all output is made.
//!
//! Call arcs differ from samples in a few ways: they are exact, they count calls, and they have no
//! stacks. The methods of [`View`] state each consequence once, so that other modules ask about the
//! consequence and not about the kind of profile.

use crate::code::Code;
use crate::tally::{Context, Entry};
use crate::walk::Layout;
use crate::{Grouping, Key, Tally, Weight, text};
use anyhow::{Result, ensure};
use oxprof_profile::{CallArc, Event, EventId, Origin, Profile, ThreadState, Unit};

/// What the [`Weight::count`] of a profile counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counted {
    /// Samples, which are only a statistical picture of the run.
    Samples,
    /// How often each instruction ran, according to an instruction trace.
    Executions,
    /// Calls, according to the call arcs of an instrumented program.
    Calls,
}

impl Counted {
    pub fn of(profile: &Profile) -> Self {
        match profile.about.origin {
            _ if !profile.arcs.is_empty() => Self::Calls,
            Origin::Trace => Self::Executions,
            _ => Self::Samples,
        }
    }

    /// Returns the plural noun that follows a count in text and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Samples => "samples",
            Self::Executions => "executions",
            Self::Calls => "calls",
        }
    }
}

/// The samples, or the call arcs, of one event that passed the filter.
///
/// A view borrows from an [`Analysis`](crate::Analysis) and is cheap to copy. The costs of
/// different events have different units and are never added together, so every table, tree and
/// export is made from a single view.
///
/// A profile has either samples or arcs, so one of `entries` and `arcs` is always empty. Code that
/// sums both simply loops over both.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// The profile as it was read.
    pub profile: &'a Profile,
    /// The event that this view shows.
    pub event: &'a Event,
    pub(crate) event_id: EventId,
    pub(crate) code: &'a Code,
    pub(crate) layout: &'a Layout,
    /// Holds the contexts, the IBS sums and the timeline, which all events share.
    pub(crate) tally: &'a Tally,
    pub(crate) counted: Counted,
    /// The sum of everything that passed the filter.
    pub(crate) whole: Weight,
    /// The weight that is shown as 100%. For samples it equals `whole`. An arc's total includes its
    /// callees even if the filter rejects them, so for arcs it is the sum over the chosen threads,
    /// which keeps every share at or below 100%.
    pub(crate) base: Weight,
    /// The sum of everything before the filter.
    pub(crate) unfiltered: Weight,
    /// The samples, summed by stack and context, in the order of their leaves in `layout`.
    pub(crate) entries: &'a [Entry],
    pub(crate) arcs: &'a [CallArc],
}

impl<'a> View<'a> {
    pub(crate) fn context(&self, entry: &Entry) -> Context {
        self.tally.contexts[entry.context as usize]
    }

    /// Returns whether the counts are exact, and so free of sampling noise.
    pub(crate) fn is_exact(&self) -> bool {
        self.counted != Counted::Samples
    }

    /// Returns whether the view consists of call arcs, so that each count is a number of calls.
    pub(crate) fn counts_calls(&self) -> bool {
        self.counted == Counted::Calls
    }

    /// Returns whether any caller is known, so that a total cost can differ from an own cost.
    pub(crate) fn has_callers(&self) -> bool {
        let mut entries = self.entries.iter();
        self.counts_calls() || entries.any(|entry| self.layout.leaf(entry).has_caller())
    }

    /// Returns whether the total cost of each group of `grouping` can be worked out.
    ///
    /// Arcs give totals only for functions and lines. They do not tell whether one call into a file
    /// was made during another, so the sum for a file would count some costs twice.
    pub(crate) fn knows_totals(&self, grouping: Grouping) -> bool {
        !self.counts_calls() || grouping.what >= Some(Key::Function)
    }

    /// Returns whether costs are CPU time. The time of an arc also runs while its thread waits.
    pub(crate) fn is_cpu_time(&self) -> bool {
        self.event.unit == Unit::Nanoseconds && !self.counts_calls() && !self.measures_waiting()
    }

    /// Returns whether the event samples threads that wait, as the wall clock and the event of
    /// `perf record --off-cpu` do.
    pub fn measures_waiting(&self) -> bool {
        self.event.is_wall() || self.event.name == "offcpu-time"
    }

    /// Returns the entries whose threads were in `state`.
    pub(crate) fn entries_in(&self, state: ThreadState) -> Vec<Entry> {
        let entries = self.entries.iter().copied();
        entries
            .filter(|it| self.context(it).state == state)
            .collect()
    }

    /// Returns the share, in per cent, below which rows are hidden as noise: `usual`, or 0 for call
    /// arcs. Even the cheapest arc is exact, and its number of calls may be of interest.
    pub(crate) fn noise_floor(&self, usual: f64) -> f64 {
        if self.counts_calls() { 0.0 } else { usual }
    }

    /// Fails if the view has arcs instead of stacks. `what` names the output that needs stacks.
    pub(crate) fn need_stacks(&self, what: &str) -> Result<()> {
        ensure!(
            !self.counts_calls(),
            "{what} needs whole stacks, which call arcs do not have; use `report --callers \
             FUNCTION`, or export as dot or callgrind"
        );
        Ok(())
    }

    /// Formats a cost in the event's unit, as in `1.23 ms` or `4.50 M`.
    pub(crate) fn cost(&self, cost: u64) -> String {
        match self.event.unit {
            Unit::Nanoseconds => text::duration(cost),
            Unit::Count => text::magnitude(cost),
        }
    }

    /// Returns `weight` as a percentage of [`Self::base`].
    pub(crate) fn share(&self, weight: Weight) -> f64 {
        weight.percent_of(self.base)
    }
}
