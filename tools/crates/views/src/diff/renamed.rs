// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises a file that was rebuilt under another name by its functions.

use oxprof_profile::FileId;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// An old file is compared with at most this many new ones, so that thousands of programs with a
/// common function do not cost millions of comparisons.
const CANDIDATES: usize = 16;

/// A file, and the names of its sampled functions.
type Named<'a> = (FileId, &'a FxHashSet<&'a str>);

/// Pairs old and new files that have at least half of their sampled functions in common. The pairs
/// with the most in common are taken first.
pub(super) fn pairs(sides: &[Vec<Named<'_>>; 2]) -> Vec<[FileId; 2]> {
    // For each name, the indexes of the files that have it on each side.
    let mut holders = FxHashMap::<&str, [Vec<usize>; 2]>::default();
    for (side, files) in sides.iter().enumerate() {
        for (index, (_, names)) in files.iter().enumerate() {
            for name in *names {
                holders.entry(name).or_default()[side].push(index);
            }
        }
    }
    let mut likenesses = Vec::new();
    for (index, &(old, before)) in sides[0].iter().enumerate() {
        // Each name votes for the new files that have it, and a rare name's vote weighs more. A
        // name in many files votes for those whose place in the run is like the old file's.
        let mut votes = FxHashMap::<usize, u64>::default();
        for [olds, news] in before.iter().map(|name| &holders[name]) {
            let place = olds.partition_point(|&it| it < index);
            let last = news.len().saturating_sub(CANDIDATES);
            let first = place.saturating_sub(CANDIDATES / 2).min(last);
            for &new in news[first..].iter().take(CANDIDATES) {
                *votes.entry(new).or_default() += (1 << 32) / news.len() as u64;
            }
        }
        let can_match = |&new: &usize| {
            let sizes = [before.len(), sides[1][new].1.len()];
            sizes[0] <= 2 * sizes[1] && sizes[1] <= 2 * sizes[0]
        };
        let mut votes = Vec::from_iter(votes.into_iter().filter(|(new, _)| can_match(new)));
        votes.sort_unstable_by_key(|&(new, votes)| (Reverse(votes), new));
        for (new, after) in votes.iter().take(CANDIDATES).map(|it| sides[1][it.0]) {
            let shared = before.intersection(after).count();
            if 2 * shared >= before.len().max(after.len()) {
                likenesses.push((Reverse(shared), [old, new]));
            }
        }
    }
    likenesses.sort_unstable();
    let mut taken: [FxHashSet<FileId>; 2] = Default::default();
    let pairs = likenesses.into_iter().map(|(_, pair)| pair);
    let is_free = |&[old, new]: &[FileId; 2]| {
        !taken[1].contains(&new) && taken[0].insert(old) && taken[1].insert(new)
    };
    pairs.filter(is_free).collect()
}
