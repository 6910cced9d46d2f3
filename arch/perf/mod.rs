// SPDX-License-Identifier: GPL-2.0

//! The back end for hardware counters that the kernel's perf events drive.
//!
//! The perf core shares the counters with other users, and takes turns if there are too few. So
//! every machine has all the directories, however many counters it has.

pub(super) mod event;
pub(super) mod source;

use super::directory::{self, Counter};
use super::Registers;
use crate::ffi;
use crate::files::Files;
use crate::ops::{BackEnds, Event, Ops, Running};
use crate::sampler::Sampler;
use crate::sys::interrupt::Interrupt;
use event::{Overflow, Request};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use source::{Sampling, Source, Sources};

/// The least `count`. The perf core's throttle guards against events that are too frequent for it.
const MIN_COUNT: u64 = 100;

/// What an architecture says of its counters.
pub(super) struct Pmu {
    /// For `cpu_type`.
    pub(super) name: &'static str,
    /// Whether overflows can arrive as NMIs.
    pub(super) nmi: bool,
    /// The `config` of a raw event, or `None` if a field is out of range.
    pub(super) raw_config: fn(&Counter) -> Option<u64>,
    /// The PMUs of other kinds of core, if the kernel does not try them by itself.
    pub(super) other_cores: &'static [&'static CStr],
}

#[pin_data]
struct Counters {
    pmu: Pmu,
    /// The numbers of those of `pmu.other_cores` that this machine has.
    other_cores: KVec<u32>,
    /// As of the opening of the stream.
    #[pin]
    latched: Mutex<KVec<(Counter, Request)>>,
}

/// Adds the back end for `pmu`, if this machine can sample cycles.
pub(super) fn probe(pmu: Pmu, back_ends: &mut BackEnds) -> Result {
    let cycles = Request {
        pmu: ffi::perf_type_id_PERF_TYPE_HARDWARE,
        config: ffi::perf_hw_id_PERF_COUNT_HW_CPU_CYCLES.into(),
        period: 1 << 20,
        ..Default::default()
    };
    if !cycles.is_possible() {
        return Ok(());
    }
    let mut other_cores = KVec::new();
    for number in pmu.other_cores.iter().copied().filter_map(event::find_pmu) {
        other_cores.push(number, GFP_KERNEL)?;
    }
    let init = pin_init!(Counters { pmu, other_cores, latched <- new_mutex!(KVec::new()) });
    let counters = KBox::new(KBox::pin_init(init, GFP_KERNEL)?, GFP_KERNEL)?;
    Ok(back_ends.push(counters, GFP_KERNEL)?)
}

impl Counters {
    fn request(&self, counter: &Counter) -> Result<Request> {
        let counts_somewhere = counter.user || counter.kernel;
        if !counts_somewhere || !(MIN_COUNT..=i64::MAX as u64).contains(&counter.count) {
            return Err(EINVAL);
        }
        let (pmu, config) = if !counter.generic {
            let config = (self.pmu.raw_config)(counter).ok_or(EINVAL)?;
            (ffi::perf_type_id_PERF_TYPE_RAW, config)
        } else if counter.event < ffi::perf_hw_id_PERF_COUNT_HW_MAX.into() {
            (ffi::perf_type_id_PERF_TYPE_HARDWARE, counter.event)
        } else {
            return Err(ENOENT);
        };
        Ok(Request {
            pmu,
            config,
            period: counter.count,
            exclude_user: !counter.user,
            exclude_kernel: !counter.kernel,
            // A guest's addresses would be given the names of the host's code.
            exclude_guest: true,
            raw: false,
        })
    }

    /// Starts a generic event on whichever kind of core `cpu` is. A raw code is not passed on like
    /// this, as it means something else to each kind.
    fn start_generic<T>(
        &self,
        request: &Request,
        start: impl Fn(&Request) -> Result<T>,
    ) -> Result<T> {
        let mut started = start(request);
        for &number in &self.other_cores {
            if started.as_ref().is_err_and(|&error| error == ENOENT) {
                let config = request.config | (u64::from(number) << ffi::PERF_PMU_TYPE_SHIFT);
                started = start(&Request { config, ..*request });
            }
        }
        // The request has been checked, so this is the PMU's way to say that it lacks the event.
        started.map_err(|error| if error == EINVAL { ENOENT } else { error })
    }
}

impl Ops for Pin<KBox<Counters>> {
    fn name(&self) -> &'static str {
        self.pmu.name
    }

    fn create_files(&self, root: &mut Files<'_>) -> Result {
        directory::create(root, directory::MAX)
    }

    fn setup(&self) -> Result {
        let mut latched = KVec::new();
        for counter in directory::enabled() {
            latched.push((counter, self.request(&counter)?), GFP_KERNEL)?;
        }
        *self.latched.lock() = latched;
        Ok(())
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        for (counter, _) in self.latched.lock().iter() {
            events.push(counter.describe(self.pmu.nmi), GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        let mut sources = Sources::<Overflows>::new();
        for (counter, request) in self.latched.lock().iter() {
            let start = |request: &Request| Source::start(request, cpu, counter.number, sampler);
            let source = match counter.generic {
                true => self.start_generic(request, start),
                false => start(request),
            };
            sources.push(source?, GFP_KERNEL)?;
        }
        Ok(KBox::new(sources, GFP_KERNEL)?)
    }
}

/// Blames the code that an overflow interrupted.
struct Overflows;

impl Sampling for Overflows {
    #[inline]
    fn sample(sampler: &Sampler, irq: &Interrupt, event: u8, now: u64, overflow: &Overflow<'_>) {
        let registers = overflow.registers.map(Registers::new);
        sampler.sample(irq, event, now, registers.as_ref(), None);
    }
}
