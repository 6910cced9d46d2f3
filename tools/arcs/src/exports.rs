// SPDX-License-Identifier: MIT OR Apache-2.0

// The names that begin in assembly. Both `entry.rs` and `build.rs` include this list.
//
// A `hook` is ours alone. A `notice` runs its action and then jumps to the real function.
exports! {
    __cyg_profile_func_enter: hook(crate::hooks::enter),
    __cyg_profile_func_exit: hook(crate::hooks::exit),
    longjmp: notice(crate::notices::long_jump),
    _longjmp: notice(crate::notices::long_jump),
    siglongjmp: notice(crate::notices::long_jump),
    __longjmp_chk: notice(crate::notices::long_jump),
    setcontext: notice(crate::notices::set_context),
    swapcontext: notice(crate::notices::swap_context),
    _Unwind_SetIP: notice(crate::notices::landing_pad),
    _exit: notice(crate::notices::program_ends),
    _Exit: notice(crate::notices::program_ends),
    execl: notice(crate::notices::program_ends),
    execle: notice(crate::notices::program_ends),
    execlp: notice(crate::notices::program_ends),
    execv: notice(crate::notices::program_ends),
    execve: notice(crate::notices::program_ends),
    execvp: notice(crate::notices::program_ends),
    execvpe: notice(crate::notices::program_ends),
    fexecve: notice(crate::notices::program_ends),
}
