// SPDX-License-Identifier: MIT OR Apache-2.0

//! Call trees, top-down and bottom-up. Nothing here recurses, so no stack is too deep.

use crate::code::Site;
use crate::tally::Entry;
use crate::{View, Weight};
use oxprof_profile::Id;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The node above all roots.
pub(crate) const TOP: u32 = 0;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Node {
    /// Less than the node's own index.
    pub parent: u32,
    /// Means what the tree's maker wants it to.
    pub label: u32,
    pub own: Weight,
}

/// Stacks merged by their labels, from the outermost frame inwards.
#[derive(Debug)]
pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    index: FxHashMap<(u32, u32), u32>,
}

/// A node as it is listed: after its parent, and before its parent's next child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Branch {
    pub depth: usize,
    pub label: u32,
    pub own: Weight,
    pub total: Weight,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            index: FxHashMap::default(),
        }
    }
}

impl Tree {
    /// The child of `parent` that has `label`, added if it is new.
    pub fn child(&mut self, parent: u32, label: u32) -> u32 {
        *self.index.entry((parent, label)).or_insert_with(|| {
            let own = Weight::default();
            self.nodes.push(Node { parent, label, own });
            self.nodes.len() as u32 - 1
        })
    }

    /// Adds the samples of `view`, each under the root that `root` labels for it, if any. `label`
    /// gets that root and a frame. With `merge`, a run of frames with one label is one node.
    pub fn add(
        &mut self,
        view: &View<'_>,
        root: impl Fn(&Entry) -> Option<u32>,
        mut label: impl FnMut(Option<u32>, Site) -> u32,
        merge: bool,
    ) {
        let stacks = &view.profile.stacks;
        let mut entries: Vec<&Entry> = view.entries.iter().collect();
        entries.sort_by_key(|entry| root(entry));
        // The node that each stack last led to. Callers are shared, so most walks end early.
        let mut known = vec![TOP; stacks.len()];
        let (mut touched, mut pending) = (Vec::new(), Vec::new());
        for run in entries.chunk_by(|a, b| root(a) == root(b)) {
            let root = root(run[0]);
            let base = root.map_or(TOP, |label| self.child(TOP, label));
            for entry in run {
                let mut next = Some(entry.stack);
                while let Some(stack) = next.filter(|stack| known[stack.index()] == TOP) {
                    pending.push(stack);
                    next = stacks.caller(stack);
                }
                let mut node = next.map_or(base, |stack| known[stack.index()]);
                while let Some(stack) = pending.pop() {
                    for &site in view.code.sites(stacks.location(stack)) {
                        let label = label(root, site);
                        if !(merge && node != base && self.nodes[node as usize].label == label) {
                            node = self.child(node, label);
                        }
                    }
                    known[stack.index()] = node;
                    touched.push(stack);
                }
                self.nodes[node as usize].own += entry.weight;
            }
            touched
                .drain(..)
                .for_each(|stack| known[stack.index()] = TOP);
        }
    }

    /// The weight of each node with all that is below it.
    pub fn totals(&self) -> Vec<Weight> {
        self.sum_up(self.nodes.iter().map(|node| node.own).collect())
    }

    /// Adds the weight of each node to those above it.
    pub fn sum_up(&self, mut weights: Vec<Weight>) -> Vec<Weight> {
        for (index, node) in self.nodes.iter().enumerate().skip(1).rev() {
            let weight = weights[index];
            weights[node.parent as usize] += weight;
        }
        weights
    }

    /// The depth and index of each node that is `kept`, parents first and siblings by `order`.
    pub fn walk<K: Ord>(
        &self,
        kept: impl Fn(usize) -> bool,
        order: impl Fn(usize) -> K,
    ) -> Vec<(usize, usize)> {
        let parent = |index: usize| self.nodes[index].parent as usize;
        let mut sorted: Vec<usize> = (1..self.nodes.len()).filter(|&index| kept(index)).collect();
        sorted.sort_by(|&a, &b| {
            parent(a)
                .cmp(&parent(b))
                .then_with(|| order(a).cmp(&order(b)))
        });
        let children = |of: usize| {
            let rest = &sorted[sorted.partition_point(|&index| parent(index) < of)..];
            rest[..rest.partition_point(|&index| parent(index) == of)]
                .iter()
                .rev()
        };
        let mut pending: Vec<_> = children(TOP as usize).map(|&index| (0, index)).collect();
        let mut listed = Vec::with_capacity(sorted.len());
        while let Some((depth, index)) = pending.pop() {
            listed.push((depth, index));
            pending.extend(children(index).map(|&child| (depth + 1, child)));
        }
        listed
    }

    /// Callers before their callees, the heaviest first, without what is not `kept`.
    pub fn top_down(&self, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let totals = self.totals();
        let listed = self.walk(|index| kept(totals[index]), |index| Reverse(totals[index]));
        let branch = |(depth, index): (usize, usize)| Branch {
            depth,
            label: self.nodes[index].label,
            own: self.nodes[index].own,
            total: totals[index],
        };
        listed.into_iter().map(branch).collect()
    }

    /// Where samples were taken, then their callers, and so on. If the tree is `rooted`, its roots
    /// stay roots. Only branches that are `kept` are followed, so the rest is never built.
    pub fn bottom_up(&self, rooted: bool, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let node = |index: u32| &self.nodes[index as usize];
        let is_frame = |index: u32| index != TOP && !(rooted && node(index).parent == TOP);
        let mut roots = vec![TOP; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().skip(1) {
            let above = roots[node.parent as usize];
            roots[index] = if above == TOP { index as u32 } else { above };
        }
        // Each node with samples, and the frame that the walk outwards from it has reached.
        let sampled = (1..self.nodes.len() as u32).filter(|&index| !node(index).own.is_zero());
        let mut walks: Vec<(u32, u32)> = sampled.map(|index| (index, index)).collect();
        let mut listed = Vec::new();
        let mut pending = vec![(None::<Branch>, 0..walks.len())];
        while let Some((branch, range)) = pending.pop() {
            listed.extend(branch);
            let depth = branch.map_or(0, |branch| branch.depth + 1);
            let leaf_depth = usize::from(rooted);
            let walks = &mut walks[range.clone()];
            if depth > leaf_depth {
                walks.iter_mut().for_each(|(_, at)| *at = node(*at).parent);
            }
            let label = |&(_, at): &(u32, u32)| match depth < leaf_depth {
                true => Some(node(roots[at as usize]).label),
                false => is_frame(at).then(|| node(at).label),
            };
            walks.sort_unstable_by_key(label);
            let (first, mut start) = (pending.len(), range.start);
            for run in walks.chunk_by(|a, b| label(a) == label(b)) {
                let total = run.iter().map(|&(leaf, _)| node(leaf).own).sum();
                if let Some(label) = label(&run[0]).filter(|_| kept(total)) {
                    let own = if depth == leaf_depth {
                        total
                    } else {
                        Weight::default()
                    };
                    let branch = Branch {
                        depth,
                        label,
                        own,
                        total,
                    };
                    pending.push((Some(branch), start..start + run.len()));
                }
                start += run.len();
            }
            pending[first..]
                .sort_by_key(|(branch, _)| branch.map(|it| (it.total, Reverse(it.label))));
        }
        listed
    }
}
