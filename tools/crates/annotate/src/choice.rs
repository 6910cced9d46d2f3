// SPDX-License-Identifier: MIT OR Apache-2.0

//! Picks the one function that the user means.

use anyhow::{Context, Result, bail};
use oxprof_profile::{Id, LocationId};
use oxprof_views::text::{percent, shorten};
use oxprof_views::{View, Weight};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many of the functions that a name could mean are listed.
const MAX_LISTED: usize = 8;

/// A function, by the names that reports give it and its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target<'a> {
    pub(crate) file: &'a str,
    pub(crate) function: &'a str,
}

impl<'a> Target<'a> {
    pub(crate) fn of(view: &View<'a>, location: LocationId) -> Self {
        Self {
            file: view.code.file_name(view.profile.locations[location].file),
            function: view.code.function_name(location),
        }
    }
}

/// The function that `wanted` means, or without it the one with the greatest cost of its own in
/// the first of `views`, which are those of one profile.
pub fn choose<'a>(views: &[View<'a>], wanted: Option<&str>) -> Result<Target<'a>> {
    let first = views.first().context("the profile has no samples")?;
    if !first.profile.arcs.is_empty() {
        bail!("call arcs measure whole functions; annotate what `oxprof record` writes");
    }
    let marks = wanted
        .map(|name| first.code.locations_in(name))
        .transpose()?;
    let mut sums = BTreeMap::<Target<'a>, Weight>::new();
    for (index, view) in views.iter().enumerate() {
        for ((id, location), sums_here) in view.profile.locations.iter().zip(view.by_location()) {
            let named = location.function.is_some();
            let meant = marks.as_ref().map_or(named, |marks| marks[id.index()]);
            if let Some((own, _)) = sums_here.filter(|_| meant) {
                let sum = sums.entry(Target::of(view, id)).or_default();
                *sum += if index == 0 { own } else { Weight::default() };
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
