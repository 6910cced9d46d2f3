// SPDX-License-Identifier: MIT OR Apache-2.0

// The exported functions whose entry points are in assembly. Both `entry.rs` and `build.rs` include
// this list.
//
// A `hook` runs its action and returns to the program. An `intercept` takes the place of a function
// of libc or libgcc: it runs its action, and then jumps to the real function.
exports! {
    __cyg_profile_func_enter: hook(crate::hooks::enter),
    __cyg_profile_func_exit: hook(crate::hooks::exit),
    longjmp: intercept(crate::intercept::long_jump),
    _longjmp: intercept(crate::intercept::long_jump),
    siglongjmp: intercept(crate::intercept::long_jump),
    __longjmp_chk: intercept(crate::intercept::long_jump),
    setcontext: intercept(crate::intercept::set_context),
    swapcontext: intercept(crate::intercept::swap_context),
    _Unwind_SetIP: intercept(crate::intercept::landing_pad),
    prctl: intercept(crate::sandbox::prctl),
    syscall: intercept(crate::sandbox::system_call),
    _exit: intercept(crate::intercept::program_ends),
    _Exit: intercept(crate::intercept::program_ends),
    execl: intercept(crate::intercept::program_ends),
    execle: intercept(crate::intercept::program_ends),
    execlp: intercept(crate::intercept::program_ends),
    execv: intercept(crate::intercept::program_ends),
    execve: intercept(crate::intercept::program_ends),
    execvp: intercept(crate::intercept::program_ends),
    execvpe: intercept(crate::intercept::program_ends),
    fexecve: intercept(crate::intercept::program_ends),
}
