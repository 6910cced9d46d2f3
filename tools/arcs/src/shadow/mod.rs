// SPDX-License-Identifier: MIT OR Apache-2.0

//! A shadow stack, and the arcs that its calls are charged to.
//!
//! Each hook charges what the counter has gained since the last to the arc on top, less the cost of
//! the hooks, and advances a clock by as much. A call's total is read from that clock, so totals
//! and self costs agree exactly.
//!
//! A signal handler may jump away from any instruction of the fast path, so the stack is valid
//! after each of them: a frame is complete before `depth` includes it.

mod doubt;

use crate::index::{Call, Calls, Index, Site};
use crate::layout::{self, Arc, kind};
use crate::table::{Cells, Word, pair};
use crate::{calibrate, heap, process, unloading};
use oxprof_counter::Counter;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// The hooks' costs have this many bits of fraction.
pub const FRACTION: u32 = 4;
/// How many cells a shadow stack takes from the table at a time.
const BATCH: usize = 16;

/// What the counter gains from one reading to the next, if the program does nothing between.
#[derive(Clone, Copy, Default)]
pub struct Overhead {
    pub after_enter: i64,
    pub after_exit: i64,
}

/// A call in progress that is on no shadow stack.
#[derive(Clone, Copy)]
pub struct Parked {
    pub sp: usize,
    site: Site,
    inlined: bool,
}

/// A call in progress. No copy may outlive its shadow stack.
#[derive(Clone, Copy)]
pub struct Frame {
    /// The function's stack pointer when it called the enter hook.
    pub sp: usize,
    pub call: &'static Call,
    /// No frame below it has the same function.
    outermost: bool,
}

impl Frame {
    #[inline(always)]
    fn add_total(&self, clock: u64) {
        let arc = self.call.arc;
        let since = arc.open_since.get();
        if self.outermost && since != 0 {
            // In this order, so that a death between the two cannot count the call twice.
            arc.open_since.set(0u64);
            compiler_fence(SeqCst);
            arc.total_cost.add(clock.wrapping_sub(since - 1));
        }
    }
}

/// # Invariants
///
/// `frames[0]` stands for whatever is outside the instrumented calls, and `frames[depth]` is the
/// running function.
pub struct Shadow {
    frames: Box<[Frame]>,
    depth: usize,
    index: Index,
    /// For each function, the depth of its outermost frame, if that frame is still there.
    outermost: Box<[u32]>,
    pub record: &'static layout::Thread<Word>,
    pub overhead: Overhead,
    /// What the last hook has cost since it read the counter.
    owed: i64,
    number: u32,
    /// The epoch in which `index` was filled.
    epoch: u64,
    cells: Cells,
    calls: Calls,
    arcs: FxHashMap<(u32, u32), (&'static Arc<Word>, u32)>,
    callee_indices: FxHashMap<u32, u32>,
    doubts: FxHashMap<u32, doubt::Doubt>,
    /// A hook that a handler jumped away from may yet be resumed, with pointers into these.
    outgrown: Vec<Box<dyn Any>>,
}

/// The fast path.
impl Shadow {
    /// Counts a call. Changes nothing and returns `None` if that needs a session.
    #[inline(always)]
    pub fn try_enter(&mut self, site: &Site, sp: usize, counter: &Counter) -> Option<()> {
        let now = counter.read();
        let [top, _] = self.frames.get(self.depth..)?.first_chunk()?;
        let call = self.index.find(top.call.callee(), site)?;
        let sp = match call.inlined {
            true if site.return_address == top.call.site.return_address => top.sp,
            false if sp < top.sp => sp,
            _ => return None,
        };
        let clock = self.charge_arc(top.call.arc, now, counter);
        call.arc.calls.add(1);
        self.owed = self.overhead.after_enter;
        self.push(call, sp, clock)
    }

    /// Counts a return. Changes nothing and returns `None` if that needs a session.
    #[inline(always)]
    pub fn try_exit(&mut self, address: usize, counter: &Counter) -> Option<()> {
        let now = counter.read();
        let [_, top] = self
            .frames
            .get(self.depth.wrapping_sub(1)..)?
            .first_chunk()?;
        if top.call.site.address != address {
            return None;
        }
        let clock = self.charge_arc(top.call.arc, now, counter);
        self.pop_at(clock)?;
        self.owed = self.overhead.after_exit;
        Some(())
    }

    /// Charges `arc` with everything up to `now`, and returns the clock.
    #[inline(always)]
    fn charge_arc(&self, arc: &Arc<Word>, now: u64, counter: &Counter) -> u64 {
        let gain = now.wrapping_sub(self.record.counter.get()) as i64;
        self.record.counter.set(now);
        // A gain below the hooks' mean cost leaves the arc in debt. Rounding each such gain up to
        // zero would turn noise into cost.
        let balance = (arc.balance.get() as i64)
            .wrapping_add(gain << FRACTION)
            .wrapping_sub(self.owed);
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

    /// Begins the total of a call at `depth`, unless it is recursive. Returns whether it did.
    #[inline(always)]
    fn open_total(&mut self, call: &Call, depth: usize, clock: u64) -> Option<bool> {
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
        let [below, top] = self
            .frames
            .get(self.depth.wrapping_sub(1)..)?
            .first_chunk()?;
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

/// For sessions.
impl Shadow {
    pub fn new(now: u64) -> Option<Self> {
        let mut cells = process::lock().table.as_mut()?.cells(BATCH)?;
        let (record, number) = cells.record::<layout::Thread<Word>>()?;
        // It never gets a kind, so the reader passes over it.
        let (arc, _) = cells.record()?;
        record.tid.set(crate::sys::tid() as u32);
        record.counter.set(now);
        record.kind.publish(kind::THREAD);
        let site = Site::default();
        let mut calls = Calls::default();
        let outside = Call {
            site,
            arc,
            numbers: 0,
            caller: 0,
            callee_index: 0,
            inlined: false,
        };
        // SAFETY: As in `keep`.
        let call = unsafe { calls.keep(outside) }?;
        Some(Self {
            frames: heap::filled(
                Frame {
                    sp: 0,
                    call,
                    outermost: false,
                },
                32,
            )?,
            depth: 0,
            index: Index::new()?,
            outermost: heap::filled(u32::MAX, 16)?,
            record,
            overhead: Overhead::default(),
            owed: 0,
            number,
            epoch: process::epoch::NEVER,
            cells,
            calls,
            arcs: FxHashMap::default(),
            callee_indices: FxHashMap::default(),
            doubts: FxHashMap::default(),
            outgrown: Vec::new(),
        })
    }

    /// The calls that have not returned, from the outermost inwards.
    pub fn frames(&self) -> &[Frame] {
        &self.frames[1..=self.depth]
    }

    /// Forgets what it has learnt about addresses, if that was in another epoch.
    pub fn enter_epoch(&mut self, epoch: u64) {
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.index.clear();
        }
    }

    /// Names the caller of outermost calls, and says whether the fast path may count them.
    pub fn set_outside(&mut self, caller: u32, fast: bool) {
        let (old, numbers) = (self.frames[0].call, pair(doubt::real(caller), 0));
        if old.numbers != numbers {
            self.frames[0].call = self.keep(Call { numbers, ..*old }).unwrap_or(old);
        }
        self.frames[0].sp = if fast { usize::MAX } else { 0 };
    }

    /// Charges the running function with everything up to `now`.
    pub fn charge(&mut self, now: u64, counter: &Counter) {
        self.charge_arc(self.frames[self.depth].call.arc, now, counter);
        self.owed = 0;
    }

    /// Ends the running call, if there is one.
    pub fn pop(&mut self) {
        if self.frames().last().is_some_and(Frame::is_stand_in) {
            self.give_up_doubt();
        }
        self.pop_at(self.record.clock.get());
    }

    /// Ends calls from the innermost outwards, for as long as they are `over`. Returns how many.
    pub fn pop_while(&mut self, over: impl Fn(&Frame) -> bool) -> usize {
        let count = self
            .frames()
            .iter()
            .rev()
            .take_while(|frame| over(frame))
            .count();
        (0..count).for_each(|_| self.pop());
        count
    }

    /// Counts a call from the running function, and teaches it to the fast path.
    pub fn enter(&mut self, site: Site, sp: usize, inlined: bool) -> Option<()> {
        let settled = unloading::is_settled(site.address);
        let call = self.begin(site, sp, inlined)?;
        call.arc.calls.add(1);
        if let Some(old) = settled.then(|| self.index.insert(call)).flatten() {
            self.outgrown.push(Box::new(old));
        }
        Some(())
    }

    /// Ends every call as far as costs go, and returns them.
    pub fn park(&mut self) -> Vec<Parked> {
        let parked = self.copy_calls();
        self.pop_while(|_| true);
        parked
    }

    /// The calls in progress, or none if there is no memory.
    pub fn copy_calls(&self) -> Vec<Parked> {
        let mut calls = Vec::new();
        if calls.try_reserve_exact(self.depth).is_ok() {
            let frames = self.frames().iter().filter(|frame| !frame.is_stand_in());
            calls.extend(frames.map(|&Frame { sp, call, .. }| Parked {
                sp,
                site: call.site,
                inlined: call.inlined,
            }));
        }
        calls
    }

    /// Takes up calls that were made, and counted, elsewhere.
    pub fn resume(&mut self, calls: &[Parked]) {
        for call in calls {
            // Each may allocate a little.
            if heap::has_room() {
                self.begin(call.site, call.sp, call.inlined);
            }
        }
    }

    fn keep(&mut self, call: Call) -> Option<&'static Call> {
        // SAFETY: It goes only into our frames and our index.
        unsafe { self.calls.keep(call) }
    }

    fn begin(&mut self, site: Site, sp: usize, inlined: bool) -> Option<&'static Call> {
        let caller = self.frames[self.depth].call.callee();
        let probe = calibrate::function(site.address);
        let callee = probe.or_else(|| process::lock().function(site.address))?;
        let (arc, number) = self.arc(caller, callee)?;
        if probe.is_none() {
            arc.kind.publish(kind::ARC);
        }
        self.callee_indices.try_reserve(1).ok()?;
        let next = self.callee_indices.len() as u32;
        let callee_index = *self.callee_indices.entry(callee).or_insert(next);
        grow(
            &mut self.outermost,
            callee_index as usize,
            u32::MAX,
            &mut self.outgrown,
        )?;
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

    fn make_room(&mut self) -> Option<()> {
        let outside = self.frames[0];
        grow(
            &mut self.frames,
            self.depth + 1,
            outside,
            &mut self.outgrown,
        )
    }

    /// The arc between two functions and its cell number, added if it is new.
    pub fn arc(&mut self, caller: u32, callee: u32) -> Option<(&'static Arc<Word>, u32)> {
        if let Some(&known) = self.arcs.get(&(caller, callee)) {
            return Some(known);
        }
        self.arcs.try_reserve(1).ok()?;
        let (arc, number) = self.cells.record::<Arc<Word>>().or_else(|| {
            self.cells = process::lock().table.as_mut()?.cells(BATCH)?;
            self.cells.record()
        })?;
        arc.thread.set(self.number);
        arc.functions
            .set(pair(doubt::real(caller), doubt::real(callee)));
        if let Some(doubt) = self.doubts.get_mut(&caller) {
            doubt.callees.push(callee);
        }
        self.arcs.insert((caller, callee), (arc, number));
        Some((arc, number))
    }
}

/// Makes sure that `items` has a place at `index`.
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
