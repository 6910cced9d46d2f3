// SPDX-License-Identifier: GPL-2.0

//! The wall clock, which samples each profiled thread once in every period, whether it runs or waits.
//!
//! All CPUs have timers that expire at the same moments. Each CPU counts its expiries, and the
//! [`ledger`] says up to which count each thread has been sampled. Whoever finds a thread behind takes
//! the samples that it lacks, all with one stack:
//!
//! - The timer does so for the thread that it has interrupted.
//! - A thread that returns to a CPU does so for itself. It has not run since its last sample, so its
//!   stack is still the one with which it waited.
//! - On request, a kernel thread does so for the threads that are still waiting.
//!
//! So a thread's samples add up to its lifetime, a wait that has crossed no expiry costs one comparison,
//! and a thread costs nothing while it waits. Whoever wakes a thread that is behind notes how long it was
//! blocked, and takes a sample of its own stack.

mod clock;
mod ledger;

use super::{Architecture, ControlFiles, Deliver, Following, Ops, Running, Setting};
use crate::abi::{event, limit};
use crate::channel::Event;
use crate::ffi;
use crate::sampler::Sampler;
use crate::sys::compat;
use crate::sys::hotplug::{Hotplug, PerOnlineCpu};
use crate::sys::scheduler::SchedulerHooks;
use crate::sys::shared::Word;
use crate::sys::timer::Timer;
use crate::sys::work::KernelThread;
use clock::{Clock, OnCpu};
use core::marker::PhantomData;
use kernel::prelude::*;
use kernel::sync::Arc;

static PERIOD: Setting = Setting::new(2_000_000, limit::MIN_TIMER_PERIOD..=limit::MAX_TIMER_PERIOD);
static ENABLE: Setting = Setting::flag().transient();

/// The wall clock's source, which walks stacks as architecture `A` does.
pub(crate) struct Wall<A>(pub(crate) PhantomData<A>);

impl<A: Architecture> Ops for Wall<A> {
    /// This source comes first only on a machine that has nothing but timers.
    fn name(&self) -> &'static str {
        "timer"
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        root.setting("wall_period", &PERIOD)?;
        root.setting("wall_enable", &ENABLE)
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        let own = [
            (event::WALL, "wall", PERIOD.get()),
            (event::WAKEUP, "wakeup", 1),
        ];
        for (number, name, period) in own.into_iter().filter(|_| ENABLE.is_set()) {
            let event = Event {
                number,
                name,
                period,
                nmi: false,
                in_guests: true,
            };
            events.push(event, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, _: u32, _: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        Ok(KBox::new((), GFP_KERNEL)?)
    }

    fn follow(&self, sampler: &Arc<Sampler>) -> Result<Option<KBox<dyn Following>>> {
        if !sampler.content().periods {
            return Err(compat::error(ffi::EOPNOTSUPP));
        }
        let clock = Arc::new(Clock::<A>::new(sampler.clone(), PERIOD.get())?, GFP_KERNEL)?;
        let running = WallRun {
            _timers: Hotplug::register(c"oprofile:wall", Timers(clock.clone()))?,
            _hooks: SchedulerHooks::register(clock.clone())?,
            clock,
        };
        // The hooks report the threads that are created from here on, so none is missed.
        running.clock.follow_existing()?;
        Ok(Some(KBox::new(running, GFP_KERNEL)?))
    }

    /// A recorder that is killed must not leave the next client with a clock that it knows nothing of.
    fn shutdown(&self) {
        ENABLE.reset();
    }
}

/// The wall clock during one run.
struct WallRun<A: Architecture> {
    _timers: Hotplug<Timers<A>>,
    _hooks: SchedulerHooks<Clock<A>>,
    clock: Arc<Clock<A>>,
}

impl<A: Architecture> Following for WallRun<A> {
    fn collect(&self, is_last: bool, deliver: Deliver) -> Result {
        let is_done = Arc::new(Word::new(0), GFP_KERNEL)?;
        let (clock, done) = (self.clock.clone(), is_done.clone());
        KernelThread::run(move |thread| {
            done.store(clock.collect(thread, is_last, &*deliver).is_ok().into());
        })?;
        (is_done.load() != 0).then_some(()).ok_or(EAGAIN)
    }
}

/// Keeps a timer on each CPU that is online.
struct Timers<A>(Arc<Clock<A>>);

impl<A: Architecture> PerOnlineCpu for Timers<A> {
    type Started = Pin<KBox<Timer<OnCpu<A>>>>;

    fn start(&self, cpu: u32) -> Result<Self::Started> {
        Clock::start_timer(&self.0, cpu)
    }
}
