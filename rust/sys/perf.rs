// SPDX-License-Identifier: GPL-2.0

//! Kernel-side perf events: hardware counters that call a handler when they overflow.
//!
//! The perf core owns the PMU and shares it among its users, so the driver asks the core for a
//! counter with a [`Request`] and does not program the hardware itself. [`PerfEvent`] is a counter
//! that is running on one CPU.

use super::interrupt::{masks_interrupts, Interrupt};
use crate::ffi;
use core::ptr::{from_ref, null_mut};
use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::task::Task;
use kernel::types::Opaque;

static_assert!(size_of::<ffi::perf_event_attr>() == ffi::OPROFILE_PERF_ATTR_SIZE as usize);

/// What to count: the fields of a `perf_event_attr` that the driver uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request {
    /// A `PERF_TYPE_*`, or the number of a PMU.
    pub(crate) pmu: u32,
    pub(crate) config: u64,
    pub(crate) period: u64,
    pub(crate) exclude_user: bool,
    pub(crate) exclude_kernel: bool,
    pub(crate) exclude_guest: bool,
    /// Whether each overflow comes with the PMU's raw data (`PERF_SAMPLE_RAW`).
    pub(crate) raw: bool,
}

impl Request {
    fn attributes(&self) -> ffi::perf_event_attr {
        let mut attr = ffi::perf_event_attr {
            type_: self.pmu,
            size: ffi::OPROFILE_PERF_ATTR_SIZE,
            config: self.config,
            ..Default::default()
        };
        attr.__bindgen_anon_1.sample_period = core::mem::ManuallyDrop::new(self.period);
        if self.raw {
            attr.sample_type = ffi::perf_event_sample_format_PERF_SAMPLE_RAW.into();
        }
        // A tracepoint that counts for many, as `sched_stat_runtime` does, then overflows only once.
        if self.period == 1 {
            attr.sample_type |= u64::from(ffi::perf_event_sample_format_PERF_SAMPLE_PERIOD);
        }
        attr.set_exclude_user(self.exclude_user.into());
        attr.set_exclude_kernel(self.exclude_kernel.into());
        attr.set_exclude_guest(self.exclude_guest.into());
        attr
    }

    /// Creates a disabled event on the calling task, which is a way to ask the core questions.
    fn disabled_event(&self) -> Result<Handle> {
        let (mut attr, task) = (self.attributes(), Task::current_raw());
        attr.set_disabled(1);
        // SAFETY: The core copies the attributes, and takes its own reference to the current task.
        let event = from_err_ptr(unsafe {
            ffi::perf_event_create_kernel_counter(&mut attr, -1, task, None, null_mut())
        })?;
        Ok(Handle(event))
    }

    /// Succeeds if a PMU of this machine accepts the request.
    pub(crate) fn check(&self) -> Result {
        self.disabled_event().map(drop)
    }
}

/// A perf event that is released when this is dropped.
///
/// # Invariants
///
/// The pointer is to a kernel counter that we created and have not released.
struct Handle(*mut ffi::perf_event);

// SAFETY: The perf core locks an event, and reaches its CPU from any other.
unsafe impl Send for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: By the invariant, it is ours to release. It is taken off its CPU by a call on
        // that CPU, so no overflow handler is running afterwards.
        unsafe { ffi::perf_event_release_kernel(self.0) };
    }
}

/// The number of the built-in PMU called `name`. The caller must not hold the CPU hotplug lock.
///
/// The perf core exports no such look-up, but all PMUs are devices on one bus, and any event leads
/// to one of them.
pub(crate) fn find_pmu(name: &CStr) -> Option<u32> {
    let dummy = Request {
        pmu: ffi::perf_type_id_PERF_TYPE_SOFTWARE,
        config: ffi::perf_sw_ids_PERF_COUNT_SW_DUMMY.into(),
        ..Default::default()
    };
    let dummy = dummy.disabled_event().ok()?;
    // SAFETY: The event is alive. The software PMU's device, if it has one, is never removed.
    let bus = unsafe { ffi::oprofile_perf_device(dummy.0).as_ref() }?.bus;
    let name = name.as_char_ptr().cast();
    // SAFETY: The bus is registered, and the function that matches expects a string.
    let device =
        unsafe { ffi::bus_find_device(bus, null_mut(), name, Some(ffi::device_match_name)) };
    // SAFETY: The data of a device on that bus is its PMU. The search gave us a reference.
    (!device.is_null()).then(|| unsafe {
        let number = ffi::oprofile_pmu_type(device);
        ffi::put_device(device);
        number
    })
}

/// What the perf core passes to an overflow handler.
pub(crate) struct Overflow<'a> {
    pub(crate) registers: Option<&'a ffi::pt_regs>,
    /// Empty unless [`Request::raw`] was set.
    #[cfg_attr(not(CONFIG_X86), allow(dead_code))]
    pub(crate) raw: &'a [u8],
    /// The `type` and the `config` of the event, and where its raw data begins or else null.
    record: ((u32, u64), *const c_void),
    /// Whether the perf core has just stopped the counter until the next tick, for being too fast.
    pub(crate) throttled: bool,
    relay: &'a Opaque<ffi::irq_work>,
}

impl Overflow<'_> {
    /// The raw data, if there is any and it comes from an event with this `type` and `config`.
    pub(super) fn record_of(&self, event: (u32, u64)) -> Option<*const c_void> {
        (self.record.0 == event && !self.record.1.is_null()).then_some(self.record.1)
    }

    /// Has [`Handler::relayed`] called from an interrupt of its own, right after the present one. Returns
    /// false if that could not happen before the interrupted code goes on.
    pub(crate) fn relay(&self) -> bool {
        let is_late = self.registers.is_none_or(masks_interrupts);
        // SAFETY: The item is initialised, and the drop of its `Target` waits for it.
        !is_late && unsafe { ffi::irq_work_queue(self.relay.get()) }
    }
}

/// What a [`PerfEvent`] calls.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Whether overflows can occur at any point of the kernel, as those of a tracepoint can.
    const IS_ANYWHERE: bool = false;

    /// Called at each overflow. For a hardware PMU, that is in a hard interrupt or an NMI.
    fn overflow(&self, irq: &Interrupt, overflow: &Overflow<'_>);
    /// Called once for each [`Overflow::relay`] that has succeeded.
    fn relayed(&self, _: &Interrupt) {}
}

/// A handler, with the item by which it is called a second time.
///
/// # Invariants
///
/// `relay` is initialised with [`Self::relayed`], to run in a hard interrupt.
#[pin_data(PinnedDrop)]
struct Target<T: Handler> {
    #[pin]
    relay: Opaque<ffi::irq_work>,
    handler: T,
}

// SAFETY: Any thread may wait for the item, and the handler is `Send`.
unsafe impl<T: Handler> Send for Target<T> {}

impl<T: Handler> Target<T> {
    /// # Safety
    ///
    /// Only the `irq_work` core may call it, for the `relay` of a `Self`.
    unsafe extern "C" fn relayed(item: *mut ffi::irq_work) {
        // SAFETY: The item is part of a `Self`, whose `drop` waits for this call.
        let this = unsafe { &*kernel::container_of!(Opaque::cast_from(item), Self, relay) };
        Interrupt::masked(|irq| this.handler.relayed(irq));
    }
}

#[pinned_drop]
impl<T: Handler> PinnedDrop for Target<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the item is initialised.
        unsafe { ffi::irq_work_sync(self.relay.get()) };
    }
}

/// A counter on one CPU, which calls `T` until it is dropped.
///
/// # Invariants
///
/// The context of `event` is `target`.
pub(crate) struct PerfEvent<T: Handler> {
    /// This field comes first, so that the event is released before its handler is freed.
    event: Handle,
    target: Pin<KBox<Target<T>>>,
}

impl<T: Handler> PerfEvent<T> {
    /// Starts counting on `cpu`.
    pub(crate) fn start(request: &Request, cpu: u32, handler: T) -> Result<Self> {
        // SAFETY: `item` is a pinned slot for an `irq_work`, the field that `relayed` expects.
        let relay = Opaque::ffi_init(|item| unsafe {
            ffi::oprofile_init_irq_work(item, Some(Target::<T>::relayed))
        });
        let target = KBox::pin_init(pin_init!(Target { relay <- relay, handler }), GFP_KERNEL)?;
        let context = from_ref::<Target<T>>(&target).cast_mut().cast();
        let (mut attr, cpu) = (request.attributes(), cpu.try_into()?);
        // SAFETY: The attributes are copied, and the context outlives the event.
        let event = from_err_ptr(unsafe {
            let call: ffi::perf_overflow_handler_t = Some(Self::overflowed);
            ffi::perf_event_create_kernel_counter(&mut attr, cpu, null_mut(), call, context)
        })?;
        let event = Handle(event);
        Ok(Self { event, target })
    }

    pub(crate) fn handler(&self) -> &T {
        &self.target.handler
    }

    /// Stops counting. Returns the nanoseconds for which the event was enabled, and those for which
    /// it really had a hardware counter.
    pub(crate) fn stop(&self) -> (u64, u64) {
        let (mut enabled, mut running) = (0, 0);
        // SAFETY: The event is alive, and both results are writable.
        unsafe {
            ffi::perf_event_disable(self.event.0);
            ffi::perf_event_read_value(self.event.0, &mut enabled, &mut running);
        }
        (enabled, running)
    }

    /// # Safety
    ///
    /// Only the perf core may call it, for the event of a `Self`.
    unsafe extern "C" fn overflowed(
        event: *mut ffi::perf_event,
        data: *mut ffi::perf_sample_data,
        registers: *mut ffi::pt_regs,
    ) {
        // SAFETY: By the invariant the context is a `Target<T>`, which is freed after the event.
        let Target { relay, handler } =
            unsafe { &*ffi::oprofile_perf_context(event).cast::<Target<T>>() };
        // SAFETY: All three arguments are valid during the call. So are the bytes of the first raw
        // fragment, if the flag says that there is one.
        let overflow = unsafe {
            let attr = ffi::oprofile_perf_attr(event);
            let raw = ffi::oprofile_perf_has_raw(data).then(|| {
                let size = ffi::oprofile_perf_raw_size(data) as usize;
                core::slice::from_raw_parts(ffi::oprofile_perf_raw(data).cast::<u8>(), size)
            });
            let start = raw.map_or(core::ptr::null(), |it| it.as_ptr().cast());
            Overflow {
                registers: registers.as_ref(),
                raw: raw.unwrap_or_default(),
                record: (((*attr).type_, (*attr).config), start),
                throttled: ffi::oprofile_perf_throttled(event),
                relay,
            }
        };
        if T::IS_ANYWHERE {
            return Interrupt::anywhere(|irq| handler.overflow(irq, &overflow));
        }
        // SAFETY: `irqs_disabled()` reads a flag of this CPU, which any context may do.
        if !unsafe { ffi::oprofile_irqs_disabled() } {
            // A software event overflows in whatever context it occurs.
            return Interrupt::masked(|irq| handler.overflow(irq, &overflow));
        }
        // SAFETY: Interrupts are off and stay so during this call, and the perf core calls overflow
        // handlers only where RCU is watching.
        handler.overflow(&unsafe { Interrupt::enter() }, &overflow);
    }
}
