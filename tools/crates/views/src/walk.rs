// SPDX-License-Identifier: MIT OR Apache-2.0

//! Walks through the stacks of many samples at once, and visits the callers that they share only
//! once.
//!
//! Views that need callers are built on [`walk`]. Their time therefore grows with the number of
//! distinct frames, and not with the number of samples times their depth.

use crate::code::Frame;
use crate::tally::Entry;
use crate::{View, Weight};
use oxprof_profile::{Id, LocationId, StackId, Stacks};
use std::cmp::Ordering;

/// Says which way a [`walk`] passes a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// The walk reaches the call, whose weights are still zero.
    Enter,
    /// The walk has been through all the call's callees, so its weights are known.
    Leave,
}

/// A frame, reached through one particular chain of callers.
pub(crate) struct Call {
    stack: StackId,
    pub location: LocationId,
    pub frame: Frame,
    pub caller: Option<Frame>,
    /// The samples whose stacks end here.
    pub own: Weight,
    /// Those and the samples in the callees.
    pub total: Weight,
}

/// Sorts `entries` so that all the stacks which go through one call are next to each other.
pub(crate) fn sort(stacks: &Stacks, entries: &mut [Entry]) {
    let ids = (0..stacks.len()).map(StackId::from_index);
    // `numbers` first holds the size of each stack's subtree. The second pass replaces that by the
    // next free number within the subtree, which ends up as the stack's number in post-order.
    let mut numbers = vec![1u32; stacks.len()];
    for stack in ids.clone().rev() {
        if let Some(caller) = stacks.caller(stack) {
            numbers[caller.index()] += numbers[stack.index()];
        }
    }
    let mut outermost = 0;
    for stack in ids {
        let size = numbers[stack.index()];
        let caller = stacks.caller(stack);
        let next = caller.map_or(&mut outermost, |caller| &mut numbers[caller.index()]);
        numbers[stack.index()] = std::mem::replace(next, *next + size);
    }
    entries.sort_by_cached_key(|entry| (numbers[entry.stack.index()], entry.context));
}

/// Splits the entries of `view` by `key`, and returns the parts in the order of their keys.
/// The entries of a part keep their order.
pub(crate) fn split<'a, K: Ord + Copy>(
    view: &View<'a>,
    key: impl Fn(&Entry) -> K,
) -> Vec<(K, Vec<&'a Entry>)> {
    let mut parts = std::collections::BTreeMap::<K, Vec<&Entry>>::new();
    for entry in view.entries {
        parts.entry(key(entry)).or_default().push(entry);
    }
    parts.into_iter().collect()
}

/// Goes depth first through the calls on the stacks of `entries`, which are some of the view's in
/// the view's order.
pub(crate) fn walk<'a>(
    view: &View<'_>,
    entries: impl IntoIterator<Item = &'a Entry>,
    mut visit: impl FnMut(Step, &Call),
) {
    let stacks = &view.profile.stacks;
    let (mut path, mut pending) = (Vec::<Call>::new(), Vec::new());
    for entry in entries.into_iter().map(Some).chain([None]) {
        // A caller has a lower ID than its callees, so stepping back from the greater of two IDs
        // finds the innermost call that the last stack and this one share.
        let mut next = entry.map(|entry| entry.stack);
        loop {
            match path.last().map(|call| call.stack).cmp(&next) {
                Ordering::Equal => break,
                Ordering::Less => {
                    pending.extend(next);
                    next = next.and_then(|stack| stacks.caller(stack));
                }
                Ordering::Greater => {
                    let Some(call) = path.pop() else { break };
                    visit(Step::Leave, &call);
                    if let Some(caller) = path.last_mut() {
                        caller.total += call.total;
                    }
                }
            }
        }
        while let Some(stack) = pending.pop() {
            let location = stacks.location(stack);
            for &frame in view.code.frames(location) {
                let call = Call {
                    stack,
                    location,
                    frame,
                    caller: path.last().map(|caller| caller.frame),
                    own: Weight::default(),
                    total: Weight::default(),
                };
                visit(Step::Enter, &call);
                path.push(call);
            }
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
