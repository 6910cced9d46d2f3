// SPDX-License-Identifier: MIT OR Apache-2.0

//! The slow path: the stretch of a hook in which the thread may allocate, lock and make system
//! calls.
//!
//! The counter is read when the slow path begins and again when it ends, and what lies between is
//! charged to no function.

use crate::shadow::Shadow;
use crate::stacks::Stacks;
use crate::thread::{Claim, Interruption, Lane, Local, Thread};
use crate::{epoch, heap, overhead, sys};

/// What code on the slow path works with. [`run`] makes one, with a lane claimed, signals blocked
/// and the running function charged up to the present.
pub struct SlowPath<'a> {
    pub thread: &'static Thread,
    /// The index of the claimed lane.
    pub lane: usize,
    /// That lane's shadow stack.
    pub shadow: &'a mut Shadow,
    /// Which machine stack the thread is on.
    pub stacks: &'a mut Stacks,
}

/// Runs `work` on the slow path of `thread`, which is the calling thread.
///
/// `sp` is the stack pointer of the program's function that called the library. The result is
/// `None` if `work` returns `None`, or if there is no free lane, no memory or no room in the table.
#[inline(always)]
pub fn run(
    thread: &'static Thread,
    sp: usize,
    work: impl FnOnce(&mut SlowPath<'_>) -> Option<()>,
) -> Option<()> {
    let (lane, mut claim) = thread.claim(sp)?;
    let now = thread.counter.read();
    let result = Local::uncounted(|| {
        let epoch = epoch::current();
        // A signal handler may have forked since the lane was claimed.
        Thread::current().filter(|&current| std::ptr::eq(current, thread) && heap::has_room())?;
        let shadow = shadow_of(&thread.lanes[lane], &mut claim, now)?;
        let mut stacks = thread.stacks.take();
        let mut slow = SlowPath {
            thread,
            lane,
            shadow,
            stacks: &mut stacks,
        };
        slow.shadow.enter_epoch(epoch);
        slow.shadow.overhead = overhead::MEASURED.get().copied().unwrap_or_default();
        slow.deduct_interruptions();
        slow.stacks.follow(sp, lane, slow.shadow);
        slow.shadow.charge(now, &thread.counter);
        slow.set_outermost_caller();
        let result = work(&mut slow);
        slow.set_outermost_caller();
        thread.lanes[lane].epoch.set(epoch);
        if stacks.is_switching() {
            thread.lanes[lane].epoch.set(epoch::NEVER);
        }
        thread.stacks.set(stacks);
        result
    });
    if let Some(shadow) = claim.shadow() {
        shadow.record.counter.set(thread.counter.read());
    }
    result?
}

/// In the child of a fork, gives `thread` the calls that `parent` had in progress.
///
/// The child charges costs to those calls from here on, but does not count them a second time.
pub fn inherit(thread: &'static Thread, parent: &Thread, sp: usize) -> Option<()> {
    thread.stacks.set(parent.stacks.take());
    let (mut old, mut new) = (parent.lanes[0].claim(sp)?, thread.lanes[0].claim(sp)?);
    let shadow = shadow_of(&thread.lanes[0], &mut new, thread.counter.read())?;
    shadow.resume(&old.shadow().take()?.copy_calls());
    shadow.record.counter.set(thread.counter.read());
    Some(())
}

/// The shadow stack of `lane`, which `claim` holds. A new one starts with the counter at `now`.
fn shadow_of<'a>(lane: &Lane, claim: &'a mut Claim<'_>, now: u64) -> Option<&'a mut Shadow> {
    let shadow = claim.shadow();
    if shadow.is_none() {
        let record = shadow.insert(Box::new(Shadow::new(now)?)).record;
        lane.record.set(Some(record));
    }
    shadow.as_deref_mut()
}

impl SlowPath<'_> {
    /// Tells the shadow stack which function counts as the caller of its outermost calls.
    ///
    /// In lane 0 there is none. In a later lane an outermost call is a signal handler, whose caller
    /// is the function that it interrupted. The outermost calls of handlers and of coroutines are
    /// kept off the fast path.
    fn set_outermost_caller(&mut self) {
        let mut earlier = self.thread.lanes[..self.lane].iter().rev();
        let interrupted = earlier.find_map(|lane| lane.record.get());
        let caller = interrupted.map_or(0, |record| record.top.get() as u32);
        let fast = self.lane == 0 && self.stacks.is_on_own_stack();
        self.shadow.set_outside(caller, fast);
    }

    /// If the coming call is the lane's outermost, saves its start for [`Self::after_return`].
    pub fn before_call(&self) {
        let (record, lane) = (self.shadow.record, &self.thread.lanes[self.lane]);
        if self.shadow.depth() == 0 {
            lane.began.set((record.counter.get(), record.clock.get()));
        }
    }

    /// If a signal handler has just returned, tells the lane that it interrupted what it has cost.
    pub fn after_return(&self) {
        let outer = self.thread.lanes[..self.lane].last();
        let Some(outer) = outer.filter(|_| self.shadow.depth() == 0) else {
            return;
        };
        let (counter, clock) = self.thread.lanes[self.lane].began.get();
        let Interruption { from, gain, cost } = &outer.interruption;
        if gain.get() == 0 {
            from.set(counter);
        }
        gain.add(self.thread.counter.read().wrapping_sub(counter));
        cost.add(self.shadow.record.clock.get().wrapping_sub(clock));
        outer.epoch.set(epoch::NEVER);
    }

    /// Keeps what signal handlers in later lanes have cost out of the running function's self cost,
    /// and adds that cost to the totals of the calls in progress.
    fn deduct_interruptions(&self) {
        let Interruption { from, gain, cost } = &self.thread.lanes[self.lane].interruption;
        let (record, gain) = (self.shadow.record, gain.take());
        // If the interrupted hook read the counter after the handlers ran, it has charged their
        // gain already.
        if from.get() >= record.counter.get() {
            record.counter.add(gain);
        }
        record.clock.add(cost.take());
    }

    /// Copies the thread's name, which the program may have changed, into the table.
    pub fn store_thread_name(&self) {
        let words = self.shadow.record.name.iter();
        words
            .zip(sys::thread_name())
            .for_each(|(word, part)| word.set(part));
    }
}
