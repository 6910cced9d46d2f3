// SPDX-License-Identifier: MIT OR Apache-2.0

//! Call trees, top-down and bottom-up.
//!
//! No function here is recursive, so a very deep stack in a profile cannot overflow our own.

use crate::code::Frame;
use crate::tally::Entry;
use crate::{View, Weight};
use oxprof_profile::Id;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The index of the node that is the parent of all roots. It stands for no frame.
pub(crate) const TOP: u32 = 0;

/// A frame of a [`Tree`], reached through one particular chain of callers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Node {
    /// The index of the parent, which is always less than this node's own index.
    pub parent: u32,
    /// The number that the caller of [`Tree::add`] gave to the frame, such as the index of a
    /// routine.
    pub label: u32,
    /// The samples whose stacks end at this node.
    pub own: Weight,
}

/// A call tree: stacks merged from the outermost frame inwards, for as long as their labels agree.
///
/// The user of the tree chooses the labels, and so decides whether a node is a function, a file or
/// a line. Reports, flame graphs and folded stacks are all listings of such a tree.
#[derive(Debug)]
pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    /// Finds a node by its parent and its label.
    index: FxHashMap<(u32, u32), u32>,
}

/// One row of a listed tree. In a listing, each branch is followed directly by its descendants.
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
    /// Returns the child of `parent` that has `label`, adding the child if it is new.
    pub fn child(&mut self, parent: u32, label: u32) -> u32 {
        *self.index.entry((parent, label)).or_insert_with(|| {
            let own = Weight::default();
            self.nodes.push(Node { parent, label, own });
            self.nodes.len() as u32 - 1
        })
    }

    /// Adds the samples of `view` to the tree.
    ///
    /// `root` may give an entry the label of an extra root above its outermost frame, such as its
    /// process. `label` is given that root's label and a frame, and returns the frame's label. If
    /// `merge` is set, consecutive frames with the same label become one node.
    pub fn add(
        &mut self,
        view: &View<'_>,
        root: impl Fn(&Entry) -> Option<u32>,
        mut label: impl FnMut(Option<u32>, Frame) -> u32,
        merge: bool,
    ) {
        let stacks = &view.profile.stacks;
        let mut entries: Vec<&Entry> = view.entries.iter().collect();
        entries.sort_by_key(|entry| root(entry));
        // `known` caches the node of each stack under the current root. Stacks share their callers,
        // so most walks soon reach a known stack. `touched` lists what to forget before the next
        // root, and `pending` holds the stacks of one walk that still need a node.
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
                    for &frame in view.code.frames(stacks.location(stack)) {
                        let label = label(root, frame);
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

    /// Returns, for each node, its own weight plus that of all its descendants.
    pub fn totals(&self) -> Vec<Weight> {
        self.sum_up(self.nodes.iter().map(|node| node.own).collect())
    }

    /// Takes one weight for each node, and adds each weight to those of the node's ancestors.
    pub fn sum_up(&self, mut weights: Vec<Weight>) -> Vec<Weight> {
        for (index, node) in self.nodes.iter().enumerate().skip(1).rev() {
            let weight = weights[index];
            weights[node.parent as usize] += weight;
        }
        weights
    }

    /// Lists the depth and the index of each node for which `kept` is true, depth first, with
    /// siblings sorted by `order`. The descendants of a node that is not kept are left out too.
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

    /// Lists the tree from the outermost callers down, with the heaviest sibling first. A node is
    /// left out unless `kept` is true of its total.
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

    /// Lists the inverted tree: first the frames in which samples were taken, below each of those
    /// its callers, and so on.
    ///
    /// Set `rooted` if [`Self::add`] was given extra roots, which then stay at the top. Only
    /// branches for whose total `kept` is true are followed, so the rest of the inverted tree,
    /// which can be huge, is never built.
    pub fn bottom_up(&self, rooted: bool, kept: impl Fn(Weight) -> bool) -> Vec<Branch> {
        let node = |index: u32| &self.nodes[index as usize];
        let is_frame = |index: u32| index != TOP && !(rooted && node(index).parent == TOP);
        let mut roots = vec![TOP; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().skip(1) {
            let above = roots[node.parent as usize];
            roots[index] = if above == TOP { index as u32 } else { above };
        }
        // There is one walk towards the root for each node that has samples. A walk is that node
        // and the node that it has reached. Each pending branch owns a range of `walks`, which is
        // advanced by one frame and then split by label into the branch's children.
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
            let label = |&(_, at): &(u32, u32)| {
                if depth < leaf_depth {
                    return Some(node(roots[at as usize]).label);
                }
                is_frame(at).then(|| node(at).label)
            };
            walks.sort_unstable_by_key(label);
            let (first, mut start) = (pending.len(), range.start);
            for run in walks.chunk_by(|a, b| label(a) == label(b)) {
                let total = run.iter().map(|&(leaf, _)| node(leaf).own).sum();
                if let Some(label) = label(&run[0]).filter(|_| kept(total)) {
                    let own = Some(total).filter(|_| depth == leaf_depth);
                    let branch = Branch {
                        depth,
                        label,
                        own: own.unwrap_or_default(),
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
