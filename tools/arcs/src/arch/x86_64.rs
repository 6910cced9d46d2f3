// SPDX-License-Identifier: MIT OR Apache-2.0

//! The entry points, and the layouts of glibc, on x86-64.

use super::common::{_setjmp, JumpBuffer};
use std::arch::asm;
use std::ffi::c_void;

/// The `e_machine` of programs for this architecture.
pub const MACHINE: u16 = object::elf::EM_X86_64;
/// The bits of a saved return address that are the address.
pub const ADDRESS_BITS: usize = usize::MAX;
/// The index of the word of a `jmp_buf` that holds the stack pointer.
pub const JUMP_SP_WORD: usize = 6;
/// By how many bits glibc rotates that word to the left.
pub const JUMP_ROTATION: u32 = 17;

macro_rules! entry {
    (hook, $name:ident, $action:path) => {
        crate::arch::common::function!(
            stringify!($name),
            ["endbr64", "lea rdx, [rsp + 8]", "mov rcx, [rsp]", "jmp {}"],
            sym $action
        );
    };
    (intercept, $name:ident, $static:path, $run:path) => {
        crate::arch::common::function!(
            stringify!($name),
            [
                "endbr64",
                ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "mov rdi, rsp",
                "lea rsi, [rsp + 64]",
                "lea rdx, [rip + {}]",
                "call {}",
                "mov r11, rax",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
            ],
            sym $static,
            sym $run
        );
    };
}
pub(crate) use entry;

macro_rules! thread_address {
    ($symbol:expr) => {{
        let address;
        // SAFETY: This is the ABI's initial-exec sequence, which reads only the thread pointer and
        // the variable's entry in the global offset table.
        unsafe {
            std::arch::asm!(
                "mov {0}, qword ptr fs:[0]",
                concat!("add {0}, qword ptr [rip + ", $symbol, "@GOTTPOFF]"),
                out(reg) address,
                options(nostack, pure, readonly),
            );
        }
        address
    }};
}
pub(crate) use thread_address;

/// Calls `_setjmp` on `buffer`, and returns the stack pointer that `_setjmp` stored there.
pub fn set_jump(buffer: &mut JumpBuffer) -> usize {
    let sp;
    // SAFETY: This is an ordinary C call with a buffer that is large enough. The call returns only
    // once, because nothing jumps to the buffer.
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

/// Calls `function(argument)` on the stack that ends at `end`.
///
/// # Safety
///
/// `end` is aligned to 16 bytes, and the memory below it is unused and large enough.
#[inline(always)]
pub unsafe fn call_on_stack(
    function: extern "C" fn(*mut c_void),
    argument: *mut c_void,
    end: *mut u8,
) {
    // SAFETY: This is an ordinary C call, on a stack for which the caller vouches. The old stack
    // pointer waits in a register that the callee preserves.
    unsafe {
        asm!(
            "mov r12, rsp",
            "mov rsp, {}",
            "call {}",
            "mov rsp, r12",
            in(reg) end,
            in(reg) function,
            in("rdi") argument,
            out("r12") _,
            clobber_abi("C"),
        );
    }
}

/// Makes a system call, and returns its result or its negated error number. The library cannot use
/// libc's `syscall` for this, because it intercepts that.
///
/// # Safety
///
/// The arguments are valid for the call.
#[inline(always)]
pub unsafe fn system_call(number: libc::c_long, arguments: [usize; 4]) -> isize {
    let result;
    // SAFETY: The caller vouches for the call, and the kernel changes only the listed registers.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    result
}
