// SPDX-License-Identifier: GPL-2.0

//! Finds the callers of a user frame, in one of two ways.
//!
//! [`frame_pointers`] follows a chain of saved frame pointers, which needs no help from user space.
//! For code that keeps no frame pointers, the reader compiles a table of
//! [`rule`]s for a file and loads it under the file's cookie, so that one table serves every process.
//! [`Tables`] holds those tables, and the [`cursor`] applies their rules. The kernel parses no
//! DWARF.
//!
//! Nothing here knows about samples: the sampler supplies the memory and takes the addresses.

#[allow(dead_code, unreachable_pub)] // The tools compile this and `rule`, and use more of them.
pub(crate) mod cursor;
pub(crate) mod frame_pointers;
#[allow(dead_code, unreachable_pub)]
pub(crate) mod rule;
mod tables;

pub(crate) use tables::Tables;

use crate::ffi;
use rule::Machine;

/// The architecture whose registers the rules name. A new port adds its own here.
pub(crate) const MACHINE: Machine = match ffi::OPROFILE_ELF_MACHINE {
    kernel::uapi::EM_X86_64 => Machine::X86_64,
    kernel::uapi::EM_AARCH64 => Machine::Arm64,
    _ => panic!("this architecture has no `Machine`; see Documentation/porting.rst"),
};
