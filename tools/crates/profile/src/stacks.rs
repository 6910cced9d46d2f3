// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stores call stacks as a tree, in which stacks with the same callers share those frames.

use crate::{Fates, Holder, Id, LocationId, StackId, Sweep};
use rustc_hash::FxHashMap;

/// The distinct stacks of a profile.
///
/// Each stack is a node that holds its innermost location and the ID of the stack that called it. A
/// stack of any depth is therefore one [`StackId`], and a new stack costs only the frames that it
/// does not share with an earlier one.
///
/// IDs count from 0, and a stack's ID is greater than its caller's. A view can thus add each
/// stack's cost to its caller in one pass from the last ID to the first.
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    nodes: Vec<Node>,
    /// The ID of each node that [`Self::intern`] made. Nodes from [`Self::push`] are not listed.
    index: FxHashMap<Node, StackId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Node {
    /// The ID of the calling stack plus one, or 0 for an outermost frame.
    caller: u32,
    location: LocationId,
}

impl Node {
    #[inline]
    fn new(caller: Option<StackId>, location: LocationId) -> Self {
        let caller = caller.map_or(0, |caller| caller.0 + 1);
        Self { caller, location }
    }
}

impl Stacks {
    /// Returns the stack that has `location` on top of `caller`, and adds it if it is new.
    #[inline]
    pub fn intern(&mut self, caller: Option<StackId>, location: LocationId) -> StackId {
        match self.index.get(&Node::new(caller, location)) {
            Some(&stack) => stack,
            None => self.push_and_index(caller, location),
        }
    }

    /// The rare path of [`Self::intern`], kept out of line so that the common path is small.
    #[inline(never)]
    fn push_and_index(&mut self, caller: Option<StackId>, location: LocationId) -> StackId {
        let stack = self.push(caller, location);
        self.index.insert(Node::new(caller, location), stack);
        stack
    }

    /// Interns a whole stack, given from the outermost frame inwards. `None` if it has no frames.
    pub fn intern_all(&mut self, frames: impl IntoIterator<Item = LocationId>) -> Option<StackId> {
        let frames = frames.into_iter();
        frames.fold(None, |caller, location| Some(self.intern(caller, location)))
    }

    /// Adds a stack without looking for an equal one, for a reader whose input lists each stack
    /// once. [`Self::intern`] will not find the new stack.
    #[inline]
    pub fn push(&mut self, caller: Option<StackId>, location: LocationId) -> StackId {
        self.nodes.push(Node::new(caller, location));
        StackId::from_index(self.nodes.len() - 1)
    }

    /// The innermost frame of `stack`.
    #[inline]
    pub fn location(&self, stack: StackId) -> LocationId {
        self.nodes[stack.index()].location
    }

    /// Returns `stack` without its innermost frame, or `None` if it has only one frame.
    #[inline]
    pub fn caller(&self, stack: StackId) -> Option<StackId> {
        self.nodes[stack.index()].caller.checked_sub(1).map(StackId)
    }

    /// The frames of `stack`, from the innermost outwards.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = LocationId> + '_ {
        std::iter::successors(Some(stack), |&stack| self.caller(stack))
            .map(|stack| self.location(stack))
    }

    /// Keeps the stacks that stay, and gives them their new IDs and locations.
    pub(crate) fn retain(&mut self, stacks: &Fates<StackId>, locations: &Fates<LocationId>) {
        let old = std::mem::take(self);
        for stack in (0..old.len()).map(StackId::from_index) {
            let location = locations.new_id(old.location(stack));
            if let Some(location) = location.filter(|_| stacks.is_kept(stack)) {
                let caller = old.caller(stack).and_then(|it| stacks.new_id(it));
                self.push_and_index(caller, location);
            }
        }
    }

    /// Frees the memory by which [`Self::intern`] finds the stacks so far.
    pub fn freeze(&mut self) {
        self.index = FxHashMap::default();
        self.nodes.shrink_to_fit();
    }

    /// The number of stacks. Their IDs count from 0.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are no stacks.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }
}

/// Stacks that have been taken out of a profile still refer to its locations.
impl Holder for Stacks {
    fn mark(&self, sweep: &mut Sweep) {
        (self.nodes.iter()).for_each(|node| sweep.locations.keep(node.location));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        self.freeze();
        for node in &mut self.nodes {
            sweep.locations.update(&mut node.location);
        }
    }
}

impl PartialEq for Stacks {
    fn eq(&self, other: &Self) -> bool {
        self.nodes == other.nodes
    }
}
