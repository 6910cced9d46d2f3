// SPDX-License-Identifier: GPL-2.0

//! The source that every machine has: a high-resolution timer on each CPU.
//!
//! It runs when no other source has been enabled, and beside the others if `timer_enable` is set.

use super::{Architecture, ControlFiles, Ops, Running, Setting};
use crate::abi::{event, limit};
use crate::channel::Event;
use crate::ffi;
use crate::sampler::{Interrupted, Pc, Sampler};
use crate::sys::interrupt::Interrupt;
use crate::sys::timer::{Grid, Tick};
use crate::sys::{self, machine};
use core::marker::PhantomData;
use kernel::prelude::*;
use kernel::sync::Arc;

static PERIOD: Setting = Setting::new(
    machine::TICK,
    limit::MIN_TIMER_PERIOD..=limit::MAX_TIMER_PERIOD,
);
static ALWAYS: Setting = Setting::flag();
/// Whether the timer samples user space, and whether it samples the kernel.
static MODES: [Setting; 2] = [const { Setting::new(1, 0..=1).transient() }; 2];

/// The timer source, which walks stacks as architecture `A` does.
pub(crate) struct Timer<A>(pub(crate) PhantomData<A>);

impl<A: Architecture> Ops for Timer<A> {
    fn name(&self) -> &'static str {
        "timer"
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        root.setting("timer_period", &PERIOD)?;
        root.setting("timer_user", &MODES[0])?;
        root.setting("timer_kernel", &MODES[1])?;
        root.setting("timer_enable", &ALWAYS)
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        if events.is_empty() || ALWAYS.is_set() {
            let event = Event {
                number: event::TIMER,
                name: "timer",
                period: PERIOD.get(),
                nmi: false,
                in_guests: true,
            };
            events.push(event, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        let modes = Some(MODES.each_ref().map(Setting::is_set)).filter(|it| it.contains(&false));
        let handler = Handler::<A>(sampler.clone(), modes, PhantomData);
        let grid = Grid::new(PERIOD.get(), sampler.begins());
        let timer = sys::timer::Timer::start(cpu, grid, 0, handler)?;
        Ok(KBox::new(timer, GFP_KERNEL)?)
    }

    /// A recorder that is killed must not leave the next client with half a profile.
    fn shutdown(&self) {
        MODES.iter().for_each(Setting::reset);
    }
}

/// The sampler, and the values of [`MODES`] unless both are set.
struct Handler<A>(Arc<Sampler>, Option<[bool; 2]>, PhantomData<A>);

impl<A: Architecture> Running for Pin<KBox<sys::timer::Timer<Handler<A>>>> {}

impl<A: Architecture> Tick for Handler<A> {
    #[inline]
    fn tick(&self, irq: &Interrupt, missed: u64, registers: Option<&ffi::pt_regs>) {
        if missed != 0 {
            self.0.stats().of(irq).overruns.count(missed);
        }
        let registers = registers.map(A::registers);
        if let Some((modes, at)) = self.1.zip(registers.as_ref()) {
            if !modes[usize::from(matches!(at.pc(), Pc::Kernel(_)))] {
                return self.0.stats().of(irq).unrelated.count(1);
            }
        }
        self.0.sample(irq, event::TIMER, registers.as_ref(), None);
    }
}
