// SPDX-License-Identifier: MIT OR Apache-2.0

//! The shadow stack itself, and how costs are charged to its calls.
//!
//! Each hook reads the counter. What the counter has gained since the last hook, less the overhead
//! of the hooks, is self cost of the call on top. The hook also advances the shadow stack's *clock*
//! by that cost. A call's total cost is how far the clock moves between its entry and its return,
//! so totals and self costs agree exactly.
//!
//! A signal handler may jump away from any instruction of the fast path and never come back. The
//! stack must therefore be valid after every instruction: a frame is complete before `depth`
//! includes it.

use super::arcs::{Arcs, real};
use super::call::{Call, Calls, Index, Site};
use crate::layout::{self, Arc, kind};
use crate::overhead::{self, FRACTION, Overhead};
use crate::table::{Word, pair};
use crate::{epoch, heap, process, unloading};
use oxprof_counter::Counter;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// A call in progress that is on no shadow stack, such as one in a coroutine that is not running.
#[derive(Clone, Copy)]
pub struct SuspendedCall {
    pub sp: usize,
    site: Site,
    inlined: bool,
}

/// A call in progress: one entry of a shadow stack.
///
/// `call` is owned by the shadow stack, so no copy of a frame may outlive that.
#[derive(Clone, Copy)]
pub struct Frame {
    /// The function's stack pointer when it called the enter hook.
    pub sp: usize,
    pub call: &'static Call,
    /// No frame below this one has the same function. Only such a call adds to a total, so that
    /// recursion is not counted twice.
    pub(super) outermost: bool,
}

impl Frame {
    /// Whether this is a [stand-in](super::stand_in) and not a real call.
    pub(super) fn is_stand_in(&self) -> bool {
        self.call.site.address == 0
    }

    /// Adds the cost of this call, which ends at `clock`, to the total of its arc.
    #[inline(always)]
    pub(super) fn add_total(&self, clock: u64) {
        let arc = self.call.arc;
        let since = arc.open_since.get();
        if self.outermost && since != 0 {
            // `open_since` is cleared first. If the process were killed between the two stores in
            // the other order, the reader would count the call twice.
            arc.open_since.set(0u64);
            compiler_fence(SeqCst);
            arc.total_cost.add(clock.wrapping_sub(since - 1));
        }
    }
}

/// The calls in progress in one lane of one thread, and what is needed to count further ones.
///
/// [`Self::try_enter`] and [`Self::try_exit`] are the fast path. When they give up, the slow path
/// calls [`Self::enter`] or [`Self::pop`]. `enter` adds the call to the index, so that the fast
/// path can count it next time.
///
/// # Invariants
///
/// `frames[0]` stands for whatever is outside the instrumented calls, and `frames[depth]` is the
/// running function.
pub struct Shadow {
    pub(super) frames: Box<[Frame]>,
    pub(super) depth: usize,
    index: Index,
    /// For each [`Call::callee_index`], the depth at which the function last had its outermost
    /// frame. That frame may have been popped since.
    pub(super) outermost: Box<[u32]>,
    /// The lane's record in the table, which holds the last counter value and the clock.
    pub record: &'static layout::Thread<Word>,
    pub overhead: Overhead,
    /// The overhead to take off the next charge, which depends on which hook ran last.
    pending_overhead: i64,
    /// The epoch in which `index` was filled.
    epoch: u64,
    pub arcs: Arcs,
    calls: Calls,
    /// The [`Call::callee_index`] of each function, by its cell number.
    callee_indices: FxHashMap<u32, u32>,
    /// Arrays that have been replaced by larger ones. They are not freed, because a hook that a
    /// signal handler jumped away from may yet be resumed with pointers into them.
    outgrown: Vec<Box<dyn Any>>,
}

/// The fast path.
impl Shadow {
    /// Counts a call. Changes nothing and returns `None` if the slow path is needed.
    #[inline(always)]
    pub fn try_enter(&mut self, site: &Site, sp: usize, counter: &Counter) -> Option<()> {
        let now = counter.read();
        let [top, _] = self.frames.get(self.depth..)?.first_chunk()?;
        let call = self.index.find(top.call.callee(), site)?;
        // The call on top must really be the caller. An inlined call shares its return address, and
        // any other call has its stack frame further down.
        let sp = if call.inlined {
            (site.return_address == top.call.site.return_address).then_some(top.sp)?
        } else {
            (sp < top.sp).then_some(sp)?
        };
        let clock = self.charge_arc(top.call.arc, now, counter);
        call.arc.calls.add(1);
        self.pending_overhead = self.overhead.after_enter;
        self.push(call, sp, clock)
    }

    /// Counts a return. Changes nothing and returns `None` if the slow path is needed.
    #[inline(always)]
    pub fn try_exit(&mut self, address: usize, counter: &Counter) -> Option<()> {
        let now = counter.read();
        let [_, top] = self.top_two()?;
        if top.call.site.address != address {
            return None;
        }
        let clock = self.charge_arc(top.call.arc, now, counter);
        self.pop_at(clock)?;
        self.pending_overhead = self.overhead.after_exit;
        Some(())
    }

    /// The frames of the running function's caller and of the running function, unless no call is
    /// in progress.
    #[inline(always)]
    fn top_two(&self) -> Option<&[Frame; 2]> {
        self.frames.get(self.depth.wrapping_sub(1)..)?.first_chunk()
    }

    /// Charges `arc` with what the counter has gained up to the value `now`, and returns the clock.
    #[inline(always)]
    fn charge_arc(&self, arc: &Arc<Word>, now: u64, counter: &Counter) -> u64 {
        let gain = now.wrapping_sub(self.record.counter.get()) as i64;
        self.record.counter.set(now);
        // The overhead is a mean, so a single gain may be smaller. The shortfall stays in the arc's
        // balance and comes off later gains. Rounding each difference up to zero would turn noise
        // into cost.
        let balance = (arc.balance.get() as i64)
            .wrapping_add(gain << FRACTION)
            .wrapping_sub(self.pending_overhead);
        let cost = balance.max(0) >> FRACTION;
        arc.balance.set((balance - (cost << FRACTION)) as u64);
        arc.self_cost.add(cost as u64);
        let clock = self.record.clock.get().wrapping_add(cost as u64);
        self.record.clock.set(clock);
        if let Some(share) = counter.share() {
            self.record.enabled.set(share.enabled);
            self.record.running.set(share.running);
        }
        clock
    }

    /// Starts the total of a call at `depth` from `clock`, unless the call is recursive. Returns
    /// whether the total was started.
    #[inline(always)]
    pub(super) fn open_total(&mut self, call: &Call, depth: usize, clock: u64) -> Option<bool> {
        let first = self.outermost.get_mut(call.callee_index as usize)?;
        let earlier = self
            .frames
            .get(*first as usize)
            .filter(|_| (*first as usize) < depth);
        let outermost = earlier.is_none_or(|frame| frame.call.callee() != call.callee());
        if outermost {
            *first = depth as u32;
            call.arc.open_since.set(clock.wrapping_add(1));
        }
        Some(outermost)
    }

    #[inline(always)]
    fn push(&mut self, call: &'static Call, sp: usize, clock: u64) -> Option<()> {
        let depth = self.depth + 1;
        let outermost = self.open_total(call, depth, clock)?;
        *self.frames.get_mut(depth)? = Frame {
            sp,
            call,
            outermost,
        };
        compiler_fence(SeqCst);
        self.depth = depth;
        self.record.top.set(call.numbers);
        Some(())
    }

    #[inline(always)]
    fn pop_at(&mut self, clock: u64) -> Option<()> {
        let [below, top] = self.top_two()?;
        top.add_total(clock);
        self.record.top.set(below.call.numbers);
        self.depth -= 1;
        Some(())
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.depth
    }
}

/// The slow path.
impl Shadow {
    /// Makes an empty shadow stack, with a thread record whose counter starts at `now`.
    pub fn new(now: u64) -> Option<Self> {
        let mut arcs = Arcs::default();
        let (record, number) = arcs.record::<layout::Thread<Word>>()?;
        arcs.thread = number;
        // Costs outside any call go to this arc. It never gets a kind, so the reader ignores it.
        let (arc, _) = arcs.record()?;
        record.tid.set(crate::sys::tid() as u32);
        record.counter.set(now);
        record.kind.publish(kind::THREAD);
        let mut calls = Calls::default();
        let outside = Call {
            site: Site::default(),
            arc,
            numbers: 0,
            caller: 0,
            callee_index: 0,
            inlined: false,
        };
        // SAFETY: The reference goes only into `frames`, which is dropped together with `calls`.
        let call = unsafe { calls.keep(outside) }?;
        let outside = Frame {
            sp: 0,
            call,
            outermost: false,
        };
        Some(Self {
            frames: heap::filled(outside, 32)?,
            depth: 0,
            index: Index::new()?,
            outermost: heap::filled(u32::MAX, 16)?,
            record,
            overhead: Overhead::default(),
            pending_overhead: 0,
            epoch: epoch::NEVER,
            arcs,
            calls,
            callee_indices: FxHashMap::default(),
            outgrown: Vec::new(),
        })
    }

    /// The calls that have not returned, from the outermost inwards.
    pub fn frames(&self) -> &[Frame] {
        &self.frames[1..=self.depth]
    }

    /// Empties the index if it was filled in another epoch, when addresses may have meant other
    /// functions.
    pub fn enter_epoch(&mut self, epoch: u64) {
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.index.clear();
        }
    }

    /// Sets the function that counts as the caller of outermost calls, or 0 for none. `fast` says
    /// whether the fast path may count those calls.
    pub fn set_outside(&mut self, caller: u32, fast: bool) {
        let (old, numbers) = (self.frames[0].call, pair(real(caller), 0));
        if old.numbers != numbers {
            self.frames[0].call = self.keep(Call { numbers, ..*old }).unwrap_or(old);
        }
        // The fast path wants a callee's stack pointer below its caller's, and none is below 0.
        self.frames[0].sp = if fast { usize::MAX } else { 0 };
    }

    /// Charges the running function with what the counter has gained up to the value `now`.
    pub fn charge(&mut self, now: u64, counter: &Counter) {
        self.charge_arc(self.frames[self.depth].call.arc, now, counter);
        self.pending_overhead = 0;
    }

    /// The depth of the function that owns the innermost stack frame, below any inlined calls.
    pub(super) fn owner(&self) -> usize {
        let owner = self.frames().iter().rposition(|frame| !frame.call.inlined);
        owner.map_or(0, |index| index + 1)
    }

    /// Ends the running call, if there is one.
    pub fn pop(&mut self) {
        // What a stand-in still holds goes to the owner of its stack frame. That is a guess, so the
        // reader is made to warn if any call is affected.
        if let Some(&top) = self.frames().last().filter(|top| top.is_stand_in()) {
            let moved = self.arcs.reassign(top.call, self.frames[self.owner()].call);
            if let (Some((_, 1..)), Some(header)) = (moved, process::header()) {
                header.missed_returns.add_shared(1);
            }
        }
        self.pop_at(self.record.clock.get());
    }

    /// Ends calls from the innermost outwards, for as long as they are `over`. Returns how many.
    pub fn pop_while(&mut self, over: impl Fn(&Frame) -> bool) -> usize {
        let before = self.depth;
        while self.frames().last().is_some_and(&over) {
            self.pop();
        }
        before - self.depth
    }

    /// Counts a call from the running function, and adds the call to the fast path's index.
    pub fn enter(&mut self, site: Site, sp: usize, inlined: bool) -> Option<()> {
        let stable = unloading::is_stable(site.address);
        let call = self.begin(site, sp, inlined)?;
        call.arc.calls.add(1);
        if let Some(old) = stable.then(|| self.index.insert(call)).flatten() {
            self.outgrown.push(Box::new(old));
        }
        Some(())
    }

    /// Empties the shadow stack, and returns its calls for a later [`Self::resume`].
    pub fn suspend(&mut self) -> Vec<SuspendedCall> {
        let suspended = self.copy_calls();
        self.pop_while(|_| true);
        suspended
    }

    /// The calls in progress, or none if there is no memory.
    pub fn copy_calls(&self) -> Vec<SuspendedCall> {
        let mut calls = Vec::new();
        if calls.try_reserve_exact(self.depth).is_ok() {
            let frames = self.frames().iter().filter(|frame| !frame.is_stand_in());
            calls.extend(frames.map(|&Frame { sp, call, .. }| SuspendedCall {
                sp,
                site: call.site,
                inlined: call.inlined,
            }));
        }
        calls
    }

    /// Pushes calls that were counted elsewhere: before a switch of stacks, or in the parent of a
    /// fork.
    pub fn resume(&mut self, calls: &[SuspendedCall]) {
        for call in calls {
            // Each call may allocate a little, and there may be many.
            if heap::has_room() {
                self.begin(call.site, call.sp, call.inlined);
            }
        }
    }

    pub(super) fn keep(&mut self, call: Call) -> Option<&'static Call> {
        // SAFETY: The reference goes only into `frames` and `index`, which are dropped together
        // with `calls`.
        unsafe { self.calls.keep(call) }
    }

    /// Pushes a call from the running function without counting it, and adds the records that it
    /// needs.
    fn begin(&mut self, site: Site, sp: usize, inlined: bool) -> Option<&'static Call> {
        let caller = self.frames[self.depth].call.callee();
        let probe = overhead::probe(site.address);
        let callee = probe.or_else(|| process::lock().function(site.address))?;
        let (arc, number) = self.arcs.get(caller, callee)?;
        // The arcs of the calibration get no kind, so the reader ignores them.
        if probe.is_none() {
            arc.kind.publish(kind::ARC);
        }
        self.callee_indices.try_reserve(1).ok()?;
        let next = self.callee_indices.len() as u32;
        let callee_index = *self.callee_indices.entry(callee).or_insert(next);
        let index = callee_index as usize;
        grow(&mut self.outermost, index, u32::MAX, &mut self.outgrown)?;
        self.make_room()?;
        let call = Call {
            site,
            arc,
            numbers: pair(callee, number),
            caller,
            callee_index,
            inlined,
        };
        let call = self.keep(call)?;
        self.push(call, sp, self.record.clock.get())?;
        Some(call)
    }

    /// Makes sure that one more frame can be pushed.
    pub(super) fn make_room(&mut self) -> Option<()> {
        let (depth, outside) = (self.depth + 1, self.frames[0]);
        grow(&mut self.frames, depth, outside, &mut self.outgrown)
    }
}

/// Makes sure that `items` has an element at `index`. An array that is replaced goes to `outgrown`.
fn grow<T: Copy + 'static>(
    items: &mut Box<[T]>,
    index: usize,
    filler: T,
    outgrown: &mut Vec<Box<dyn Any>>,
) -> Option<()> {
    if index >= items.len() {
        let mut larger = heap::filled(filler, index * 2)?;
        larger[..items.len()].copy_from_slice(items);
        outgrown.push(Box::new(std::mem::replace(items, larger)));
    }
    Some(())
}
