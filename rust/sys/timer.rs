// SPDX-License-Identifier: GPL-2.0

//! A periodic timer in hard interrupt context, pinned to its CPU.
//!
//! `kernel::time::hrtimer` would read the clock a second time for each sample, as its instants
//! cannot be turned into timestamps.

use super::interrupt::Interrupt;
use super::machine;
use crate::ffi;
use kernel::prelude::*;
use kernel::types::Opaque;

/// What a [`Timer`] calls.
pub(crate) trait Tick: Send + Sync {
    /// `missed` periods have passed without a call. `registers` are those that were interrupted.
    fn tick(&self, irq: &Interrupt, now: u64, missed: u64, registers: Option<&ffi::pt_regs>);
}

/// Calls `T` until it is dropped.
///
/// # Invariants
///
/// `timer` has been set up with [`Self::expired`].
#[pin_data(PinnedDrop)]
pub(crate) struct Timer<T: Tick> {
    #[pin]
    timer: Opaque<ffi::hrtimer>,
    period: i64,
    handler: T,
}

// SAFETY: An hrtimer may be cancelled from any thread, and `T` is `Send`.
unsafe impl<T: Tick> Send for Timer<T> {}

impl<T: Tick> Timer<T> {
    const MODE: ffi::hrtimer_mode = ffi::hrtimer_mode_HRTIMER_MODE_REL_PINNED_HARD;

    /// Starts a timer on the calling CPU, with a period in nanoseconds.
    pub(crate) fn start(period: u64, handler: T) -> Result<Pin<KBox<Self>>> {
        let period = i64::try_from(period)?;
        let timer = Opaque::ffi_init(|timer| {
            let clock = ffi::CLOCK_MONOTONIC as ffi::clockid_t;
            // SAFETY: `timer` is ours to initialise.
            unsafe { ffi::hrtimer_setup(timer, Some(Self::expired), clock, Self::MODE) }
        });
        let this = KBox::pin_init(
            pin_init!(Self { timer <- timer, period, handler }),
            GFP_KERNEL,
        )?;
        // SAFETY: The timer is set up and pinned, and is cancelled before `this` is freed.
        unsafe { ffi::hrtimer_start_range_ns(this.timer.get(), period, 0, Self::MODE) };
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the hrtimer core may call it, for the `timer` of a `Self`.
    unsafe extern "C" fn expired(timer: *mut ffi::hrtimer) -> ffi::hrtimer_restart {
        // SAFETY: The timer is part of a `Self`, whose `drop` waits for this call.
        let this = unsafe { &*kernel::container_of!(Opaque::cast_from(timer), Self, timer) };
        // SAFETY: A hard timer expires with interrupts off.
        let irq = unsafe { Interrupt::enter() };
        // SAFETY: The registers, if any, are on the stack of the interrupt that we run in.
        let registers = unsafe { ffi::oprofile_get_irq_regs().as_ref() };
        let now = machine::now();
        // SAFETY: A timer may be forwarded from its own callback.
        let periods = unsafe { ffi::hrtimer_forward(timer, now as i64, this.period) };
        // The fast clock can lag the timer's by a little, and then this call is repeated.
        if let Some(missed) = periods.checked_sub(1) {
            this.handler.tick(&irq, now, missed, registers);
        }
        ffi::hrtimer_restart::HRTIMER_RESTART
    }
}

#[pinned_drop]
impl<T: Tick> PinnedDrop for Timer<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The timer is set up. This waits for a running callback.
        unsafe { ffi::hrtimer_cancel(self.timer.get()) };
    }
}
