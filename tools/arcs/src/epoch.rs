// SPDX-License-Identifier: MIT OR Apache-2.0

//! The epoch: one word that tells a hook whether all that its thread has cached is still true.
//!
//! The fast path relies on knowing which function is at an address and which table to count in. A
//! `dlclose` or a `fork` can change either, so each changes the epoch. A hook compares the epoch
//! with the one that it last saw, and takes the slow path if they differ.
//!
//! From [`FIRST`] on, the high half of the word counts forks and the low half counts other changes.
//! The word has a page to itself, which the kernel clears in the child of any kind of fork
//! (`MADV_WIPEONFORK`). A child therefore finds [`UNSTARTED`] even if it bypassed libc's `fork`.

use crate::sys;
use rustix::mm::{Advice, madvise};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst};

/// This process has not begun to count.
pub const UNSTARTED: u64 = 0;
/// One thread is setting the process up, and any other must wait.
pub const STARTING: u64 = 1;
/// Setting up has failed or the process is in a sandbox, so it counts nothing.
pub const OFF: u64 = 2;
/// The lowest epoch in which a process counts.
pub const FIRST: u64 = 1 << 32;
/// A value that the word never has. A lane that is given this epoch takes the slow path next.
pub const NEVER: u64 = u64::MAX;

static WORD: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());

fn word() -> Option<&'static AtomicU64> {
    // SAFETY: The pointer is null, or `map_word` set it to a page that is never unmapped.
    unsafe { WORD.load(SeqCst).as_ref() }
}

/// The word itself, whose page is mapped by the first call.
pub fn map_word() -> Option<&'static AtomicU64> {
    if word().is_none() {
        let size = rustix::param::page_size();
        let page = sys::map_memory(size)?.as_ptr();
        // SAFETY: The page is new, and will hold only the word, for which zero is a valid value.
        unsafe { madvise(page.cast(), size, Advice::LinuxWipeOnFork) }.ok()?;
        let _ = WORD.compare_exchange(ptr::null_mut(), page.cast(), SeqCst, SeqCst);
    }
    word()
}

/// The present epoch.
pub fn current() -> u64 {
    word().map_or(UNSTARTED, |word| word.load(SeqCst))
}

/// Begins a new epoch, which sends the next hook of every thread down the slow path.
pub fn advance() {
    let next = |now: u64| (now & !0xffff_ffff) | u64::from((now as u32).wrapping_add(1));
    word().map(|word| word.fetch_update(SeqCst, SeqCst, |now| (now >= FIRST).then(|| next(now))));
}

/// Keeps every hook of this process off both paths from now on.
pub fn switch_off() {
    if let Some(word) = word() {
        word.store(OFF, SeqCst);
    }
}
