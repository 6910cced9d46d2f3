// SPDX-License-Identifier: GPL-2.0

//! Walks the stack of the registers that an arm64 interrupt saved.
//!
//! The kernel's part of the stack is walked by the kernel's own unwinder. The user's part is walked
//! by unwind tables or by frame pointers. A 32-bit task gets no user callers.

use crate::abi::{RuntimeAddress, StackEnd};
use crate::ffi;
use crate::sampler::{Interrupted, Pc, Stack};
use crate::sys::{interrupt::masks_interrupts, kallsyms};
use crate::unwind::{cursor::Cursor, frame_pointers::Layout, MACHINE};

const FRAME_RECORD: Layout = Layout {
    wide: true,
    big_endian: cfg!(target_endian = "big"),
    return_address_first: false,
};

const FRAME_POINTER: usize = 29;
const LINK_REGISTER: usize = 30;

/// How many kernel frames are fetched at a time. They lie on the interrupt's stack.
const BATCH: usize = 96;

/// The registers that the current interrupt saved.
#[derive(Clone, Copy)]
pub(super) struct Registers<'a>(pub(super) &'a ffi::pt_regs);

impl<'a> Registers<'a> {
    #[inline]
    fn general(self) -> &'a ffi::user_pt_regs {
        // SAFETY: Both members of the union are the same integers.
        unsafe { &self.0.__bindgen_anon_1.user_regs }
    }

    #[inline]
    fn in_user(self) -> bool {
        // SAFETY: The pointer comes from a reference, and `user_mode()` reads only its `pstate`.
        unsafe { ffi::oprofile_user_mode(self.0) }
    }

    /// Adds the callers of the interrupted kernel code.
    ///
    /// No unwinder that starts from registers is exported, so this one starts here, and the frames
    /// of the interrupt itself are dropped.
    #[inline(never)]
    fn kernel_stack(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let mut batch = [0; BATCH];
        let mut found = false;
        for skip in (0..).step_by(BATCH) {
            // SAFETY: `batch` has room for that many, and the unwinder may run in any context.
            let len = unsafe { ffi::stack_trace_save(batch.as_mut_ptr(), BATCH as u32, skip) };
            let addresses = batch.iter().take(len as usize).map(|&entry| entry as u64);
            // The interrupted PC marks where the interrupt's own frames end. If it occurs twice,
            // there is no telling which is that mark, and the walk gives up.
            let mut candidates = addresses.clone().filter(|&at| at == self.general().pc);
            if !found && candidates.nth(1).is_some() {
                break;
            }
            for address in addresses {
                if !found {
                    found = address == self.general().pc;
                } else if follows_call(address) {
                    stack.kernel_caller(RuntimeAddress(address))?;
                } else {
                    stack.kernel(RuntimeAddress(address))?;
                }
            }
            if (len as usize) < BATCH {
                break;
            }
        }
        found.then_some(()).ok_or(StackEnd::KernelUnwinder)
    }

    /// Adds the user's callers by unwind tables.
    #[inline(never)]
    fn unwind(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let it = self.general();
        let cursor = || {
            let values = core::array::from_fn(|index| *it.regs.get(index).unwrap_or(&it.sp));
            Cursor::interrupted(MACHINE, it.pc, values, address_mask())
        };
        let pointers = [it.sp, it.regs[FRAME_POINTER]];
        stack.unwind(MACHINE, pointers, address_mask(), cursor)
    }

    /// Adds the callers of the user code that these registers belong to.
    #[inline(always)]
    fn user_stack(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        // 32-bit Arm code has several layouts of frames, and nothing says which it uses.
        // SAFETY: The pointer comes from a reference, and the helper does not write through it.
        if unsafe { ffi::oprofile_compat_user_mode(self.0) } {
            return Err(StackEnd::BadPointer);
        }
        if stack.wants_tables() {
            return self.unwind(stack);
        }
        let (sp, fp) = (self.general().sp, self.general().regs[FRAME_POINTER]);
        stack.link(strip(RuntimeAddress(self.general().regs[LINK_REGISTER])));
        stack.follow_pointers(FRAME_RECORD, [sp, fp], address_mask())
    }
}

impl Interrupted for Registers<'_> {
    #[inline]
    fn pc(&self) -> Pc {
        Pc::new(RuntimeAddress(self.general().pc), self.in_user())
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let mut user = *self;
        if !self.in_user() {
            self.kernel_stack(stack)?;
            if !stack.goes_on_in_user()? {
                return Ok(());
            }
            // An NMI or a probe can land in a context switch, when the page tables are already
            // those of the next task, and arm64 has no way to detect that. Interrupts are masked there.
            if stack.interrupt().is_anywhere() && masks_interrupts(self.0) {
                return Err(StackEnd::NoUserState);
            }
            // SAFETY: The saved registers are on the task's kernel stack, and the task cannot run
            // until the interrupt ends. Interrupts are masked while it saves and restores them.
            user = Registers(unsafe { &*stack.interrupt().user_registers() });
            stack.user(RuntimeAddress(user.general().pc))?;
        }
        user.user_stack(stack)
    }
}

/// The registers at the first instruction of a kernel function, whose caller is in no frame record yet.
#[cfg(CONFIG_KPROBES)]
pub(super) struct AtEntry<'a>(pub(super) Registers<'a>);

#[cfg(CONFIG_KPROBES)]
impl Interrupted for AtEntry<'_> {
    fn pc(&self) -> Pc {
        self.0.pc()
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        stack.kernel_caller(RuntimeAddress(self.0.general().regs[LINK_REGISTER]))?;
        self.0.backtrace(stack)
    }
}

/// A user's return address without its pointer authentication code.
#[inline]
fn strip(address: RuntimeAddress) -> RuntimeAddress {
    // SAFETY: The helper clears bits of a number, and does not follow it as an address.
    RuntimeAddress(unsafe { ffi::oprofile_strip_user_pac(address.0) })
}

/// The bits of a user's return address that are not its pointer authentication code.
#[inline]
fn address_mask() -> u64 {
    // Bit 55 tells the kernel's addresses from the user's, and a signature lies below it.
    strip(RuntimeAddress((1 << 55) - 1)).0
}

/// Whether the kernel instruction before `address` is a call.
///
/// The unwinder does not say which of its addresses are those of instructions that an earlier
/// exception interrupted. Such an instruction may be the first of its function, so its address
/// must not be moved back by one as a return address is.
pub(super) fn follows_call(address: u64) -> bool {
    let instruction = u32::from_le_bytes(kallsyms::code_before(address));
    // BL, or BLR with or without authentication.
    instruction & 0xfc00_0000 == 0x9400_0000 || instruction & 0xfeff_f000 == 0xd63f_0000
}
