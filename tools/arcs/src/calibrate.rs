// SPDX-License-Identifier: MIT OR Apache-2.0

//! Measures what the hooks themselves cost, by calling an empty function through them.

use crate::overhead::{EMPTY, FRACTION, LOOP, MEASURED, Overhead, probe};
use crate::thread::{Local, Thread};
use crate::{epoch, process, slow_path};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How many measurements are made. Their median is used, so an interrupted one does no harm.
const BATCHES: usize = 15;
/// How many calls of the empty function one measurement covers.
const CALLS: u64 = 128;

type Hook = unsafe extern "C" fn(usize, usize);

unsafe extern "C" {
    fn oxprof_arcs___cyg_profile_func_enter(address: usize, return_address: usize);
    fn oxprof_arcs___cyg_profile_func_exit(address: usize, return_address: usize);
}

/// Measures the overhead on `thread`, which is the calling thread, unless some thread has done so.
///
/// The self cost of the empty function is the overhead after an enter hook. The self cost of the
/// loop that calls it is the overhead after an exit hook. The child of a fork keeps its parent's
/// result.
pub fn once(thread: &'static Thread, sp: usize) {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Relaxed) {
        return;
    }
    let hooks = black_box([
        oxprof_arcs___cyg_profile_func_enter as Hook,
        oxprof_arcs___cyg_profile_func_exit,
    ]);
    // Even a copy may call the program's own instrumented `memcpy`, so only the loop runs with the
    // hooks switched on.
    let Some(mut costs) = Local::uncounted(|| vec![[0; BATCHES]; 2]) else {
        return;
    };
    for batch in 0..BATCHES {
        call_loop(hooks);
        slow_path::run(thread, sp, |slow| {
            let (outer, inner) = (probe(LOOP)?, probe(EMPTY)?);
            for (costs, (caller, callee)) in costs.iter_mut().zip([(outer, inner), (0, outer)]) {
                let (arc, _) = slow.shadow.arcs.get(caller, callee)?;
                costs[batch] = arc.self_cost.take();
            }
            Some(())
        });
    }
    Local::uncounted(move || {
        let [after_enter, after_exit] = [0, 1].map(|hook| {
            costs[hook].sort_unstable();
            ((costs[hook][BATCHES / 2] << FRACTION) / CALLS) as i64
        });
        let _ = MEASURED.set(Overhead {
            after_enter,
            after_exit,
        });
        // Every thread picks the result up on its next slow path. The time that the calibration
        // took is not the program's, so the run begins again here.
        epoch::advance();
        if let Some(header) = process::header() {
            process::stamp_start(header);
        }
    });
}

#[inline(never)]
fn call_loop(hooks: [Hook; 2]) {
    // SAFETY: The hooks never read through a function's address, and a return address of 0 keeps
    // them from searching the stack.
    unsafe {
        hooks[0](LOOP, 0);
        (0..CALLS).for_each(|_| call_empty(hooks[0], hooks[1]));
        hooks[1](LOOP, 0);
    }
}

#[inline(never)]
fn call_empty(enter: Hook, exit: Hook) {
    // SAFETY: The hooks only compare `EMPTY` with other addresses, and do not search the stack for
    // a return address of 0.
    unsafe {
        enter(EMPTY, 0);
        exit(EMPTY, 0);
    }
}
