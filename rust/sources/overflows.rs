// SPDX-License-Identifier: GPL-2.0

//! Charges a counter's samples to the code that its overflows interrupt, in the overflow's own interrupt or in
//! a second one, as the [`Pace`] demands.

use super::pace::Pace;
use super::perf_event::OnOverflow;
use super::{Architecture, Setting};
use crate::abi::{limit, RuntimeAddress, StackEnd};
use crate::ffi;
use crate::sampler::{Interrupted, Pc, Sampler, Stack};
use crate::sys::interrupt::{stack_pointer, Interrupt};
use crate::sys::machine;
use crate::sys::perf::Overflow;
use crate::sys::shared::Word;
use core::marker::PhantomData;

/// The nanoseconds that an overflow's handler may take on average. By default the perf core allows 2,500, of
/// which the PMU's driver needs a part.
pub(super) static OVERFLOW_TIME: Setting =
    Setting::new(1250, 0..=limit::MAX_OVERFLOW_TIME).transient();

/// How far kernel code may have moved its stack pointer before the second interrupt. Any interrupt that has
/// come in between has moved it further, by saving its registers.
const SKID_BYTES: u64 = 128;

pub(super) struct Overflows<A> {
    pace: Pace,
    /// Where the latest overflow that was relayed has happened: the thread, the instruction, and the stack
    /// pointer in the kernel or else 0.
    place: [Word; 3],
    architecture: PhantomData<A>,
}

impl<A> Default for Overflows<A> {
    fn default() -> Self {
        Self {
            pace: Pace::new(OVERFLOW_TIME.get()),
            place: Default::default(),
            architecture: PhantomData,
        }
    }
}

impl<A: Architecture> Overflows<A> {
    /// Leaves the sample of these `registers` to a second interrupt, if that would find them again.
    fn relay(&self, irq: &Interrupt, registers: &ffi::pt_regs, overflow: &Overflow<'_>) -> bool {
        let (pc, sp) = match A::registers(registers).pc() {
            Pc::User(pc) => (pc, 0),
            Pc::Kernel(_) if !irq.is_nmi() && irq.has_exit_work() => return false,
            Pc::Kernel(pc) => (pc, stack_pointer(registers)),
        };
        let is_relayed = overflow.relay();
        let place = self.place.iter().zip([irq.task().tid().into(), pc.0, sp]);
        place
            .filter(|_| is_relayed)
            .for_each(|(word, value)| word.store(value));
        is_relayed
    }
}

impl<A: Architecture> OnOverflow for Overflows<A> {
    #[inline]
    fn sample(&self, sampler: &Sampler, irq: &Interrupt, event: u8, overflow: &Overflow<'_>) {
        let walks = sampler.would_walk(irq);
        let dear = (overflow.registers).filter(|_| walks && self.pace.should_relay());
        if dear.is_some_and(|registers| self.relay(irq, registers, overflow)) {
            return;
        }
        let at =
            (overflow.registers).map(|it| At::Registers(A::registers(it), self.pace.copy_words()));
        sampler.sample(irq, event, at.as_ref(), None);
        if walks {
            self.pace.handled(machine::now().saturating_sub(irq.now()));
        }
    }

    fn relayed(&self, sampler: &Sampler, irq: &Interrupt, event: u8) {
        let [tid, pc, sp] = self.place.each_ref().map(Word::load);
        let registers = match sp {
            0 => irq.saved_user_registers(),
            _ => A::find_registers(irq, |it| stack_pointer(it).abs_diff(sp) <= SKID_BYTES),
        };
        let began = machine::now();
        let at = match registers {
            _ if tid != u64::from(irq.task().tid()) => None,
            Some(registers) => Some(At::Registers(A::registers(registers), usize::MAX)),
            None => (sp != 0).then_some(At::Gone(RuntimeAddress(pc))),
        };
        sampler.sample(irq, event, at.as_ref(), None);
        self.pace.relayed(machine::now().saturating_sub(began));
    }
}

/// What is known of the code that an overflow has interrupted.
enum At<I> {
    /// Its registers, and how many words of its stack there is time to copy.
    Registers(I, usize),
    /// Only its instruction in the kernel.
    Gone(RuntimeAddress),
}

impl<I: Interrupted> Interrupted for At<I> {
    #[inline(always)]
    fn pc(&self) -> Pc {
        match self {
            Self::Registers(registers, _) => registers.pc(),
            &Self::Gone(address) => Pc::Kernel(address),
        }
    }

    #[inline(always)]
    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        match self {
            Self::Registers(registers, _) => registers.backtrace(stack),
            Self::Gone(_) => Err(StackEnd::KernelUnwinder),
        }
    }

    fn copy_words(&self) -> usize {
        match *self {
            Self::Registers(_, words) => words,
            Self::Gone(_) => 0,
        }
    }
}
