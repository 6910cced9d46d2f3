// SPDX-License-Identifier: GPL-2.0

//! Code that runs with interrupts off, and the per-CPU data that belongs to it.
//!
//! A sample is taken in a hard interrupt or an NMI, where no lock may be taken, and a tracepoint's
//! probe turns interrupts off to get into the same state. [`Interrupt`] is the proof of that state,
//! and [`PerContext`] turns the proof into exclusive access to a value.

use super::machine;
use super::shared::{large, Padded, Word};
use super::task::Task;
use crate::ffi;
use core::cell::UnsafeCell;
use core::sync::atomic::{compiler_fence, Ordering};
use kernel::cpu::CpuId;
use kernel::interrupt::local_interrupt_disable;
use kernel::prelude::*;

/// Proof that the holder runs with interrupts off, so that nothing but an NMI can interrupt it.
///
/// A handler makes one on entry and passes it down by reference. It also carries the facts that
/// cannot change while it lives, so that each is read only once.
///
/// # Invariants
///
/// While it lives, its holder runs on `cpu` with interrupts disabled. So `task` is the current
/// task, and the holder is an RCU reader. `now` was read from the clock when it was made.
pub(crate) struct Interrupt {
    cpu: u32,
    nmi: bool,
    task: *mut ffi::task_struct,
    now: u64,
}

impl Interrupt {
    /// Makes the token at the start of an interrupt handler.
    ///
    /// # Safety
    ///
    /// Interrupts must stay disabled while the result lives, and RCU must be watching.
    #[inline]
    pub(crate) unsafe fn enter() -> Self {
        // INVARIANT: The caller keeps interrupts off, so neither the CPU nor the task can change.
        Self {
            cpu: CpuId::current().as_u32(),
            // SAFETY: `in_nmi()` reads this CPU's preempt count, which any context may do.
            nmi: unsafe { ffi::oprofile_in_nmi() },
            task: kernel::task::Task::current_raw(),
            now: machine::now(),
        }
    }

    /// Runs `work` with interrupts disabled. It must not be called from an NMI.
    pub(super) fn masked<R>(work: impl FnOnce(&Self) -> R) -> R {
        let _disabled = local_interrupt_disable();
        // SAFETY: The guard has called `local_irq_save()` (see `linux/interrupt_rc.h`), and it
        // outlives the token. No module code runs where RCU is not watching.
        let irq = unsafe { Self::enter() };
        work(&irq)
    }

    /// When the interrupt began, in `CLOCK_MONOTONIC` nanoseconds.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    #[inline]
    pub(crate) fn is_nmi(&self) -> bool {
        self.nmi
    }

    /// The context that the holder runs in.
    #[inline]
    pub(crate) fn context(&self) -> Context {
        Context {
            cpu: self.cpu,
            nmi: self.nmi,
        }
    }

    /// The task that was interrupted.
    #[inline]
    pub(crate) fn task(&self) -> Task<'_> {
        // SAFETY: By the invariant, the task is current and interrupts are off while `self` lives.
        unsafe { Task::current(self.task) }
    }

    /// Whether the interrupted code was itself serving an interrupt, hard or soft.
    pub(crate) fn is_nested(&self) -> bool {
        const SERVING_SOFTIRQ: u32 = 1 << ffi::SOFTIRQ_SHIFT;
        const HARDIRQS: u32 = (1 << ffi::HARDIRQ_BITS) - 1;
        // SAFETY: `preempt_count()` reads a word of this CPU, which any context may do.
        let count = unsafe { ffi::oprofile_preempt_count() };
        count & SERVING_SOFTIRQ != 0 || (count >> ffi::HARDIRQ_SHIFT) & HARDIRQS > 1
    }
}

/// A CPU, and whether the code on it is an NMI handler.
///
/// With interrupts off, two pieces of code of one context never run at the same time. The NMI
/// context of a CPU can interrupt the other one, so the two share no data.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) cpu: u32,
    pub(crate) nmi: bool,
}

impl Context {
    /// Every context, in the order of their indices.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..kernel::cpu::nr_cpu_ids()).flat_map(|cpu| [false, true].map(|nmi| Self { cpu, nmi }))
    }

    /// The position of this context in an array that has an element for each.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.cpu as usize * 2 + usize::from(self.nmi)
    }
}

/// Per-CPU data for interrupt handlers: a value for each [`Context`] that needs one.
///
/// Only code in a value's own context can reach it, so it can be changed without a lock.
///
/// # Invariants
///
/// A slot is used only on its own CPU, and its value only while `busy` is set.
pub(crate) struct PerContext<T>(KVVec<Padded<Slot<T>>>);

struct Slot<T> {
    busy: Word,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: By the invariant, each value has one user at a time, as if behind a lock.
unsafe impl<T: Send> Sync for PerContext<T> {}

impl<T> PerContext<T> {
    /// Calls `make` once for each context, in process context.
    pub(crate) fn new(mut make: impl FnMut(Context) -> Result<Option<T>>) -> Result<Self> {
        let mut slots = KVVec::with_capacity(Context::all().count(), large())?;
        for context in Context::all() {
            let slot = Slot {
                busy: Word::new(0),
                value: UnsafeCell::new(make(context)?),
            };
            slots.push(Padded(slot), large())?;
        }
        Ok(Self(slots))
    }

    /// Runs `work` on the value of the caller's context.
    ///
    /// Returns `None` if that context has no value, or if an outer call is still using it.
    #[inline(always)]
    pub(crate) fn with<R>(&self, irq: &Interrupt, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let Padded(slot) = self.0.get(irq.context().index())?;
        // Whatever interrupts us between this test and the store finishes before we go on, so the
        // two need not be one atomic step.
        if slot.busy.load() != 0 {
            return None;
        }
        slot.busy.store(1);
        compiler_fence(Ordering::SeqCst);
        // SAFETY: `irq` keeps us on the slot's CPU, and we are the one who set `busy`.
        let result = unsafe { &mut *slot.value.get() }.as_mut().map(work);
        compiler_fence(Ordering::SeqCst);
        slot.busy.store(0);
        result
    }
}
