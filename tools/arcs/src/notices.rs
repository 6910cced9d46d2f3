// SPDX-License-Identifier: MIT OR Apache-2.0

//! What happens just before the program leaves a function other than by returning.
//!
//! These functions need what the ones that `exports.rs` pairs them with need: valid arguments.

use crate::entry::Noticed;
use crate::session::{self, Session};
use crate::stacks::{Bounds, is_below};
use crate::thread::{Local, Thread};
use crate::{arch, process, sys, table};
use std::ffi::c_void;

/// A context that has never run has its stack pointer this close to the end of its stack.
const FRESH_CONTEXT: usize = 512;

/// The bytes of arguments that may be on the stack when an exception lands.
const MAX_PUSHED: usize = 256;

unsafe extern "C" {
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

/// Runs `work` in a session, unless this thread has never been in an instrumented function.
fn if_counting(sp: usize, work: impl FnOnce(&mut Session<'_>)) {
    if Local::get().thread.get().is_some() {
        session::run(sp, |session| {
            work(session);
            Some(())
        });
    }
}

/// `longjmp` and its kin.
pub unsafe fn long_jump(call: Noticed) {
    // SAFETY: The first argument is a `jmp_buf`.
    let target = unsafe { arch::jump_target(call.arguments[0] as *const usize) };
    leave_hooks(target, call.sp);
    if_counting(call.sp, |session| jump(session, call.sp, target, None));
}

/// `setcontext`.
pub unsafe fn set_context(call: Noticed) {
    let context = call.arguments[0] as *const libc::ucontext_t;
    // SAFETY: The first argument is a context.
    unsafe {
        leave_hooks(arch::context_sp(&(*context).uc_mcontext), call.sp);
        switch(context, call.sp);
    }
}

/// `swapcontext`.
pub unsafe fn swap_context(call: Noticed) {
    // SAFETY: The second argument is a context.
    unsafe { switch(call.arguments[1] as *const libc::ucontext_t, call.sp) }
}

unsafe fn switch(context: *const libc::ucontext_t, sp: usize) {
    // SAFETY: The caller's context has these fields. The stack means nothing unless `makecontext`
    // has used it, but it is only compared.
    let (target, stack) = unsafe {
        (
            arch::context_sp(&(*context).uc_mcontext),
            (&raw const (*context).uc_stack).read_volatile(),
        )
    };
    let start = stack.ss_sp as usize;
    let bounds = Bounds {
        start,
        end: start.wrapping_add(stack.ss_size),
    };
    let fresh = Some(bounds)
        .filter(|bounds| bounds.contains(target) && bounds.end - target <= FRESH_CONTEXT);
    // The first instrumented function may well be the coroutine's.
    if process::header().is_some() || Local::get().thread.get().is_some() || fresh.is_some() {
        session::run(sp, |session| {
            jump(session, sp, target, fresh);
            Some(())
        });
    }
}

fn jump(session: &mut Session<'_>, sp: usize, target: usize, fresh: Option<Bounds>) {
    if session
        .stacks
        .announce(sp, target, fresh, session.lane, session.shadow)
    {
        session
            .thread
            .lanes
            .iter()
            .for_each(|lane| lane.epoch.set(process::epoch::NEVER));
    }
}

/// `_Unwind_SetIP`, which each language's runtime calls on its way to a handler or a cleanup.
pub unsafe fn landing_pad(call: Noticed) {
    // SAFETY: The first argument is the unwinder's context. Its CFA is that of the frame it has
    // just left, which is the stack pointer of the one it will resume.
    let target = unsafe { _Unwind_GetCFA(call.arguments[0] as *mut c_void) };
    leave_hooks(target, call.sp);
    if_counting(call.sp, |session| {
        crate::stacks::unwind(session.shadow, call.sp, target);
        // If the frame on top is an older one, the exception has left it alone.
        if session
            .shadow
            .frames()
            .last()
            .is_some_and(|top| top.sp <= target + MAX_PUSHED)
        {
            session.shadow.doubt_inlined_calls();
        }
    });
}

/// Frees the lanes of the interrupted hooks that a jump to `target` leaves.
fn leave_hooks(target: usize, sp: usize) {
    let Some(thread) = Thread::current().filter(|thread| thread.lanes[0].holder().is_some()) else {
        return;
    };
    Local::unobserved(|| {
        let signal_stack = sys::signal_stack();
        let is_left = |holder| holder == target || is_below(holder, target, &signal_stack);
        let Some(first) = thread
            .lanes
            .iter()
            .position(|lane| lane.holder().is_some_and(is_left))
        else {
            return;
        };
        for (index, lane) in thread.lanes.iter().enumerate().skip(first) {
            // SAFETY: The jump leaves the first hook, and the later ones have interrupted that.
            unsafe { lane.abandon() };
            if let Some(mut claim) = lane.claim(sp).filter(|_| index > first) {
                claim
                    .shadow()
                    .as_mut()
                    .map(|shadow| shadow.pop_while(|_| true));
            }
        }
    });
}

/// `exit`, `_exit` and `exec`. If an `exec` fails, counting simply goes on.
pub fn program_ends(call: Noticed) {
    // The child of a `vfork` shares our memory, but its end is not ours.
    if let Some(header) = process::header().filter(|header| header.pid.get() == sys::pid() as u64) {
        if_counting(call.sp, |session| session.note_name());
        table::stamp(&header.end, oxprof_counter::moment());
    }
}
