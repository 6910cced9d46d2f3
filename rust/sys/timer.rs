// SPDX-License-Identifier: GPL-2.0

//! A timer that expires once in each period, in hard interrupt context and pinned to its CPU.
//!
//! Time is divided into equal periods, and the timer expires at a random moment of each. Every
//! moment is then equally likely to be sampled, whatever rhythm a program has. The number of calls
//! is still exactly the number of periods, so each call stands for the same amount of time.
//!
//! `kernel::time::hrtimer` is not used because its instants cannot be turned into timestamps. Each
//! sample would have to read the clock twice: once to move the timer on, and once for its time.

use super::interrupt::Interrupt;
use super::{compat, cpus, machine};
use crate::ffi;
use core::cell::Cell;
use kernel::prelude::*;
use kernel::types::Opaque;

/// What a [`Timer`] calls.
pub(crate) trait Tick: Send + Sync + 'static {
    /// Called once a period, with the registers that were interrupted. If the interrupt came late,
    /// `missed` is the number of periods that passed without a call.
    fn tick(&self, irq: &Interrupt, missed: u64, registers: Option<&ffi::pt_regs>);
}

/// A division of time into periods, with one moment in each. All times are in nanoseconds.
///
/// Timers that share a grid expire at the same moments.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    origin: u64,
    period: u64,
    seed: u64,
}

impl Grid {
    /// A grid whose first period begins now, or at the time `earliest` if that is later.
    pub(crate) fn new(period: u64, earliest: u64) -> Self {
        Self {
            origin: machine::now().max(earliest),
            period,
            // SAFETY: The function has no precondition.
            seed: unsafe { ffi::get_random_u64() },
        }
    }

    /// The number of the present period. The first has the number 0.
    pub(crate) fn present(&self) -> u64 {
        let passed = machine::now().saturating_sub(self.origin);
        passed.checked_div(self.period).unwrap_or(0)
    }

    /// When the period with this `number` begins.
    pub(crate) fn start_of(&self, number: u64) -> u64 {
        self.origin.wrapping_add(number.wrapping_mul(self.period))
    }

    /// The moment of the period that begins at `start`. It is drawn by a hash of that time.
    #[inline(always)]
    fn moment(&self, start: u64) -> u64 {
        const MULTIPLIER: u64 = 0xd134_2543_de82_ef95;
        let mixed = (start ^ self.seed).wrapping_mul(MULTIPLIER);
        let random = (mixed ^ (mixed >> 32)).wrapping_mul(MULTIPLIER);
        start.wrapping_add((u128::from(random).wrapping_mul(self.period.into()) >> 64) as u64)
    }
}

/// Where a [`Timer`] is on its grid.
#[derive(Clone, Copy)]
struct Schedule {
    grid: Grid,
    /// When the period that holds `due` begins.
    start: u64,
    /// When the timer expires next.
    due: u64,
}

impl Schedule {
    /// A schedule that begins with the period that has the number `first`.
    fn new(grid: Grid, first: u64) -> Self {
        let start = grid.start_of(first);
        let due = grid.moment(start);
        Self { grid, start, due }
    }

    /// Moves on from an expiry that is handled `now`. Returns the number of whole periods by which
    /// it came late, which are skipped.
    #[inline(always)]
    fn advance(&mut self, now: u64) -> u64 {
        // The fast clock can lag the timer's own clock a little, so `now` may be before `due`.
        let missed = match now.saturating_sub(self.due) {
            late if late < self.grid.period => 0,
            late => late.checked_div(self.grid.period).unwrap_or(0),
        };
        let passed = missed.wrapping_add(1).wrapping_mul(self.grid.period);
        self.start = self.start.wrapping_add(passed);
        self.due = self.grid.moment(self.start);
        missed
    }
}

/// Calls `T` until it is dropped.
///
/// # Invariants
///
/// `timer` has been set up with [`Self::expired`], and only that function uses `schedule`.
#[pin_data(PinnedDrop)]
pub(crate) struct Timer<T: Tick> {
    #[pin]
    timer: Opaque<ffi::hrtimer>,
    schedule: Cell<Schedule>,
    handler: T,
}

// SAFETY: An hrtimer may be cancelled from any thread, and `T` is `Send`.
unsafe impl<T: Tick> Send for Timer<T> {}

impl<T: Tick> Timer<T> {
    const MODE: ffi::hrtimer_mode = ffi::hrtimer_mode_HRTIMER_MODE_ABS_PINNED_HARD;

    /// Starts a timer on `cpu`, which first expires in the period `first` of `grid`.
    pub(crate) fn start(cpu: u32, grid: Grid, first: u64, handler: T) -> Result<Pin<KBox<Self>>> {
        let schedule = Schedule::new(grid, first);
        let due = i64::try_from(schedule.due)?;
        let timer = Opaque::ffi_init(|timer| {
            let clock = ffi::CLOCK_MONOTONIC as ffi::clockid_t;
            // SAFETY: `ffi_init` passes a pinned slot that is valid for writing an `hrtimer`.
            unsafe { ffi::hrtimer_setup(timer, Some(Self::expired), clock, Self::MODE) }
        });
        let mut this = KBox::pin_init(
            pin_init!(Self { timer <- timer, schedule: Cell::new(schedule), handler }),
            GFP_KERNEL,
        )?;
        let lent = this.as_mut();
        cpus::call_on(cpu, move || {
            // SAFETY: The timer is set up and pinned, and is cancelled before `this` is freed.
            unsafe { ffi::hrtimer_start_range_ns(lent.timer.get(), due, 0, Self::MODE) };
        })?;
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
        let mut schedule = this.schedule.get();
        let missed = schedule.advance(irq.now());
        this.schedule.set(schedule);
        // SAFETY: A timer is not queued during its own callback, so its expiry may be changed.
        unsafe { ffi::oprofile_hrtimer_set_expires(timer, schedule.due as i64) };
        this.handler.tick(&irq, missed, registers);
        compat::HRTIMER_RESTART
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

#[kernel::macros::kunit_tests(oprofile_timer)]
mod tests {
    use super::*;

    const GRID: Grid = Grid {
        origin: 0,
        period: 1000,
        seed: 7,
    };

    #[test]
    fn each_period_has_one_expiry_and_each_part_of_it_gets_its_share() {
        let (mut schedule, mut tenths) = (Schedule::new(GRID, 5), [0u32; 10]);
        for period in 5..100_005 {
            assert_eq!(schedule.due / 1000, period);
            tenths[(schedule.due % 1000 / 100) as usize] += 1;
            assert_eq!(schedule.advance(schedule.due + 999), 0);
        }
        // 400 is four standard deviations.
        assert!(tenths.iter().all(|count| count.abs_diff(10_000) < 400));
    }

    #[test]
    fn a_late_expiry_skips_the_periods_that_it_counts() {
        let mut schedule = Schedule::new(GRID, 0);
        assert_eq!(schedule.advance(schedule.due + 3500), 3);
        assert_eq!(schedule.due / 1000, 4);
        assert_eq!(schedule.due, Schedule::new(GRID, 4).due);
    }
}
