// SPDX-License-Identifier: MIT OR Apache-2.0

//! Starts counting in a process or a thread, and cleans up after a thread that has exited.
//!
//! A hook may be called before the library's constructor, and the library is told of no new thread
//! or fork. So everything is set up on demand, by the first call of [`slow_path()`] that needs it.
//!
//! Lock order: `EXITED`, then the heap's lock.

use crate::slow_path::{self, SlowPath};
use crate::sys::{self, ForkLock};
use crate::thread::{Local, Thread};
use crate::{calibrate, epoch, gate, heap, process, settings, side_stack, stacks, unloading};
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The threads whose state is to be freed once the kernel says that they are gone.
static EXITED: ForkLock<Vec<ExitedThread>> = ForkLock::new(Vec::new());

/// Captures what the program might change later: its environment, its working directory and the
/// list of its libraries. The library's constructor calls this.
pub fn prepare() {
    exit_key();
    let Some(_pass) = gate::pass() else {
        return;
    };
    Local::uncounted(|| {
        if heap::has_room() {
            settings::settings();
            unloading::find_permanent_code();
        }
    });
}

/// Runs `work` on the slow path, after setting up the calling thread and its process if need be.
///
/// `sp` is the stack pointer of the program's function that called the library. The result is
/// `None` if `work` returns `None` or could not be run.
pub fn slow_path(sp: usize, work: impl FnOnce(&mut SlowPath<'_>) -> Option<()>) -> Option<()> {
    if Local::get().in_library.get() || epoch::current() == epoch::OFF {
        return None;
    }
    let _pass = gate::pass()?;
    // The side stack also keeps signals blocked, so that no handler is calibrated with the hooks.
    let start = || side_stack::run(|| start_thread(sp))?;
    slow_path::run(Thread::current().or_else(start)?, sp, work)
}

#[cold]
fn start_thread(sp: usize) -> Option<&'static Thread> {
    let thread = Local::uncounted(|| {
        // A signal handler may have set the thread up before signals were blocked.
        if let Some(thread) = Thread::current() {
            return Some(thread);
        }
        let epoch_word = start_process().filter(|_| heap::has_room())?;
        EXITED.lock().retain(|old| sys::thread_exists(old.tid));
        let parent = Local::get().thread.get();
        let thread = Thread::create(epoch_word)?;
        if let Some(key) = exit_key() {
            // SAFETY: `exit_key` created the key. The value is never read; it only has to be other
            // than null for the destructor to run.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
        }
        if let Some(parent) = parent {
            slow_path::inherit(thread, parent, sp);
        }
        Some(thread)
    })??;
    calibrate::once(thread, sp);
    Some(thread)
}

/// Starts counting in this process unless that is done, and returns the epoch word if it counts.
fn start_process() -> Option<&'static AtomicU64> {
    /// How many of this process's ancestors, since the last `exec`, have started counting.
    static FORKS: AtomicU64 = AtomicU64::new(0);
    let word = epoch::map_word()?;
    loop {
        match word.compare_exchange(epoch::UNSTARTED, epoch::STARTING, SeqCst, SeqCst) {
            Err(epoch::FIRST..) => return Some(word),
            Err(epoch::OFF) => return None,
            Err(_) => sys::pause(),
            Ok(_) => {
                let forks = FORKS.fetch_add(1, SeqCst);
                if forks > 0 {
                    // SAFETY: This thread has set `STARTING`. Every other thread of the child waits
                    // in this loop before it takes a lock or allocates.
                    unsafe {
                        heap::recover();
                        process::recover();
                        stacks::recover();
                        EXITED.recover(Vec::new());
                    }
                    // These threads were the parent's. Their counters are not mapped in the child,
                    // so dropping them would unmap whatever is at those addresses.
                    EXITED.lock().drain(..).for_each(std::mem::forget);
                    unloading::forget_other_threads();
                    gate::forget_other_threads();
                }
                let started = process::lock().begin();
                let first = (forks + 1) * epoch::FIRST;
                word.store(started.map_or(epoch::OFF, |()| first), SeqCst);
            }
        }
    }
}

/// The pthread key whose destructor, [`thread_exits`], tells the library that a thread is ending.
///
/// The constructor creates the key early for two reasons. glibc calls the program's `calloc` to set
/// any key but the first 32, and a fork must not find the `OnceLock` half initialised.
fn exit_key() -> Option<libc::pthread_key_t> {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: The library is linked with `-z nodelete`, so the destructor is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(thread_exits)) } == 0).then_some(key)
    })
}

/// Ends the calls that an exiting thread still has in progress, and adds the thread to `EXITED`.
extern "C" fn thread_exits(_: *mut c_void) {
    if Thread::current().is_none() {
        return;
    }
    slow_path(sys::stack_pointer(), |slow| {
        slow.shadow.pop_while(|_| true);
        slow.store_thread_name();
        let (tid, thread) = (sys::tid(), std::ptr::from_ref(slow.thread).cast_mut());
        let mut exited = EXITED.lock();
        exited.try_reserve(1).ok()?;
        exited.push(ExitedThread { tid, thread });
        Some(())
    });
}

/// Owns the state of a thread that is ending.
///
/// The thread cannot free its own state, because the destructors of other keys may still call
/// hooks. The next thread to start frees the state instead.
struct ExitedThread {
    tid: i32,
    thread: *mut Thread,
}

// SAFETY: Another thread uses the pointer only to free the state, after the owner is gone.
unsafe impl Send for ExitedThread {}

impl Drop for ExitedThread {
    fn drop(&mut self) {
        // SAFETY: `Thread::create` leaked this box. `start_thread` drops an entry only when its
        // thread, the one user of the box, no longer exists.
        drop(unsafe { Box::from_raw(self.thread) });
    }
}
