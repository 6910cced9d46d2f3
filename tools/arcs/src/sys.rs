// SPDX-License-Identifier: MIT OR Apache-2.0

//! Wrappers for the system calls that the library makes.
//!
//! None of them calls the program's `malloc` or is a cancellation point, so all are safe in a hook.

use crate::arch::system_call;
use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Blocks every signal until it is dropped, and then restores the signal mask and `errno`.
pub struct SignalsBlocked {
    mask: u64,
    errno: libc::c_int,
}

impl SignalsBlocked {
    pub fn begin() -> Self {
        // SAFETY: `__errno_location` returns a valid pointer to the calling thread's `errno`.
        let errno = unsafe { *libc::__errno_location() };
        let mask = set_mask(u64::MAX);
        Self { mask, errno }
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: `__errno_location` returns a valid pointer, and only this thread uses that
        // `errno`.
        unsafe { *libc::__errno_location() = self.errno };
        set_mask(self.mask);
    }
}

/// Sets the thread's signal mask, and returns the old one. Unlike `pthread_sigmask`, this can also
/// block the signal by which glibc cancels a thread.
fn set_mask(mask: u64) -> u64 {
    let (mut old, how) = (0u64, libc::SIG_SETMASK as usize);
    let arguments = [how, &raw const mask as usize, &raw mut old as usize, 8];
    // SAFETY: The kernel reads 8 bytes from `mask` and writes 8 bytes to `old`, and both are `u64`.
    unsafe { system_call(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// Sleeps for 50 microseconds, to let another thread finish something.
pub fn pause() {
    let (tv_sec, tv_nsec) = (0, 50_000);
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec, tv_nsec });
}

/// An address in the caller's stack frame, which is close enough to its stack pointer.
#[inline(always)]
pub fn stack_pointer() -> usize {
    let mark = 0u8;
    std::hint::black_box(&raw const mark) as usize
}

/// The thread's alternate signal stack; empty if there is none.
pub fn signal_stack() -> Range<usize> {
    let mut stack = libc::stack_t {
        ss_sp: ptr::null_mut(),
        ss_flags: 0,
        ss_size: 0,
    };
    // SAFETY: With a null first argument the call changes nothing, and it writes only to `stack`.
    unsafe { libc::sigaltstack(ptr::null(), &mut stack) };
    stack.ss_sp as usize..(stack.ss_sp as usize).saturating_add(stack.ss_size)
}

pub fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn tid() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Whether this process still has a thread with the ID `tid`.
pub fn thread_exists(tid: i32) -> bool {
    // SAFETY: The call takes no pointer, and signal 0 only checks that the thread exists.
    let result = unsafe { system_call(libc::SYS_tgkill, [pid() as usize, tid as usize, 0, 0]) };
    result != -libc::ESRCH as isize
}

/// The thread's name, padded with NULs.
pub fn thread_name() -> [u64; 2] {
    let mut name = [0u64; 2];
    let arguments = [libc::PR_GET_NAME as usize, &raw mut name as usize, 0, 0];
    // SAFETY: `PR_GET_NAME` writes at most 16 bytes, which is the size of `name`.
    unsafe { system_call(libc::SYS_prctl, arguments) };
    name
}

/// Maps new memory, which is full of zeros.
pub fn map_memory(bytes: usize) -> Option<NonNull<u8>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: With a null address the kernel picks a free range, so no memory is replaced.
    let start = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
    NonNull::new(start.ok()?.cast())
}

/// Maps the bytes `range` of `file`: for writing through to the file if `shared`, and else
/// read-only.
pub fn map_file(file: &OwnedFd, range: Range<usize>, shared: bool) -> rustix::io::Result<*mut u8> {
    let (access, flags) = if shared {
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED)
    } else {
        (ProtFlags::READ, MapFlags::PRIVATE)
    };
    let (offset, bytes) = (range.start as u64, range.len());
    // SAFETY: With a null address and no `MAP_FIXED`, the kernel picks a free range.
    Ok(unsafe { mmap(ptr::null_mut(), bytes, access, flags, file, offset) }?.cast())
}

/// Opens `path` for reading, without blocking on a FIFO or acquiring a terminal.
pub fn open(path: impl rustix::path::Arg) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::fs::openat(rustix::fs::CWD, path, flags, Mode::empty()).ok()
}

/// Reads the whole of a file in `/proc`.
pub fn read(path: &CStr) -> Option<Vec<u8>> {
    let file = open(path)?;
    let mut bytes = Vec::new();
    loop {
        bytes.try_reserve(4096).ok()?;
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes)).ok()? == 0 {
            return Some(bytes);
        }
    }
}

/// Says why nothing will be counted, on one line of standard error.
pub fn warn(message: std::fmt::Arguments<'_>) {
    let line = format!("liboxprof_arcs.so: {message}\n");
    // SAFETY: The descriptor is borrowed for one `write`. If the program has closed it, the write
    // fails.
    let _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(2) }, line.as_bytes());
}

/// A mutex that can be reset in the child of a fork.
///
/// Only the forking thread exists in the child. If another thread held the mutex, nobody would ever
/// unlock it.
pub struct ForkLock<T>(UnsafeCell<Mutex<T>>);

// SAFETY: All access goes through the mutex, except in `recover`, whose caller rules out other
// users.
unsafe impl<T: Send> Sync for ForkLock<T> {}

impl<T> ForkLock<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(Mutex::new(value)))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        // SAFETY: Only `recover` writes to the cell, and its caller promises that no `lock`
        // overlaps it.
        unsafe { &*self.0.get() }
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// If the lock was held at the fork, unlocks it and replaces its half-changed value with
    /// `fresh`.
    ///
    /// # Safety
    ///
    /// No living thread uses the lock meanwhile.
    pub unsafe fn recover(&self, fresh: T) {
        // SAFETY: The caller promises that no living thread refers to the mutex, so it may be
        // overwritten.
        unsafe {
            if matches!((*self.0.get()).try_lock(), Err(TryLockError::WouldBlock)) {
                self.0.get().write(Mutex::new(fresh));
            }
        }
    }
}
