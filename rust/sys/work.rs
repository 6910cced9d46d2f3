// SPDX-License-Identifier: GPL-2.0

//! A job on a workqueue of its own, which any context can schedule, NMIs included.
//!
//! `kernel::workqueue` has no private queues, cannot cancel an item, and has no `irq_work`.

use super::interrupt::Interrupt;
use crate::ffi;
use core::ptr::NonNull;
use kernel::container_of;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, msecs_to_jiffies, Delta, Instant, Jiffies, Monotonic};
use kernel::types::{NotThreadSafe, Opaque};

/// What a [`JobQueue`] runs.
pub(crate) trait Job: Send + Sync {
    /// Does the work, in process context. Two calls may overlap.
    ///
    /// Returns whether to run again after the queue's delay.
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
        // SAFETY: `name` ends in a NUL, and the queue keeps a copy of it.
        let queue = unsafe { ffi::oprofile_alloc_workqueue(name.as_char_ptr(), flags) };
        NonNull::new(queue).map(Self).ok_or(ENOMEM)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the queue. The function first runs what is queued, and
        // no timer queues more, because `JobQueue` cancels its items before its fields are dropped.
        unsafe { ffi::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// Drops values in the background, where that may hang without holding up a user's task. Dropping the
/// disposer itself waits for them.
pub(crate) struct Disposer(Queue);

// SAFETY: A workqueue may be destroyed from any thread.
unsafe impl Send for Disposer {}
// SAFETY: Shared references only queue work, which the kernel synchronises.
unsafe impl Sync for Disposer {}

impl Disposer {
    pub(crate) fn new(name: &CStr) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Queue::new(name)?), GFP_KERNEL)?)
    }

    /// Has `value` dropped. Without memory for that, it is dropped here.
    pub(crate) fn dispose(&self, value: impl Send + 'static) {
        // SAFETY: We own the queue, which outlives this borrow of it.
        let queue = unsafe { kernel::workqueue::Queue::from_raw(self.0 .0.as_ptr()) };
        let _ = queue.try_spawn(GFP_KERNEL, move || drop(value));
    }
}

/// Proof that the holder is a kernel thread that has no address space.
pub(crate) struct KernelThread(NotThreadSafe);

impl KernelThread {
    /// Runs `work` in a kernel thread, and waits for it.
    pub(crate) fn run(work: impl FnOnce(&mut Self) + Send + 'static) -> Result {
        let owned = Queue::new(c"oprofile_visit")?;
        // SAFETY: We own the queue, which outlives this borrow of it.
        let queue = unsafe { kernel::workqueue::Queue::from_raw(owned.0.as_ptr()) };
        // Dropping the queue waits for the work.
        Ok(queue.try_spawn(GFP_KERNEL, move || work(&mut Self(NotThreadSafe)))?)
    }
}

/// Sleeps until `is_done` returns true, or for about `limit`. No signal cuts the wait short.
pub(crate) fn wait_until(limit: Delta, mut is_done: impl FnMut() -> bool) {
    let (began, mut pause) = (Instant::<Monotonic>::now(), 50);
    while !is_done() && began.elapsed() < limit {
        fsleep(Delta::from_micros(pause));
        pause = (2 * pause).min(5000);
    }
}

/// Runs a [`Job`] on request, either at once or after a fixed delay. Dropping it cancels the job.
///
/// An NMI cannot queue work, because that takes locks, and nor can the scheduler, which may hold them.
/// They raise an `irq_work` instead, one of the two relays, whose handler queues the work as soon as
/// interrupts are enabled again.
///
/// # Invariants
///
/// Each of the four items is initialised, with the function of its own name.
#[pin_data(PinnedDrop)]
pub(crate) struct JobQueue {
    #[pin]
    now: Opaque<ffi::work_struct>,
    #[pin]
    later: Opaque<ffi::delayed_work>,
    #[pin]
    relay_now: Opaque<ffi::irq_work>,
    #[pin]
    relay_later: Opaque<ffi::irq_work>,
    queue: Queue,
    delay: Jiffies,
    job: Arc<dyn Job>,
}

// SAFETY: The items may be cancelled and the queue destroyed from any thread, and a job is `Send`.
unsafe impl Send for JobQueue {}
// SAFETY: Shared references only queue the items, which the kernel synchronises, and run the job,
// which is `Sync`.
unsafe impl Sync for JobQueue {}

impl JobQueue {
    pub(crate) fn new(name: &CStr, job: Arc<dyn Job>, delay_ms: u32) -> Result<Pin<KBox<Self>>> {
        let queue = Queue::new(name)?;
        let init = pin_init!(Self {
            // SAFETY: `w` is a pinned slot for a `work_struct`, the field that `now` expects.
            now <- Opaque::ffi_init(|w| unsafe { ffi::oprofile_init_work(w, Some(Self::now)) }),
            // SAFETY: `w` is a pinned slot for a `delayed_work`, the field that `later` expects.
            later <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_delayed_work(w, Some(Self::later))
            }),
            // SAFETY: `w` is a pinned slot for an `irq_work`, the field that `relay_now` expects.
            relay_now <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_irq_work(w, Some(Self::relay_now))
            }),
            // SAFETY: `w` is a pinned slot for an `irq_work`, the field that `relay_later` expects.
            relay_later <- Opaque::ffi_init(|w| unsafe {
                ffi::oprofile_init_irq_work(w, Some(Self::relay_later))
            }),
            queue,
            delay: msecs_to_jiffies(delay_ms),
            job,
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Asks for a run as soon as possible.
    pub(crate) fn run_now(&self, irq: &Interrupt) {
        if irq.may_wake() {
            self.queue_now();
        } else {
            Self::relay(&self.relay_now);
        }
    }

    /// Asks for a run within the delay.
    pub(crate) fn run_later(&self, irq: &Interrupt) {
        if irq.may_wake() {
            self.queue_later();
        } else {
            Self::relay(&self.relay_later);
        }
    }

    /// Whether a run that [`Self::run_now`] has asked for has yet to end.
    pub(crate) fn is_busy(&self) -> bool {
        // SAFETY: By the invariant `now` is initialised.
        unsafe { ffi::work_busy(self.now.get()) != 0 }
    }

    fn relay(item: &Opaque<ffi::irq_work>) {
        // SAFETY: `item` is one of the relays, so it is initialised, and `drop` waits for it.
        unsafe { ffi::irq_work_queue(item.get()) };
    }

    fn queue_now(&self) {
        // SAFETY: The queue is alive, `now` is initialised, and `drop` cancels it.
        unsafe { ffi::oprofile_queue_work(self.queue.0.as_ptr(), self.now.get()) };
    }

    fn queue_later(&self) {
        // SAFETY: The queue is alive, `later` is initialised, and `drop` cancels it.
        unsafe {
            ffi::oprofile_queue_delayed_work(self.queue.0.as_ptr(), self.later.get(), self.delay)
        };
    }

    fn run(&self) {
        if self.job.run() {
            self.queue_later();
        }
    }

    /// # Safety
    ///
    /// `item` must be the field `now` of a `Self` that stays alive during the call.
    unsafe extern "C" fn now(item: *mut ffi::work_struct) {
        // SAFETY: `item` is the field `now` of a live `Self`, as `cancel_work_sync()` waits for us.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, now) }.run();
    }

    /// # Safety
    ///
    /// `item` must be the `work` in the field `later` of a `Self` that stays alive during the call.
    unsafe extern "C" fn later(item: *mut ffi::work_struct) {
        // SAFETY: `item` lies in the field `later` of a live `Self`, as
        // `cancel_delayed_work_sync()` waits for us.
        let this = unsafe {
            let item = container_of!(item, ffi::delayed_work, work);
            &*container_of!(Opaque::cast_from(item), Self, later)
        };
        this.run();
    }

    /// # Safety
    ///
    /// `item` must be the field `relay_now` of a `Self` that stays alive during the call.
    unsafe extern "C" fn relay_now(item: *mut ffi::irq_work) {
        // SAFETY: `item` is the field `relay_now` of a live `Self`, as `drop` syncs with us.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, relay_now) }.queue_now();
    }

    /// # Safety
    ///
    /// `item` must be the field `relay_later` of a `Self` that stays alive during the call.
    unsafe extern "C" fn relay_later(item: *mut ffi::irq_work) {
        // SAFETY: `item` is the field `relay_later` of a live `Self`, as `drop` syncs with us.
        unsafe { &*container_of!(Opaque::cast_from(item), Self, relay_later) }.queue_later();
    }
}

#[pinned_drop]
impl PinnedDrop for JobQueue {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the items are initialised. An item can be queued again only by
        // one that is stopped before it here, or by itself, which cancelling allows for.
        unsafe {
            ffi::irq_work_sync(self.relay_now.get());
            ffi::irq_work_sync(self.relay_later.get());
            ffi::cancel_work_sync(self.now.get());
            ffi::cancel_delayed_work_sync(self.later.get());
        }
    }
}
