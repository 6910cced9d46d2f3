// SPDX-License-Identifier: GPL-2.0

//! Code that nothing but an NMI can interrupt, and the data that belongs to it.

use super::shared::{large, Padded, Word};
use super::task::Task;
use crate::ffi;
use core::cell::UnsafeCell;
use core::sync::atomic::{compiler_fence, Ordering};
use kernel::prelude::*;

/// Proof that interrupts are off.
///
/// # Invariants
///
/// While it lives, its holder runs on `cpu` with interrupts disabled. So `task` is current, and the
/// holder is an RCU reader.
pub(crate) struct Interrupt {
    cpu: u32,
    nmi: bool,
    task: *mut ffi::task_struct,
}

impl Interrupt {
    /// # Safety
    ///
    /// Interrupts must stay disabled while the result lives, and RCU must be watching.
    #[inline]
    pub(crate) unsafe fn enter() -> Self {
        // SAFETY: These read per-CPU data, and the caller cannot migrate.
        unsafe {
            Self {
                cpu: ffi::oprofile_cpu(),
                nmi: ffi::oprofile_in_nmi(),
                task: ffi::oprofile_current(),
            }
        }
    }

    /// Runs `work` with interrupts disabled.
    pub(crate) fn masked<R>(work: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: Disabling interrupts is always allowed.
        let flags = unsafe { ffi::oprofile_irq_save() };
        // SAFETY: They stay disabled until `work` has returned, and no module code runs where RCU
        // is not watching.
        let result = work(&unsafe { Self::enter() });
        // SAFETY: These are the flags that were saved above.
        unsafe { ffi::oprofile_irq_restore(flags) };
        result
    }

    #[inline]
    pub(crate) fn is_nmi(&self) -> bool {
        self.nmi
    }

    /// This CPU and kind of interrupt.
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
        // SAFETY: It only reads a per-CPU word.
        let count = unsafe { ffi::oprofile_preempt_count() };
        count & SERVING_SOFTIRQ != 0 || (count >> ffi::HARDIRQ_SHIFT) & HARDIRQS > 1
    }
}

/// A CPU and a kind of interrupt. Code in one context never runs beside itself.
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

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.cpu as usize * 2 + usize::from(self.nmi)
    }
}

/// A value for some of the contexts, which only that context can reach.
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

    /// Runs `work` on the caller's value. `None` if it has none, or has interrupted its own use.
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
