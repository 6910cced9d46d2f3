// SPDX-License-Identifier: MIT OR Apache-2.0

//! Remembers which stacks of frame pointers pass through code that has no frame.
//!
//! Only a file's unwind rules show that, and the decoder has none. So it hands the first sample of
//! each stack to its owner, and applies the owner's verdict to the later ones. A new stack needs no
//! verdict of its own if it only adds frames that are known to be sound to a stack that has one.

use oxprof_profile::{Id, StackEnd, StackId, Stacks};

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
pub struct Verdicts {
    are_needed: bool,
    by_stack: Vec<Option<Verdict>>,
    /// Whether each location is known to be followed by its true caller.
    keeps_caller: Vec<bool>,
}

impl Verdicts {
    pub fn needed() -> Self {
        Self {
            are_needed: true,
            ..Self::default()
        }
    }

    /// The end of a sample that has `stack`, or `None` if that stack has yet to be judged.
    #[inline(always)]
    pub fn end(&mut self, stacks: &Stacks, stack: StackId, end: StackEnd) -> Option<StackEnd> {
        if !self.are_needed || end == StackEnd::NotWalked {
            return Some(end);
        }
        Some(self.of(stacks, stack)?.apply(end))
    }

    /// The verdict on `stack`, if that is known or can be inferred.
    #[inline(always)]
    pub fn of(&mut self, stacks: &Stacks, stack: StackId) -> Option<Verdict> {
        self.get(stack).or_else(|| self.infer(stacks, stack))
    }

    #[inline(always)]
    fn get(&self, stack: StackId) -> Option<Verdict> {
        *self.by_stack.get(stack.index())?
    }

    fn set(&mut self, stack: StackId, verdict: Verdict) {
        let all = &mut self.by_stack;
        all.resize(all.len().max(stack.index() + 1), None);
        all[stack.index()] = Some(verdict);
    }

    fn infer(&mut self, stacks: &Stacks, stack: StackId) -> Option<Verdict> {
        let mut outer = Some(stack).filter(|it| it.index() < stacks.len())?;
        let verdict = loop {
            self.keeps_caller
                .get(stacks.location(outer).index())
                .filter(|&&it| it)?;
            outer = stacks.caller(outer)?;
            if let Some(verdict) = self.get(outer) {
                break verdict;
            }
        };
        let mut inner = Some(stack);
        while let Some(at) = inner.filter(|&at| at != outer) {
            self.set(at, verdict);
            inner = stacks.caller(at);
        }
        Some(verdict)
    }

    /// Takes in the verdict on a stack that is just as the frame pointers gave it.
    pub fn insert(&mut self, stacks: &Stacks, mut stack: StackId, verdict: Verdict) {
        if !self.are_needed {
            return;
        }
        self.set(stack, verdict);
        while let Some(caller) = stacks.caller(stack).filter(|_| verdict != Verdict::Skips) {
            let (all, location) = (&mut self.keeps_caller, stacks.location(stack).index());
            all.resize(all.len().max(location + 1), false);
            all[location] = true;
            self.set(caller, verdict);
            stack = caller;
        }
    }

    pub fn clear(&mut self) {
        self.by_stack.clear();
        self.keeps_caller.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use oxprof_profile::LocationId;

    #[test]
    fn only_frames_from_sound_stacks_pass_a_verdict_on() {
        let (mut stacks, mut verdicts) = (Stacks::default(), Verdicts::needed());
        let add = |stacks: &mut Stacks, outermost_first: &[usize]| {
            let locations = outermost_first.iter().map(|&it| LocationId::from_index(it));
            locations
                .fold(None, |caller, it| Some(stacks.intern(caller, it)))
                .unwrap()
        };
        for (frames, verdict) in [(&[0, 1, 2][..], Verdict::Sound), (&[0, 3], Verdict::Skips)] {
            let stack = add(&mut stacks, frames);
            verdicts.insert(&stacks, stack, verdict);
        }
        let ends = [&[0, 2, 1, 1][..], &[0, 3, 1], &[0, 1, 3], &[1, 2]].map(|frames| {
            let stack = add(&mut stacks, frames);
            verdicts.end(&stacks, stack, StackEnd::Whole)
        });
        assert_eq!(
            ends,
            [Some(StackEnd::Whole), Some(StackEnd::Guessed), None, None]
        );
    }
}
