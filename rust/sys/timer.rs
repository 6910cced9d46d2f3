// SPDX-License-Identifier: GPL-2.0

//! A periodic timer that expires in hard interrupt context, pinned to its CPU.
//!
//! `kernel::time::hrtimer` is not used because its instants cannot be turned into timestamps. Each
//! sample would have to read the clock twice: once to move the timer on, and once for its time.

use super::interrupt::Interrupt;
use crate::ffi;
use kernel::prelude::*;
use kernel::types::Opaque;

/// What a [`Timer`] calls.
pub(crate) trait Tick: Send + Sync + 'static {
    /// Called once a period, with the registers that were interrupted. If the interrupt came late,
    /// `missed` is the number of periods that passed without a call.
    fn tick(&self, irq: &Interrupt, missed: u64, registers: Option<&ffi::pt_regs>);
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
            // SAFETY: `ffi_init` passes a pinned slot that is valid for writing an `hrtimer`.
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
        // SAFETY: A hard timer expires with interrupts off and RCU watching, and the token does not
        // outlive this call.
        let irq = unsafe { Interrupt::enter() };
        // SAFETY: The registers, if any, are on the stack of the interrupt that we run in.
        let registers = unsafe { ffi::oprofile_get_irq_regs().as_ref() };
        // SAFETY: A timer may be forwarded from its own callback.
        let periods = unsafe { ffi::hrtimer_forward(timer, irq.now() as i64, this.period) };
        // The fast clock can lag the timer's own clock a little. Then no period seems to have
        // passed, the timer expires again at once, and that call takes the sample.
        if let Some(missed) = periods.checked_sub(1) {
            this.handler.tick(&irq, missed, registers);
        }
        ffi::hrtimer_restart::HRTIMER_RESTART
    }
}

#[pinned_drop]
impl<T: Tick> PinnedDrop for Timer<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant the timer is set up. The call waits for a running callback, so
        // nothing uses `self` afterwards.
        unsafe { ffi::hrtimer_cancel(self.timer.get()) };
    }
}
