// SPDX-License-Identifier: GPL-2.0

//! Probes on the kernel's tracepoints, and callbacks for the life cycles of processes.
//!
//! [`ProcessHooks`] attaches to the scheduler's fork, exec and exit tracepoints, and calls a
//! [`ProcessWatcher`]. It keeps its watcher alive, and stops the calls when it is dropped. The
//! drop waits for calls that are still running, so registering and dropping both need process
//! context and may sleep.

use super::task::Process;
use crate::ffi;
use core::ptr::null_mut;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Is told when a process forks, executes a program or exits.
///
/// Each method is called by the task that does so, and may sleep. The type is `'static` because the calls never stop if the [`ProcessHooks`] are leaked.
pub(crate) trait ProcessWatcher: Send + Sync + 'static {
    /// The current task has created the process `child`, which has not run yet. New threads are not
    /// reported.
    fn forked(&self, child: Process);
    /// The current task has loaded a new program, which has not run yet.
    fn executed(&self);
    /// The current task is exiting, and is the last thread of its process to do so.
    fn exited(&self);
    /// Follows [`Self::exited`] for the process `pid`, while that still has its mappings. It
    /// is not called for a kernel thread, or for a process that is killed for its memory.
    fn before_unmapping(&self, pid: u32);
}

/// A function that is attached to a tracepoint until this value is dropped.
///
/// Dropping a probe does not wait for calls of the function that have already begun.
///
/// # Invariants
///
/// `function` is registered with `data` on `tracepoint`, which is a static of the kernel image.
pub(super) struct Probe {
    tracepoint: *mut ffi::tracepoint,
    function: *mut c_void,
    data: *mut c_void,
}

impl Probe {
    /// Attaches `function` to the kernel's tracepoint `name`. Fails with `EOPNOTSUPP` if there is
    /// no such tracepoint.
    ///
    /// # Safety
    ///
    /// - `function` must be a C function that takes a data pointer and then the arguments of the
    ///   tracepoint.
    /// - Calling it with `data` must be safe from now until the probe has been dropped and a grace
    ///   period of `tracepoint_srcu` has passed.
    pub(super) unsafe fn register(
        name: &CStr,
        function: *mut c_void,
        data: *mut c_void,
    ) -> Result<Self> {
        /// The name that is wanted, and the tracepoint of that name once it has been found.
        type Search<'a> = (&'a CStr, *mut ffi::tracepoint);

        /// Stores `tracepoint` in `search` if it has the wanted name.
        ///
        /// # Safety
        ///
        /// `tracepoint` must be valid, and `search` must point at a `Search` that nothing else
        /// accesses during the call.
        unsafe extern "C" fn compare(tracepoint: *mut ffi::tracepoint, search: *mut c_void) {
            // SAFETY: The caller gives us exclusive access to a `Search` for this call.
            let search = unsafe { &mut *search.cast::<Search<'_>>() };
            // SAFETY: The tracepoint is valid, and its name is a static NUL-terminated string.
            let name = unsafe { CStr::from_char_ptr((*tracepoint).name) };
            if name == search.0 {
                search.1 = tracepoint;
            }
        }

        // The scheduler's tracepoints are not exported to modules, so they are found by name.
        let mut search: Search<'_> = (name, null_mut());
        // SAFETY: The function calls `compare` with each of the kernel's tracepoints in turn and
        // with our pointer to `search`, which it does not keep after it returns.
        unsafe { ffi::for_each_kernel_tracepoint(Some(compare), (&raw mut search).cast()) };
        let tracepoint = search.1;
        if tracepoint.is_null() {
            return Err(super::compat::error(ffi::EOPNOTSUPP));
        }
        // SAFETY: The tracepoint is part of the kernel image, so it is never freed. The caller
        // guarantees that `function` has its prototype and accepts `data` for long enough.
        to_result(unsafe { ffi::tracepoint_probe_register(tracepoint, function, data) })?;
        // INVARIANT: The registration has succeeded.
        Ok(Self {
            tracepoint,
            function,
            data,
        })
    }

    /// The address of the kernel's function that calls the tracepoint's probes one after the other.
    pub(super) fn iterator(&self) -> u64 {
        // SAFETY: By the type invariant the tracepoint is a static, and this field is never written.
        unsafe { (*self.tracepoint).iterator }.addr() as u64
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the tracepoint is valid and has this function registered
        // with this data. Removal then cannot fail: without memory, it installs a stub instead.
        unsafe { ffi::tracepoint_probe_unregister(self.tracepoint, self.function, self.data) };
    }
}

/// Reports every fork, exec and exit in the system to a `T`, until this value is dropped.
///
/// # Invariants
///
/// The data pointer of each probe points at the `T` in `watcher`.
pub(crate) struct ProcessHooks<T: ProcessWatcher> {
    probes: [Option<Probe>; 3],
    watcher: Arc<T>,
}

// SAFETY: The pointers in the probes are used only to unregister them, which any thread may do.
// `Arc<T>` is `Send` because a `ProcessWatcher` is `Send` and `Sync`.
unsafe impl<T: ProcessWatcher> Send for ProcessHooks<T> {}

impl<T: ProcessWatcher> ProcessHooks<T> {
    /// Starts calling `watcher`. The first calls can come before this function returns.
    pub(crate) fn register(watcher: Arc<T>) -> Result<Self> {
        // `this` is built first so that its `drop` undoes a registration that fails half way.
        let mut this = Self {
            probes: [None, None, None],
            watcher,
        };
        let data = Arc::as_ptr(&this.watcher).cast_mut().cast();
        let hooks = [
            (c"sched_process_fork", Self::fork as *mut c_void),
            (c"sched_process_exec", Self::exec as *mut c_void),
            (c"sched_process_exit", Self::exit as *mut c_void),
        ];
        for (probe, (name, function)) in this.probes.iter_mut().zip(hooks) {
            // SAFETY: Each function has the prototype that `include/trace/events/sched.h` gives its
            // tracepoint, and needs `data` to point at a live `T`. `drop` releases the watcher only
            // after it has dropped the probes and waited for a grace period.
            // INVARIANT: `data` points at the watcher.
            *probe = Some(unsafe { Probe::register(name, function, data) }?);
        }
        Ok(this)
    }

    /// The probe of `sched_process_fork`, which fires for new threads as well as new processes.
    ///
    /// # Safety
    ///
    /// `data` must point at a `T` that stays alive during the call, and `child` must be a new task
    /// that is not woken before the call returns.
    unsafe extern "C" fn fork(
        data: *mut c_void,
        _parent: *mut ffi::task_struct,
        child: *mut ffi::task_struct,
    ) {
        // SAFETY: The child has not run, so it cannot have exited. Its leader changes only when a
        // thread of its group executes a program, and that waits for the child to exit first.
        if unsafe { (*child).group_leader } == child {
            // SAFETY: The child cannot have exited, and we have just seen that it is its own
            // leader.
            let process = unsafe { Process::of(child, child) };
            // SAFETY: Our caller guarantees that `data` points at a `T` that outlives this call.
            unsafe { &*data.cast::<T>() }.forked(process);
        }
    }

    /// The probe of `sched_process_exec`.
    ///
    /// # Safety
    ///
    /// `data` must point at a `T` that stays alive during the call.
    unsafe extern "C" fn exec(
        data: *mut c_void,
        _: *mut ffi::task_struct,
        _: ffi::pid_t,
        _: *mut ffi::linux_binprm,
    ) {
        // SAFETY: Our caller guarantees that `data` points at a `T` that outlives this call.
        unsafe { &*data.cast::<T>() }.executed();
    }

    /// The probe of `sched_process_exit`, which fires for each thread. `group_dead` is set for the
    /// last thread of a process.
    ///
    /// # Safety
    ///
    /// `data` must point at a `T` that stays alive during the call.
    unsafe extern "C" fn exit(data: *mut c_void, _: *mut ffi::task_struct, group_dead: bool) {
        if group_dead {
            // SAFETY: Our caller guarantees that `data` points at a `T` that outlives this call.
            let watcher = unsafe { &*data.cast::<T>() };
            watcher.exited();
            let task = current!().as_ptr();
            // SAFETY: The current task is alive. Only it changes its `mm`, and its `tgid` is constant.
            let (pid, may_wait) = unsafe {
                let is_user = !(*task).mm.is_null();
                ((*task).tgid, is_user && !ffi::oprofile_is_oom_victim(task))
            };
            // `do_exit()` holds no lock here, and a tracepoint is an SRCU reader, which may sleep.
            if may_wait {
                watcher.before_unmapping(pid as u32);
            }
        }
    }
}

impl<T: ProcessWatcher> Drop for ProcessHooks<T> {
    fn drop(&mut self) {
        self.probes = [None, None, None];
        // Probes that are still running use the watcher, which is released when this returns.
        // SAFETY: Waiting for a grace period of `tracepoint_srcu` requires a context that may
        // sleep. Unregistering the probes, which takes a mutex, has the same requirement, and this
        // type is documented to be dropped in such a context.
        unsafe { ffi::oprofile_tracepoint_synchronize() };
    }
}
