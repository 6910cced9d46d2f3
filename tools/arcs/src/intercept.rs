// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the library does just before the program leaves a function other than by returning.
//!
//! `longjmp`, a switch of context, an exception, `_exit` and `exec` all skip the exit hooks. The
//! library therefore intercepts the functions that do those things, and `exports.rs` pairs each of
//! them with an action in this file. An action gets the intercepted call's arguments and
//! the stack pointer of its caller.

use crate::arch::Arguments;
use crate::slow_path::SlowPath;
use crate::stacks::{self, Bounds, is_below};
use crate::thread::{Lane, Local, Thread};
use crate::{arch, gate, lifecycle, process, side_stack, sys, table};
use std::ffi::c_void;

/// A context that has never run has its stack pointer this close to the end of its stack.
const FRESH_CONTEXT: usize = 512;

/// How many bytes of pushed arguments may be on the stack when an exception lands.
const MAX_PUSHED: usize = 256;

unsafe extern "C" {
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

/// Runs `work` on the slow path, unless this thread has never called an instrumented function.
fn if_counting(sp: usize, work: impl FnOnce(&mut SlowPath<'_>)) {
    if Local::get().thread.get().is_some() {
        lifecycle::slow_path(sp, |slow| {
            work(slow);
            Some(())
        });
    }
}

/// Runs before `longjmp` and its variants.
///
/// # Safety
///
/// `buffer` points to a `jmp_buf` that `setjmp` has filled.
pub unsafe fn long_jump(&[buffer, ..]: &Arguments, sp: usize) {
    // SAFETY: The caller promises that `setjmp` has filled the buffer.
    let target = unsafe { arch::jump_target(buffer as *const usize) };
    free_lanes(target, sp);
    if_counting(sp, |slow| jump(slow, sp, target, None));
}

/// Runs before `setcontext`.
///
/// # Safety
///
/// `context` points to a valid `ucontext_t`.
pub unsafe fn set_context(&[context, ..]: &Arguments, sp: usize) {
    let machine = context as *const libc::ucontext_t;
    // SAFETY: The caller promises a valid context, which is all that either call needs.
    unsafe {
        free_lanes(arch::context_sp(&(*machine).uc_mcontext), sp);
        switch_to(context, sp);
    }
}

/// Runs before `swapcontext`. Unlike [`set_context`], it frees no [lane](crate::thread::Lane),
/// because the program may switch back.
///
/// # Safety
///
/// `context` points to a valid `ucontext_t`.
pub unsafe fn swap_context(&[_, context, ..]: &Arguments, sp: usize) {
    // SAFETY: The caller promises a valid context.
    unsafe { switch_to(context, sp) }
}

/// Follows the switch to the stack of `context`.
///
/// # Safety
///
/// `context` points to a valid `ucontext_t`.
unsafe fn switch_to(context: usize, sp: usize) {
    let context = context as *const libc::ucontext_t;
    // SAFETY: The caller promises a valid context, whose registers are therefore filled in.
    let target = arch::context_sp(unsafe { &(*context).uc_mcontext });
    // SAFETY: The field lies within that context. It may hold anything unless `makecontext` has
    // used it, but its values are only compared.
    let stack = unsafe { (&raw const (*context).uc_stack).read_volatile() };
    let start = stack.ss_sp as usize;
    let end = start.wrapping_add(stack.ss_size);
    let fresh = Some(Bounds { start, end })
        .filter(|bounds| bounds.contains(target) && end - target <= FRESH_CONTEXT);
    // A new coroutine's stack is recorded even if nothing has been counted yet, because the first
    // instrumented function may be the coroutine's.
    if process::header().is_some() || Local::get().thread.get().is_some() || fresh.is_some() {
        lifecycle::slow_path(sp, |slow| {
            jump(slow, sp, target, fresh);
            Some(())
        });
    }
}

/// Follows a jump of the stack pointer from `sp` to `target`. `fresh` is the stack of the coroutine
/// that the jump starts, if it starts one.
fn jump(slow: &mut SlowPath<'_>, sp: usize, target: usize, fresh: Option<Bounds>) {
    let stacks = &mut slow.stacks;
    stacks.announce(sp, target, fresh, slow.lane, slow.shadow);
    if stacks.is_switching() {
        slow.thread.close_fast_path();
    }
}

/// Runs before `_Unwind_SetIP`, which a language's runtime calls on its way to a `catch` block or a
/// cleanup.
///
/// # Safety
///
/// `context` points to the unwinder's context.
pub unsafe fn landing_pad(&[context, ..]: &Arguments, sp: usize) {
    // The context's canonical frame address is that of the frame that the unwinder has just left,
    // which equals the stack pointer of the frame that it will resume.
    // SAFETY: The caller promises that this is the unwinder's context.
    let target = unsafe { _Unwind_GetCFA(context as *mut c_void) };
    free_lanes(target, sp);
    if_counting(sp, |slow| {
        stacks::unwind(slow.shadow, sp, target);
        // If the call on top has an older stack frame, the exception has not touched the calls
        // inlined there.
        let top = slow.shadow.frames().last();
        if top.is_some_and(|top| top.sp <= target + MAX_PUSHED) {
            slow.shadow.push_stand_in();
        }
    });
}

/// When a signal handler jumps to `target`, frees the lanes of the interrupted hooks that it
/// leaves.
#[inline(never)]
fn free_lanes(target: usize, sp: usize) {
    let Some(thread) = Thread::current().filter(|thread| thread.lanes[0].holder().is_some()) else {
        return;
    };
    let Some(_pass) = gate::pass() else {
        return;
    };
    Local::uncounted(|| {
        let signal_stack = sys::signal_stack();
        let is_left = |holder| holder == target || is_below(holder, target, &signal_stack);
        let is_kept = |lane: &&Lane| !lane.holder().is_some_and(is_left);
        for (index, lane) in thread.lanes.iter().skip_while(is_kept).enumerate() {
            // SAFETY: The jump leaves the hook that holds the first of these lanes. Hooks in the
            // later lanes interrupted that hook, so the jump leaves them too.
            unsafe { lane.abandon() };
            // The later lanes hold only the calls of handlers, all of which are over.
            let mut claim = lane.claim(sp).filter(|_| index > 0);
            if let Some(Some(shadow)) = claim.as_mut().map(|claim| claim.shadow()) {
                shadow.pop_while(|_| true);
            }
        }
    });
}

/// Stores the time of the program's end. This runs at `exit`, and before `_exit` and `exec`.
///
/// If an `exec` fails, counting simply goes on.
pub fn program_ends(_: &Arguments, sp: usize) {
    let Some(_pass) = gate::pass() else {
        return;
    };
    // The child of a `vfork` shares the parent's memory, but must not end the parent's table.
    if let Some(header) = process::header().filter(|header| header.pid.get() == sys::pid() as u64) {
        if_counting(sp, |slow| slow.store_thread_name());
        side_stack::run(|| table::stamp(&header.end, oxprof_counter::moment()));
    }
}
