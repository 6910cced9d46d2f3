// SPDX-License-Identifier: GPL-2.0

//! Unwind tables for user code that has no frame pointers.
//!
//! The reader compiles a file's `.eh_frame` into [`rule`]s and hands them over by the file's
//! cookie, so one table serves every process. The [`cursor`] applies them.

#[allow(dead_code, unreachable_pub)] // The tools compile these too, and use more of them.
pub(crate) mod cursor;
#[allow(dead_code, unreachable_pub)]
pub(crate) mod rule;
mod tables;

pub(crate) use tables::Tables;

use crate::ffi;
use rule::Machine;

/// Whose registers the rules name.
pub(crate) const MACHINE: Machine = match ffi::OPROFILE_ELF_MACHINE {
    kernel::uapi::EM_X86_64 => Machine::X86_64,
    kernel::uapi::EM_AARCH64 => Machine::Arm64,
    _ => panic!("there are no unwind rules for this architecture"),
};
