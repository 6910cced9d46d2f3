// SPDX-License-Identifier: MIT OR Apache-2.0

//! What is written in assembly, or depends on how glibc lays out its data on an architecture.
//!
//! A port adds one file beside `x86_64.rs`, with the same constants and functions and two macros:
//!
//! - `entry!(hook, NAME, ACTION)` defines an entry point that jumps to `ACTION` with the hook's two
//!   arguments, then the caller's stack pointer, and then the hook's own return address.
//! - `entry!(intercept, NAME, STATIC, RUN)` defines an entry point that calls `RUN` with the saved
//!   [`Arguments`], the caller's stack pointer and the address of `STATIC`. The entry point then
//!   jumps to the address that `RUN` returns, with every argument restored and no frame left
//!   behind.
//! - `thread_address!(SYMBOL)` gives the address of the calling thread's copy of a variable.

#[cfg(target_arch = "aarch64")]
mod aarch64;
pub mod common;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub(crate) use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::*;

use std::mem::MaybeUninit;

/// The registers that hold the first arguments of an intercepted call.
pub type Arguments = [usize; 6];

/// Defines a thread-local variable that begins as zeros, and a function `$name` for its address.
///
/// The variable uses the initial-exec model of thread-local storage. `thread_local!` would use a
/// dynamic model in a shared library, which is slower and may call the program's `malloc`.
macro_rules! thread_variable {
    ($name:ident: $type:ty) => {
        std::arch::global_asm!(
            ".pushsection .tbss, \"awT\", %nobits",
            concat!(".globl oxprof_arcs_", stringify!($name)),
            concat!(".hidden oxprof_arcs_", stringify!($name)),
            concat!(".type oxprof_arcs_", stringify!($name), ", %tls_object"),
            ".balign 8",
            concat!("oxprof_arcs_", stringify!($name), ": .zero {}"),
            ".popsection",
            const size_of::<$type>(),
        );

        #[inline(always)]
        fn $name() -> *const $type {
            crate::arch::thread_address!(concat!("oxprof_arcs_", stringify!($name)))
        }
    };
}
pub(crate) use thread_variable;

/// The stack pointer that a `longjmp` to `buffer` restores.
///
/// glibc stores the stack pointer XORed with a secret and then rotated. A second buffer, filled
/// here with a known stack pointer, cancels the secret out.
///
/// # Safety
///
/// `buffer` was filled by `setjmp`.
#[inline(never)]
pub unsafe fn jump_target(buffer: *const usize) -> usize {
    let mut known = [MaybeUninit::uninit(); 48];
    let sp = set_jump(&mut known);
    // SAFETY: `setjmp` writes this word. The caller vouches for `buffer`, and `set_jump` has just
    // filled `known`.
    let hidden = unsafe { buffer.add(JUMP_SP_WORD).read() ^ known[JUMP_SP_WORD].assume_init() };
    hidden.rotate_right(JUMP_ROTATION) ^ sp
}
