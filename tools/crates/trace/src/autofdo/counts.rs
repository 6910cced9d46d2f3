// SPDX-License-Identifier: MIT OR Apache-2.0

//! How often each instruction of one binary ran, and each branch into it was taken.

use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// Counts by file offset.
#[derive(Default)]
pub struct Counts {
    /// Straight runs, by their first byte and the byte past their last.
    pub runs: FxHashMap<(u64, u64), u64>,
    /// Taken branches, by source and target. A source in another file is `None`.
    pub branches: FxHashMap<(Option<u64>, u64), u64>,
}

impl Counts {
    /// How many runs were counted.
    pub fn total(&self) -> u64 {
        self.runs.values().sum()
    }
}

/// Counts by ELF address, ready to be looked up.
pub struct Coverage {
    /// Each address from which the count differs, in order. The last count is 0.
    steps: Vec<(u64, u64)>,
    /// Source and count, by target.
    arrivals: BTreeMap<u64, Vec<(Option<u64>, u64)>>,
}

impl Coverage {
    pub fn new(counts: &Counts, address_of: impl Fn(u64) -> Option<u64>) -> Self {
        let mut changes = BTreeMap::<u64, i128>::new();
        for (&(start, end), &count) in &counts.runs {
            let Some(address) = address_of(start) else {
                continue;
            };
            let end = address.saturating_add(end - start);
            *changes.entry(address).or_default() += i128::from(count);
            *changes.entry(end).or_default() -= i128::from(count);
        }
        let mut level = 0;
        let steps = changes.into_iter().map(|(address, change)| {
            level += change;
            (address, u64::try_from(level).unwrap_or(u64::MAX))
        });
        let mut arrivals = BTreeMap::<u64, Vec<_>>::new();
        for (&(from, to), &count) in &counts.branches {
            if let Some(to) = address_of(to) {
                let from = from.and_then(&address_of);
                arrivals.entry(to).or_default().push((from, count));
            }
        }
        let steps = steps.collect();
        Self { steps, arrivals }
    }

    /// The length and count of each part of `range` that ran.
    pub fn parts(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> + '_ {
        let after = self.steps.partition_point(|step| step.0 <= range.start);
        (self.steps[after.saturating_sub(1)..].windows(2))
            .take_while(move |pair| pair[0].0 < range.end)
            .filter(|pair| pair[0].1 > 0)
            .map(move |pair| {
                let (start, end) = (pair[0].0.max(range.start), pair[1].0.min(range.end));
                (end.saturating_sub(start), pair[0].1)
            })
    }

    /// Whether anything in `range` ran or was branched to.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        range.start < range.end
            && (self.parts(range.clone()).next().is_some()
                || self.arrivals.range(range.clone()).next().is_some())
    }

    /// The source and count of each branch to `address`.
    pub fn arrivals(&self, address: u64) -> &[(Option<u64>, u64)] {
        self.arrivals.get(&address).map_or(&[], Vec::as_slice)
    }
}
