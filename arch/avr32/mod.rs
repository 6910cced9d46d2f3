// SPDX-License-Identifier: GPL-2.0

//! The three performance counters of an AVR32.
//!
//! Linux dropped AVR32 in 4.12, and neither rustc nor QEMU knows it. So this code reaches the
//! machine only through [`hardware`], and has only ever run against a model.

pub(crate) mod backtrace;
pub(crate) mod hardware;

use crate::channel::Event;
use crate::ffi;
use crate::sampler::Sampler;
use crate::sources::directory::{self, Counter};
use crate::sources::{ControlFiles, Ops, Running, Sources};
use crate::sys::interrupt::Interrupt;
use backtrace::Registers;
use hardware::{Exception, Processor, Register};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The bits of PCCR. Those for counter `n` lie `n` above those for counter 0.
mod pccr {
    pub(super) const ENABLE: u32 = 1 << 0;
    pub(super) const INTERRUPT: u32 = 1 << 4;
    /// Cleared by writing a 1.
    pub(super) const OVERFLOW: u32 = 1 << 8;
    /// Zeroes the counters and clears their flags.
    pub(super) const RESET: u32 = (0b11 << 1) | (0b111 * OVERFLOW);
    pub(super) const MAX_EVENT: u64 = 0x3f;
}

/// For each directory: its register, and where in PCCR its event is chosen.
const COUNTERS: [(Register, Option<u32>); 3] = [
    (Register::Pccnt, None),
    (Register::Pcnt0, Some(12)),
    (Register::Pcnt1, Some(18)),
];

/// The counters' line in interrupt group 0.
const LINE: u32 = 1 << 1;

const MIN_COUNT: u64 = 500;

/// What is asked of each counter, or `None` if it is not used.
type Plan = [Option<Counter>; COUNTERS.len()];

struct Avr32<P> {
    processor: Arc<P>,
    /// What the directories asked for when the stream was opened.
    latched: Pin<KBox<Mutex<Plan>>>,
}

/// The source for `processor`, if it has counters.
pub(crate) fn sources<P: Processor>(processor: Arc<P>) -> Result<Sources> {
    let mut sources = Sources::new();
    if processor.has_counters() {
        let latched = KBox::pin_init(new_mutex!(Plan::default()), GFP_KERNEL)?;
        sources.push(
            KBox::new(Avr32 { processor, latched }, GFP_KERNEL)?,
            GFP_KERNEL,
        )?;
    }
    Ok(sources)
}

/// The bits of PCCR that `counter` needs.
fn control_bits(counter: &Counter) -> Result<u32> {
    let (_, field) = COUNTERS.get(usize::from(counter.number)).ok_or(ENOENT)?;
    if !(MIN_COUNT..=u32::MAX.into()).contains(&counter.count) {
        return Err(EINVAL);
    }
    let cycles = counter.event == ffi::perf_hw_id_PERF_COUNT_HW_CPU_CYCLES.into();
    let event = match field {
        None if cycles || !counter.generic => 0,
        _ if counter.generic => return Err(ENOENT),
        Some(shift) if counter.event <= pccr::MAX_EVENT => (counter.event as u32) << shift,
        _ => return Err(EINVAL),
    };
    Ok(event | (pccr::INTERRUPT << counter.number))
}

/// Makes `counter` overflow after its count.
fn load(processor: &impl Processor, counter: &Counter) {
    let (register, _) = COUNTERS[usize::from(counter.number)];
    processor.write(register, (counter.count as u32).wrapping_neg());
}

impl<P: Processor> Ops for Avr32<P> {
    fn name(&self) -> &'static str {
        "avr32"
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        directory::create(root, COUNTERS.len())
    }

    fn setup(&self) -> Result {
        if self.processor.read(Register::Pccr) & pccr::ENABLE != 0 {
            return Err(EBUSY);
        }
        let (mut plan, mut control) = (Plan::default(), 0);
        for counter in directory::enabled() {
            control |= control_bits(&counter)?;
            plan[usize::from(counter.number)] = Some(counter);
        }
        self.processor.write(Register::Pccr, pccr::RESET);
        for counter in plan.iter().flatten() {
            load(&*self.processor, counter);
        }
        self.processor.write(Register::Pccr, control);
        *self.latched.lock() = plan;
        Ok(())
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        for counter in self.latched.lock().iter().flatten() {
            events.push(counter.describe(false), GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        // An AVR32 has one CPU.
        if cpu != 0 {
            return Ok(KBox::new(None::<Counting<P>>, GFP_KERNEL)?);
        }
        let handler = Overflows {
            processor: self.processor.clone(),
            plan: *self.latched.lock(),
            sampler: sampler.clone(),
        };
        let counting = Counting {
            processor: self.processor.clone(),
            _irq: P::request_irq(&self.processor, handler)?,
        };
        let control = self.processor.read(Register::Pccr);
        self.processor.write(Register::Pccr, control | pccr::ENABLE);
        Ok(KBox::new(Some(counting), GFP_KERNEL)?)
    }

    fn shutdown(&self) {
        self.processor.write(Register::Pccr, pccr::RESET);
    }
}

/// Dropping it stops the counters, and then frees their interrupt.
struct Counting<P: Processor> {
    processor: Arc<P>,
    _irq: P::Irq,
}

impl<P: Processor> Running for Option<Counting<P>> {}

impl<P: Processor> Drop for Counting<P> {
    fn drop(&mut self) {
        let control = self.processor.read(Register::Pccr);
        self.processor
            .write(Register::Pccr, control & !pccr::ENABLE);
    }
}

/// The handler of the counters' interrupt.
pub(crate) struct Overflows<P> {
    processor: Arc<P>,
    plan: Plan,
    sampler: Arc<Sampler>,
}

impl<P: Processor> Overflows<P> {
    /// Takes a sample for each counter that has overflowed. Returns whether the interrupt was ours.
    pub(crate) fn interrupt(&self, irq: &Interrupt, exception: &impl Exception) -> bool {
        if self.processor.pending() & LINE == 0 {
            return false;
        }
        // Writing the overflow flags back clears them.
        let control = self.processor.read(Register::Pccr);
        self.processor.write(Register::Pccr, control);
        let at = Registers(exception);
        for counter in self.plan.iter().flatten() {
            if control & (pccr::OVERFLOW << counter.number) != 0 {
                load(&*self.processor, counter);
                self.sampler.sample(irq, counter.number, Some(&at), None);
            }
        }
        true
    }
}
