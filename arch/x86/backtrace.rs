// SPDX-License-Identifier: GPL-2.0

//! Walks the stack of the registers that an x86 interrupt saved.
//!
//! The kernel's part of the stack is walked by the kernel's own unwinder. The user's part is walked
//! by unwind tables or by frame pointers.

use crate::abi::{RuntimeAddress, StackEnd};
use crate::ffi;
use crate::sampler::{Interrupted, Pc, Stack};
use crate::sys::{interrupt::Interrupt, kallsyms};
use crate::unwind::{cursor::Cursor, frame_pointers::Layout, rule::Machine};
use core::marker::PhantomData;
use core::ptr::from_ref;

const NATIVE: Layout = Layout {
    wide: true,
    big_endian: false,
    return_address_first: false,
};

const COMPAT: Layout = Layout {
    wide: false,
    ..NATIVE
};

/// The registers that the current interrupt saved.
#[derive(Clone, Copy)]
pub(super) struct Registers<'a>(pub(super) &'a ffi::pt_regs);

impl Registers<'_> {
    #[inline]
    fn ip(self) -> RuntimeAddress {
        RuntimeAddress(self.0.ip as u64)
    }

    #[inline]
    fn as_ptr(self) -> *mut ffi::pt_regs {
        from_ref(self.0).cast_mut()
    }

    #[inline]
    fn in_user(self) -> bool {
        // SAFETY: The pointer comes from a reference, and `user_mode()` does not write through it.
        unsafe { ffi::oprofile_user_mode(self.as_ptr()) }
    }

    /// Adds the kernel's frames, and returns the user registers behind them if they are wanted.
    fn kernel_stack<'b>(self, stack: &mut Stack<'b>) -> Result<Option<Registers<'b>>, StackEnd> {
        let irq = stack.interrupt();
        let saved = irq.user_registers();
        let mut unwinder = Unwinder::start(irq, self);
        while let Some(address) = unwinder.address() {
            if unwinder.was_interrupted() {
                stack.kernel(address)?;
            } else {
                stack.kernel_caller(address)?;
            }
            unwinder.step();
        }
        // BPF programs have no unwind data, so the unwinder guesses and flags an error. If it then
        // arrives at the saved user registers, the guess was right.
        let reached_user = unwinder.state.regs == saved;
        if !reached_user && (unwinder.state.error || !unwinder.is_done()) {
            return Err(StackEnd::KernelUnwinder);
        }
        if !stack.goes_on_in_user()? {
            return Ok(None);
        }
        // Only an NMI or a probe can land in the entry code, while the registers are being saved or restored.
        let half_saved = (saved as usize..=saved.wrapping_add(1) as usize).contains(&self.0.sp);
        if irq.is_anywhere() && (half_saved || !reached_user) {
            return Err(StackEnd::NoUserState);
        }
        // SAFETY: The saved registers are on the task's kernel stack. Only the task changes them,
        // and it cannot run until the interrupt ends.
        Ok(Some(Registers(unsafe { &*saved })))
    }

    #[inline]
    fn is_64_bit(self) -> bool {
        // SAFETY: The pointer comes from a reference, and `user_64bit_mode()` reads only its `cs`.
        unsafe { ffi::oprofile_user_64bit_mode(self.as_ptr()) }
    }

    /// Adds the user's callers by unwind tables.
    #[inline(always)]
    fn unwind(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let it = self.0;
        let cursor = || {
            let by_dwarf_number = [
                it.ax, it.dx, it.cx, it.bx, it.si, it.di, it.bp, it.sp, it.r8, it.r9, it.r10,
                it.r11, it.r12, it.r13, it.r14, it.r15,
            ];
            let values = core::array::from_fn(|at| *by_dwarf_number.get(at).unwrap_or(&0) as u64);
            Cursor::interrupted(Machine::X86_64, it.ip as u64, values, u64::MAX)
        };
        let pointers = [it.sp as u64, it.bp as u64];
        stack.unwind(Machine::X86_64, pointers, u64::MAX, cursor)
    }

    /// Adds the callers of 32-bit user code.
    #[inline(never)]
    fn compat_stack(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let it = self.0;
        let by_dwarf_number = [it.ax, it.cx, it.dx, it.bx, it.sp, it.bp, it.si, it.di];
        let low = |register: usize| u64::from(register as u32);
        if !stack.wants_tables() {
            return stack.follow_pointers(COMPAT, [it.sp, it.bp].map(low), u64::MAX);
        }
        let values = core::array::from_fn(|index| low(*by_dwarf_number.get(index).unwrap_or(&0)));
        let cursor = || Cursor::interrupted(Machine::X86, low(it.ip), values, u64::MAX);
        stack.unwind(Machine::X86, [it.sp, it.bp].map(low), u64::MAX, cursor)
    }

    /// Adds the callers of the user code that these registers belong to.
    #[inline(always)]
    fn user_stack(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        if !self.is_64_bit() {
            self.compat_stack(stack)
        } else if stack.wants_tables() {
            self.unwind(stack)
        } else {
            let pointers = [self.0.sp as u64, self.0.bp as u64];
            stack.follow_pointers(NATIVE, pointers, u64::MAX)
        }
    }
}

impl Interrupted for Registers<'_> {
    #[inline]
    fn pc(&self) -> Pc {
        Pc::new(self.ip(), self.in_user())
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let mut user = *self;
        if !self.in_user() {
            let Some(saved) = self.kernel_stack(stack)? else {
                return Ok(());
            };
            stack.user(saved.ip())?;
            user = saved;
        }
        user.user_stack(stack)
    }
}

/// Whether the kernel's bytes before `address` can be a direct or an indirect call.
pub(super) fn follows_call(address: u64) -> bool {
    let bytes: [u8; 7] = kallsyms::code_before(address);
    let is_indirect = |len: usize| bytes[7 - len] == 0xff && (bytes[8 - len] >> 3) & 7 == 2;
    bytes[2] == 0xe8 || [2, 3, 4, 6, 7].into_iter().any(is_indirect)
}

/// Finds the innermost registers that `is_wanted`, among those that the interrupts in progress have saved.
/// Most of x86's handlers do not publish theirs.
#[inline(never)]
pub(super) fn find_registers(
    irq: &Interrupt,
    is_wanted: impl Fn(&ffi::pt_regs) -> bool,
) -> Option<&ffi::pt_regs> {
    /// The most frames that are searched, which is enough for an interrupt within a soft interrupt.
    const FRAMES: usize = 48;
    let mut unwinder = Unwinder::from_caller(irq);
    (0..FRAMES).find_map(|_| {
        unwinder.step();
        unwinder.saved_registers().filter(|it| is_wanted(it))
    })
}

/// The kernel's unwinder, at one of the callers of the interrupted code.
///
/// # Invariants
///
/// `state` has been started on the current task, during this interrupt.
struct Unwinder<'a> {
    state: ffi::unwind_state,
    irq: PhantomData<&'a Interrupt>,
}

impl<'a> Unwinder<'a> {
    fn start(_: &'a Interrupt, from: Registers<'a>) -> Self {
        let mut state = ffi::unwind_state::default();
        // SAFETY: The task is current. The unwinder only reads the registers, and checks each
        // address that it gets from them against the task's and this CPU's stacks.
        unsafe {
            ffi::__unwind_start(
                &mut state,
                kernel::task::Task::current_raw(),
                from.as_ptr(),
                from.0.sp as *mut usize,
            )
        };
        Self {
            state,
            irq: PhantomData,
        }
    }

    /// Starts at the caller's own frame, or at one further out.
    fn from_caller(_: &'a Interrupt) -> Self {
        let mut state = ffi::unwind_state::default();
        let (task, local) = (kernel::task::Task::current_raw(), &raw mut state);
        // SAFETY: The task is current. The unwinder skips the frames up to that of `local`, which are the
        // only ones that end before the result is used.
        unsafe { ffi::__unwind_start(local, task, core::ptr::null_mut(), local.cast()) };
        Self {
            state,
            irq: PhantomData,
        }
    }

    /// The registers of the current frame, if an interrupt has saved all of them.
    fn saved_registers(&mut self) -> Option<&'a ffi::pt_regs> {
        let mut is_partial = false;
        // SAFETY: By the invariant the state has been started, and `is_partial` is writable.
        let saved = unsafe { ffi::oprofile_unwind_regs(&mut self.state, &mut is_partial) };
        if is_partial {
            return None;
        }
        // SAFETY: The unwinder has checked that whole registers lie on a stack of this task or CPU. They
        // belong to an interrupt that the holder of the token runs within.
        unsafe { saved.as_ref() }
    }

    /// The current frame's address. `None` at the end of the stack, or if it is not kernel code.
    fn address(&mut self) -> Option<RuntimeAddress> {
        // SAFETY: By the invariant, the state has been started.
        let address = unsafe { ffi::unwind_get_return_address(&mut self.state) };
        (address != 0).then_some(RuntimeAddress(address as u64))
    }

    fn step(&mut self) {
        // SAFETY: By the invariant the state was started during this interrupt, so the stack that
        // it walks has not changed.
        unsafe { ffi::unwind_next_frame(&mut self.state) };
    }

    fn is_done(&mut self) -> bool {
        // SAFETY: The pointer comes from a reference to a state, which the helper only reads.
        unsafe { ffi::oprofile_unwind_done(&mut self.state) }
    }

    /// Whether the address is that of an interrupted instruction, rather than a return address.
    fn was_interrupted(&self) -> bool {
        #[cfg(CONFIG_UNWINDER_ORC)]
        return self.state.signal;
        #[cfg(not(CONFIG_UNWINDER_ORC))]
        return !self.state.regs.is_null();
    }
}
