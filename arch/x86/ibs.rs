// SPDX-License-Identifier: GPL-2.0

//! AMD instruction-based sampling, through the kernel's `ibs_fetch` and `ibs_op` PMUs.
//!
//! The hardware follows one fetch or one operation, and raises an NMI when its registers tell what
//! happened to it. They are passed on undecoded; `Documentation/ABI/counters.rst` has the layouts.

use super::backtrace::Registers;
use super::counters::{cpu_type, processor};
use crate::abi::{self, arch_record, event, RuntimeAddress, StackEnd};
use crate::channel::{record::Writer, ArchRecord, Event};
use crate::ffi;
use crate::sampler::{Interrupted, Pc, Sampler, Stack};
use crate::sources::perf_event::{OnOverflow, SampledEvent, SampledEvents};
use crate::sources::{ControlFiles, Ops, Running, Setting, Sources};
use crate::sys::interrupt::Interrupt;
use crate::sys::perf::{find_pmu, Overflow, Request};
use kernel::prelude::*;
use kernel::sync::Arc;

/// Bits of CPUID 0x8000001b, which the PMUs repeat before each set of registers.
mod capability {
    pub(super) const FETCH: u32 = 1 << 1;
    pub(super) const OP: u32 = 1 << 2;
    pub(super) const COUNT_OPS: u32 = 1 << 4;
    pub(super) const BRANCH_TARGET: u32 = 1 << 5;
    pub(super) const RIP_INVALID: u32 = 1 << 7;
}

/// The index of each register among the words of a record. Word 0 holds the capabilities.
mod at {
    pub(super) const CONTROL: usize = 1;
    /// The virtual address of the fetch, or of the operation's instruction.
    pub(super) const ADDRESS: usize = 2;
    pub(super) const FETCH_PHYSICAL: usize = 3;
    pub(super) const OP_DATA: usize = 3;
    pub(super) const OP_PHYSICAL: usize = 7;
    pub(super) const BRANCH_TARGET: usize = 8;
}

/// In the op data register: the instruction's address was not captured.
const RIP_INVALID: u64 = 1 << 38;

/// The hardware counts in steps of this many.
const STEP: u64 = 16;
const MIN_PERIOD: u64 = 0x81 * STEP;

/// One of the two units of IBS, which sample fetches and operations, with its control files.
struct Unit {
    name: &'static str,
    pmu: &'static CStr,
    capability: u32,
    event: u8,
    record: u8,
    /// The index of the last register that every record of this unit has.
    last: usize,
    enable: Setting,
    max_count: Setting,
    pmu_type: Setting,
    options: &'static [Switch],
}

/// A control file that switches on a feature which only some processors have.
struct Switch {
    name: &'static str,
    capability: u32,
    /// The bits that the feature sets in the control register.
    config: u64,
    setting: &'static Setting,
}

const fn flag() -> Setting {
    Setting::flag().transient()
}

const fn max_count() -> Setting {
    Setting::new(250_000, 0..=i64::MAX as u64).transient()
}

const fn pmu_type() -> Setting {
    Setting::new(0, 0..=u32::MAX as u64).transient()
}

static RAND_ENABLE: Setting = flag();
static DISPATCHED_OPS: Setting = flag();
static BRANCH_TARGET: Setting = flag();

static FETCH: Unit = Unit {
    name: "ibs_fetch",
    pmu: c"ibs_fetch",
    capability: capability::FETCH,
    event: event::IBS_FETCH,
    record: arch_record::IBS_FETCH,
    last: at::FETCH_PHYSICAL,
    enable: flag(),
    max_count: max_count(),
    pmu_type: pmu_type(),
    options: &[Switch {
        name: "rand_enable",
        capability: capability::FETCH,
        config: 1 << 57,
        setting: &RAND_ENABLE,
    }],
};

static OP: Unit = Unit {
    name: "ibs_op",
    pmu: c"ibs_op",
    capability: capability::OP,
    event: event::IBS_OP,
    record: arch_record::IBS_OP,
    last: at::OP_PHYSICAL,
    enable: flag(),
    max_count: max_count(),
    pmu_type: pmu_type(),
    options: &[
        Switch {
            name: "dispatched_ops",
            capability: capability::COUNT_OPS,
            config: 1 << 19,
            setting: &DISPATCHED_OPS,
        },
        Switch {
            name: "branch_target",
            capability: capability::BRANCH_TARGET,
            config: 0,
            setting: &BRANCH_TARGET,
        },
    ],
};

/// The source for one unit.
struct Ibs {
    unit: &'static Unit,
    /// The number of its PMU.
    pmu: u32,
    capabilities: u32,
}

/// Adds a source for each unit that this machine has.
pub(super) fn probe(sources: &mut Sources) -> Result {
    // A unit exists if its PMU does. The capabilities can only rule features out, and 0 means that
    // they are not known.
    // SAFETY: `get_ibs_caps()` returns a variable that is not written after boot.
    let capabilities = match unsafe { ffi::get_ibs_caps() } {
        0 => u32::MAX,
        known => known,
    };
    for unit in [&FETCH, &OP] {
        if let Some(pmu) = find_pmu(unit.pmu).filter(|_| capabilities & unit.capability != 0) {
            let ibs = Ibs {
                unit,
                pmu,
                capabilities,
            };
            sources.push(KBox::new(ibs, GFP_KERNEL)?, GFP_KERNEL)?;
        }
    }
    Ok(())
}

impl Ops for Ibs {
    fn name(&self) -> &'static str {
        cpu_type()
    }

    fn create_files(&self, root: &mut dyn ControlFiles) -> Result {
        let unit = self.unit;
        root.directory(fmt!("{}", unit.name), &|files| {
            files.setting("enable", &unit.enable)?;
            files.setting("max_count", &unit.max_count)?;
            files.setting("pmu_type", &unit.pmu_type)?;
            unit.options
                .iter()
                .filter(|option| self.capabilities & option.capability != 0)
                .try_for_each(|option| files.setting(option.name, option.setting))
        })
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        let unit = self.unit;
        if !unit.enable.is_set() {
            return Ok(());
        }
        if unit.pmu_type.is_set() && unit.pmu_type.get() != self.pmu.into() {
            return Err(ENODEV);
        }
        let period = unit.max_count.get().max(MIN_PERIOD) / STEP * STEP;
        unit.max_count.set(period)?;
        let event = Event {
            number: unit.event,
            name: unit.name,
            period,
            nmi: true,
            in_guests: true,
        };
        Ok(events.push(event, GFP_KERNEL)?)
    }

    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        let options = self.unit.options.iter();
        let request = Request {
            pmu: self.pmu,
            config: options
                .filter(|option| option.setting.is_set())
                .fold(0, |config, option| config | option.config),
            period: self.unit.max_count.get(),
            raw: true,
            // These PMUs refuse to exclude anything.
            ..Default::default()
        };
        let mut events = SampledEvents::<Overflows>::new();
        let event = SampledEvent::start(&request, cpu, self.unit.event, sampler)?;
        events.push(event, GFP_KERNEL)?;
        Ok(KBox::new(events, GFP_KERNEL)?)
    }

    fn encode(&self, record: &ArchRecord<'_>, out: &mut Writer<'_>) {
        if record.kind != self.unit.record {
            return;
        }
        let word = |index| record.words.get(index).copied().unwrap_or(0);
        let halves = |index| out.words(&[word(index) & 0xffff_ffff, word(index) >> 32]);
        if record.kind == arch_record::IBS_FETCH {
            let order = [at::ADDRESS, at::CONTROL, at::FETCH_PHYSICAL];
            return order.into_iter().for_each(halves);
        }
        (at::ADDRESS..=at::OP_PHYSICAL).for_each(halves);
        if BRANCH_TARGET.is_set() {
            let captured = word(0) as u32 & capability::BRANCH_TARGET != 0;
            out.word(if captured { word(at::BRANCH_TARGET) } else { 0 });
        }
    }
}

/// Charges each sample to the instruction that the hardware has followed.
#[derive(Default)]
struct Overflows;

impl OnOverflow for Overflows {
    fn sample(&self, sampler: &Sampler, irq: &Interrupt, event: u8, overflow: &Overflow<'_>) {
        let unit = if event == OP.event { &OP } else { &FETCH };
        let mut room = [0; ArchRecord::MAX_WORDS];
        let record = ArchRecord {
            kind: unit.record,
            words: unpack(overflow.raw, &mut room),
        };
        let tagged = Tagged::of(unit, record.words, overflow.registers);
        sampler.sample(irq, event, tagged.as_ref(), Some(&record));
    }
}

/// The words of a record, from the PMU's 32 bits of capabilities and unaligned registers.
fn unpack<'a>(raw: &[u8], room: &'a mut [u64; ArchRecord::MAX_WORDS]) -> &'a [u64] {
    let Some((capabilities, mut raw)) = raw.split_first_chunk() else {
        return &[];
    };
    // The reader needs the processor's model, because some errata show in no capability.
    let (family, model) = processor();
    let processor = (u32::from(family) << 8) | u32::from(model);
    room[0] = abi::pair(u32::from_le_bytes(*capabilities), processor);
    let mut len = 1;
    while let (Some(slot), Some((register, rest))) = (room.get_mut(len), raw.split_first_chunk()) {
        (*slot, raw) = (u64::from_le_bytes(*register), rest);
        len += 1;
    }
    &room[..len]
}

/// The instruction that the hardware followed.
struct Tagged(Pc);

impl Tagged {
    /// Finds the instruction in a record's `words`, or returns `None` if registers are missing. If
    /// the hardware did not capture an address, the `interrupted` instruction is used.
    fn of(unit: &Unit, words: &[u64], interrupted: Option<&ffi::pt_regs>) -> Option<Self> {
        words.get(unit.last)?;
        let can_tell = unit.event == OP.event && words[0] as u32 & capability::RIP_INVALID != 0;
        if can_tell && words[at::OP_DATA] & RIP_INVALID != 0 {
            return Some(Self(Registers(interrupted?).pc()));
        }
        // The processor may have changed modes before the NMI arrived, so the mode is taken from
        // the address: the kernel has the upper half.
        let address = words[at::ADDRESS];
        Some(Self(Pc::new(RuntimeAddress(address), address as i64 >= 0)))
    }
}

impl Interrupted for Tagged {
    fn pc(&self) -> Pc {
        self.0
    }

    /// The stack has changed since the instruction ran, so it has no callers to give.
    fn backtrace(&self, _: &mut Stack<'_>) -> Result<(), StackEnd> {
        Err(StackEnd::NotWalked)
    }
}
