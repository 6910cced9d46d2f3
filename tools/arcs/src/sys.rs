// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a session needs from the kernel, without `malloc` or a cancellation point.

use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Holds back every signal, and keeps `errno`, until it is dropped.
pub struct Undisturbed {
    mask: u64,
    errno: libc::c_int,
}

impl Undisturbed {
    pub fn begin() -> Self {
        // SAFETY: glibc gives each thread a valid `errno`.
        let errno = unsafe { *libc::__errno_location() };
        Self {
            mask: set_mask(u64::MAX),
            errno,
        }
    }
}

impl Drop for Undisturbed {
    fn drop(&mut self) {
        // SAFETY: As above.
        unsafe { *libc::__errno_location() = self.errno };
        set_mask(self.mask);
    }
}

/// Unlike `pthread_sigmask`, this can also block the signal that cancels a thread.
fn set_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: Both sets have the size that is stated.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &mask,
            &mut old,
            8,
        )
    };
    old
}

/// An address in the caller's frame.
#[inline(always)]
pub fn stack_pointer() -> usize {
    let mark = 0u8;
    std::hint::black_box(&raw const mark) as usize
}

/// The stack on which this thread's signal handlers may run; empty if there is none.
pub fn signal_stack() -> Range<usize> {
    let mut stack = libc::stack_t {
        ss_sp: ptr::null_mut(),
        ss_flags: 0,
        ss_size: 0,
    };
    // SAFETY: This only reads the setting.
    unsafe { libc::sigaltstack(ptr::null(), &mut stack) };
    stack.ss_sp as usize..(stack.ss_sp as usize).saturating_add(stack.ss_size)
}

pub fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn tid() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

pub fn thread_exists(tid: i32) -> bool {
    // SAFETY: Signal 0 sends nothing.
    let found = unsafe { libc::syscall(libc::SYS_tgkill, pid(), tid, 0) } == 0;
    found || std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
}

/// The thread's name, padded with NULs.
pub fn thread_name() -> [u64; 2] {
    let mut name = [0u64; 2];
    // SAFETY: A name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, &mut name) };
    name
}

/// New memory, full of zeros.
pub fn map_memory(bytes: usize) -> Option<NonNull<u8>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: The kernel picks a free address.
    let start =
        unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
    NonNull::new(start.ok()?.cast())
}

pub fn open(path: impl rustix::path::Arg) -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::fs::open(path, flags, Mode::empty()).ok()
}

/// All of a file in /proc.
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
pub fn complain(message: std::fmt::Arguments<'_>) {
    let line = format!("liboxprof_arcs.so: {message}\n");
    // SAFETY: At worst the program has closed it, and the write fails.
    let _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(2) }, line.as_bytes());
}

/// A lock that the child of a fork can take over from a thread that did not come along.
pub struct ForkLock<T>(UnsafeCell<Mutex<T>>);

// SAFETY: It is a mutex but for `recover`, whose caller rules out other users.
unsafe impl<T: Send> Sync for ForkLock<T> {}

impl<T> ForkLock<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(Mutex::new(value)))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        // SAFETY: Only `recover` writes to the cell.
        unsafe { &*self.0.get() }
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// If the lock was held at the fork, frees it and replaces its half-changed value.
    ///
    /// # Safety
    ///
    /// No living thread uses the lock meanwhile.
    pub unsafe fn recover(&self, fresh: T) {
        // SAFETY: The caller has it to itself.
        unsafe {
            if matches!((*self.0.get()).try_lock(), Err(TryLockError::WouldBlock)) {
                self.0.get().write(Mutex::new(fresh));
            }
        }
    }
}
