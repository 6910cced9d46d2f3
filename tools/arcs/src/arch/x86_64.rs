// SPDX-License-Identifier: MIT OR Apache-2.0

//! x86-64.

use super::{_setjmp, JumpBuffer};
use crate::thread::Local;
use std::arch::asm;

pub const MACHINE: u16 = object::elf::EM_X86_64;
/// The bits of a saved return address that are the address.
pub const ADDRESS_BITS: usize = usize::MAX;
pub const JUMP_SP_WORD: usize = 6;
pub const JUMP_ROTATION: u32 = 17;

macro_rules! entry {
    (hook, $name:ident, $action:path) => {
        crate::arch::function!(
            stringify!($name),
            ["endbr64", "lea rdx, [rsp + 8]", "mov rcx, [rsp]", "jmp {}"],
            sym $action
        );
    };
    (notice, $name:ident, $notice:path) => {
        crate::arch::function!(
            stringify!($name),
            [
                "endbr64",
                ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "lea rdx, [rsp + 64]",
                "lea rcx, [rip + {}]",
                "call {}",
                "mov r11, rax",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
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
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + oxprof_arcs_local@GOTTPOFF]",
            out(reg) local,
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
            "call {}",
            "mov rax, rsp",
            in(reg) _setjmp as *const (),
            in("rdi") buffer,
            lateout("rax") sp,
            clobber_abi("C"),
        );
    }
    sp
}

/// The stack pointer that a switch to `context` restores.
pub fn context_sp(context: &libc::mcontext_t) -> usize {
    context.gregs[libc::REG_RSP as usize] as usize
}
