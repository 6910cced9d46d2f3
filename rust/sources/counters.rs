// SPDX-License-Identifier: GPL-2.0

//! The source for hardware counters that the kernel's perf core drives.
//!
//! An architecture describes its counters with a [`Pmu`] and calls [`probe`]. The perf core shares
//! the counters with other users, and multiplexes them if there are too few. So every machine gets
//! all the numbered directories, however many counters it has.

use super::directory::{self, Counter};
use super::overflows::{Overflows, OVERFLOW_TIME};
use super::perf_event::{SampledEvent, SampledEvents};
use super::{Architecture, ControlFiles, Ops, Running, Setting, Sources};
use crate::channel::Event;
use crate::ffi;
use crate::sampler::Sampler;
use crate::sys::perf::{find_pmu, Request};
use core::marker::PhantomData;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The least `count`. The perf core's throttle guards against events that are too frequent for it.
const MIN_COUNT: u64 = 100;

static COUNT_GUESTS: Setting = Setting::flag().transient();

/// What is particular to an architecture's performance monitoring unit.
pub(crate) struct Pmu {
    /// What the file `cpu_type` says.
    pub(crate) name: &'static str,
    /// Whether overflows can arrive as NMIs.
    pub(crate) nmi: bool,
    /// The `config` of a raw event, or `None` if a field is out of range.
    pub(crate) raw_config: fn(&Counter) -> Option<u64>,
    /// The PMUs of other kinds of core, if the kernel does not try them by itself.
    pub(crate) other_cores: &'static [&'static CStr],
}

/// Counter directories, each with its request to the perf core.
type Enabled = KVec<(Counter, Request)>;

struct Counters<A> {
    pmu: Pmu,
    /// The numbers of those of `pmu.other_cores` that this machine has.
    other_cores: KVec<u32>,
    /// The directories that were enabled when the stream was opened.
    latched: Pin<KBox<Mutex<Enabled>>>,
    architecture: PhantomData<A>,
}

/// Adds the source for `pmu`, if this machine can sample cycles.
pub(crate) fn probe<A: Architecture>(pmu: Pmu, sources: &mut Sources) -> Result {
    let cycles = Request {
        pmu: ffi::perf_type_id_PERF_TYPE_HARDWARE,
        config: ffi::perf_hw_id_PERF_COUNT_HW_CPU_CYCLES.into(),
        period: 1 << 20,
        // While a virtual machine has a mediated PMU, the core refuses any event that counts in guests.
        exclude_guest: true,
        ..Default::default()
    };
    if let Err(error) = cycles.check() {
        pr_info!("no hardware counters, because cycles cannot be sampled: {error:?}\n");
        return Ok(());
    }
    let mut other_cores = KVec::new();
    for number in pmu.other_cores.iter().copied().filter_map(find_pmu) {
        other_cores.push(number, GFP_KERNEL)?;
    }
    let counters = Counters::<A> {
        pmu,
        other_cores,
        latched: KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        architecture: PhantomData,
    };
    Ok(sources.push(KBox::new(counters, GFP_KERNEL)?, GFP_KERNEL)?)
}

impl<A> Counters<A> {
    /// Checks what a directory asks for, and turns it into a request to the perf core.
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
            // A guest is neither the user space nor the kernel of this machine.
            exclude_guest: !(COUNT_GUESTS.is_set() && counter.user && counter.kernel),
            raw: false,
        })
    }

    /// Starts a generic event on a hybrid processor, by trying the PMU of each kind of core until
    /// one accepts it. This is not done for a raw code, which means something else to each kind.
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

impl<A: Architecture> Ops for Counters<A> {
    fn name(&self) -> &'static str {
        self.pmu.name
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        root.setting("overflow_time", &OVERFLOW_TIME)?;
        root.setting("count_guests", &COUNT_GUESTS)?;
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
        for (counter, request) in self.latched.lock().iter() {
            let event = Event {
                in_guests: !request.exclude_guest,
                ..counter.describe(self.pmu.nmi)
            };
            events.push(event, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        let mut events = SampledEvents::<Overflows<A>>::new();
        for (counter, request) in self.latched.lock().iter() {
            let start = |it: &Request| SampledEvent::start(it, cpu, counter.number, sampler);
            let event = if counter.generic {
                self.start_generic(request, start)
            } else {
                start(request)
            };
            events.push(event?, GFP_KERNEL)?;
        }
        Ok(KBox::new(events, GFP_KERNEL)?)
    }
}
