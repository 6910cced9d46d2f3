// SPDX-License-Identifier: MIT OR Apache-2.0

//! The library's own stacks, on which the slow path runs.
//!
//! The slow path needs several kilobytes of stack. A coroutine, or a signal handler on an alternate
//! stack, may have far less than that to spare.

use crate::{arch, sys};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// The size of a stack. Only the pages that are used take memory.
const BYTES: usize = 256 << 10;

/// The stacks that no thread is using. A slot is null, or owns a mapping of [`BYTES`] bytes.
static UNUSED: [AtomicPtr<u8>; 64] = [const { AtomicPtr::new(ptr::null_mut()) }; 64];

arch::thread_variable!(switched: Cell<bool>);

/// Runs `work` on one of the library's stacks, with signals blocked. Returns `None` if there is no
/// memory for a stack.
///
/// Signals must be blocked. The kernel would see that the thread is not on its alternate signal
/// stack, and would put a new handler's frame over those that are in use there.
#[inline(always)]
pub fn run<T>(work: impl FnOnce() -> T) -> Option<T> {
    let (mut work, mut result) = (Some(work), None);
    switch(&mut || result = work.take().map(|work| work()));
    result
}

#[inline(never)]
fn switch(mut work: &mut dyn FnMut()) {
    extern "C" fn call(work: *mut c_void) {
        // SAFETY: `switch` passes the address of its argument, and waits for this call to return.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }

    // SAFETY: The variable begins as zeros, which are a valid `Cell<bool>`, and the reference does
    // not leave this function.
    let switched = unsafe { &*switched() };
    if switched.get() {
        return work();
    }
    let _blocked = sys::SignalsBlocked::begin();
    let Some(stack) = take() else {
        return;
    };
    switched.set(true);
    // SAFETY: `take` gave this thread the whole mapping, whose end is aligned to a page.
    unsafe { arch::call_on_stack(call, (&raw mut work).cast(), stack.add(BYTES)) };
    switched.set(false);
    give_back(stack);
}

fn take() -> Option<*mut u8> {
    let full = UNUSED.iter().filter(|slot| !slot.load(SeqCst).is_null());
    let mut taken = full.map(|slot| slot.swap(ptr::null_mut(), SeqCst));
    let unused = taken.find(|stack| !stack.is_null());
    unused.or_else(|| Some(sys::map_memory(BYTES)?.as_ptr()))
}

fn give_back(stack: *mut u8) {
    let fill = |slot: &AtomicPtr<u8>| slot.compare_exchange(ptr::null_mut(), stack, SeqCst, SeqCst);
    if !UNUSED.iter().any(|slot| fill(slot).is_ok()) {
        // SAFETY: `take` mapped this range, and the thread has left it.
        let _ = unsafe { rustix::mm::munmap(stack.cast(), BYTES) };
    }
}
