// SPDX-License-Identifier: MIT OR Apache-2.0

//! Picks the one function that the user wants annotated.

use super::listing::spent_by_location;
use crate::text::{percent, shorten};
use crate::{Analysis, View, Weight};
use anyhow::{Result, bail};
use oxprof_profile::LocationId;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The most candidates that the error for an ambiguous name lists.
const MAX_LISTED: usize = 8;

/// The function to annotate, identified by the names that reports give to it and to its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target<'a> {
    pub file: &'a str,
    pub function: &'a str,
}

impl<'a> Target<'a> {
    /// Returns the function that holds `location`.
    pub fn of(view: &View<'a>, location: LocationId) -> Self {
        Self {
            file: view.code.file_name(view.profile.locations[location].file),
            function: &view.code.routine(view.code.outer_routine(location)).name,
        }
    }
}

/// Returns the function that `wanted` names, and fails if it names several. If `wanted` names an
/// inlined function, the result is the function that holds it.
///
/// Without a name, returns the function with the greatest own cost in the first event.
pub(super) fn choose<'a>(analysis: &'a Analysis<'_>, wanted: Option<&str>) -> Result<Target<'a>> {
    let first = analysis.first_view()?;
    if first.counts_calls() {
        bail!("call arcs measure whole functions; annotate what `oxprof record` writes");
    }
    let marks = wanted.map(|name| first.code.find(name)).transpose()?;
    let is_candidate = |id| match &marks {
        Some(marks) => (first.code.all_frames(id).iter()).any(|it| marks[it.routine as usize]),
        None => first.profile.locations[id].function.is_some(),
    };
    // A candidate may have samples in any event, but only the first event's cost ranks it.
    let mut sums = BTreeMap::<Target<'a>, Weight>::new();
    for (index, view) in analysis.views().enumerate() {
        for (id, spent) in spent_by_location(&view, is_candidate) {
            let sum = sums.entry(Target::of(&view, id)).or_default();
            if index == 0 {
                *sum += spent.own;
            }
        }
    }
    let mut found: Vec<_> = sums.into_iter().collect();
    found.sort_by_key(|&(_, own)| Reverse(own));
    match (wanted, &found[..]) {
        (None, []) => bail!("no sample is in a known function; `oxprof report` says why"),
        (Some(name), []) => bail!("no sample that passes the filters is in `{name}`"),
        (None, [(target, _), ..]) | (Some(_), [(target, _)]) => Ok(*target),
        (Some(name), _) => bail!(ambiguous(name, &found, first.whole)),
    }
}

/// Words the error for a `name` that stands for all the functions in `found`.
fn ambiguous(name: &str, found: &[(Target<'_>, Weight)], whole: Weight) -> String {
    let describe = |(target, own): &(Target<'_>, Weight)| {
        let (function, share) = (shorten(target.function, 200), own.percent_of(whole));
        format!("`{function}` in {} ({})", target.file, percent(share))
    };
    let mut list: Vec<_> = found.iter().take(MAX_LISTED).map(describe).collect();
    if found.len() > MAX_LISTED {
        list.push(format!("and {} more", found.len() - MAX_LISTED));
    }
    format!(
        "`{name}` could be {} functions; give one's whole name, or its file with --file: {}",
        found.len(),
        list.join(", ")
    )
}
