// SPDX-License-Identifier: MIT OR Apache-2.0

//! The enter and exit hooks, and how they find a function's caller when it is not plain.
//!
//! They may unwind: a thread can be cancelled, and a handler can throw, at any instruction.

use crate::index::Site;
use crate::session::{self, Session};
use crate::shadow::Shadow;
use crate::thread::{Local, Thread};
use crate::{arch, process, sys};
use oxprof_counter::Counter;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

/// A frame larger than this is not searched for its return address.
const MAX_SEARCH: usize = 64 << 10;

pub extern "C-unwind" fn enter(address: usize, return_address: usize, sp: usize, hook: usize) {
    let site = Site {
        address,
        return_address,
        hook,
    };
    if timed(sp, |shadow, counter| shadow.try_enter(&site, sp, counter)).is_none() {
        enter_otherwise(address, return_address, sp, hook);
    }
}

pub extern "C-unwind" fn exit(address: usize, _: usize, sp: usize) {
    if timed(sp, |shadow, counter| shadow.try_exit(address, counter)).is_none() {
        exit_otherwise(address, sp);
    }
}

/// The fast path for the usual case, in which it calls nothing: time, and no interrupted hook.
#[inline(always)]
fn timed(sp: usize, hook: impl FnOnce(&mut Shadow, &Counter) -> Option<()>) -> Option<()> {
    let thread = Local::get()
        .thread
        .get()
        .filter(|thread| thread.counter.is_ticks())?;
    let mut claim = thread.lanes[0].claim(sp)?;
    is_open(thread, 0)?;
    hook(claim.shadow().as_mut()?, &ManuallyDrop::new(Counter::TICKS))
}

/// The fast path for any counter and lane.
#[inline(always)]
fn general(sp: usize, hook: impl FnOnce(&mut Shadow, &Counter, usize) -> Option<()>) -> Option<()> {
    let local = Local::get();
    let thread = local.thread.get().filter(|_| !local.inside.get())?;
    let (lane, mut claim) = thread.claim(sp)?;
    is_open(thread, lane)?;
    hook(claim.shadow().as_mut()?, &thread.counter, lane)
}

#[inline(always)]
fn is_open(thread: &Thread, lane: usize) -> Option<()> {
    (thread.lanes[lane].epoch.get() == thread.epoch_word.load(Relaxed)).then_some(())
}

#[inline(never)]
fn enter_otherwise(address: usize, return_address: usize, sp: usize, hook: usize) {
    let site = Site {
        address,
        return_address,
        hook,
    };
    let counted = general(sp, |shadow, counter, _| {
        shadow.try_enter(&site, sp, counter)
    })
    .or_else(|| {
        session::run(sp, |session| {
            let inlined = find_caller(session, &site, sp);
            let sp = session
                .shadow
                .frames()
                .last()
                .filter(|_| inlined)
                .map_or(sp, |top| top.sp);
            session.before_call();
            session.note_name();
            session.shadow.enter(site, sp, inlined)
        })
    });
    if let (None, false, Some(header)) = (counted, Local::get().inside.get(), process::header()) {
        header.lost_calls.add_shared(1);
    }
}

#[inline(never)]
fn exit_otherwise(address: usize, sp: usize) {
    // A handler's last return needs a session.
    let inner = |shadow: &mut Shadow, counter: &Counter, lane| {
        (lane == 0 || shadow.depth() > 1).then(|| shadow.try_exit(address, counter))?
    };
    general(sp, inner).or_else(|| {
        session::run(sp, |session| {
            let header = process::header()?;
            let frames = session.shadow.frames();
            let Some(index) = frames
                .iter()
                .rposition(|frame| frame.call.site.address == address)
            else {
                header.stray_returns.add_shared(1);
                return None;
            };
            note_missed(session.shadow.pop_to(index + 1));
            session.shadow.pop();
            session.after_return();
            Some(())
        })
    });
}

fn note_missed(returns: usize) {
    if let Some(header) = process::header().filter(|_| returns > 0) {
        header.missed_returns.add_shared(returns as u64);
    }
}

/// Ends the calls that a jump which we did not see has left behind, so that the caller of `site` is
/// on top. Returns whether `site` is inlined there.
fn find_caller(session: &mut Session<'_>, site: &Site, sp: usize) -> bool {
    let mut signal_stack = None;
    while let Some(top) = session.shadow.frames().last() {
        if has_own_frame(site, sp, top.sp) {
            break;
        }
        if site.return_address == top.call.site.return_address {
            // One place in the code cannot be running twice in one frame.
            let frames = session.shadow.frames();
            let mut same_frame = frames
                .iter()
                .enumerate()
                .rev()
                .take_while(|(_, frame)| frame.sp == top.sp);
            let Some((index, _)) = same_frame.find(|(_, frame)| frame.call.site == *site) else {
                return true;
            };
            note_missed(session.shadow.pop_to(index));
            continue;
        }
        let signal_stack = signal_stack.get_or_insert_with(sys::signal_stack);
        if signal_stack.contains(&sp) && !signal_stack.contains(&top.sp) {
            break;
        }
        session.shadow.pop();
        note_missed(1);
    }
    false
}

/// Whether the function at `sp` has a whole frame below `limit`. Its stack pointer cannot tell that,
/// as the frame may be large and begin above `limit`, but the place of its return address can.
fn has_own_frame(site: &Site, sp: usize, limit: usize) -> bool {
    if sp >= limit || site.return_address == 0 || limit - sp > MAX_SEARCH {
        return sp < limit;
    }
    (sp..limit).step_by(size_of::<usize>()).any(|place| {
        // SAFETY: The search begins in the function's frame, and ends before it leaves it.
        let word = unsafe { (place as *const usize).read_volatile() };
        (word ^ site.return_address) & arch::ADDRESS_BITS == 0
    })
}
