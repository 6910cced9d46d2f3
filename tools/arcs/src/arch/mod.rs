// SPDX-License-Identifier: MIT OR Apache-2.0

//! What is written in assembly, or depends on glibc's layout for the architecture.
//!
//! Each architecture has:
//!
//! - `entry!(hook ...)`, which passes the action the caller's stack pointer and its return address
//!   after the two arguments;
//! - `entry!(notice ...)`, which calls `entry::notice` and jumps to the address that it returns,
//!   with every argument as it was and no frame left behind;
//! - `local()`, the thread's [`Local`](crate::thread::Local). It is in the initial-exec model,
//!   because the others may call `malloc`.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub(crate) use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::*;

use std::mem::MaybeUninit;

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", %nobits",
    ".globl oxprof_arcs_local",
    ".hidden oxprof_arcs_local",
    ".type oxprof_arcs_local, %tls_object",
    ".balign 8",
    "oxprof_arcs_local: .zero {size}",
    ".popsection",
    size = const size_of::<crate::thread::Local>(),
);

/// Defines a function in assembly.
macro_rules! function {
    ($name:expr, [$($line:literal),* $(,)?], $($operands:tt)*) => {
        std::arch::global_asm!(
            ".pushsection .text.oxprof_arcs, \"ax\", %progbits",
            ".balign 16",
            concat!(".globl oxprof_arcs_", $name),
            concat!(".type oxprof_arcs_", $name, ", %function"),
            concat!("oxprof_arcs_", $name, ":"),
            ".cfi_startproc",
            $($line,)*
            ".cfi_endproc",
            concat!(".size oxprof_arcs_", $name, ", . - oxprof_arcs_", $name),
            ".popsection",
            $($operands)*
        );
    };
}
pub(crate) use function;

/// glibc's `jmp_buf`, with room to spare.
pub type JumpBuffer = [MaybeUninit<usize>; 48];

unsafe extern "C" {
    fn _setjmp(buffer: *mut JumpBuffer) -> libc::c_int;
}

/// The stack pointer that a jump to `buffer` restores.
///
/// # Safety
///
/// `buffer` was filled by `setjmp`.
pub unsafe fn jump_target(buffer: *const usize) -> usize {
    // glibc hides it with a secret, which a buffer with a known stack pointer gives away.
    let mut known = [MaybeUninit::uninit(); 48];
    let sp = set_jump(&mut known);
    // SAFETY: `setjmp` has filled this word of both.
    let hidden = unsafe { buffer.add(JUMP_SP_WORD).read() ^ known[JUMP_SP_WORD].assume_init() };
    hidden.rotate_right(JUMP_ROTATION) ^ sp
}
