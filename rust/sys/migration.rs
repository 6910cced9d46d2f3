// SPDX-License-Identifier: GPL-2.0

//! Callbacks for threads that are about to run on another CPU.

use super::hooks::Probe;
use super::interrupt::Interrupt;
use super::thread::Thread;
use crate::ffi;
use kernel::prelude::*;

/// Is told where threads go.
///
/// The type is `'static` because the calls never stop if the [`MigrationHooks`] are leaked.
pub(crate) trait MigrationWatcher: Send + Sync + 'static {
    /// Whether [`Self::arrives`] is to be called for this move. It must not sleep.
    fn is_due(&self, thread: &Thread, cpu: u32) -> bool;
    /// A thread, which may be a new one, is being put on `cpu`.
    fn arrives(&self, irq: &Interrupt, cpu: u32);
    /// The current `thread` has loaded a new program. This may sleep.
    fn executed(&self, thread: &Thread);
}

/// Reports the moves of all threads to a `T`, until this value is dropped. Registering and dropping may
/// sleep.
///
/// # Invariants
///
/// The data pointer of each probe points at the `T` in `watcher`.
pub(crate) struct MigrationHooks<T: MigrationWatcher> {
    probes: [Option<Probe>; 3],
    watcher: Pin<KBox<T>>,
}

// SAFETY: The pointers in the probes are used only to unregister them, which any thread may do, and a
// `MigrationWatcher` is `Send`.
unsafe impl<T: MigrationWatcher> Send for MigrationHooks<T> {}

impl<T: MigrationWatcher> MigrationHooks<T> {
    /// Starts calling `watcher`. The first calls can come before this function returns.
    pub(crate) fn register(watcher: T) -> Result<Self> {
        // `this` is built first so that its `drop` undoes a registration that fails half way.
        let (probes, watcher) = (Default::default(), KBox::pin(watcher, GFP_KERNEL)?);
        let mut this = Self { probes, watcher };
        let data = core::ptr::from_ref::<T>(&this.watcher).cast_mut().cast();
        let hooks = [
            (c"sched_migrate_task", Self::migrate as *mut c_void),
            (c"sched_wakeup_new", Self::wake_new as *mut c_void),
            (c"sched_process_exec", Self::exec as *mut c_void),
        ];
        for (probe, (name, function)) in this.probes.iter_mut().zip(hooks) {
            // SAFETY: Each function has the prototype that `compat.h` checks for its tracepoint, and each
            // of those passes a task that stays alive during the call. `drop` frees the watcher only after
            // it has dropped the probes and waited for a grace period.
            // INVARIANT: `data` points at the watcher.
            *probe = Some(unsafe { Probe::register(name, function, data) }?);
        }
        Ok(this)
    }

    /// # Safety
    ///
    /// `data` must point at a `T`, and `task` at a task, and both must stay alive during the call.
    unsafe extern "C" fn migrate(data: *mut c_void, task: *mut ffi::task_struct, cpu: c_int) {
        // SAFETY: The caller keeps both alive. `T` is `Sync`, and `Thread` is a transparent wrapper.
        let (watcher, thread) = unsafe { (&*data.cast::<T>(), &*task.cast()) };
        if watcher.is_due(thread, cpu as u32) {
            Interrupt::in_scheduler(|irq| watcher.arrives(irq, cpu as u32));
        }
    }

    /// The scheduler places a new thread without calling that a migration.
    ///
    /// # Safety
    ///
    /// As for [`Self::migrate`].
    unsafe extern "C" fn wake_new(data: *mut c_void, task: *mut ffi::task_struct) {
        // SAFETY: The caller keeps both alive, and `Thread` is a transparent wrapper.
        unsafe { Self::migrate(data, task, (*task.cast::<Thread>()).cpu() as c_int) };
    }

    /// # Safety
    ///
    /// As for [`Self::migrate`].
    unsafe extern "C" fn exec(
        data: *mut c_void,
        _: *mut ffi::task_struct,
        _: ffi::pid_t,
        _: *mut ffi::linux_binprm,
    ) {
        // SAFETY: The caller keeps the `T` alive, and `T` is `Sync`.
        let watcher = unsafe { &*data.cast::<T>() };
        Thread::with_current(|thread| watcher.executed(thread));
    }
}

impl<T: MigrationWatcher> Drop for MigrationHooks<T> {
    fn drop(&mut self) {
        self.probes = Default::default();
        // SAFETY: This type is documented to be dropped in a context that may sleep. Probes that are still
        // running use the watcher, which is freed when this returns.
        unsafe { ffi::oprofile_tracepoint_synchronize() };
    }
}
