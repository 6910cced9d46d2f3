// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out which inlined calls have survived an exception.
//!
//! An exception lands in a stack frame, but any of the functions inlined there may hold the
//! handler, and clang's code leaves the others without calling the exit hook. So a *stand-in* goes
//! on top, and collects calls and costs on arcs of its own. The next return of one of those
//! functions, or the next entry to one, shows whose they were. Until then they count for the
//! function that owns the frame.

use super::{Frame, Shadow};
use crate::index::{Call, Site};
use crate::layout::{CELL, MAX_BYTES, kind};
use crate::table::pair;

/// A stand-in's number is that of the frame's owner, with a level in the bits that no cell needs.
const LEVEL: u32 = (MAX_BYTES / CELL) as u32;
const MAX_LEVEL: usize = 60;

/// The function that `number` is, or stands in for.
pub fn real(number: u32) -> u32 {
    number % LEVEL
}

#[derive(Default)]
pub struct Doubt {
    /// The clock when the exception landed.
    since: u64,
    /// The functions to which the stand-in has an arc.
    pub callees: Vec<u32>,
}

impl Frame {
    pub fn is_stand_in(&self) -> bool {
        self.call.site.address == 0
    }
}

impl Shadow {
    /// The depth of the function that owns the innermost stack frame.
    fn owner(&self) -> usize {
        self.frames()
            .iter()
            .rposition(|frame| !frame.call.inlined)
            .map_or(0, |index| index + 1)
    }

    /// The depth of the outermost inlined call from which there is no stand-in up to `depth`.
    fn first_undoubted(&self, depth: usize) -> usize {
        let inlined = |frame: &&Frame| frame.call.inlined && !frame.is_stand_in();
        depth + 1
            - self.frames[..=depth]
                .iter()
                .rev()
                .take_while(inlined)
                .count()
    }

    /// Notes that an exception has landed in the stack frame on top.
    pub fn doubt_inlined_calls(&mut self) -> Option<()> {
        let first = Some(self.first_undoubted(self.depth)).filter(|&first| first <= self.depth)?;
        let owner = self.frames[self.owner()];
        let is_alike = |frame: &&Frame| {
            frame.is_stand_in() && real(frame.call.callee()) == owner.call.callee()
        };
        let level = Some(self.frames().iter().filter(is_alike).count() + 1)
            .filter(|&level| level <= MAX_LEVEL)?;
        let stand_in = owner.call.callee() + level as u32 * LEVEL;
        let (arc, number) = self.arc(owner.call.caller, stand_in)?;
        arc.kind.publish(kind::ARC);
        self.doubts.try_reserve(1).ok()?;
        self.make_room()?;
        let site = Site {
            address: 0,
            hook: 0,
            ..owner.call.site
        };
        let call = self.keep(Call {
            site,
            arc,
            numbers: pair(stand_in, number),
            inlined: true,
            ..*owner.call
        })?;

        let clock = self.record.clock.get();
        self.doubts.entry(stand_in).or_default().since = clock;
        for frame in self.frames[first..=self.depth]
            .iter_mut()
            .filter(|frame| frame.outermost)
        {
            frame.add_total(clock);
            frame.outermost = false;
            self.outermost[frame.call.callee_index as usize] = u32::MAX;
        }
        self.depth += 1;
        self.frames[self.depth] = Frame {
            call,
            outermost: false,
            ..owner
        };
        self.record.top.set(call.numbers);
        Some(())
    }

    /// Ends the calls above `survivor`, which has been seen to be running. Returns how many of them
    /// had ended without our knowing.
    pub fn pop_to(&mut self, survivor: usize) -> usize {
        let (mut unexplained, mut doubted_since) = (0, None);
        while self.depth > survivor {
            let top = self.frames[self.depth];
            if top.is_stand_in() && self.owner() <= survivor {
                doubted_since = self.hand_over(survivor).map(|(since, _)| since);
            } else if doubted_since.is_none() {
                unexplained += 1;
            }
            self.pop();
        }
        if let Some(since) = doubted_since {
            for depth in self.first_undoubted(survivor)..=survivor {
                self.frames[depth].outermost =
                    self.open_total(self.frames[depth].call, depth, since) == Some(true);
            }
        }
        unexplained
    }

    /// Gives what the stand-in on top still has to the frame's owner, for want of better knowledge.
    pub(super) fn give_up_doubt(&mut self) {
        let guessed = self
            .hand_over(self.owner())
            .is_some_and(|(_, calls)| calls > 0);
        if let Some(header) = crate::process::header().filter(|_| guessed) {
            header.missed_returns.add_shared(1);
        }
    }

    /// Moves what the stand-in on top has collected to the call at `depth`. Returns when the doubt
    /// began, and how many calls were moved.
    fn hand_over(&mut self, depth: usize) -> Option<(u64, u64)> {
        let (stand_in, heir) = (self.frames[self.depth].call, self.frames[depth].call);
        heir.arc.self_cost.add(stand_in.arc.self_cost.take());
        let mut calls = 0;
        for index in 0..self.doubts.get(&stand_in.callee())?.callees.len() {
            let callee = self.doubts.get(&stand_in.callee())?.callees[index];
            let (from, _) = self.arc(stand_in.callee(), callee)?;
            if from.calls.get() > 0 {
                let (to, _) = self.arc(heir.callee(), callee)?;
                to.kind.publish(kind::ARC);
                calls += from.calls.get();
                to.calls.add(from.calls.take());
                to.self_cost.add(from.self_cost.take());
                to.total_cost.add(from.total_cost.take());
            }
        }
        Some((self.doubts.get(&stand_in.callee())?.since, calls))
    }
}
