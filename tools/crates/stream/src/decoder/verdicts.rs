// SPDX-License-Identifier: MIT OR Apache-2.0

//! Remembers which stacks of frame pointers pass through code that has no frame.
//!
//! Only a file's unwind rules show that, and the decoder has none. So it hands the first sample of
//! each stack to its owner, and applies the owner's verdict to the later ones.

use oxprof_profile::{Id, StackEnd, StackId};

/// What the unwind rules say about a stack that was walked by frame pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No caller is missing.
    Sound,
    /// The outermost function has no frame and is no entry, so the chain ended by accident.
    EndsEarly,
    /// Another function has no frame, so its caller is missing.
    Skips,
}

impl Verdict {
    /// What becomes of the `end` that the walk gave.
    #[inline]
    pub fn apply(self, end: StackEnd) -> StackEnd {
        match (self, end) {
            (Self::Skips, _) => StackEnd::Guessed,
            (Self::EndsEarly, StackEnd::Whole) => StackEnd::BadPointer,
            _ => end,
        }
    }
}

/// The verdicts on a profile's stacks, if its stacks need any.
#[derive(Default)]
pub struct Verdicts(Option<Vec<Option<Verdict>>>);

impl Verdicts {
    pub fn needed() -> Self {
        Self(Some(Vec::new()))
    }

    /// The end of a sample that has `stack`, or `None` if that stack has yet to be judged.
    #[inline(always)]
    pub fn end(&self, stack: StackId, end: StackEnd) -> Option<StackEnd> {
        match &self.0 {
            Some(all) if end != StackEnd::NotWalked => Some((*all.get(stack.index())?)?.apply(end)),
            _ => Some(end),
        }
    }

    pub fn insert(&mut self, stack: StackId, verdict: Verdict) {
        if let Some(all) = &mut self.0 {
            all.resize(all.len().max(stack.index() + 1), None);
            all[stack.index()] = Some(verdict);
        }
    }

    pub fn clear(&mut self) {
        self.0.iter_mut().for_each(Vec::clear);
    }
}
