// SPDX-License-Identifier: MIT OR Apache-2.0

//! Measures what the hooks themselves cost, by calling an empty function through them.

use crate::shadow::{FRACTION, Overhead};
use crate::thread::Local;
use crate::{process, session};
use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The addresses of the two functions, which no real one has.
const LOOP: usize = 1;
const EMPTY: usize = 2;
const BATCHES: usize = 15;
const CALLS: u64 = 128;

static OVERHEAD: OnceLock<Overhead> = OnceLock::new();

type Hook = unsafe extern "C" fn(usize, usize);

unsafe extern "C" {
    fn oxprof_arcs___cyg_profile_func_enter(address: usize, return_address: usize);
    fn oxprof_arcs___cyg_profile_func_exit(address: usize, return_address: usize);
}

/// The cost of the hooks; none until it has been measured.
pub fn overhead() -> Overhead {
    OVERHEAD.get().copied().unwrap_or_default()
}

/// What stands for the record of the function at `address`, if it is one of ours.
pub fn function(address: usize) -> Option<u32> {
    matches!(address, LOOP | EMPTY).then(|| !(address as u32))
}

/// Measures, if no thread has done so. The child of a fork keeps its parent's result.
pub fn once(sp: usize) {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Relaxed) {
        return;
    }
    let hooks = black_box([
        oxprof_arcs___cyg_profile_func_enter as Hook,
        oxprof_arcs___cyg_profile_func_exit,
    ]);
    // Even a copy may call the program's own `memcpy`, so all but the loop is unobserved.
    let mut costs = Local::unobserved(|| vec![[0; BATCHES]; 2]);
    for batch in 0..BATCHES {
        call_loop(hooks);
        session::run(sp, |session| {
            let (outer, inner) = (function(LOOP)?, function(EMPTY)?);
            for (costs, (caller, callee)) in costs.iter_mut().zip([(outer, inner), (0, outer)]) {
                let (arc, _) = session.shadow.arc(caller, callee)?;
                costs[batch] = arc.self_cost.take();
            }
            Some(())
        });
    }
    Local::unobserved(move || {
        let [after_enter, after_exit] = [0, 1].map(|hook| {
            costs[hook].sort_unstable();
            ((costs[hook][BATCHES / 2] << FRACTION) / CALLS) as i64
        });
        let _ = OVERHEAD.set(Overhead {
            after_enter,
            after_exit,
        });
        process::next_epoch();
        if let Some(header) = process::header() {
            process::stamp_start(header);
        }
    });
}

#[inline(never)]
fn call_loop(hooks: [Hook; 2]) {
    // SAFETY: The hooks only compare these addresses, and search for no return address of 0.
    unsafe {
        hooks[0](LOOP, 0);
        (0..CALLS).for_each(|_| call_empty(hooks[0], hooks[1]));
        hooks[1](LOOP, 0);
    }
}

#[inline(never)]
fn call_empty(enter: Hook, exit: Hook) {
    // SAFETY: As above.
    unsafe {
        enter(EMPTY, 0);
        exit(EMPTY, 0);
    }
}
