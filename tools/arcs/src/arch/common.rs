// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the files of the architectures are built from.

/// Defines the function `oxprof_arcs_$name` from lines of assembly, with unwind information.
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
pub type JumpBuffer = [std::mem::MaybeUninit<usize>; 48];

unsafe extern "C" {
    pub fn _setjmp(buffer: *mut JumpBuffer) -> libc::c_int;
}
