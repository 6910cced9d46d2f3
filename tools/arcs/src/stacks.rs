// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows a thread from one machine stack to another: its own, and those of coroutines.
//!
//! The shadow stack holds the calls of one of them. The calls of the others are *parked*: ended as
//! far as costs go, and taken up again later, perhaps by another thread.
//!
//! A switch is announced before it happens, but followed only by the first hook on the new stack,
//! because a signal handler may run on the old one in between.

use crate::shadow::{Parked, Shadow};
use crate::{process, sys};
use std::collections::BTreeMap;
use std::ops::Range;

/// A signal handler's stack pointer is further than this below that of the code it interrupts.
const SIGNAL_FRAME: usize = 512;
/// How many coroutine stacks may be local arrays of one coroutine.
const MAX_NESTED: usize = 64;

/// The addresses of a machine stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bounds {
    pub start: usize,
    pub end: usize,
}

impl Bounds {
    /// A thread's own stack, which is wherever no other is.
    const HOME: Self = Self {
        start: 0,
        end: usize::MAX,
    };

    pub fn contains(self, sp: usize) -> bool {
        self.start < sp && sp <= self.end
    }

    fn encloses(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

impl Default for Bounds {
    fn default() -> Self {
        Self::HOME
    }
}

/// The stacks of a process's coroutines by their ends, each with its start and its parked calls.
pub struct Coroutines(BTreeMap<usize, (usize, Vec<Parked>)>);

impl Coroutines {
    pub const NONE: Self = Self(BTreeMap::new());

    fn add(&mut self, stack: Bounds) {
        if self
            .0
            .get(&stack.end)
            .is_some_and(|&(start, _)| start == stack.start)
        {
            return;
        }
        // The memory has been used again, so whatever was in it is gone.
        while let Some((&end, _)) = self.0.range(stack.start + 1..=stack.end).next() {
            self.0.remove(&end);
        }
        self.0.insert(stack.end, (stack.start, Vec::new()));
    }

    /// The innermost that contains `sp`.
    fn find(&self, sp: usize) -> Option<Bounds> {
        let above = self
            .0
            .range(sp..)
            .map(|(&end, &(start, _))| Bounds { start, end });
        above.take(MAX_NESTED).find(|stack| stack.contains(sp))
    }

    fn parked(&mut self, stack: Bounds) -> Option<&mut Vec<Parked>> {
        self.0.get_mut(&stack.end).map(|(_, frames)| frames)
    }
}

/// A switch that has been announced.
#[derive(Clone, Copy)]
struct Switch {
    from: usize,
    target: usize,
    stack: Bounds,
}

/// Where one thread is.
#[derive(Default)]
pub struct Stacks {
    current: Bounds,
    switch: Option<Switch>,
    /// The lane that made the last announcement. A handler in a later one follows nothing.
    lane: usize,
    /// The parked calls of its own stack, and the stack pointer with which it left that.
    home: (Vec<Parked>, usize),
}

impl Stacks {
    pub fn is_home(&self) -> bool {
        self.current == Bounds::HOME
    }

    pub fn is_switching(&self) -> bool {
        self.switch.is_some()
    }

    /// Prepares for a jump from `sp` to `target`, which is on the stack `fresh` if that is given.
    /// Returns whether it goes to another stack.
    pub fn announce(
        &mut self,
        sp: usize,
        target: usize,
        fresh: Option<Bounds>,
        lane: usize,
        shadow: &mut Shadow,
    ) -> bool {
        if let Some(stack) = fresh {
            process::lock().coroutines.add(stack);
        }
        if self.is_home() {
            self.home.1 = sp;
        }
        let stack = fresh.unwrap_or_else(|| self.stack_of(target, shadow));
        self.lane = lane;
        self.switch = (stack != self.current).then_some(Switch {
            from: sp,
            target,
            stack,
        });
        if self.switch.is_none() {
            unwind(shadow, sp, target);
            leave_inlined(shadow, target);
        }
        self.is_switching()
    }

    /// Makes `shadow` that of the stack which `sp` is on.
    pub fn follow(&mut self, sp: usize, lane: usize, shadow: &mut Shadow) {
        let settled = self.switch.is_none() && self.current.contains(sp);
        if settled || lane > self.lane || sys::signal_stack().contains(&sp) {
            return;
        }
        let announced = self.switch.filter(|switch| {
            switch.stack.contains(sp)
                && !(self.current.contains(sp) && switch.stack.encloses(self.current))
        });
        if let Some(switch) = announced.filter(|switch| switch.stack != Bounds::HOME) {
            self.move_to(switch.stack, shadow);
            arrive(shadow, switch.target);
        } else if !self.current.contains(sp) {
            // Without an announcement, a coroutine has returned to its `uc_link`.
            let finished = self.switch.is_none().then_some(self.current);
            let stack = self.stack_of(sp, shadow);
            self.move_to(stack, shadow);
            if let Some(switch) = announced.filter(|switch| switch.stack == stack) {
                arrive(shadow, switch.target);
            }
            let coroutines = &mut process::lock().coroutines;
            if let Some(old) =
                finished.filter(|&old| coroutines.parked(old).is_some_and(|calls| calls.is_empty()))
            {
                coroutines.0.remove(&old.end);
            }
        } else if self
            .switch
            .is_some_and(|switch| sp + SIGNAL_FRAME > switch.from)
        {
            // It has been there and back, and called nothing that is instrumented.
            self.switch = None;
        }
    }

    fn stack_of(&self, sp: usize, shadow: &Shadow) -> Bounds {
        let coroutines = &mut process::lock().coroutines;
        while let Some(stack) = coroutines.find(sp) {
            // A local array that once was a coroutine's stack may be ordinary stack again.
            let running = shadow
                .frames()
                .iter()
                .filter(|_| self.is_home())
                .map(|frame| frame.sp);
            let mut home = running
                .chain(self.home.0.iter().map(|call| call.sp))
                .chain([self.home.1]);
            if !home.any(|sp| stack.contains(sp)) {
                return stack;
            }
            coroutines.0.remove(&stack.end);
        }
        Bounds::HOME
    }

    fn move_to(&mut self, stack: Bounds, shadow: &mut Shadow) {
        let leaving = shadow.park();
        let mut process = process::lock();
        let mut exchange = |stack, frames| {
            let parked = match stack {
                Bounds::HOME => Some(&mut self.home.0),
                _ => process.coroutines.parked(stack),
            };
            parked
                .map(|parked| std::mem::replace(parked, frames))
                .unwrap_or_default()
        };
        exchange(self.current, leaving);
        let arriving = exchange(stack, Vec::new());
        drop(process);
        shadow.set_outside(0, false);
        shadow.resume(&arriving);
        self.current = stack;
        self.switch = None;
    }
}

/// Whether a frame at `sp` is younger than one at `other`. The signal stack may lie anywhere.
pub fn is_below(sp: usize, other: usize, signal_stack: &Range<usize>) -> bool {
    (!signal_stack.contains(&sp), sp) < (!signal_stack.contains(&other), other)
}

/// Ends the calls whose frames are left by a jump from `sp` to `target`.
pub fn unwind(shadow: &mut Shadow, sp: usize, target: usize) {
    // Only a jump downwards can come from a signal stack that lies above.
    let signal_stack = if target < sp {
        sys::signal_stack()
    } else {
        0..0
    };
    shadow.pop_while(|frame| is_below(frame.sp, target, &signal_stack));
}

/// A function that calls `setjmp` or `getcontext` is never inlined, so a jump to it ends the calls
/// that are inlined in it.
fn leave_inlined(shadow: &mut Shadow, target: usize) {
    shadow.pop_while(|frame| frame.call.inlined && frame.sp == target);
}

/// Completes a switch to `target`. One that ends no call returns from `swapcontext`.
fn arrive(shadow: &mut Shadow, target: usize) {
    if shadow.pop_while(|frame| frame.sp < target) > 0 {
        leave_inlined(shadow, target);
    }
}
