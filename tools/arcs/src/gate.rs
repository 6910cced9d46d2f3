// SPDX-License-Identifier: MIT OR Apache-2.0

//! The gate through which the library must pass before it makes a system call.
//!
//! The gate is open until the program enters a [sandbox](crate::sandbox) that forbids one of those
//! calls. It then closes for good, in this process and in those that it forks.

use crate::sys;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// How many pauses [`close`] waits for other threads, which makes at least a second. The wait needs
/// a limit because a signal handler can jump away from a pass, which is then never dropped.
const PATIENCE: usize = 20_000;

static CLOSED: AtomicBool = AtomicBool::new(false);
/// How many of [`Pass`] exist.
static PASSES: AtomicUsize = AtomicUsize::new(0);

/// The right to make system calls.
pub struct Pass(());

/// Returns a pass, unless the gate is closed.
#[inline(always)]
pub fn pass() -> Option<Pass> {
    // The pass is counted before the flag is read, and `close` does the opposite. So either this
    // thread sees the flag, or `close` sees the pass.
    PASSES.fetch_add(1, SeqCst);
    let pass = Pass(());
    (!is_closed()).then_some(pass)
}

impl Drop for Pass {
    #[inline(always)]
    fn drop(&mut self) {
        // The child of a fork resets the count, so it can be 0.
        let _ = PASSES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

pub fn is_closed() -> bool {
    CLOSED.load(SeqCst)
}

/// Closes the gate, and waits until the threads that have passed it are done. A filter can apply to
/// all threads at once.
pub fn close(_own: Pass) {
    CLOSED.store(true, SeqCst);
    let waits = (0..PATIENCE).take_while(|_| PASSES.load(SeqCst) > 1);
    waits.for_each(|_| sys::pause());
}

/// Resets the count in the child of a fork, where the passes of other threads are never dropped.
pub fn forget_other_threads() {
    PASSES.store(0, SeqCst);
}
