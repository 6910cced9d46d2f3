// SPDX-License-Identifier: GPL-2.0

//! Turns the hits of one probe into samples.

use crate::ffi;
use crate::sampler::{Interrupted, Pc, Sampler};
use crate::sources::stacks::{Owner, Saved};
use crate::sources::Architecture;
use crate::sys::interrupt::{Context, Interrupt};
use crate::sys::shared::{large, Padded, Word};
use crate::sys::thread::Snapshot;
use core::marker::PhantomData;
use kernel::prelude::*;
use kernel::sync::Arc;

pub(super) struct Hits<A> {
    pub(super) sampler: Arc<Sampler>,
    pub(super) event: u8,
    period: u64,
    /// For each context, the hits since its latest sample.
    counts: KVVec<Padded<Word>>,
    architecture: PhantomData<A>,
}

impl<A: Architecture> Hits<A> {
    pub(super) fn new(sampler: &Arc<Sampler>, event: u8, period: u64) -> Result<Self> {
        let mut counts = KVVec::new();
        Context::all().try_for_each(|_| counts.push(Padded::default(), large()))?;
        Ok(Self {
            sampler: sampler.clone(),
            event,
            period,
            counts,
            architecture: PhantomData,
        })
    }

    /// Counts a hit, and returns whether it is to be sampled.
    fn is_due(&self, irq: &Interrupt) -> bool {
        let count = self.counts.get(irq.context().index());
        let wanted = count.filter(|_| self.sampler.wants_hit(irq));
        wanted.is_some_and(|Padded(count)| {
            let hits = count.load() + 1;
            count.store(if hits < self.period { hits } else { 0 });
            hits >= self.period
        })
    }

    fn sample(&self, irq: &Interrupt, at: &impl Interrupted) {
        self.sampler.sample_many(irq, (self.event, 1), at, false);
    }

    /// A tracepoint or a software event has been hit. In the kernel, its `registers` may hold no more than
    /// a return address, so the caller's own stack is taken from that address on.
    pub(super) fn event(&self, irq: &Interrupt, registers: &ffi::pt_regs) {
        let at = A::registers(registers);
        match at.pc() {
            _ if !self.is_due(irq) => {}
            Pc::User(_) => self.sample(irq, &at),
            Pc::Kernel(address) => self.sample_own_stack(irq, address.0),
        }
    }

    #[inline(never)]
    fn sample_own_stack(&self, irq: &Interrupt, innermost: u64) {
        let mut snapshot = Snapshot::empty();
        snapshot.take_own_from(|address| address as u64 == innermost);
        if snapshot.addresses().next().is_none() {
            snapshot.take_own();
        }
        self.sample(irq, &Saved::<A>::new(&snapshot, Owner::Current));
    }
}

#[cfg(CONFIG_KPROBES)]
impl<A: Architecture> crate::sys::kprobe::Handler for Hits<A> {
    fn entered(&self, irq: &Interrupt, registers: &ffi::pt_regs) {
        if self.is_due(irq) {
            self.sample(irq, &A::registers_at_entry(registers));
        }
    }

    /// Whose hits those were is not known, so all count as lost.
    fn missed(&self, count: u64) {
        let cause = crate::abi::Loss::Invalid;
        Interrupt::masked(|irq| self.sampler.lose(irq, cause, count.div_ceil(self.period)));
    }
}

#[cfg(CONFIG_UPROBES)]
impl<A: Architecture> crate::sys::uprobe::Handler for Hits<A> {
    fn reached(&self, irq: &Interrupt, registers: &ffi::pt_regs) {
        if self.is_due(irq) {
            self.sample(irq, &A::registers(registers));
        }
    }

    fn concerns(&self, pid: u32) -> bool {
        self.sampler.follows_or_awaits(pid)
    }
}
