// SPDX-License-Identifier: GPL-2.0

//! A job on a workqueue that any context can ask for, and that dropping cancels.

use super::interrupt::Interrupt;
use crate::ffi;
use core::ptr::NonNull;
use kernel::container_of;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::Opaque;

/// What a [`Worker`] runs.
pub(crate) trait Job: Send + Sync {
    /// Process context; two calls may overlap. Returns whether to run again after the delay.
    fn run(&self) -> bool;
}

/// A workqueue of high priority that is bound to no CPU, so one real-time task cannot starve it.
///
/// # Invariants
///
/// It owns the queue.
struct Queue(NonNull<ffi::workqueue_struct>);

impl Queue {
    fn new(name: &CStr) -> Result<Self> {
        let flags = ffi::wq_flags_WQ_UNBOUND | ffi::wq_flags_WQ_HIGHPRI;
        // SAFETY: The name is a string, and is copied.
        let queue = unsafe { ffi::oprofile_alloc_workqueue(name.as_char_ptr(), flags) };
        NonNull::new(queue).map(Self).ok_or(ENOMEM)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: The queue is ours, and its worker has cancelled every item.
        unsafe { ffi::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// Runs a [`Job`] at once or after a delay. An NMI cannot queue work, and goes through `irq_work`.
///
/// # Invariants
///
/// Each of the four items is initialised, with the function of its own name.
#[pin_data(PinnedDrop)]
pub(crate) struct Worker<T: Job> {
    #[pin]
    now: Opaque<ffi::work_struct>,
    #[pin]
    later: Opaque<ffi::delayed_work>,
    #[pin]
    relay_now: Opaque<ffi::irq_work>,
    #[pin]
    relay_later: Opaque<ffi::irq_work>,
    queue: Queue,
    delay_ms: u32,
    job: Arc<T>,
}

// SAFETY: The items may be queued and cancelled from any thread, and `T` is `Send` and `Sync`.
unsafe impl<T: Job> Send for Worker<T> {}
// SAFETY: Likewise.
unsafe impl<T: Job> Sync for Worker<T> {}

impl<T: Job> Worker<T> {
    pub(crate) fn new(name: &CStr, job: Arc<T>, delay_ms: u32) -> Result<Pin<KBox<Self>>> {
        let queue = Queue::new(name)?;
        let init = pin_init!(Self {
            // SAFETY: The item is ours to initialise, and is pinned.
            now <- Opaque::ffi_init(|w| unsafe { ffi::oprofile_init_work(w, Some(Self::now)) }),
            // SAFETY: Likewise.
            later <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_delayed_work(w, Some(Self::later))
            }),
            // SAFETY: Likewise.
            relay_now <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_irq_work(w, Some(Self::relay_now))
            }),
            // SAFETY: Likewise.
            relay_later <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_irq_work(w, Some(Self::relay_later))
            }),
            queue,
            delay_ms,
            job,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Asks for a run as soon as possible. The caller must hold no scheduler lock.
    pub(crate) fn run_now(&self, irq: &Interrupt) {
        match irq.is_nmi() {
            true => Self::relay(&self.relay_now),
            false => self.queue_now(),
        }
    }

    /// Asks for a run within the delay. The caller must hold no scheduler or timer lock.
    pub(crate) fn run_later(&self, irq: &Interrupt) {
        match irq.is_nmi() {
            true => Self::relay(&self.relay_later),
            false => self.queue_later(),
        }
    }

    fn relay(item: &Opaque<ffi::irq_work>) {
        // SAFETY: The item is initialised, and `drop` waits for it.
        unsafe { ffi::irq_work_queue(item.get()) };
    }

    fn queue_now(&self) {
        // SAFETY: The item is initialised, and `drop` cancels it.
        unsafe { ffi::oprofile_queue_work(self.queue.0.as_ptr(), self.now.get()) };
    }

    fn queue_later(&self) {
        // SAFETY: The item is initialised, and `drop` cancels it.
        unsafe {
            ffi::oprofile_queue_delayed_work(self.queue.0.as_ptr(), self.later.get(), self.delay_ms)
        };
    }

    fn run(&self) {
        if self.job.run() {
            self.queue_later();
        }
    }

    /// # Safety
    ///
    /// `item` must be the field of that name in a `Self` whose `drop` has not got past it.
    unsafe extern "C" fn now(item: *mut ffi::work_struct) {
        // SAFETY: As the caller says.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, now) }.run();
    }

    /// # Safety
    ///
    /// As for [`Self::now`].
    unsafe extern "C" fn later(item: *mut ffi::work_struct) {
        // SAFETY: As the caller says; a delayed item's function gets its inner `work`.
        let this = unsafe {
            let item = container_of!(item, ffi::delayed_work, work);
            &*container_of!(Opaque::cast_from(item), Self, later)
        };
        this.run();
    }

    /// # Safety
    ///
    /// As for [`Self::now`].
    unsafe extern "C" fn relay_now(item: *mut ffi::irq_work) {
        // SAFETY: As the caller says.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, relay_now) }.queue_now();
    }

    /// # Safety
    ///
    /// As for [`Self::now`].
    unsafe extern "C" fn relay_later(item: *mut ffi::irq_work) {
        // SAFETY: As the caller says.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, relay_later) }.queue_later();
    }
}

#[pinned_drop]
impl<T: Job> PinnedDrop for Worker<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The items are initialised. Each can be queued only by those before it here, or
        // by itself, which cancelling copes with.
        unsafe {
            ffi::irq_work_sync(self.relay_now.get());
            ffi::irq_work_sync(self.relay_later.get());
            ffi::cancel_work_sync(self.now.get());
            ffi::cancel_delayed_work_sync(self.later.get());
        }
    }
}
