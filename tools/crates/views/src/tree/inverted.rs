// SPDX-License-Identifier: MIT OR Apache-2.0

//! The inverted tree: first the frames in which samples were taken, below each of those its
//! callers, and so on.
//!
//! There is one *chain* for each call that has samples: the labels from that call outwards. A
//! branch stands for the chains that begin alike, and its children split those by their next label.

use super::{Branch, Forest};
use crate::Weight;
use std::cmp::Reverse;
use std::ops::Range;

/// Following each chain frame by frame is quickest for ordinary stacks. It is done if it takes at
/// most this many steps for each call of the forest. Otherwise the chains are sorted first.
const STEPS_PER_CALL: u64 = 64;

/// The caller of an outermost call.
const NONE: u32 = u32::MAX;

/// The chains that have one label next: the label, their range and their weight.
type Run = (u32, Range<usize>, Weight);

/// The chains of a forest.
struct Chains<'a> {
    forest: &'a Forest,
    /// For each call, the next call outwards that makes a branch.
    callers: Vec<u32>,
    /// For each call, how often `callers` can be followed from it.
    depths: Vec<u32>,
    /// The first call of each chain, and the chain's weight.
    starts: Vec<(u32, Weight)>,
}

impl Forest {
    /// Lists the inverted tree, with the heaviest sibling first. Only branches for whose total
    /// `kept` is true are followed, so the rest of the tree, which can be huge, is never built.
    pub fn bottom_up(&self, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let chains = Chains::new(self);
        let depths = chains.starts.iter().map(|it| chains.depths[it.0 as usize]);
        if depths.map(u64::from).sum::<u64>() <= STEPS_PER_CALL * u64::from(self.len()) {
            return chains.follow(kept);
        }
        chains.search(kept)
    }
}

impl<'a> Chains<'a> {
    fn new(forest: &'a Forest) -> Self {
        let count = forest.nodes.len();
        let (mut callers, mut depths) = (vec![NONE; count], vec![0; count]);
        for (at, node) in forest.nodes.iter().enumerate() {
            for callee in forest.callees(at as u32) {
                (callers[callee as usize], depths[callee as usize]) =
                    if forest.collapse && forest.node(callee).label == node.label {
                        (callers[at], depths[at])
                    } else {
                        (at as u32, depths[at] + 1)
                    };
            }
        }
        let starts = (0..forest.len()).map(|index| (index, forest.own(index)));
        Self {
            forest,
            callers,
            depths,
            starts: starts.filter(|it| !it.1.is_zero()).collect(),
        }
    }

    /// Lists the tree by moving each chain of a branch one call outwards, and sorting by label.
    fn follow(self, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let start = |(index, weight)| (None, index, weight);
        let mut chains = Vec::from_iter(self.starts.into_iter().map(start));
        list(chains.len(), kept, |range, _, found| {
            let (mut start, chains) = (range.start, &mut chains[range]);
            for (label, next, _) in chains.iter_mut() {
                *label = self.forest.nodes.get(*next as usize).map(|it| it.label);
                *next = self.callers.get(*next as usize).map_or(NONE, |&it| it);
            }
            chains.sort_unstable_by_key(|it| it.0);
            for run in chains.chunk_by(|a, b| a.0 == b.0) {
                let (range, total) = (start..start + run.len(), run.iter().map(|it| it.2).sum());
                start = range.end;
                found.extend(run[0].0.map(|label| (label, range, total)));
            }
        })
    }

    /// Lists the tree by sorting the chains once, and then splitting each branch by binary search.
    /// Its time does not depend on how many chains go through a branch.
    fn search(mut self, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let ranks = self.ranks();
        self.starts.sort_unstable_by_key(|it| ranks[it.0 as usize]);
        let mut sums = vec![[0; 2]];
        for (index, &(_, Weight { cost, count })) in self.starts.iter().enumerate() {
            let [costs, counts]: [u128; 2] = sums[index];
            sums.push([costs + u128::from(cost), counts + u128::from(count)]);
        }
        let mut levels = Vec::<Vec<u32>>::new();
        for (index, &depth) in (0..).zip(&self.depths) {
            levels.resize(levels.len().max(depth as usize + 1), Vec::new());
            levels[depth as usize].push(index);
        }
        // A call is followed by its callees, so a caller is the last call before it on its level.
        let label = |index: u32, steps: usize| {
            let level = &levels[(self.depths[index as usize] as usize).checked_sub(steps)?];
            let caller = level[level.partition_point(|&it| it <= index) - 1];
            Some(self.forest.node(caller).label)
        };
        list(self.starts.len(), kept, |mut rest, depth, found| {
            while let chains @ [(first, _), ..] = &self.starts[rest.clone()] {
                let next = label(*first, depth);
                let end = rest.start + chains.partition_point(|it| label(it.0, depth) == next);
                let sum = |at: usize| u64::try_from(sums[end][at] - sums[rest.start][at]);
                let [cost, count] = [0, 1].map(|at| sum(at).unwrap_or(u64::MAX));
                found.extend(next.map(|label| (label, rest.start..end, Weight { cost, count })));
                rest.start = end;
            }
        })
    }

    /// Numbers the calls in the alphabetical order of the chains that begin at them.
    ///
    /// Each round doubles the length of the beginnings that are compared: it sorts the calls by
    /// their own rank, and then by that of the call at which the beginning so far ends.
    fn ranks(&self) -> Vec<u32> {
        let mut ranks = Vec::from_iter(self.forest.nodes.iter().map(|node| node.label));
        let mut ends = self.callers.clone();
        while ends.iter().any(|&end| end != NONE) {
            let key = |at: usize| ((ranks[at], ranks.get(ends[at] as usize).copied()), at);
            let mut keys = Vec::from_iter((0..ranks.len()).map(key));
            keys.sort_unstable();
            for (rank, run) in (0..).zip(keys.chunk_by(|a, b| a.0 == b.0)) {
                run.iter().for_each(|&(_, at)| ranks[at] = rank);
            }
            // Callers come first, so going backwards reads their ends before those are changed.
            for at in (0..ends.len()).rev() {
                ends[at] = ends.get(ends[at] as usize).map_or(NONE, |&end| end);
            }
        }
        ranks
    }
}

/// Lists the tree of `count` chains. `split` is given a range of chains whose first labels are
/// equal, and how many those labels are. It adds a run for each label that comes next.
fn list(
    count: usize,
    kept: impl Fn(Weight) -> bool,
    mut split: impl FnMut(Range<usize>, usize, &mut Vec<Run>),
) -> Vec<Branch> {
    let (mut listed, mut pending, mut runs) = (Vec::new(), Vec::new(), Vec::new());
    let (mut range, mut depth) = (0..count, 0);
    loop {
        split(range, depth, &mut runs);
        runs.retain(|run| kept(run.2));
        runs.sort_unstable_by_key(|&(label, _, total)| (total, Reverse(label)));
        pending.extend(runs.drain(..).map(|run| (depth, run)));
        let Some((at, (label, chains, total))) = pending.pop() else {
            return listed;
        };
        listed.push(Branch {
            depth: at,
            label,
            own: if at == 0 { total } else { Weight::default() },
            total,
        });
        (range, depth) = (chains, at + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Node;
    use super::*;
    use proptest::collection::vec;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    /// Makes a forest from steps, each of which leaves some calls and then enters one that has a
    /// label and a number of samples.
    fn forest(steps: &[(usize, u32, u64)], collapse: bool) -> Forest {
        let (mut forest, mut open) = (Forest::new(collapse), Vec::new());
        for &(leaves, label, count) in steps {
            open.truncate(open.len().saturating_sub(leaves.saturating_sub(4)));
            open.push(forest.nodes.len());
            let (end, total) = Default::default();
            forest.nodes.push(Node { label, end, total });
            for &index in &open {
                forest.nodes[index].end = forest.len();
                forest.nodes[index].total += Weight {
                    cost: 3 * count,
                    count,
                };
            }
        }
        forest
    }

    /// The tests of the command hold `follow` against the definition of the tree.
    #[test]
    fn searching_and_following_give_the_same_tree() {
        let config = Config {
            rng_seed: RngSeed::Fixed(9),
            failure_persistence: None,
            ..Config::default()
        };
        let cases = (vec((0..8usize, 0..3u32, 0..3u64), 0..60), 0..2, 0..4u64);
        let outcome = TestRunner::new(config).run(&cases, |(steps, collapse, least)| {
            let forest = forest(&steps, collapse == 1);
            let kept = |total: Weight| total.count >= least;
            let followed = Chains::new(&forest).follow(kept);
            assert_eq!(Chains::new(&forest).search(kept), followed);
            Ok(())
        });
        outcome.unwrap();
    }
}
