// SPDX-License-Identifier: GPL-2.0

//! The C side of the driver: `kernel::bindings`, plus what bindgen generates from `helpers.c`.
//!
//! `helpers.c` wraps the kernel's macros and inline functions, which bindgen cannot translate, in
//! functions called `oprofile_*`. `allowlist` names the other declarations that `kernel::bindings`
//! lacks. Code above `sys` uses this module for constants and types; only `sys` and the
//! architectures call its functions.

#![allow(
    clippy::all,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub(crate) use kernel::bindings::*;

include!(env!("OPROFILE_BINDINGS"));
