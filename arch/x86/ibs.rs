// SPDX-License-Identifier: GPL-2.0

//! AMD instruction-based sampling, through the kernel's `ibs_fetch` and `ibs_op` PMUs.
//!
//! The hardware follows one fetch or one operation, and raises an NMI when its registers tell what
//! happened to it. They are passed on undecoded; `Documentation/ABI/counters.rst` has the layouts.

use super::counters::{cpu_type, processor};
use super::Registers;
use crate::abi::{self, arch_record, classic, event, StackEnd};
use crate::arch::perf::event::{find_pmu, is_running_guest, Overflow, Request};
use crate::arch::perf::source::{Sampling, Source, Sources};
use crate::ffi;
use crate::files::Files;
use crate::ops::{ArchRecord, BackEnds, Event, Interrupted, Ops, Place, Running};
use crate::record::Writer;
use crate::sampler::{Sampler, Stack};
use crate::settings::Setting;
use crate::sys::interrupt::Interrupt;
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

/// Where registers stand in a record, whose first word has the capabilities.
mod at {
    pub(super) const CONTROL: usize = 1;
    /// Of the fetch, or of the operation's instruction.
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

/// One of the two halves of IBS.
struct Unit {
    name: &'static str,
    pmu: &'static CStr,
    capability: u32,
    event: u8,
    record: u8,
    /// The last register that it always has.
    last: usize,
    enable: Setting,
    max_count: Setting,
    pmu_type: Setting,
    options: &'static [Switch],
}

/// A file that only some processors have.
struct Switch {
    name: &'static str,
    capability: u32,
    /// What it sets in the control register.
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

/// The back end for one unit.
struct Ibs {
    unit: &'static Unit,
    /// The number of its PMU.
    pmu: u32,
    capabilities: u32,
}

/// Adds a back end for each unit that this machine has.
pub(super) fn probe(back_ends: &mut BackEnds) -> Result {
    // It is the PMU that says whether a unit exists. CPUID can only rule features out.
    // SAFETY: It only reads what was found at boot.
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
            back_ends.push(KBox::new(ibs, GFP_KERNEL)?, GFP_KERNEL)?;
        }
    }
    Ok(())
}

impl Ops for Ibs {
    fn name(&self) -> &'static str {
        cpu_type()
    }

    fn create_files(&self, root: &mut Files<'_>) -> Result {
        let unit = self.unit;
        root.directory(fmt!("{}", unit.name), |files| {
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
        let mut sources = Sources::<Self>::new();
        let source = Source::start(&request, cpu, self.unit.event, sampler)?;
        sources.push(source, GFP_KERNEL)?;
        Ok(KBox::new(sources, GFP_KERNEL)?)
    }

    fn encode(&self, record: &ArchRecord<'_>, offset: u64, out: &mut Writer<'_>) {
        if record.kind != self.unit.record {
            return;
        }
        let word = |index| record.words.get(index).copied().unwrap_or(0);
        out.words(&[classic::ESCAPE, record.kind.into(), offset]);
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

impl Sampling for Ibs {
    fn sample(sampler: &Sampler, irq: &Interrupt, event: u8, now: u64, overflow: &Overflow<'_>) {
        let unit = if event == OP.event { &OP } else { &FETCH };
        let mut room = [0; ArchRecord::MAX_WORDS];
        let record = ArchRecord {
            kind: unit.record,
            words: unpack(overflow.raw, &mut room),
        };
        let tagged = Tagged::of(unit, record.words, overflow.registers);
        // A guest's address would be given the name of the host's code.
        let tagged = tagged.filter(|_| !is_running_guest(irq));
        sampler.sample(irq, event, now, tagged.as_ref(), Some(&record));
    }
}

/// The words of a record, from the PMU's 32 bits of capabilities and unaligned registers.
fn unpack<'a>(raw: &[u8], room: &'a mut [u64; ArchRecord::MAX_WORDS]) -> &'a [u64] {
    let Some((capabilities, mut raw)) = raw.split_first_chunk() else {
        return &[];
    };
    // Some errata show in no capability.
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
struct Tagged(Place);

impl Tagged {
    /// `None` if registers are missing.
    fn of(unit: &Unit, words: &[u64], interrupted: Option<&ffi::pt_regs>) -> Option<Self> {
        words.get(unit.last)?;
        let can_tell = unit.event == OP.event && words[0] as u32 & capability::RIP_INVALID != 0;
        if can_tell && words[at::OP_DATA] & RIP_INVALID != 0 {
            return Some(Self(Registers::new(interrupted?).place()));
        }
        // The processor may have changed modes since, so the address has to say which it was.
        let address = words[at::ADDRESS];
        Some(Self(match (address as i64) < 0 {
            true => Place::Kernel(address),
            false => Place::User(address),
        }))
    }
}

impl Interrupted for Tagged {
    fn place(&self) -> Place {
        self.0
    }

    /// The stack has moved on since.
    fn backtrace(&self, _: &mut Stack<'_>) -> Result<(), StackEnd> {
        Err(StackEnd::NotWalked)
    }
}
