// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows a thread from one machine stack to another: its own, and those of coroutines.
//!
//! The shadow stack holds the calls of the stack that the thread is on. The calls of the other
//! stacks are *suspended*: they gather no cost, and are resumed when some thread switches back to
//! their stack.
//!
//! A switch has two steps. The intercepted `swapcontext` or `longjmp` *announces* the switch, and
//! the first hook on the new stack *follows* it. The shadow stack cannot change at the
//! announcement, because a signal handler may still run on the old stack before the switch happens.
//!
//! Lock order: `COROUTINES`, then the heap's lock.

use crate::shadow::{Shadow, SuspendedCall};
use crate::sys::{self, ForkLock};
use std::collections::BTreeMap;
use std::ops::Range;

/// The kernel's signal frame puts a handler's stack pointer more than this far below that of the
/// code that it interrupts.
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
    /// Stands for the thread's own stack, which is taken to be wherever no coroutine's stack is.
    const OWN: Self = Self {
        start: 0,
        end: usize::MAX,
    };

    /// Whether `sp` points into the stack. The stack pointer of an empty stack equals `end`.
    pub fn contains(self, sp: usize) -> bool {
        self.start < sp && sp <= self.end
    }

    fn encloses(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

impl Default for Bounds {
    fn default() -> Self {
        Self::OWN
    }
}

static COROUTINES: ForkLock<Coroutines> = ForkLock::new(Coroutines(BTreeMap::new()));

/// Makes the list of coroutines usable in the child of a fork.
///
/// # Safety
///
/// No other thread uses a [`Stacks`] meanwhile.
pub unsafe fn recover() {
    // SAFETY: Only the methods of `Stacks` take the lock, and the caller rules those out.
    unsafe { COROUTINES.recover(Coroutines(BTreeMap::new())) }
}

/// The stacks of the process's coroutines, which any thread may resume.
///
/// The key is a stack's end. The value is its start and its suspended calls.
struct Coroutines(BTreeMap<usize, (usize, Vec<SuspendedCall>)>);

impl Coroutines {
    /// Adds the stack of a coroutine that is about to start.
    fn add(&mut self, stack: Bounds) {
        let known = self.0.get(&stack.end);
        if known.is_some_and(|&(start, _)| start == stack.start) {
            return;
        }
        // The memory is being reused, so any older stack that ends inside it is gone.
        while let Some((&end, _)) = self.0.range(stack.start + 1..=stack.end).next() {
            self.0.remove(&end);
        }
        self.0.insert(stack.end, (stack.start, Vec::new()));
    }

    /// The innermost stack that contains `sp`. One coroutine's stack may be a local array of
    /// another.
    fn find(&self, sp: usize) -> Option<Bounds> {
        let above = self
            .0
            .range(sp..)
            .map(|(&end, &(start, _))| Bounds { start, end });
        above.take(MAX_NESTED).find(|stack| stack.contains(sp))
    }

    fn suspended(&mut self, stack: Bounds) -> Option<&mut Vec<SuspendedCall>> {
        self.0.get_mut(&stack.end).map(|(_, frames)| frames)
    }
}

/// A switch of stacks that has been announced but not yet followed.
#[derive(Clone, Copy)]
struct Switch {
    /// The stack pointer before the switch.
    from: usize,
    /// The stack pointer after the switch.
    target: usize,
    /// The stack that `target` is on.
    stack: Bounds,
}

/// Which machine stack one thread is on, and which it is about to switch to.
#[derive(Default)]
pub struct Stacks {
    /// The stack whose calls are on the shadow stack.
    current: Bounds,
    switch: Option<Switch>,
    /// The lane that made the last announcement. A handler in a later lane follows no switch.
    lane: usize,
    /// The suspended calls of the thread's own stack, while the thread is on a coroutine's.
    own_calls: Vec<SuspendedCall>,
    /// The stack pointer at the last jump that began on the thread's own stack.
    own_sp: usize,
}

impl Stacks {
    pub fn is_on_own_stack(&self) -> bool {
        self.current == Bounds::OWN
    }

    /// Whether a switch has been announced and not yet followed.
    pub fn is_switching(&self) -> bool {
        self.switch.is_some()
    }

    /// Prepares for a jump of the stack pointer from `sp` to `target`. `fresh` is the stack of the
    /// coroutine that the jump starts, if it starts one.
    ///
    /// A jump within the current stack ends the calls that it leaves at once. A jump to another
    /// stack is left for [`Self::follow`].
    pub fn announce(
        &mut self,
        sp: usize,
        target: usize,
        fresh: Option<Bounds>,
        lane: usize,
        shadow: &mut Shadow,
    ) {
        if let Some(stack) = fresh {
            COROUTINES.lock().add(stack);
        }
        if self.is_on_own_stack() {
            self.own_sp = sp;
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
    }

    /// If a hook with the stack pointer `sp` is on another stack than the last hook was, gives
    /// `shadow` the calls of that stack.
    pub fn follow(&mut self, sp: usize, lane: usize, shadow: &mut Shadow) {
        let unmoved = self.switch.is_none() && self.current.contains(sp);
        if unmoved || lane > self.lane || sys::signal_stack().contains(&sp) {
            return;
        }
        // The announced switch has happened if `sp` is on the new stack. When the new stack
        // encloses the current one, `sp` must also have left the current one.
        let announced = self.switch.filter(|switch| {
            switch.stack.contains(sp)
                && !(self.current.contains(sp) && switch.stack.encloses(self.current))
        });
        if let Some(switch) = announced.filter(|switch| switch.stack != Bounds::OWN) {
            self.move_to(switch.stack, shadow);
            arrive(shadow, switch.target);
        } else if !self.current.contains(sp) {
            // If no switch was announced, a coroutine has finished and returned to its `uc_link`.
            let finished = self.switch.is_none().then_some(self.current);
            let stack = self.stack_of(sp, shadow);
            self.move_to(stack, shadow);
            if let Some(switch) = announced.filter(|switch| switch.stack == stack) {
                arrive(shadow, switch.target);
            }
            let coroutines = &mut COROUTINES.lock();
            let is_empty =
                |&old: &Bounds| coroutines.suspended(old).is_some_and(|it| it.is_empty());
            if let Some(old) = finished.filter(is_empty) {
                coroutines.0.remove(&old.end);
            }
        } else if self.switch.is_some_and(|it| sp + SIGNAL_FRAME > it.from) {
            // This is no signal handler, so the thread has been to the other stack and back without
            // calling an instrumented function.
            self.switch = None;
        }
    }

    /// The stack that `sp` is on.
    fn stack_of(&self, sp: usize, shadow: &Shadow) -> Bounds {
        let coroutines = &mut COROUTINES.lock();
        while let Some(stack) = coroutines.find(sp) {
            // A local array that once was a coroutine's stack may be ordinary stack again. That
            // shows when a call on the thread's own stack lies inside it.
            let running = shadow.frames().iter().filter(|_| self.is_on_own_stack());
            let suspended = self.own_calls.iter().map(|call| call.sp);
            let own = running.map(|frame| frame.sp).chain(suspended);
            if !own.chain([self.own_sp]).any(|sp| stack.contains(sp)) {
                return stack;
            }
            coroutines.0.remove(&stack.end);
        }
        Bounds::OWN
    }

    /// Suspends the calls of the current stack, and resumes those of `stack`.
    fn move_to(&mut self, stack: Bounds, shadow: &mut Shadow) {
        let leaving = shadow.suspend();
        let mut coroutines = COROUTINES.lock();
        let mut exchange = |stack, frames| {
            let suspended = match stack {
                Bounds::OWN => Some(&mut self.own_calls),
                _ => coroutines.suspended(stack),
            };
            suspended.map_or(Vec::new(), |calls| std::mem::replace(calls, frames))
        };
        exchange(self.current, leaving);
        let arriving = exchange(stack, Vec::new());
        drop(coroutines);
        shadow.set_outside(0, false);
        shadow.resume(&arriving);
        self.current = stack;
        self.switch = None;
    }
}

/// Whether a stack frame at `sp` is younger than one at `other`.
///
/// Stacks grow downwards, but frames on the alternate signal stack are the youngest wherever that
/// stack lies.
pub fn is_below(sp: usize, other: usize, signal_stack: &Range<usize>) -> bool {
    (!signal_stack.contains(&sp), sp) < (!signal_stack.contains(&other), other)
}

/// Ends the calls whose frames are left by a jump from `sp` to `target`.
pub fn unwind(shadow: &mut Shadow, sp: usize, target: usize) {
    // The signal stack matters only if it lies above the target, and then the jump goes downwards.
    // Other jumps save the system call.
    let signal_stack = (target < sp).then(sys::signal_stack).unwrap_or(0..0);
    shadow.pop_while(|frame| is_below(frame.sp, target, &signal_stack));
}

/// Ends the calls that are inlined in the stack frame at `target`.
///
/// A function that calls `setjmp` or `getcontext` is never inlined, so a jump always lands in the
/// function that owns the frame.
fn leave_inlined(shadow: &mut Shadow, target: usize) {
    shadow.pop_while(|frame| frame.call.inlined && frame.sp == target);
}

/// Ends the calls that a switch to the stack pointer `target` skips.
///
/// A switch that skips no call is a return from `swapcontext`, which may well be inside an inlined
/// function.
fn arrive(shadow: &mut Shadow, target: usize) {
    if shadow.pop_while(|frame| frame.sp < target) > 0 {
        leave_inlined(shadow, target);
    }
}
