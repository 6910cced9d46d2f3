// SPDX-License-Identifier: GPL-2.0

//! Callbacks for the life of each thread: its creation, its wake-ups and its returns to a CPU.
//!
//! Two of the probes run at every task switch in the system. They ask [`SchedulerWatcher::is_due`]
//! first, and nearly always return at once. `sched_switch` is not used: a third probe would add half to
//! that cost, and a thread's state is still there to be read when it is woken.

use super::hooks::Probe;
use super::interrupt::Interrupt;
use super::kallsyms::Lookup;
use super::thread::{Thread, ITERATORS};
use crate::ffi;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Is told what happens to threads. IDs are those of the initial PID namespace.
///
/// The type is `'static` because the calls never stop if the [`SchedulerHooks`] are leaked.
pub(crate) trait SchedulerWatcher: Send + Sync + 'static {
    /// Whether the next two methods are to be called for the thread `tid` now. It must not sleep.
    fn is_due(&self, tid: u32) -> bool;
    /// `thread` is about to be woken, by the current task or by an interrupt's handler.
    fn waking(&self, irq: &Interrupt, thread: &Thread);
    /// The current task has just been given a CPU, and still has the stack with which it left one.
    fn resumed(&self, irq: &Interrupt);
    /// The current task has created `thread`, which has not run yet. This may sleep.
    fn created(&self, thread: &Thread);
    /// Follows [`Self::created`] for a thread that was made by a fork, once the kernel reports that fork.
    /// The threads of io_uring and vhost are made without one. This may sleep.
    fn forked(&self, thread: &Thread);
    /// The current task has loaded a new program, and has had the ID `old_tid` until then. A thread that
    /// was not its process's first has taken over that one's ID. This may sleep.
    fn executed(&self, thread: &Thread, old_tid: u32);
    /// The first thread of a process is exiting before another one, which may yet take over its ID.
    fn leader_left(&self, tid: u32);
}

/// Reports the threads of the whole system to a `T`, until this value is dropped. Registering and
/// dropping may sleep.
///
/// A probe is called after those that were registered earlier on the same tracepoint.
///
/// # Invariants
///
/// The data pointer of each probe points at the `T` in `watcher`.
pub(crate) struct SchedulerHooks<T: SchedulerWatcher> {
    probes: [Option<Probe>; 6],
    watcher: Arc<T>,
}

// SAFETY: The pointers in the probes are used only to unregister them, which any thread may do.
// `Arc<T>` is `Send` because a `SchedulerWatcher` is `Send` and `Sync`.
unsafe impl<T: SchedulerWatcher> Send for SchedulerHooks<T> {}

impl<T: SchedulerWatcher> SchedulerHooks<T> {
    /// Starts calling `watcher`. The first calls can come before this function returns.
    pub(crate) fn register(watcher: Arc<T>) -> Result<Self> {
        // `this` is built first so that its `drop` undoes a registration that fails half way.
        let probes = Default::default();
        let mut this = Self { probes, watcher };
        let data = Arc::as_ptr(&this.watcher).cast_mut().cast();
        let hooks = [
            (c"sched_exit_tp", Self::resume as *mut c_void),
            (c"sched_waking", Self::wake as *mut c_void),
            (c"sched_process_exit", Self::exit as *mut c_void),
            (c"sched_process_exec", Self::exec as *mut c_void),
            (c"sched_process_fork", Self::fork as *mut c_void),
            (c"task_newtask", Self::new_task as *mut c_void),
        ];
        for (probe, (name, function)) in this.probes.iter_mut().zip(hooks) {
            // SAFETY: Each function has the prototype that `include/trace/events` gives its tracepoint,
            // and each of those passes tasks that stay alive during the call. `drop` releases the
            // watcher only after it has dropped the probes and waited for a grace period.
            // INVARIANT: `data` points at the watcher.
            *probe = Some(unsafe { Probe::register(name, function, data) }?);
        }
        let mut lookup = Lookup::new()?;
        for (range, probe) in ITERATORS.iter().zip(this.probes.iter().flatten()) {
            let found = lookup.symbol(probe.iterator()).range;
            range[0].store(found.start);
            range[1].store(found.end);
        }
        Ok(this)
    }

    /// # Safety
    ///
    /// `data` must point at a `T` that stays alive during the call. The same holds for each probe below,
    /// whose tasks must also stay alive.
    unsafe extern "C" fn resume(data: *mut c_void, is_switch: bool) {
        // SAFETY: The caller keeps the `T` alive, and `T` is `Sync`.
        let watcher = unsafe { &*data.cast::<T>() };
        if is_switch && watcher.is_due(Thread::with_current(Thread::tid)) {
            Self::resume_slowly(watcher);
        }
    }

    #[cold]
    #[inline(never)]
    fn resume_slowly(watcher: &T) {
        Interrupt::in_scheduler(|irq| watcher.resumed(irq));
    }

    /// The watcher and the thread that a probe has been given.
    ///
    /// # Safety
    ///
    /// `data` must point at a `T`, and `task` at a task, and both must stay alive for `'a`.
    #[inline(always)]
    unsafe fn arguments<'a>(data: *mut c_void, task: *mut ffi::task_struct) -> (&'a T, &'a Thread) {
        // SAFETY: The caller keeps both alive. `T` is `Sync`, and `Thread` is a transparent wrapper.
        unsafe { (&*data.cast(), &*task.cast()) }
    }

    /// # Safety
    ///
    /// As for [`Self::resume`].
    unsafe extern "C" fn wake(data: *mut c_void, task: *mut ffi::task_struct) {
        // SAFETY: The caller keeps the watcher and the task that is being woken alive.
        let (watcher, thread) = unsafe { Self::arguments(data, task) };
        if watcher.is_due(thread.tid()) {
            Self::wake_slowly(watcher, thread);
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_slowly(watcher: &T, thread: &Thread) {
        Interrupt::in_scheduler(|irq| watcher.waking(irq, thread));
    }

    /// This tracepoint and the next two are SRCU readers in which no spinlock is held, so they may sleep.
    ///
    /// # Safety
    ///
    /// As for [`Self::resume`].
    unsafe extern "C" fn new_task(data: *mut c_void, task: *mut ffi::task_struct, _flags: u64) {
        // SAFETY: The caller keeps the watcher alive, and the new task cannot exit before it has run.
        let (watcher, thread) = unsafe { Self::arguments(data, task) };
        watcher.created(thread);
    }

    /// # Safety
    ///
    /// As for [`Self::resume`].
    unsafe extern "C" fn fork(
        data: *mut c_void,
        _parent: *mut ffi::task_struct,
        child: *mut ffi::task_struct,
    ) {
        // SAFETY: The caller keeps the watcher alive, and the child cannot exit before it has run.
        let (watcher, thread) = unsafe { Self::arguments(data, child) };
        watcher.forked(thread);
    }

    /// # Safety
    ///
    /// As for [`Self::resume`].
    unsafe extern "C" fn exec(
        data: *mut c_void,
        task: *mut ffi::task_struct,
        old_tid: ffi::pid_t,
        _: *mut ffi::linux_binprm,
    ) {
        // SAFETY: The caller keeps the watcher alive, and the task is the current one.
        let (watcher, thread) = unsafe { Self::arguments(data, task) };
        watcher.executed(thread, old_tid as u32);
    }

    /// # Safety
    ///
    /// As for [`Self::resume`].
    unsafe extern "C" fn exit(data: *mut c_void, task: *mut ffi::task_struct, group_dead: bool) {
        // SAFETY: The caller keeps the watcher alive, and the task is the current one.
        let (watcher, thread) = unsafe { Self::arguments(data, task) };
        if !group_dead && thread.tid() == thread.pid() {
            watcher.leader_left(thread.tid());
        }
    }
}

impl<T: SchedulerWatcher> Drop for SchedulerHooks<T> {
    fn drop(&mut self) {
        self.probes = Default::default();
        // Probes that are still running use the watcher, which is released when this returns.
        // SAFETY: Waiting for a grace period requires a context that may sleep. Unregistering the
        // probes has the same requirement, and this type is documented to be dropped in such a context.
        unsafe { ffi::oprofile_tracepoint_synchronize() };
    }
}
