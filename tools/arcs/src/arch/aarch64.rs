// SPDX-License-Identifier: MIT OR Apache-2.0

//! The entry points, and the layouts of glibc, on arm64.

use super::common::{_setjmp, JumpBuffer};
use std::arch::asm;
use std::ffi::c_void;

/// The `e_machine` of programs for this architecture.
pub const MACHINE: u16 = object::elf::EM_AARCH64;
/// The bits of a saved return address that pointer authentication never uses for its signature.
pub const ADDRESS_BITS: usize = (1 << 39) - 1;
/// The index of the word of a `jmp_buf` that holds the stack pointer.
pub const JUMP_SP_WORD: usize = 13;
/// By how many bits glibc rotates that word to the left.
pub const JUMP_ROTATION: u32 = 0;

// `hint 34` is `bti c`, spelt so that any assembler takes it.
macro_rules! entry {
    (hook, $name:ident, $action:path) => {
        crate::arch::common::function!(
            stringify!($name),
            ["hint 34", "mov x2, sp", "mov x3, x30", "b {}"],
            sym $action
        );
    };
    (intercept, $name:ident, $static:path, $run:path) => {
        crate::arch::common::function!(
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
                "add x0, sp, 16",
                "add x1, sp, 80",
                "adrp x2, {0}",
                "add x2, x2, :lo12:{0}",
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
                concat!("adrp {0}, :gottprel:", $symbol),
                concat!("ldr {0}, [{0}, :gottprel_lo12:", $symbol, "]"),
                "mrs {1}, tpidr_el0",
                "add {0}, {0}, {1}",
                out(reg) address,
                out(reg) _,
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
            "mov x20, sp",
            "mov sp, {}",
            "blr {}",
            "mov sp, x20",
            in(reg) end,
            in(reg) function,
            in("x0") argument,
            out("x20") _,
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
            "svc 0",
            in("x8") number,
            inlateout("x0") arguments[0] => result,
            in("x1") arguments[1],
            in("x2") arguments[2],
            in("x3") arguments[3],
            options(nostack),
        );
    }
    result
}
