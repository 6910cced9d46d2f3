// SPDX-License-Identifier: GPL-2.0

//! The source that every machine has: a high-resolution timer on each CPU.
//!
//! It runs when no other source has been enabled, and beside the others if `timer_enable` is set.

use super::{Architecture, ControlFiles, Ops, Running, Setting};
use crate::abi::{event, limit};
use crate::channel::Event;
use crate::ffi;
use crate::sampler::Sampler;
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

/// The timer source, which walks stacks as architecture `A` does.
pub(crate) struct Timer<A>(pub(crate) PhantomData<A>);

impl<A: Architecture> Ops for Timer<A> {
    fn name(&self) -> &'static str {
        "timer"
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        root.setting("timer_period", &PERIOD)?;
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
        let handler = Handler::<A>(sampler.clone(), PhantomData);
        let timer = sys::timer::Timer::start(cpu, Grid::from_now(PERIOD.get()), 0, handler)?;
        Ok(KBox::new(timer, GFP_KERNEL)?)
    }
}

struct Handler<A>(Arc<Sampler>, PhantomData<A>);

impl<A: Architecture> Running for Pin<KBox<sys::timer::Timer<Handler<A>>>> {}

impl<A: Architecture> Tick for Handler<A> {
    #[inline]
    fn tick(&self, irq: &Interrupt, missed: u64, registers: Option<&ffi::pt_regs>) {
        if missed != 0 {
            self.0.stats().of(irq).overruns.count(missed);
        }
        let registers = registers.map(A::registers);
        self.0.sample(irq, event::TIMER, registers.as_ref(), None);
    }
}
