// SPDX-License-Identifier: MIT OR Apache-2.0

//! Walks through the stacks of many samples at once, and visits the callers that they share only
//! once.
//!
//! Views that need callers are built on [`walk`]. Their time therefore grows with the number of
//! distinct frames, and not with the number of samples times their depth.

use crate::code::{Code, Frame};
use crate::tally::Entry;
use crate::{IndexSet, View, Weight};
use oxprof_profile::{Id, LocationId, StackId, Stacks};
use std::borrow::Cow;
use std::hash::Hash;

/// A frame, reached through one particular chain of callers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    /// The index of the caller, which is lower than this node's own, or 0 if there is no caller.
    caller: u32,
    pub location: LocationId,
    pub frame: Frame,
}

impl Node {
    pub fn has_caller(&self) -> bool {
        self.caller != 0
    }
}

/// All stacks of a profile as one tree of frames, in which each node is followed by its callees.
///
/// The profile has its stacks in the order in which they were first seen, and needs several further
/// look-ups to name a frame. In a large profile each of those misses the processor's cache, whereas
/// a walk through this layout moves forwards through one array. Node 0 stands for no frame.
#[derive(Debug)]
pub(crate) struct Layout {
    pub nodes: Vec<Node>,
    /// The indexes of the nodes that have no caller, in rising order.
    outermost: Vec<u32>,
}

impl Layout {
    /// Lays `stacks` out. Also returns, for each stack, the index of its innermost frame.
    pub fn new(stacks: &Stacks, code: &Code) -> (Self, Vec<u32>) {
        let ids = (0..stacks.len()).map(StackId::from_index);
        let frames = |stack| code.frames(stacks.location(stack));
        // `next` first holds the number of nodes in each stack's subtree. The second pass replaces
        // that by the next free index within the subtree.
        let mut next = Vec::from_iter(ids.clone().map(|stack| frames(stack).len() as u32));
        let count: usize = next.iter().map(|&frames| frames as usize).sum();
        for stack in ids.clone().rev() {
            if let Some(caller) = stacks.caller(stack) {
                next[caller.index()] += next[stack.index()];
            }
        }
        let none = Node {
            caller: 0,
            location: LocationId(0),
            frame: Frame::default(),
        };
        let (mut nodes, mut outermost) = (vec![none; count + 1], Vec::new());
        let (mut leaves, mut free) = (Vec::<u32>::with_capacity(stacks.len()), 1);
        for stack in ids {
            let (size, location) = (next[stack.index()], stacks.location(stack));
            let (mut caller, free) = match stacks.caller(stack) {
                Some(caller) => (leaves[caller.index()], &mut next[caller.index()]),
                None => (0, &mut free),
            };
            let first = std::mem::replace(free, *free + size);
            outermost.extend((caller == 0).then_some(first));
            for (index, &frame) in (first..).zip(frames(stack)) {
                nodes[index as usize] = Node {
                    caller,
                    location,
                    frame,
                };
                caller = index;
            }
            leaves.push(caller);
            next[stack.index()] = caller + 1;
        }
        (Self { nodes, outermost }, leaves)
    }

    /// The innermost frame of `entry`.
    #[inline]
    pub fn leaf(&self, entry: &Entry) -> &Node {
        &self.nodes[entry.leaf as usize]
    }

    /// The outermost frame of `entry`.
    pub fn root(&self, entry: &Entry) -> &Node {
        let after = self.outermost.partition_point(|&it| it <= entry.leaf);
        &self.nodes[self.outermost[after - 1] as usize]
    }
}

/// Says which way a [`walk`] passes a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// The walk reaches the call, whose weights are still zero.
    Enter,
    /// The walk has been through all the call's callees, so its weights are known.
    Leave,
}

/// A node that a [`walk`] passes, with its samples.
pub(crate) struct Call {
    index: u32,
    pub location: LocationId,
    pub frame: Frame,
    pub caller: Option<Frame>,
    /// The samples whose stacks end here.
    pub own: Weight,
    /// Those and the samples in the callees.
    pub total: Weight,
}

/// Splits the entries of `view` by the `keys` of their contexts, and returns the parts in the order
/// of their keys. The entries of a part keep their order.
pub(crate) fn split<'a, K: Ord + Hash + Copy>(
    view: &View<'a>,
    keys: &[K],
) -> Vec<(K, Cow<'a, [Entry]>)> {
    let mut distinct = IndexSet::from_iter(keys.iter().copied());
    distinct.sort_unstable();
    let mut parts = Vec::from_iter(distinct.iter().map(|&key| (key, Cow::default())));
    if let [(_, only)] = &mut parts[..] {
        *only = view.entries.into();
    } else {
        let part_of = Vec::from_iter(keys.iter().filter_map(|key| distinct.get_index_of(key)));
        for entry in view.entries {
            parts[part_of[entry.context as usize]]
                .1
                .to_mut()
                .push(*entry);
        }
    }
    parts.retain(|(_, entries)| !entries.is_empty());
    parts
}

/// How many entries a [`walk`] looks ahead.
const BATCH: usize = 32;

/// Loads the nodes of `entries` into the processor's cache. A walk must wait for each node before
/// it knows the next. This follows many stacks side by side, so that the waits overlap.
fn preload(nodes: &[Node], entries: &[Entry]) {
    let mut indexes: [u32; BATCH] =
        std::array::from_fn(|at| entries.get(at).map_or(0, |it| it.leaf));
    // Entries that are close together share their nodes.
    if entries.last().map_or(0, |last| last.leaf - indexes[0]) > 8 * BATCH as u32 {
        for _ in 0..8 {
            indexes
                .iter_mut()
                .for_each(|it| *it = nodes[*it as usize].caller);
        }
        std::hint::black_box(indexes);
    }
}

/// Goes depth first through the calls on the stacks of `entries`, which are some of the view's in
/// the view's order.
pub(crate) fn walk(view: &View<'_>, entries: &[Entry], mut visit: impl FnMut(Step, &Call)) {
    let nodes = &view.layout.nodes[..];
    let (mut path, mut pending) = (Vec::<Call>::new(), Vec::new());
    let batches = entries.chunks(BATCH).inspect(|batch| preload(nodes, batch));
    for entry in batches.flatten().map(Some).chain([None]) {
        // A node comes after its callers, so the innermost call that this stack shares with the last
        // is its first that does not come after the last stack's end.
        let (mut next, last) = (
            entry.map_or(0, |it| it.leaf),
            path.last().map_or(0, |it| it.index),
        );
        while next > last {
            pending.push(next);
            next = nodes[next as usize].caller;
        }
        while let Some(call) = path.last().filter(|call| call.index > next) {
            visit(Step::Leave, call);
            let total = call.total;
            path.pop();
            if let Some(caller) = path.last_mut() {
                caller.total += total;
            }
        }
        while let Some(index) = pending.pop() {
            let call = Call {
                index,
                location: nodes[index as usize].location,
                frame: nodes[index as usize].frame,
                caller: path.last().map(|caller| caller.frame),
                own: Weight::default(),
                total: Weight::default(),
            };
            visit(Step::Enter, &call);
            path.push(call);
        }
        if let Some((entry, call)) = entry.zip(path.last_mut()) {
            call.own += entry.weight;
            call.total += entry.weight;
        }
    }
}

/// Counts how often each of some small numbers, such as routines, is on the path of a [`walk`].
///
/// Recursion puts a routine on a stack many times. Only its outermost call may add to its total.
#[derive(Default)]
pub(crate) struct Nesting(Vec<u32>);

impl Nesting {
    /// Notes a step through a call of `number`, and returns whether it leaves the outermost one.
    #[inline]
    pub fn ends_outermost(&mut self, step: Step, number: usize) -> bool {
        if self.0.len() <= number {
            self.0.resize(number + 1, 0);
        }
        match step {
            Step::Enter => self.0[number] += 1,
            Step::Leave => self.0[number] -= 1,
        }
        self.0[number] == 0
    }
}
