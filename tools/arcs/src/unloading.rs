// SPDX-License-Identifier: MIT OR Apache-2.0

//! Knows which addresses may change hands while a library is being unloaded.

use crate::process::next_epoch;
use crate::thread::Local;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// How many calls of `dlclose` are in progress.
static UNLOADING: AtomicUsize = AtomicUsize::new(0);
/// The code that was loaded with the program, and so is never unloaded.
static PERMANENT: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// Notes the code that is loaded now. It must be called before the program can call `dlopen`.
pub fn note_permanent() {
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut c_void,
    ) -> c_int {
        // SAFETY: The loader describes an object, and `all` is the vector below.
        let (base, segments, all) = unsafe {
            let segments =
                std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            (
                (*object).dlpi_addr,
                segments,
                &mut *all.cast::<Vec<Range<usize>>>(),
            )
        };
        for segment in segments
            .iter()
            .filter(|s| s.p_type == libc::PT_LOAD && s.p_flags & libc::PF_X != 0)
        {
            let start = base.wrapping_add(segment.p_vaddr) as usize;
            all.push(start..start + segment.p_memsz as usize);
        }
        0
    }

    let mut all = Vec::<Range<usize>>::new();
    // SAFETY: `note` is given what it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    let _ = PERMANENT.set(all);
}

/// Runs `dlclose`. From the moment that it unmaps a library, another thread may load a different
/// one there and call it, so meanwhile other threads remember no address that can be unloaded.
pub fn during<T>(close: impl FnOnce() -> T) -> T {
    let own = &Local::get().unloading;
    UNLOADING.fetch_add(1, SeqCst);
    own.set(own.get() + 1);
    next_epoch();
    let result = close();
    next_epoch();
    own.set(own.get() - 1);
    // The child of a fork may have reset it meanwhile.
    let _ = UNLOADING.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    result
}

/// Whether the code at `address` will be the same for the rest of this epoch.
pub fn is_settled(address: usize) -> bool {
    UNLOADING.load(SeqCst) <= Local::get().unloading.get()
        || PERMANENT
            .get()
            .is_some_and(|all| all.iter().any(|code| code.contains(&address)))
}

/// In the child of a fork, only the calling thread can still be in `dlclose`.
pub fn forget_other_threads() {
    UNLOADING.store(Local::get().unloading.get(), SeqCst);
}
