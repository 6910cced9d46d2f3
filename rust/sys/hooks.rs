// SPDX-License-Identifier: GPL-2.0

//! Hears of processes and modules as they come and go.

use super::interrupt::Interrupt;
use super::task::Process;
use crate::ffi;
use core::ptr::null_mut;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;

/// What hears of processes. Each call is made by the task concerned.
pub(crate) trait ProcessWatcher: Send + Sync {
    /// The current task has made a process, which has not run yet.
    fn forked(&self, irq: &Interrupt, child: Process);
    /// The current task has loaded a new program, which has not run yet.
    fn executed(&self, irq: &Interrupt);
    /// The current task is the last of its process to exit.
    fn exited(&self, irq: &Interrupt);
}

/// A function on a tracepoint.
///
/// # Invariants
///
/// `function` is registered on `tracepoint` with `data`.
struct Probe {
    tracepoint: *mut ffi::tracepoint,
    function: *mut c_void,
    data: *mut c_void,
}

impl Probe {
    /// # Safety
    ///
    /// `function` must have the tracepoint's prototype, and accept `data` until a grace period
    /// after the probe is dropped.
    unsafe fn register(name: &CStr, function: *mut c_void, data: *mut c_void) -> Result<Self> {
        type Search<'a> = (&'a CStr, *mut ffi::tracepoint);

        /// # Safety
        ///
        /// `search` must point at a `Search`.
        unsafe extern "C" fn compare(tracepoint: *mut ffi::tracepoint, search: *mut c_void) {
            // SAFETY: The search is lent to this call, and a tracepoint's name is a static string.
            let (search, name) = unsafe {
                (
                    &mut *search.cast::<Search<'_>>(),
                    CStr::from_char_ptr((*tracepoint).name),
                )
            };
            if name == search.0 {
                search.1 = tracepoint;
            }
        }

        // The tracepoints themselves are not exported.
        let mut search: Search<'_> = (name, null_mut());
        // SAFETY: `compare` gets the search, during this call only.
        unsafe { ffi::for_each_kernel_tracepoint(Some(compare), (&raw mut search).cast()) };
        let tracepoint = search.1;
        if tracepoint.is_null() {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The tracepoint is static, and the caller vouches for the rest.
        to_result(unsafe { ffi::tracepoint_probe_register(tracepoint, function, data) })?;
        Ok(Self {
            tracepoint,
            function,
            data,
        })
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is registered. Removal does without memory if it has to.
        unsafe { ffi::tracepoint_probe_unregister(self.tracepoint, self.function, self.data) };
    }
}

/// Keeps `T` informed until it is dropped.
pub(crate) struct ProcessHooks<T: ProcessWatcher> {
    probes: [Option<Probe>; 3],
    watcher: Arc<T>,
}

// SAFETY: A probe may be removed from any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: ProcessWatcher> Send for ProcessHooks<T> {}

impl<T: ProcessWatcher> ProcessHooks<T> {
    pub(crate) fn register(watcher: Arc<T>) -> Result<Self> {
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
            // SAFETY: The prototypes are those of `include/trace/events/sched.h`, and `drop` waits
            // for a grace period before it lets go of the watcher.
            *probe = Some(unsafe { Probe::register(name, function, data) }?);
        }
        Ok(this)
    }

    /// Tells the watcher something, with interrupts off.
    ///
    /// # Safety
    ///
    /// `data` must be what a probe of ours is called with.
    unsafe fn tell(data: *mut c_void, news: impl FnOnce(&T, &Interrupt)) {
        // SAFETY: It is the watcher, which outlives every call of a probe.
        let watcher = unsafe { &*data.cast::<T>() };
        Interrupt::masked(|irq| news(watcher, irq));
    }

    /// # Safety
    ///
    /// Only its tracepoint may call it.
    unsafe extern "C" fn fork(
        data: *mut c_void,
        _parent: *mut ffi::task_struct,
        child: *mut ffi::task_struct,
    ) {
        // SAFETY: The child has not been woken yet, so it is alive and nothing changes it.
        let process =
            unsafe { ((*child).group_leader == child).then(|| Process::of(child, child)) };
        if let Some(process) = process {
            // SAFETY: We are a probe.
            unsafe { Self::tell(data, |watcher, irq| watcher.forked(irq, process)) };
        }
    }

    /// # Safety
    ///
    /// As for [`Self::fork`].
    unsafe extern "C" fn exec(
        data: *mut c_void,
        _: *mut ffi::task_struct,
        _: ffi::pid_t,
        _: *mut ffi::linux_binprm,
    ) {
        // SAFETY: We are a probe.
        unsafe { Self::tell(data, T::executed) };
    }

    /// # Safety
    ///
    /// As for [`Self::fork`].
    unsafe extern "C" fn exit(data: *mut c_void, _: *mut ffi::task_struct, group_dead: bool) {
        if group_dead {
            // SAFETY: We are a probe.
            unsafe { Self::tell(data, T::exited) };
        }
    }
}

impl<T: ProcessWatcher> Drop for ProcessHooks<T> {
    fn drop(&mut self) {
        self.probes = [None, None, None];
        // SAFETY: It only waits, and we may sleep.
        unsafe { ffi::oprofile_tracepoint_synchronize() };
    }
}

/// A step in the life of a module. Its symbols can still be looked up at each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ModuleStep {
    /// It is in place, and has not run yet.
    Loaded,
    /// Its initialisation code has run, and is about to be freed.
    Initialised,
    /// It has run for the last time.
    Unloading,
}

/// What hears of modules. The module waits for each call, which may sleep.
pub(crate) trait ModuleWatcher: Send + Sync {
    fn module(&self, step: ModuleStep, name: &[u8]);
}

/// Keeps `T` informed until it is dropped.
#[pin_data(PinnedDrop)]
pub(crate) struct ModuleHook<T: ModuleWatcher> {
    #[pin]
    block: Opaque<ffi::notifier_block>,
    watcher: Arc<T>,
}

// SAFETY: The block belongs to the notifier chain, which locks it, and `T` is `Send` and `Sync`.
unsafe impl<T: ModuleWatcher> Send for ModuleHook<T> {}

impl<T: ModuleWatcher> ModuleHook<T> {
    pub(crate) fn register(watcher: Arc<T>) -> Result<Pin<KBox<Self>>> {
        let block = Opaque::new(ffi::notifier_block {
            notifier_call: Some(Self::notify),
            ..Default::default()
        });
        let this = KBox::pin_init(pin_init!(Self { block, watcher }), GFP_KERNEL)?;
        // SAFETY: The block is pinned, and `drop` unregisters it.
        to_result(unsafe { ffi::register_module_notifier(this.block.get()) })?;
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the module notifier chain may call it, for the `block` of a `Self`.
    unsafe extern "C" fn notify(
        block: *mut ffi::notifier_block,
        state: usize,
        module: *mut c_void,
    ) -> c_int {
        let step = match state as ffi::module_state {
            ffi::module_state_MODULE_STATE_COMING => ModuleStep::Loaded,
            ffi::module_state_MODULE_STATE_LIVE => ModuleStep::Initialised,
            _ => ModuleStep::Unloading,
        };
        // SAFETY: Unregistering waits for this call. The chain passes a live module, whose name
        // ends in a NUL.
        let (this, name) = unsafe {
            let name = &raw const (*module.cast::<ffi::module>()).name;
            let this = &*kernel::container_of!(Opaque::cast_from(block), Self, block);
            (this, CStr::from_char_ptr(name.cast()))
        };
        this.watcher.module(step, name.to_bytes());
        ffi::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<T: ModuleWatcher> PinnedDrop for ModuleHook<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The block is valid, and one that is not on the chain is merely not found.
        unsafe { ffi::unregister_module_notifier(self.block.get()) };
    }
}
