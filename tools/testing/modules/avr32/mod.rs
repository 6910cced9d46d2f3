// SPDX-License-Identifier: GPL-2.0

//! A model of an AVR32's counters, which `OPROFILE_AVR32_MODEL=y` builds into an x86 `oprofile.ko`.
//!
//! The modelled processor runs while CPU 0 runs a program that has `MAGIC` in r14, such as the
//! workload `avr32`. That program's r15 points at the registers of the AVR32, and its low memory
//! is the AVR32's memory. The numbers here are taken from the hardware's manual,
//! independently of the source that is being tested.

#[cfg(CONFIG_KUNIT = "y")]
mod kunit;

use crate::arch::avr32::hardware::{Exception, Processor, Register, SAVED_BYTES};
use crate::arch::{self, avr32, avr32::Overflows};
use crate::ffi;
use crate::sampler::Interrupted;
use crate::sources::{Architecture, Sources};
use crate::sys::interrupt::Interrupt;
use crate::sys::shared::Word;
use crate::sys::timer::{Grid, Tick, Timer};
use crate::sys::uaccess::UserMemory;
use kernel::prelude::*;
use kernel::sync::Arc;

/// "AVR32" in ASCII.
const MAGIC: usize = 0x41_5652_3332;

/// In each step of this many nanoseconds, 1,000 cycles pass and event `n` occurs `100 * n` times.
const STEP: u64 = 1_000_000;

const FLAGS: u64 = 0x700;

/// The x86 machine, with the modelled counters in place of its own sources.
pub(crate) struct Native;

impl Architecture for Native {
    fn sources() -> Result<Sources> {
        avr32::sources(Arc::new(Model::default(), GFP_KERNEL)?)
    }

    fn registers(saved: &ffi::pt_regs) -> impl Interrupted {
        arch::Native::registers(saved)
    }

    fn follows_call(address: u64) -> bool {
        arch::Native::follows_call(address)
    }
}

#[derive(Default)]
struct Model {
    /// PCCNT, PCNT0 and PCNT1.
    counters: [Word; 3],
    pccr: Word,
}

impl Model {
    fn register(&self, register: Register) -> &Word {
        let index = (register as usize - 0x12c) / 4;
        self.counters.get(index).unwrap_or(&self.pccr)
    }

    fn step(&self) {
        let pccr = self.pccr.load();
        if pccr & 1 == 0 {
            return;
        }
        let events = |shift: u32| 100 * ((pccr >> shift) & 0x3f);
        for (index, more) in [1000, events(12), events(18)].into_iter().enumerate() {
            let sum = self.counters[index].load() + more;
            self.counters[index].store(sum & 0xffff_ffff);
            self.pccr.update(|pccr| pccr | ((sum >> 32) << (8 + index)));
        }
    }
}

impl Processor for Model {
    type Irq = Pin<KBox<Timer<Clock>>>;

    fn has_counters(&self) -> bool {
        true
    }

    fn read(&self, register: Register) -> u32 {
        self.register(register).load() as u32
    }

    fn write(&self, register: Register, value: u32) {
        let value = u64::from(value);
        if !matches!(register, Register::Pccr) {
            return self.register(register).store(value);
        }
        for (counter, reset) in self.counters.iter().zip([4, 2, 2]) {
            if value & reset != 0 {
                counter.store(0);
            }
        }
        self.pccr
            .update(|old| (value & !(FLAGS | 6)) | (old & FLAGS & !value));
    }

    fn pending(&self) -> u32 {
        let pccr = self.pccr.load();
        u32::from((pccr >> 4) & (pccr >> 8) & 7 != 0) << 1
    }

    fn request_irq(this: &Arc<Self>, handler: Overflows<Self>) -> Result<Self::Irq> {
        Timer::start(0, Grid::new(STEP, 0), 0, Clock(this.clone(), handler))
    }
}

struct Clock(Arc<Model>, Overflows<Model>);

impl Tick for Clock {
    fn tick(&self, irq: &Interrupt, _: u64, registers: Option<&ffi::pt_regs>) {
        let Some(program) = registers.and_then(|registers| Program::running(irq, registers)) else {
            return;
        };
        self.0.step();
        // The group is shared, so the handler is called whether or not its line is raised.
        let raised = self.0.pending() != 0;
        let claimed = self.1.interrupt(irq, &program);
        if claimed != raised || self.0.pending() != 0 {
            pr_err!("BUG: the AVR32 counters' interrupt was mishandled\n");
        }
    }
}

/// The program that plays the AVR32.
struct Program<'a> {
    irq: &'a Interrupt,
    saved: [u8; SAVED_BYTES],
}

impl<'a> Program<'a> {
    fn running(irq: &'a Interrupt, registers: &ffi::pt_regs) -> Option<Self> {
        let mut saved = [0; SAVED_BYTES];
        let found =
            registers.r14 == MAGIC && UserMemory::new(irq)?.copy(registers.r15 as u64, &mut saved);
        found.then_some(Self { irq, saved })
    }
}

impl Exception for Program<'_> {
    fn saved(&self) -> &[u8; SAVED_BYTES] {
        &self.saved
    }

    fn kernel_stack(&self) -> u32 {
        u32::from_be_bytes(core::array::from_fn(|index| self.saved[12 + index])) & !8191
    }

    fn read_kernel(&self, address: u32) -> Option<[u8; 8]> {
        self.read_user(address)
    }

    fn read_user(&self, address: u32) -> Option<[u8; 8]> {
        UserMemory::new(self.irq)?
            .word(address.into())
            .map(u64::to_ne_bytes)
    }
}
