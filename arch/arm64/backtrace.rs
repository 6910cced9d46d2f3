// SPDX-License-Identifier: GPL-2.0

//! arm64 registers and stacks: the kernel's through its own unwinder, the user's by frame pointers
//! or unwind tables.

use crate::abi::StackEnd;
use crate::ffi;
use crate::ops::{Interrupted, Place};
use crate::sampler::Stack;
use crate::sys::uaccess::UserMemory;
use crate::unwind::{cursor::Cursor, MACHINE};
use crate::walker::Layout;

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
pub(crate) struct Registers<'a>(&'a ffi::pt_regs);

impl<'a> Registers<'a> {
    #[inline]
    pub(crate) fn new(registers: &'a ffi::pt_regs) -> Self {
        Self(registers)
    }

    #[inline]
    fn general(self) -> &'a ffi::user_pt_regs {
        // SAFETY: Both members of the union are the same integers.
        unsafe { &self.0.__bindgen_anon_1.user_regs }
    }

    #[inline]
    fn in_user(self) -> bool {
        // SAFETY: It only reads the registers.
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
            // The interrupt's own frames may return to the very instruction that it interrupted.
            let mut candidates = addresses.clone().filter(|&at| at == self.general().pc);
            if !found && candidates.nth(1).is_some() {
                break;
            }
            for address in addresses {
                match found {
                    false => found = address == self.general().pc,
                    true if follows_call(address) => stack.kernel_caller(address)?,
                    true => stack.kernel(address)?,
                }
            }
            if (len as usize) < BATCH {
                break;
            }
        }
        found.then_some(()).ok_or(StackEnd::KernelUnwinder)
    }

    #[inline(never)]
    fn unwind(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let it = self.general();
        let values = core::array::from_fn(|index| *it.regs.get(index).unwrap_or(&it.sp));
        // Bit 55 tells the kernel's addresses from the user's, and a signature lies below it.
        let address_mask = strip((1 << 55) - 1);
        stack.unwind(&mut Cursor::interrupted(
            MACHINE,
            it.pc,
            values,
            address_mask,
        ))
    }

    #[inline(always)]
    fn user_stack(self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        // 32-bit code has no one layout of frames.
        // SAFETY: It only reads the registers.
        if unsafe { ffi::oprofile_compat_user_mode(self.0) } {
            return Err(StackEnd::BadPointer);
        }
        if stack.wants_tables() {
            return self.unwind(stack);
        }
        let mut memory = UserMemory::new(stack.interrupt()).ok_or(StackEnd::NoUserState)?;
        let (sp, fp) = (self.general().sp, self.general().regs[FRAME_POINTER]);
        stack.link(strip(self.general().regs[LINK_REGISTER]));
        stack.user_callers(|callers| {
            FRAME_RECORD.walk(&mut memory, sp, fp, |address| callers.add(strip(address)))
        })
    }
}

impl Interrupted for Registers<'_> {
    #[inline]
    fn place(&self) -> Place {
        match self.in_user() {
            true => Place::User(self.general().pc),
            false => Place::Kernel(self.general().pc),
        }
    }

    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd> {
        let mut user = *self;
        if !self.in_user() {
            self.kernel_stack(stack)?;
            if !stack.goes_on_in_user()? {
                return Ok(());
            }
            // In the middle of a context switch, nothing would show that the page tables are
            // already those of the next task.
            if stack.interrupt().is_nmi() {
                return Err(StackEnd::NoUserState);
            }
            // SAFETY: They are on the task's stack, and the task cannot run until the interrupt
            // ends. Even a pseudo-NMI is masked while they are saved and restored.
            user = Registers(unsafe { &*stack.interrupt().task().user_registers() });
            stack.user(user.general().pc)?;
        }
        user.user_stack(stack)
    }
}

/// A user's return address without its pointer authentication code.
#[inline]
fn strip(address: u64) -> u64 {
    // SAFETY: It only computes.
    unsafe { ffi::oprofile_strip_user_pac(address) }
}

/// Whether the kernel instruction before `address` is a call.
///
/// The unwinder does not say which of its addresses are those of instructions that an earlier
/// exception interrupted. Such a one may be the first of its function, and must not be moved back.
fn follows_call(address: u64) -> bool {
    let mut bytes = [0u8; 4];
    let from = address.wrapping_sub(4) as usize as *const _;
    // SAFETY: `bytes` has room, and the function copes with any address.
    unsafe { ffi::copy_from_kernel_nofault(bytes.as_mut_ptr().cast(), from, bytes.len()) };
    let instruction = u32::from_le_bytes(bytes);
    // BL, or BLR with or without authentication.
    instruction & 0xfc00_0000 == 0x9400_0000 || instruction & 0xfeff_f000 == 0xd63f_0000
}
