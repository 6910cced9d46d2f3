// SPDX-License-Identifier: MIT OR Apache-2.0

//! How often each instruction of one binary ran, and how often each branch into the binary was
//! taken.

use oxprof_abi::FileOffset;
use oxprof_symbols::ElfAddress;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// The counts as they are collected, by file offset.
#[derive(Default)]
pub struct Counts {
    /// How often each stretch of code ran straight through, by its first byte and its size.
    pub runs: FxHashMap<(FileOffset, u64), u64>,
    /// Taken branches, by source and target. A source in another file is `None`.
    pub branches: FxHashMap<(Option<FileOffset>, FileOffset), u64>,
}

impl Counts {
    /// How many runs were counted.
    pub fn total(&self) -> u64 {
        self.runs.values().sum()
    }
}

/// The counts by ELF address, which DWARF uses, arranged for looking up ranges.
pub struct Coverage {
    /// The execution count as a step function: each address at which the count changes, in order,
    /// with the count from there on. The last count is 0.
    steps: Vec<(ElfAddress, u64)>,
    /// For each branch target, the source and the count of each branch to it.
    arrivals: BTreeMap<ElfAddress, Vec<(Option<ElfAddress>, u64)>>,
}

impl Coverage {
    /// Converts `counts`. Code for which `address_of` has no address is left out.
    pub fn new(counts: &Counts, address_of: impl Fn(FileOffset) -> Option<ElfAddress>) -> Self {
        let mut changes = BTreeMap::<ElfAddress, i128>::new();
        for (&(start, size), &count) in &counts.runs {
            let Some(address) = address_of(start) else {
                continue;
            };
            let end = ElfAddress(address.0.saturating_add(size));
            *changes.entry(address).or_default() += i128::from(count);
            *changes.entry(end).or_default() -= i128::from(count);
        }
        let mut level = 0;
        let steps = changes.into_iter().map(|(address, change)| {
            level += change;
            (address, u64::try_from(level).unwrap_or(u64::MAX))
        });
        let mut arrivals = BTreeMap::<ElfAddress, Vec<_>>::new();
        for (&(from, to), &count) in &counts.branches {
            if let Some(to) = address_of(to) {
                let from = from.and_then(&address_of);
                arrivals.entry(to).or_default().push((from, count));
            }
        }
        let steps = steps.collect();
        Self { steps, arrivals }
    }

    /// The size in bytes and the execution count of each part of `range` that ran.
    pub fn parts(&self, range: Range<ElfAddress>) -> impl Iterator<Item = (u64, u64)> + '_ {
        let after = self.steps.partition_point(|step| step.0 <= range.start);
        (self.steps[after.saturating_sub(1)..].windows(2))
            .take_while(move |pair| pair[0].0 < range.end)
            .filter(|pair| pair[0].1 > 0)
            .map(move |pair| {
                let (start, end) = (pair[0].0.max(range.start), pair[1].0.min(range.end));
                (end.0.saturating_sub(start.0), pair[0].1)
            })
    }

    /// Whether anything in `range` ran or was branched to.
    pub fn touches(&self, range: &Range<ElfAddress>) -> bool {
        range.start < range.end
            && (self.parts(range.clone()).next().is_some()
                || self.arrivals.range(range.clone()).next().is_some())
    }

    /// The source and count of each branch to `address`.
    pub fn arrivals(&self, address: ElfAddress) -> &[(Option<ElfAddress>, u64)] {
        self.arrivals.get(&address).map_or(&[], Vec::as_slice)
    }
}
