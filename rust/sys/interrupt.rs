// SPDX-License-Identifier: GPL-2.0

//! Code that runs with interrupts off, and the per-CPU data that belongs to it.
//!
//! A sample is taken in a hard interrupt or an NMI, where no lock may be taken, and a tracepoint's
//! probe turns interrupts off to get into the same state. [`Interrupt`] is the proof of that state,
//! and [`PerContext`] turns the proof into exclusive access to a value.

use super::shared::{large, Padded, Word};
use super::task::Task;
use super::{cpus, machine};
use crate::ffi;
use core::cell::UnsafeCell;
use core::sync::atomic::{compiler_fence, Ordering};
use kernel::cpu::CpuId;
use kernel::prelude::*;

/// Proof that the holder runs with interrupts off, so that nothing but an NMI can interrupt it.
///
/// A handler makes one on entry and passes it down by reference. It also carries the facts that
/// cannot change while it lives, so that each is read only once.
///
/// # Invariants
///
/// While it lives, its holder runs on `cpu` with interrupts disabled, and so is an RCU reader. `task`
/// and `mm` meet the invariants of a [`Task`]. `now` was read from the clock when it was made.
pub(crate) struct Interrupt {
    cpu: u32,
    nmi: bool,
    /// Whether the holder may have a lock of the scheduler's.
    in_scheduler: bool,
    /// Whether the holder may have been called at any point of the kernel, with interrupts on or off.
    anywhere: bool,
    task: *mut ffi::task_struct,
    mm: *mut ffi::mm_struct,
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
        let task = kernel::task::Task::current_raw();
        // SAFETY: `in_nmi()` reads this CPU's preempt count, which any context may do.
        let nmi = unsafe { ffi::oprofile_in_nmi() };
        // INVARIANT: The caller keeps interrupts off, so neither the CPU nor the task can change.
        Self {
            cpu: CpuId::current().as_u32(),
            nmi,
            anywhere: nmi,
            in_scheduler: false,
            task,
            // SAFETY: The current task is alive, and only it changes its `mm`.
            mm: unsafe { ffi::oprofile_user_mm(task) },
            now: machine::now(),
        }
    }

    /// Runs `work` with interrupts disabled. It must not be called from an NMI.
    pub(crate) fn masked<R>(work: impl FnOnce(&Self) -> R) -> R {
        Self::with_token(|irq| work(&irq))
    }

    /// Like [`Self::masked`], for a caller that the scheduler has called.
    pub(super) fn in_scheduler(work: impl FnOnce(&Self)) {
        let in_scheduler = true;
        Self::with_token(|irq| {
            work(&Self {
                in_scheduler,
                ..irq
            })
        });
    }

    /// Like [`Self::masked`], for a probe. Its caller may be an NMI, and may hold any lock.
    pub(super) fn anywhere(work: impl FnOnce(&Self)) {
        let anywhere = true;
        Self::with_token(|irq| work(&Self { anywhere, ..irq }));
    }

    /// Like [`Self::masked`], with `task` in the place of the current task.
    ///
    /// # Safety
    ///
    /// The caller must hold a reference to `task`. `mm` must be null, or else have been the address
    /// space of `task` and now be that of the current task, for the whole call.
    pub(super) unsafe fn visiting(
        task: *mut ffi::task_struct,
        mm: *mut ffi::mm_struct,
        work: impl FnOnce(&Self),
    ) {
        // INVARIANT: The caller vouches for the two pointers.
        Self::with_token(|irq| work(&Self { task, mm, ..irq }));
    }

    /// `work` must not keep the token, which is why this function is private.
    fn with_token<R>(work: impl FnOnce(Self) -> R) -> R {
        // The guard of `kernel::interrupt` keeps the flags in one word for each CPU. An NMI or a probe
        // must not use it.
        // SAFETY: Any context may disable interrupts.
        let flags = unsafe { ffi::oprofile_irq_save() };
        // SAFETY: Interrupts stay off until `work` has returned, and the callers only lend the token. RCU is
        // watching wherever module code runs on a CPU that is online.
        let result = work(unsafe { Self::enter() });
        // SAFETY: This restores the state from before the call above, on the same CPU.
        unsafe { ffi::oprofile_irq_restore(flags) };
        result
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

    /// Whether the holder may have stopped code that runs with interrupts off, as an NMI or a probe can.
    #[inline]
    pub(crate) fn is_anywhere(&self) -> bool {
        self.anywhere
    }

    /// Whether the holder may wake a task, which takes the scheduler's locks.
    #[inline]
    pub(super) fn may_wake(&self) -> bool {
        !self.anywhere && !self.in_scheduler
    }

    /// The context that the holder runs in.
    #[inline]
    pub(crate) fn context(&self) -> Context {
        Context {
            cpu: self.cpu,
            nmi: self.nmi,
        }
    }

    /// The task that was interrupted, or that is being [visited](super::thread::Parked::visit).
    #[inline]
    pub(crate) fn task(&self) -> Task<'_> {
        // SAFETY: By the invariant, the pointers are fit for a `Task` while `self` lives.
        unsafe { Task::new(self.task, self.mm) }
    }

    /// Where the current task saves its user registers when it enters the kernel, on its own stack.
    #[inline(always)]
    pub(crate) fn user_registers(&self) -> *mut ffi::pt_regs {
        // SAFETY: The helper computes an address in the stack of the task, which is current and so
        // still has one.
        unsafe { ffi::oprofile_task_pt_regs(kernel::task::Task::current_raw()) }
    }

    /// The registers with which the current task last left user space, unless it is a kernel thread or the
    /// holder is an NMI, which may find them half saved.
    pub(crate) fn saved_user_registers(&self) -> Option<&ffi::pt_regs> {
        // SAFETY: They lie on the current task's stack. Only that task changes them, and it runs nothing but
        // the holder for now.
        (!self.nmi && !self.mm.is_null()).then(|| unsafe { &*self.user_registers() })
    }

    /// Whether the kernel will run soft interrupts or another task before the interrupted code goes on.
    pub(crate) fn has_exit_work(&self) -> bool {
        // SAFETY: The helper reads two words of this CPU, which any context may do.
        unsafe { ffi::oprofile_has_exit_work() }
    }

    /// The registers that were saved by the hard interrupt in whose handler the holder runs, if that
    /// handler has published them.
    pub(crate) fn handlers_registers(&self) -> Option<&ffi::pt_regs> {
        // SAFETY: A handler sets the pointer to registers on its stack, and restores it before it returns.
        // The holder runs on the same CPU, and so within that handler.
        unsafe { ffi::oprofile_get_irq_regs().as_ref() }
    }

    /// Whether the holder runs on behalf of the current task, rather than in the handler of a hard or
    /// soft interrupt.
    pub(crate) fn is_in_task(&self) -> bool {
        // SAFETY: `in_task()` reads this CPU's preempt count, which any context may do.
        unsafe { ffi::oprofile_in_task() }
    }

    /// Whether the interrupt has ended a run of a virtual machine's guest. Its registers are then those of
    /// the hypervisor's exit path, which has had no part in that time.
    #[inline(always)]
    pub(crate) fn is_from_guest(&self) -> bool {
        self.task().is_running_guest() && !self.is_nested()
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

/// Whether the code that has saved these `registers` had interrupts off.
pub(crate) fn masks_interrupts(registers: &ffi::pt_regs) -> bool {
    // SAFETY: The helper only reads the registers.
    unsafe { ffi::oprofile_regs_irqs_disabled(core::ptr::from_ref(registers).cast_mut()) }
}

/// The stack pointer of the code that has saved these `registers`.
pub(crate) fn stack_pointer(registers: &ffi::pt_regs) -> u64 {
    // SAFETY: The helper only reads the registers.
    unsafe { ffi::oprofile_regs_sp(core::ptr::from_ref(registers).cast_mut()) as u64 }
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

/// Per-CPU data for interrupt handlers: a value for each [`Context`] that has been given one.
///
/// Only code in a value's own context can reach it, so it can be changed without a lock.
///
/// # Invariants
///
/// A slot is written only on its own CPU. Its value is used only by whoever has set its state to `BUSY`,
/// or is about to end the state `EMPTY`.
pub(crate) struct PerContext<T>(KVVec<Padded<Slot<T>>>);

struct Slot<T> {
    state: Word,
    value: UnsafeCell<Option<T>>,
}

const FREE: u64 = 0;
const BUSY: u64 = 1;
const EMPTY: u64 = 2;

// SAFETY: By the invariant, each value has one user at a time, as if behind a lock.
unsafe impl<T: Send> Sync for PerContext<T> {}

impl<T: Send> PerContext<T> {
    /// No context has a value at first.
    pub(crate) fn new() -> Result<Self> {
        let mut slots = KVVec::with_capacity(Context::all().count(), large())?;
        for _ in Context::all() {
            let (state, value) = (Word::new(EMPTY), UnsafeCell::new(None));
            slots.push(Padded(Slot { state, value }), large())?;
        }
        Ok(Self(slots))
    }

    /// Gives `context` the value that `make` returns, unless it has one. Its CPU must be online. This may
    /// sleep.
    pub(crate) fn fill(&self, context: Context, make: impl FnOnce() -> Result<T>) -> Result {
        let Padded(slot) = self.0.get(context.index()).ok_or(EINVAL)?;
        if slot.state.load() != EMPTY {
            return Ok(());
        }
        let mut value = Some(make()?);
        cpus::call_on(context.cpu, || {
            let Padded(slot) = &self.0[context.index()];
            if slot.state.load() == EMPTY {
                // SAFETY: We are on the slot's CPU with interrupts off, so only an NMI can get in between.
                // An NMI leaves an empty slot alone.
                unsafe { slot.value.get().write(value.take()) };
                compiler_fence(Ordering::SeqCst);
                slot.state.store(FREE);
            }
        })
    }

    /// Whether the caller's context has a value.
    pub(crate) fn has(&self, irq: &Interrupt) -> bool {
        let slot = self.0.get(irq.context().index());
        slot.is_some_and(|Padded(slot)| slot.state.load() != EMPTY)
    }

    /// Runs `work` on the value of the caller's context.
    ///
    /// Returns `None` if that context has no value, or if an outer call is still using it.
    #[inline(always)]
    pub(crate) fn with<R>(&self, irq: &Interrupt, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let Padded(slot) = self.0.get(irq.context().index())?;
        // Whatever interrupts us between this test and the store finishes before we go on, so the
        // two need not be one atomic step.
        if slot.state.load() != FREE {
            return None;
        }
        slot.state.store(BUSY);
        compiler_fence(Ordering::SeqCst);
        // SAFETY: `irq` keeps us on the slot's CPU, and we are the one who set `BUSY`.
        let result = unsafe { &mut *slot.value.get() }.as_mut().map(work);
        compiler_fence(Ordering::SeqCst);
        slot.state.store(FREE);
        result
    }
}
