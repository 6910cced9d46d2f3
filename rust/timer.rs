// SPDX-License-Identifier: GPL-2.0

//! The back end that every machine has: a high-resolution timer on each CPU.

use crate::abi::{event, limit};
use crate::arch::Registers;
use crate::ffi;
use crate::files::Files;
use crate::ops::{Event, Ops, Running};
use crate::sampler::Sampler;
use crate::settings::Setting;
use crate::sys::interrupt::Interrupt;
use crate::sys::{self, machine, timer::Tick};
use kernel::prelude::*;
use kernel::sync::Arc;

static PERIOD: Setting = Setting::new(
    machine::TICK,
    limit::MIN_TIMER_PERIOD..=limit::MAX_TIMER_PERIOD,
);
static ALWAYS: Setting = Setting::flag();

pub(crate) struct Timer;

impl Ops for Timer {
    fn name(&self) -> &'static str {
        "timer"
    }

    fn create_files(&self, root: &mut Files<'_>) -> Result {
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
            };
            events.push(event, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, _: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        let timer = sys::timer::Timer::start(PERIOD.get(), Handler(sampler.clone()))?;
        Ok(KBox::new(timer, GFP_KERNEL)?)
    }
}

struct Handler(Arc<Sampler>);

impl Running for Pin<KBox<sys::timer::Timer<Handler>>> {}

impl Tick for Handler {
    #[inline]
    fn tick(&self, irq: &Interrupt, now: u64, missed: u64, registers: Option<&ffi::pt_regs>) {
        if missed != 0 {
            self.0.stats().of(irq).overruns.count(missed);
        }
        self.0.sample(
            irq,
            event::TIMER,
            now,
            registers.map(Registers::new).as_ref(),
            None,
        );
    }
}
