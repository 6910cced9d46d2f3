// SPDX-License-Identifier: MIT OR Apache-2.0

//! A profile that has been read, named and filtered.

use crate::code::{Code, Detail, SourceLookup};
use crate::filter::Unmatched;
use crate::tally::{Context, Entry, Sum, merge_equal};
use crate::view::Counted;
use crate::waits::Idlers;
use crate::walk::Layout;
use crate::{Tally, View, Weight, text, waiting_note};
use anyhow::{Error, Result, anyhow, bail, ensure};
use oxprof_profile::{CallArc, EventId, Id, Profile};

/// The part of one event that passed the filter. [`View`] explains the fields.
#[derive(Clone, Debug, Default)]
struct Selection {
    entries: Vec<Entry>,
    arcs: Vec<CallArc>,
    whole: Weight,
    base: Weight,
    unfiltered: Weight,
}

/// A profile whose code has been named and whose samples have been filtered.
///
/// An analysis is made once the input has ended, because a reader may learn the names of functions
/// and processes only then. It owns everything that the [`View`] of each event borrows.
#[derive(Debug)]
pub struct Analysis<'a> {
    /// The profile as it was read.
    pub profile: &'a Profile,
    code: Code,
    layout: Layout,
    /// The tally, whose sums have been moved into `selections`.
    tally: Tally,
    /// The chosen events that had any samples or arcs before the filter.
    selections: Vec<(EventId, Selection)>,
    /// The threads that have been left out for doing nothing.
    pub(crate) idlers: Idlers,
    /// The filter's values that match nothing. They are not an error yet, because a comparison
    /// accepts a value that only one of its two profiles has.
    pub(crate) unmatched: Vec<Unmatched>,
}

impl<'a> Analysis<'a> {
    /// Names the code of `profile`, and applies the tests of the tally's filter that need names.
    ///
    /// It is not an error if no sample is left: [`Self::first_view`] checks for that.
    pub fn new(
        profile: &'a Profile,
        mut tally: Tally,
        mut detail: Detail,
        lookup: SourceLookup<'_>,
    ) -> Result<Self> {
        if !tally.filter.lines.is_empty() {
            detail = detail.max(Detail::Lines);
        }
        let code = Code::new(profile, detail, lookup);
        let filter = tally.filter.resolve(profile, &code)?;
        let mut selections = vec![Selection::default(); profile.events.len()];
        let (layout, leaves) = Layout::new(&profile.stacks, &code);
        let mut sums = tally.take_sums();
        let is_wall = |context: Context| profile.events[context.event].is_wall();
        let all = sums
            .iter()
            .map(|it| (tally.contexts[it.context as usize], it));
        let of_wall = all.filter(|it| is_wall(it.0) && filter.threads[it.0.thread.index()]);
        let idlers = if tally.longest.is_empty() {
            Idlers::default()
        } else {
            Idlers::find(profile, &code, of_wall, &tally.longest)
        };
        let passes = |context: Context, stack| {
            filter.sample(profile, context.thread, stack)
                && !(idlers.contains(context.thread) && is_wall(context))
        };
        if tally.filter.wakers.is_empty() {
            let passes = |sum: &Sum| passes(tally.contexts[sum.context as usize], sum.stack);
            sums.retain(passes);
            tally.timeline.retain(|timed| passes(&timed.sum));
        } else {
            ensure!(
                tally.wakers.has_wakeups(),
                "the profile does not say who woke whom; record with -e wall and the driver"
            );
            ensure!(
                !tally.keep_times,
                "wakers have no timeline; leave out --wakers, or choose another format"
            );
            sums = std::mem::take(&mut tally.wakers).charge(&mut tally.contexts, passes);
        }
        for sum in sums {
            let selection = &mut selections[tally.contexts[sum.context as usize].event.index()];
            selection.whole += sum.weight;
            selection.base += sum.weight;
            selection.entries.push(Entry {
                context: sum.context,
                stack: sum.stack,
                leaf: 0,
                weight: sum.weight,
            });
        }
        for arc in &profile.arcs {
            let selection = &mut selections[arc.event.index()];
            selection.unfiltered += Weight::own(arc);
            if filter.threads[arc.thread.index()] {
                selection.base += Weight::own(arc);
            }
            if filter.leaf(arc.thread, arc.callee) {
                selection.whole += Weight::own(arc);
                selection.arcs.push(*arc);
            }
        }
        for (selection, &weight) in selections.iter_mut().zip(&tally.unfiltered) {
            selection.unfiltered += weight;
            let entries = &mut selection.entries;
            (entries.iter_mut()).for_each(|entry| entry.leaf = leaves[entry.stack.index()]);
            merge_equal(entries, |it| (it.leaf, it.context), |it| &mut it.weight);
        }
        let mut selections: Vec<_> = (0..).map(EventId::from_index).zip(selections).collect();
        selections.retain(|(id, it)| filter.events[id.index()] && !it.unfiltered.is_zero());
        Ok(Self {
            profile,
            code,
            layout,
            tally,
            selections,
            idlers,
            unmatched: filter.unmatched,
        })
    }

    /// Returns a view of each event that has samples or arcs left after the filter.
    pub fn views(&self) -> impl Iterator<Item = View<'_>> {
        self.all_views().filter(|view| !view.whole.is_zero())
    }

    /// Returns a view of each event that had samples or arcs, even if the filter left none.
    pub(crate) fn all_views(&self) -> impl Iterator<Item = View<'_>> {
        self.selections.iter().map(|(id, selection)| View {
            profile: self.profile,
            code: &self.code,
            layout: &self.layout,
            tally: &self.tally,
            event: &self.profile.events[*id],
            event_id: *id,
            counted: Counted::of(self.profile),
            whole: selection.whole,
            base: selection.base,
            unfiltered: selection.unfiltered,
            entries: &selection.entries,
            arcs: &selection.arcs,
        })
    }

    /// Returns the first of [`Self::views`].
    ///
    /// Fails, with advice for the user, if there is no view or if a value of the filter matches
    /// nothing. Commands call this to check that there is something to show.
    pub fn first_view(&self) -> Result<View<'_>> {
        if let Some(unmatched) = self.unmatched.first() {
            bail!("{}", unmatched.error);
        }
        self.views().next().ok_or_else(|| self.why_empty())
    }

    /// Makes the error that tells the user why there is nothing to show.
    pub(crate) fn why_empty(&self) -> Error {
        let unfiltered: Weight = self.all_views().map(|view| view.unfiltered).sum();
        match (unfiltered.count, self.profile.counts.lost()) {
            (0, _) if self.profile.counts.cut => {
                anyhow!("the input ends before its first sample; record again")
            }
            (0, 0) => {
                let costs = self.profile.events.rows().iter().map(|event| (event, 0));
                let remedy = match waiting_note(self.profile, costs) {
                    Some(_) => "raise -F, or record with -e wall to see where it waited",
                    None => "record for longer, or raise -F",
                };
                anyhow!("the profile has no samples; {remedy}")
            }
            (0, lost) => anyhow!(
                "the profile has no samples, and {} were lost; `oxprof info` gives the causes",
                text::number(lost)
            ),
            _ if !self.tally.filter.wakers.is_empty() => {
                anyhow!("no wait that passes the filters was ended during the run")
            }
            (count, _) => anyhow!(
                "none of the {} samples passes the filters; --time counts from the start of the \
                 run, and --through FUNCTION takes in what a function calls",
                text::number(count)
            ),
        }
    }
}
