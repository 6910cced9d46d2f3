// SPDX-License-Identifier: MIT OR Apache-2.0

//! Call trees, top-down and bottom-up.
//!
//! A tree is never stored. It is listed from a [`Forest`], one branch at a time, and a branch that
//! is too light to be shown is not looked into. No function here is recursive, so a very deep stack
//! in a profile cannot overflow our own.

mod inverted;

use crate::code::Frame;
use crate::tally::Entry;
use crate::walk::{Step, walk};
use crate::{View, Weight};
use std::cmp::Reverse;
use std::ops::Range;

/// One call of a [`Forest`].
#[derive(Clone, Copy, Debug)]
struct Node {
    label: u32,
    /// The index after that of the last of the call's direct and indirect callees.
    end: u32,
    total: Weight,
}

/// The calls on some stacks, each followed by its callees, and each with a label.
///
/// The user of the forest chooses the labels, and so decides whether a branch of a tree is a
/// function, a file or a line. A tree merges calls for as long as their labels agree.
#[derive(Debug, Default)]
pub(crate) struct Forest {
    nodes: Vec<Node>,
    /// Whether consecutive frames with the same label become one branch.
    collapse: bool,
}

/// One row of a listed tree. In a listing, each branch is followed directly by its descendants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Branch {
    pub depth: usize,
    pub label: u32,
    pub own: Weight,
    pub total: Weight,
}

/// A call that is merged into a branch.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    label: u32,
    /// The call's index in the forest.
    pub index: u32,
}

impl Forest {
    /// Makes an empty forest. If `collapse` is set, consecutive frames with the same label become
    /// one branch.
    pub fn new(collapse: bool) -> Self {
        let nodes = Vec::new();
        Self { nodes, collapse }
    }

    /// The number of calls so far, which is the index of the next.
    pub fn len(&self) -> u32 {
        self.nodes.len() as u32
    }

    /// Adds the stacks of `entries`, which are some of the view's in the view's order.
    pub fn add(&mut self, view: &View<'_>, entries: &[Entry], mut label: impl FnMut(Frame) -> u32) {
        let mut open = Vec::new();
        walk(view, entries, |step, call| {
            let (end, total) = (self.len(), call.total);
            if step == Step::Enter {
                open.push(self.nodes.len());
                let label = label(call.frame);
                self.nodes.push(Node { label, end, total });
            } else if let Some(index) = open.pop() {
                (self.nodes[index].end, self.nodes[index].total) = (end, total);
            }
        });
    }

    /// A forest of the same samples, whose stacks are `reversed`, or have their recursion `folded`, or both.
    ///
    /// Folding cuts a stack back to a label's first call whenever that label comes again. So each call that is
    /// left is one that was really made.
    pub fn rearranged(&self, reversed: bool, folded: bool) -> Self {
        let (mut new, mut path) = (Self::new(self.collapse), Vec::<u32>::new());
        let mut places = rustc_hash::FxHashMap::default();
        for index in 0..self.len() {
            path.truncate(path.partition_point(|&it| self.node(it).end > index));
            path.push(index);
            let total = self.own(index);
            if total.is_zero() {
                continue;
            }
            let mut labels = Vec::with_capacity(path.len());
            for label in path.iter().map(|&it| self.node(it).label) {
                match places
                    .get(&label)
                    .filter(|&&at| folded && labels.get(at) == Some(&label))
                {
                    Some(&first) => labels.truncate(first + 1),
                    None => {
                        places.insert(label, labels.len());
                        labels.push(label);
                    }
                }
            }
            if reversed {
                labels.reverse();
            }
            let end = new.len() + labels.len() as u32;
            new.nodes
                .extend(labels.into_iter().map(|label| Node { label, end, total }));
        }
        new
    }

    /// The label of each call.
    pub fn labels(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.label)
    }

    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    /// The outermost of the calls in `range`.
    fn outermost(&self, range: Range<u32>) -> impl Iterator<Item = u32> {
        let inside = move |index: u32| Some(index).filter(|_| index < range.end);
        std::iter::successors(inside(range.start), move |&it| inside(self.node(it).end))
    }

    fn callees(&self, index: u32) -> impl Iterator<Item = u32> {
        self.outermost(index + 1..self.node(index).end)
    }

    /// The samples in the call `index` and in its callees.
    pub fn total(&self, index: u32) -> Weight {
        self.node(index).total
    }

    /// The samples whose stacks end at the call `index`.
    pub fn own(&self, index: u32) -> Weight {
        self.total(index) - self.callees(index).map(|it| self.total(it)).sum()
    }

    /// Lists the tree from the outermost callers down, with siblings sorted by `order`, which is
    /// given a label and a total. A branch is left out unless `kept` is true of its total.
    ///
    /// `visit` gets each branch, and the calls that are merged into it.
    pub fn top_down<K: Ord, E>(
        &self,
        kept: impl Fn(Weight) -> bool,
        order: impl Fn(u32, Weight) -> K,
        mut visit: impl FnMut(Branch, &[Member]) -> Result<(), E>,
    ) -> Result<(), E> {
        let member = |index| Member {
            label: self.node(index).label,
            index,
        };
        // `members` holds a batch of calls for each branch on the current path: the callees of that
        // branch, sorted by label. A pending branch has a range of a batch, and that batch's end.
        let mut members = Vec::from_iter(self.outermost(0..self.len()).map(member));
        let mut pending = Vec::<(Branch, Range<usize>, usize)>::new();
        let (mut depth, mut start, mut inside) = (0, 0, Vec::new());
        loop {
            let (first, end) = (pending.len(), members.len());
            members[start..].sort_unstable_by_key(|it| it.label);
            for run in members[start..].chunk_by(|a, b| a.label == b.label) {
                let branch = Branch {
                    depth,
                    label: run[0].label,
                    own: Weight::default(),
                    total: run.iter().map(|it| self.total(it.index)).sum(),
                };
                if kept(branch.total) {
                    pending.push((branch, start..start + run.len(), end));
                }
                start += run.len();
            }
            let key = |branch: &Branch| (order(branch.label, branch.total), branch.label);
            pending[first..].sort_unstable_by_key(|it| Reverse(key(&it.0)));

            let Some((mut branch, range, end)) = pending.pop() else {
                return Ok(());
            };
            members.truncate(end);
            inside.extend(members[range.clone()].iter().map(|it| it.index));
            while let Some(index) = inside.pop() {
                branch.own += self.own(index);
                for callee in self.callees(index).map(member) {
                    if self.collapse && callee.label == branch.label {
                        inside.push(callee.index);
                    } else {
                        members.push(callee);
                    }
                }
            }
            visit(branch, &members[range])?;
            (depth, start) = (branch.depth + 1, end);
        }
    }
}
