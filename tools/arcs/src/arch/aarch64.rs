// SPDX-License-Identifier: MIT OR Apache-2.0

//! arm64.

use super::{_setjmp, JumpBuffer};
use crate::thread::Local;
use std::arch::asm;

pub const MACHINE: u16 = object::elf::EM_AARCH64;
/// The bits of a saved return address that are never part of a signature.
pub const ADDRESS_BITS: usize = (1 << 39) - 1;
pub const JUMP_SP_WORD: usize = 13;
pub const JUMP_ROTATION: u32 = 0;

// `hint 34` is `bti c`, spelt so that any assembler takes it.
macro_rules! entry {
    (hook, $name:ident, $action:path) => {
        crate::arch::function!(
            stringify!($name),
            ["hint 34", "mov x2, sp", "mov x3, x30", "b {}"],
            sym $action
        );
    };
    (notice, $name:ident, $notice:path) => {
        crate::arch::function!(
            stringify!($name),
            [
                "hint 34",
                "stp x29, x30, [sp, -80]!",
                ".cfi_adjust_cfa_offset 80",
                ".cfi_offset x29, -80",
                ".cfi_offset x30, -72",
                "stp x0, x1, [sp, 16]",
                "stp x2, x3, [sp, 32]",
                "stp x4, x5, [sp, 48]",
                "stp x6, x7, [sp, 64]",
                "add x2, sp, 80",
                "adrp x3, {0}",
                "add x3, x3, :lo12:{0}",
                "bl {1}",
                "mov x16, x0",
                "ldp x0, x1, [sp, 16]",
                "ldp x2, x3, [sp, 32]",
                "ldp x4, x5, [sp, 48]",
                "ldp x6, x7, [sp, 64]",
                "ldp x29, x30, [sp], 80",
                ".cfi_adjust_cfa_offset -80",
                ".cfi_restore x29",
                ".cfi_restore x30",
                "br x16",
            ],
            sym $notice,
            sym crate::entry::notice
        );
    };
}
pub(crate) use entry;

#[inline(always)]
pub fn local() -> *const Local {
    let local;
    // SAFETY: The ABI's sequence for the address of a thread-local variable.
    unsafe {
        asm!(
            "adrp {0}, :gottprel:oxprof_arcs_local",
            "ldr {0}, [{0}, :gottprel_lo12:oxprof_arcs_local]",
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) local,
            out(reg) _,
            options(nostack, pure, readonly),
        );
    }
    local
}

/// Fills `buffer`, and returns the stack pointer that went into it.
pub fn set_jump(buffer: &mut JumpBuffer) -> usize {
    let sp;
    // SAFETY: An ordinary call, which returns once because nothing jumps to the buffer.
    unsafe {
        asm!(
            "blr {}",
            "mov x0, sp",
            in(reg) _setjmp as *const (),
            inlateout("x0") buffer.as_mut_ptr() as usize => sp,
            clobber_abi("C"),
        );
    }
    sp
}

/// The stack pointer that a switch to `context` restores.
pub fn context_sp(context: &libc::mcontext_t) -> usize {
    context.sp as usize
}
