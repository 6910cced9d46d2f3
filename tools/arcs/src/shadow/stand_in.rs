// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out which inlined calls are still running after an exception.
//!
//! The unwinder says in which stack frame an exception lands. But any of the functions inlined in
//! that frame may hold the `catch` block, and clang's code leaves the others without calling the
//! exit hook. Which function is running is therefore unknown for a while.
//!
//! For that while, a *stand-in* goes on top of the shadow stack. A stand-in is a made-up call that
//! collects calls and costs on arcs of its own. The next return of one of the inlined functions, or
//! the next entry to one, shows which function was running, and what the stand-in has collected
//! moves to that function. Until then the table credits the function that owns the stack frame.

use super::arcs::{STAND_IN_STEP, real};
use super::call::{Call, Site};
use super::stack::{Frame, Shadow};
use crate::layout::kind;
use crate::table::pair;

/// How many stand-ins for one function may be on a shadow stack. More would not fit in 32 bits.
const MAX_LEVEL: usize = 60;

impl Shadow {
    /// The depth at which the run of inlined calls that ends at `depth` begins. A stand-in ends a
    /// run. The result is `depth + 1` if the run is empty.
    fn first_inlined(&self, depth: usize) -> usize {
        let inlined = |frame: &&Frame| frame.call.inlined && !frame.is_stand_in();
        let frames = self.frames[..=depth].iter().rev();
        depth + 1 - frames.take_while(inlined).count()
    }

    /// Pushes a stand-in after an exception has landed, if the call on top is an inlined one.
    pub fn push_stand_in(&mut self) -> Option<()> {
        let first = Some(self.first_inlined(self.depth)).filter(|&first| first <= self.depth)?;
        let owner = self.frames[self.owner()];
        let is_alike = |frame: &&Frame| {
            frame.is_stand_in() && real(frame.call.callee()) == owner.call.callee()
        };
        let level = Some(self.frames().iter().filter(is_alike).count() + 1)
            .filter(|&level| level <= MAX_LEVEL)?;
        let stand_in = owner.call.callee() + level as u32 * STAND_IN_STEP;
        let (arc, number) = self.arcs.get(owner.call.caller, stand_in)?;
        arc.kind.publish(kind::ARC);
        self.arcs.stand_ins.try_reserve(1).ok()?;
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
        self.arcs.stand_ins.entry(stand_in).or_default().since = clock;
        // Any of the inlined calls may be over, so their totals stop here. `pop_to` reopens the
        // totals of those that turn out to be running.
        for frame in &mut self.frames[first..=self.depth] {
            if frame.outermost {
                frame.add_total(clock);
                frame.outermost = false;
                self.outermost[frame.call.callee_index as usize] = u32::MAX;
            }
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

    /// Ends the calls above the depth `survivor`, whose function is known to be running.
    ///
    /// Returns how many of those calls no exception accounts for.
    pub fn pop_to(&mut self, survivor: usize) -> usize {
        let (mut unexplained, mut landed) = (0, None);
        while self.depth > survivor {
            let top = self.frames[self.depth];
            if top.is_stand_in() && self.owner() <= survivor {
                let moved = self.arcs.reassign(top.call, self.frames[survivor].call);
                landed = moved.map(|(since, _)| since);
            } else if landed.is_none() {
                unexplained += 1;
            }
            self.pop();
        }
        if let Some(since) = landed {
            for depth in self.first_inlined(survivor)..=survivor {
                self.frames[depth].outermost =
                    self.open_total(self.frames[depth].call, depth, since) == Some(true);
            }
        }
        unexplained
    }
}
