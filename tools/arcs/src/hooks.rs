// SPDX-License-Identifier: MIT OR Apache-2.0

//! The enter and exit hooks.
//!
//! Each hook tries three ways in turn: [`timed`], which is the fast path for the usual case;
//! [`general`], which is the fast path for any counter and lane; and the slow path.
//!
//! The hooks are `C-unwind` because a thread can be cancelled, and a signal handler can throw, at
//! any of their instructions.

use crate::shadow::{Frame, Shadow, Site};
use crate::slow_path::SlowPath;
use crate::thread::{Local, Thread};
use crate::{arch, gate, lifecycle, process, sys};
use oxprof_counter::Counter;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

/// A stack frame larger than this is not searched for its return address.
const MAX_SEARCH: usize = 64 << 10;

/// `__cyg_profile_func_enter`: the function at `address` has begun, with the stack pointer `sp`.
///
/// See [`Site`] for the other arguments.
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

/// `__cyg_profile_func_exit`: the function at `address` is about to return.
pub extern "C-unwind" fn exit(address: usize, _: usize, sp: usize) {
    if timed(sp, |shadow, counter| shadow.try_exit(address, counter)).is_none() {
        exit_otherwise(address, sp);
    }
}

/// Runs `hook` on the fast path if the event is time and no other hook has been interrupted.
///
/// The counter is a constant here, so the compiled code calls no function.
#[inline(always)]
fn timed(sp: usize, hook: impl FnOnce(&mut Shadow, &Counter) -> Option<()>) -> Option<()> {
    let thread = Local::get()
        .thread
        .get()
        .filter(|thread| thread.counter.is_ticks())?;
    let mut claim = thread.lanes[0].claim(sp)?;
    check_epoch(thread, 0)?;
    hook(claim.shadow().as_mut()?, &ManuallyDrop::new(Counter::TICKS))
}

/// Runs `hook` on the fast path with any counter, in the first free lane, whose index `hook` is
/// given.
#[inline(always)]
fn general(sp: usize, hook: impl FnOnce(&mut Shadow, &Counter, usize) -> Option<()>) -> Option<()> {
    let local = Local::get();
    let thread = local.thread.get().filter(|_| !local.in_library.get())?;
    let _pass = if thread.counter.makes_system_calls() {
        Some(gate::pass()?)
    } else {
        None
    };
    let (lane, mut claim) = thread.claim(sp)?;
    check_epoch(thread, lane)?;
    hook(claim.shadow().as_mut()?, &thread.counter, lane)
}

/// `Some` if the fast path may use the lane in the present epoch.
#[inline(always)]
fn check_epoch(thread: &Thread, lane: usize) -> Option<()> {
    (thread.lanes[lane].epoch.get() == thread.epoch_word.load(Relaxed)).then_some(())
}

#[inline(never)]
fn enter_otherwise(address: usize, return_address: usize, sp: usize, hook: usize) {
    let site = Site {
        address,
        return_address,
        hook,
    };
    let fast = general(sp, |shadow, counter, _| {
        shadow.try_enter(&site, sp, counter)
    });
    let slow = |slow: &mut SlowPath<'_>| {
        let inlined = find_caller(slow.shadow, &site, sp);
        // An inlined call shares the stack frame of the function that it is in.
        let host = slow.shadow.frames().last().filter(|_| inlined);
        let sp = host.map_or(sp, |host| host.sp);
        slow.before_call();
        slow.store_thread_name();
        slow.shadow.enter(site, sp, inlined)
    };
    let counted = fast.or_else(|| lifecycle::slow_path(sp, slow));
    if counted.is_none() && !Local::get().in_library.get() {
        // A child that is forked in a sandbox can make no table, so it uses its parent's.
        let sandboxed = || process::last_header().filter(|_| gate::is_closed());
        if let Some(header) = process::header().or_else(sandboxed) {
            header.lost_calls.add_shared(1);
        }
    }
}

#[inline(never)]
fn exit_otherwise(address: usize, sp: usize) {
    // The return of a signal handler itself takes the slow path, to report to the interrupted lane.
    let inner = |shadow: &mut Shadow, counter: &Counter, lane| {
        (lane == 0 || shadow.depth() > 1).then(|| shadow.try_exit(address, counter))?
    };
    general(sp, inner).or_else(|| {
        lifecycle::slow_path(sp, |slow| {
            let header = process::header()?;
            let is_returning = |frame: &Frame| frame.call.site.address == address;
            let Some(index) = slow.shadow.frames().iter().rposition(is_returning) else {
                header.stray_returns.add_shared(1);
                return None;
            };
            count_missed(slow.shadow.pop_to(index + 1));
            slow.shadow.pop();
            slow.after_return();
            Some(())
        })
    });
}

/// Adds to the table's count of calls that ended without an exit hook, about which the reader
/// warns.
fn count_missed(returns: usize) {
    if let Some(header) = process::header().filter(|_| returns > 0) {
        header.missed_returns.add_shared(returns as u64);
    }
}

/// Pops calls until the caller of `site` is on top, and returns whether `site` is inlined in it.
///
/// Usually the caller is on top already. Calls are left over when the program has jumped out of
/// them by a means that the library does not intercept.
fn find_caller(shadow: &mut Shadow, site: &Site, sp: usize) -> bool {
    let mut signal_stack = None;
    while let Some(&top) = shadow.frames().last() {
        if has_own_frame(site, sp, top.sp) {
            break;
        }
        if site.return_address == top.call.site.return_address {
            // The new call is in the same stack frame as the top one. One place in the code cannot
            // be running twice in one stack frame, so an earlier call from that place is over.
            let frames = shadow.frames().iter().enumerate().rev();
            let mut same_frame = frames.take_while(|(_, frame)| frame.sp == top.sp);
            let Some((index, _)) = same_frame.find(|(_, frame)| frame.call.site == *site) else {
                return true;
            };
            count_missed(shadow.pop_to(index));
            continue;
        }
        // The alternate signal stack may lie above the stack that the handler interrupted.
        let signal_stack = signal_stack.get_or_insert_with(sys::signal_stack);
        if signal_stack.contains(&sp) && !signal_stack.contains(&top.sp) {
            break;
        }
        shadow.pop();
        count_missed(1);
    }
    false
}

/// Whether the function with the stack pointer `sp` has its whole stack frame below `limit`.
///
/// `sp` alone cannot tell, because a large frame may begin above `limit` and end below it. A frame
/// holds its return address, so the test is whether that address lies between the two.
fn has_own_frame(site: &Site, sp: usize, limit: usize) -> bool {
    if sp >= limit || site.return_address == 0 || limit - sp > MAX_SEARCH {
        return sp < limit;
    }
    (sp..limit).step_by(size_of::<usize>()).any(|place| {
        // SAFETY: The search begins at the function's stack pointer, and stops at the saved return
        // address at the latest. So it reads only the function's own stack frame.
        let word = unsafe { (place as *const usize).read_volatile() };
        (word ^ site.return_address) & arch::ADDRESS_BITS == 0
    })
}
