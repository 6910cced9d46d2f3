// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tracks calls of `dlclose`, during which an address may pass from one library to another.

use crate::{arch, epoch};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// How many calls of `dlclose` are in progress in the whole process.
static UNLOADING: AtomicUsize = AtomicUsize::new(0);
/// The code that was loaded with the program, and so is never unloaded.
static PERMANENT: OnceLock<Vec<Range<usize>>> = OnceLock::new();

arch::thread_variable!(unloading: Cell<usize>);

/// How many calls of `dlclose` the calling thread is in.
fn own_unloading() -> &'static Cell<usize> {
    // SAFETY: The variable begins as zeros, which are a valid `Cell<usize>`. A `Cell` is not
    // `Sync`, so the reference cannot leave the thread and outlive it.
    unsafe { &*unloading() }
}

/// Takes the code that is loaded as permanent. This must run before the program can call `dlopen`.
pub fn find_permanent_code() {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: The loader passes a valid description, and `all` is the vector below, which
        // nothing else uses during the iteration.
        let (info, all) = unsafe { (&*info, &mut *all.cast::<Vec<Range<usize>>>()) };
        // SAFETY: `dlpi_phdr` points to the object's `dlpi_phnum` program headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        for header in headers {
            if header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_X != 0 {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                all.push(start..start + header.p_memsz as usize);
            }
        }
        0
    }

    let mut all = Vec::<Range<usize>>::new();
    // SAFETY: `add` takes its last argument as a vector of this type, and `all` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    let _ = PERMANENT.set(all);
}

/// Runs `close`, which calls the real `dlclose`.
///
/// From the moment that a library is unmapped, another thread may load a different one at the same
/// address and call it. So while `close` runs, other threads cache no address that can be unloaded
/// (see [`is_stable`]), and the new epochs before and after it empty every cache.
pub fn during<T>(close: impl FnOnce() -> T) -> T {
    let own = own_unloading();
    UNLOADING.fetch_add(1, SeqCst);
    own.set(own.get() + 1);
    epoch::advance();
    let result = close();
    epoch::advance();
    own.set(own.get() - 1);
    // A destructor may have forked, and the child may have reset the count, so the count can be 0.
    let _ = UNLOADING.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    result
}

/// Whether the code at `address` stays the same for the rest of this epoch, and so may be cached.
pub fn is_stable(address: usize) -> bool {
    UNLOADING.load(SeqCst) <= own_unloading().get()
        || PERMANENT
            .get()
            .is_some_and(|all| all.iter().any(|code| code.contains(&address)))
}

/// Corrects the count in the child of a fork, where only the calling thread can be in `dlclose`.
pub fn forget_other_threads() {
    UNLOADING.store(own_unloading().get(), SeqCst);
}
