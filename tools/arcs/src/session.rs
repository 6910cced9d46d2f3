// SPDX-License-Identifier: MIT OR Apache-2.0

//! The slow path: a stretch in which a thread may allocate, lock and make system calls.
//!
//! Nothing that a session does is charged to the program.

use crate::process::{self, epoch};
use crate::shadow::Shadow;
use crate::stacks::Stacks;
use crate::thread::{Claim, Local, Thread};
use crate::{calibrate, heap, sys};

pub struct Session<'a> {
    pub thread: &'static Thread,
    /// The index of the lane that it holds.
    pub lane: usize,
    pub shadow: &'a mut Shadow,
    pub stacks: &'a mut Stacks,
}

/// A claimed lane, and the counter when it was claimed.
struct Held {
    thread: &'static Thread,
    lane: usize,
    claim: Claim<'static>,
    now: u64,
}

impl Held {
    fn claim(thread: &'static Thread, sp: usize) -> Option<Self> {
        let (lane, claim) = thread.claim(sp)?;
        Some(Self {
            thread,
            lane,
            claim,
            now: thread.counter.read(),
        })
    }
}

/// Runs `work` for a hook or notice whose caller has the stack pointer `sp`. Everything up to now
/// is charged by then. `None` if `work` says so, or if something that it needs is lacking.
pub fn run(sp: usize, work: impl FnOnce(&mut Session<'_>) -> Option<()>) -> Option<()> {
    if Local::get().inside.get() || process::epoch() == epoch::OFF {
        return None;
    }
    let mut held = match Thread::current() {
        Some(thread) => Held::claim(thread, sp)?,
        None => Held::claim(adopt_thread(sp)?, sp)?,
    };
    let result = Local::unobserved(|| in_lane(&mut held, sp, work));
    if let Some(shadow) = held.claim.shadow() {
        shadow.record.counter.set(held.thread.counter.read());
    }
    result
}

/// Sets up the calling thread, and the process if need be.
#[cold]
fn adopt_thread(sp: usize) -> Option<&'static Thread> {
    // Held until the calibration is over, so that no handler is taken for a part of it.
    let _undisturbed = sys::Undisturbed::begin();
    let thread = Local::unobserved(|| {
        // A handler may have got here first.
        if let Some(thread) = Thread::current() {
            return Some(thread);
        }
        let epoch_word = process::start().filter(|_| heap::has_room())?;
        let parent = Local::get().thread.get();
        let thread = Thread::create(epoch_word)?;
        if let Some(parent) = parent {
            inherit(thread, parent, sp);
        }
        Some(thread)
    })?;
    calibrate::once(sp);
    Some(thread)
}

/// Takes up the calls that were in progress at a fork. They are not counted again.
fn inherit(thread: &'static Thread, parent: &Thread, sp: usize) -> Option<()> {
    thread.stacks.set(parent.stacks.take());
    let mut old = parent.lanes[0].claim(sp)?;
    let mut held = Held::claim(thread, sp)?;
    let shadow = shadow_of(&mut held)?;
    shadow.resume(&old.shadow().take()?.copy_calls());
    shadow.record.counter.set(thread.counter.read());
    Some(())
}

fn shadow_of(held: &mut Held) -> Option<&mut Shadow> {
    let shadow = held.claim.shadow();
    if shadow.is_none() {
        let record = shadow.insert(Box::new(Shadow::new(held.now)?)).record;
        held.thread.lanes[held.lane].record.set(Some(record));
    }
    shadow.as_deref_mut()
}

fn in_lane(
    held: &mut Held,
    sp: usize,
    work: impl FnOnce(&mut Session<'_>) -> Option<()>,
) -> Option<()> {
    let Held {
        thread, lane, now, ..
    } = *held;
    let epoch = process::epoch();
    // A handler may have forked since the lane was claimed.
    Thread::current().filter(|&current| std::ptr::eq(current, thread) && heap::has_room())?;
    let mut stacks = Stacks::default();
    let shadow = shadow_of(held)?;
    thread.stacks.swap(std::cell::Cell::from_mut(&mut stacks));
    let mut session = Session {
        thread,
        lane,
        shadow,
        stacks: &mut stacks,
    };
    session.shadow.enter_epoch(epoch);
    session.shadow.overhead = calibrate::overhead();
    session.deduct_interruptions();
    session.stacks.follow(sp, lane, session.shadow);
    session.shadow.charge(now, &thread.counter);
    session.name_outside();
    let result = work(&mut session);
    session.name_outside();
    let open = !stacks.is_switching();
    thread.lanes[lane]
        .epoch
        .set(if open { epoch } else { epoch::NEVER });
    thread.stacks.set(stacks);
    result
}

impl Session<'_> {
    /// Outermost calls in a later lane are handlers, called by the function that they interrupted.
    /// Those, and the outermost calls of a coroutine, always need a session.
    fn name_outside(&mut self) {
        let interrupted = self.thread.lanes[..self.lane]
            .iter()
            .rev()
            .find_map(|lane| lane.record.get());
        let caller = interrupted.map_or(0, |record| record.top.get() as u32);
        self.shadow
            .set_outside(caller, self.lane == 0 && self.stacks.is_home());
    }

    /// Notes that a handler begins, if this lane has no calls yet.
    pub fn before_call(&self) {
        let record = self.shadow.record;
        if self.shadow.depth() == 0 {
            self.thread.lanes[self.lane]
                .began
                .set((record.counter.get(), record.clock.get()));
        }
    }

    /// Tells the interrupted lane what a handler has used, if that was its last return.
    pub fn after_return(&self) {
        let Some(outer) = self.thread.lanes[..self.lane]
            .last()
            .filter(|_| self.shadow.depth() == 0)
        else {
            return;
        };
        let (counter, clock) = self.thread.lanes[self.lane].began.get();
        if outer.interruption.gain.get() == 0 {
            outer.interruption.from.set(counter);
        }
        outer
            .interruption
            .gain
            .add(self.thread.counter.read().wrapping_sub(counter));
        outer
            .interruption
            .cost
            .add(self.shadow.record.clock.get().wrapping_sub(clock));
        outer.epoch.set(epoch::NEVER);
    }

    /// Moves the cost of handlers in later lanes out of the running function and into its total.
    fn deduct_interruptions(&self) {
        let interruption = &self.thread.lanes[self.lane].interruption;
        let record = self.shadow.record;
        if interruption.from.get() >= record.counter.get() {
            record.counter.add(interruption.gain.get());
        }
        record.clock.add(interruption.cost.get());
        interruption.gain.set(0u64);
        interruption.cost.set(0u64);
    }

    pub fn note_name(&self) {
        let words = self.shadow.record.name.iter();
        words
            .zip(sys::thread_name())
            .for_each(|(word, part)| word.set(part));
    }
}
