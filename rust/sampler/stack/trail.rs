// SPDX-License-Identifier: GPL-2.0

//! Spares a walk the steps that the previous walk has taken.
//!
//! Consecutive samples usually share most of their callers. A step depends only on the frame that it
//! starts from and on the words that it reads. So the *trail* keeps the outer steps of the latest
//! whole stack with those words, and a new walk reads them all again, which takes a few instructions
//! each. If it then arrives at a frame of the trail from which on no word has changed, it would only
//! repeat the trail.
//!
//! Equal frames alone prove nothing: `a → f → g` and `b → f → g` can have `g` at the same place.

use super::callers::Callers;
use super::user_stack::UserStack;
use crate::abi::{limit, StackEnd};
use crate::sys::shared::large;
use crate::unwind::cursor::Cursor;
use crate::unwind::rule::{form, Rule};
use crate::unwind::MACHINE;
use kernel::prelude::*;

/// A step by a rule of the form [`form::PLAIN`], from a frame that was not interrupted.
#[derive(Clone, Copy)]
struct Step {
    /// The frame that the step started from: its word in the sample, its PC and its stack pointer.
    frame: u64,
    pc: u64,
    sp: u64,
    /// The value of that frame's frame pointer if this or a later step depends on it, or else 0.
    pointer: u64,
    /// The address of the return address, and that of the saved frame pointer or 0.
    link: u64,
    saved_pointer: u64,
}

/// The outer part of the latest whole stack.
///
/// # Invariants
///
/// `steps` runs from the outermost step inwards, so its stack pointers fall. `words` has two elements
/// for each step, each an address and the word that the step found there.
pub(super) struct Trail {
    steps: KVVec<Step>,
    words: KVVec<[u64; 2]>,
    /// The outermost frame, to which the first of `steps` led, as its word and its PC.
    root: [u64; 2],
    /// How many of `steps` the present walk can still join.
    usable: usize,
    /// The present walk's latest steps that could be part of a trail, from the innermost outwards.
    new: KVVec<Step>,
}

impl Trail {
    pub(super) fn new() -> Result<Self> {
        let most = limit::MAX_DEPTH as usize;
        Ok(Self {
            steps: KVVec::with_capacity(most, large())?,
            words: KVVec::with_capacity(2 * most, large())?,
            root: [0; 2],
            usable: 0,
            new: KVVec::with_capacity(most, large())?,
        })
    }

    /// Begins a walk of `stack`, by finding out how many steps would still read the same words.
    #[inline(always)]
    pub(super) fn begin(&mut self, stack: &mut UserStack<'_>) {
        self.new.clear();
        let bounds = stack.start..stack.end();
        self.usable = stack.safe.memory.count_unchanged(bounds, &self.words) / 2;
    }

    /// Adds the rest of the stack from the trail, if the `frame` at `cursor` is on it. Returns whether
    /// it has.
    #[inline(always)]
    pub(super) fn join(
        &mut self,
        frame: u64,
        cursor: &Cursor,
        stack: &mut UserStack<'_>,
        callers: &mut Callers<'_, '_>,
    ) -> Result<bool, StackEnd> {
        while let Some(step) = self.steps.get(self.usable.wrapping_sub(1)) {
            if step.sp > cursor.sp() {
                break;
            }
            let pointer = MACHINE.followed()[0];
            if (step.sp, step.frame, step.pc) == (cursor.sp(), frame, cursor.pc())
                && cursor.is_at_call()
                && (step.pointer == 0 || cursor.value(MACHINE, pointer, stack) == Ok(step.pointer))
            {
                return self.replay(callers);
            }
            self.usable -= 1;
        }
        Ok(false)
    }

    /// Adds the callers of the innermost usable step. Returns false, and adds nothing, if one of their
    /// mappings has changed, as its rules may then differ.
    #[inline(always)]
    fn replay(&mut self, callers: &mut Callers<'_, '_>) -> Result<bool, StackEnd> {
        let steps = self.steps.get(..self.usable.wrapping_sub(1));
        let frames = steps.unwrap_or_default().iter().rev();
        let frames = Iterator::chain(frames.map(|step| [step.frame, step.pc]), [self.root]);
        let is_same = callers.repeat(frames)?;
        if !is_same {
            self.usable = 0;
        }
        Ok(is_same)
    }

    /// Notes that the walk is about to step by `rule` from the `frame` at `cursor`.
    #[inline(always)]
    pub(super) fn note(
        &mut self,
        frame: u64,
        rule: &Rule,
        cursor: &Cursor,
        stack: &mut UserStack<'_>,
    ) {
        let (pointer, sp) = (MACHINE.followed()[0], cursor.sp());
        let base = match rule.base {
            _ if rule.form != form::PLAIN || !cursor.is_at_call() => None,
            base if base == MACHINE.sp() => Some((sp, 0)),
            base if base == pointer => cursor
                .value(MACHINE, pointer, stack)
                .ok()
                .map(|it| (it, it)),
            _ => None,
        };
        let step = base.and_then(|(base, pointer)| {
            let link = base.wrapping_add_signed(i64::from(rule.offset) + i64::from(rule.link));
            let saved_pointer = match rule.slots[0] {
                0 => 0,
                words => link.wrapping_add_signed(8 * i64::from(words)),
            };
            // Any other step leads to another stack.
            (sp..stack.end()).contains(&link).then_some(Step {
                frame,
                pc: cursor.pc(),
                sp,
                pointer,
                link,
                saved_pointer,
            })
        });
        match step {
            Some(step) => drop(self.new.push_within_capacity(step)),
            None => self.new.clear(),
        }
    }

    /// Ends a walk that has joined the trail, or else has reached the outermost frame `root`. Its new
    /// steps become the inner part of the trail.
    #[inline(always)]
    pub(super) fn extend(&mut self, root: Option<[u64; 2]>) {
        let kept = if root.is_some() { 0 } else { self.usable };
        self.root = root.unwrap_or(self.root);
        self.steps.truncate(kept);
        self.words.truncate(2 * kept);
        let last = self.steps.last();
        let (mut pc, mut pointer) = last.map_or((self.root[1], 0), |last| (last.pc, last.pointer));
        for &step in self.new.iter().rev() {
            let link = [step.link, pc];
            // The caller's frame pointer is either read by this step, or is this frame's too.
            let (saved, inherited) = match (pointer, step.saved_pointer) {
                (0, _) => (link, 0),
                (_, 0) => (link, pointer),
                (_, address) => ([address, pointer], 0),
            };
            (pc, pointer) = (
                step.pc,
                if step.pointer == 0 {
                    inherited
                } else {
                    step.pointer
                },
            );
            if self
                .steps
                .push_within_capacity(Step { pointer, ..step })
                .is_err()
            {
                break;
            }
            let _ = self.words.push_within_capacity(link);
            let _ = self.words.push_within_capacity(saved);
        }
    }
}
