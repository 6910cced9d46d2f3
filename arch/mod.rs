// SPDX-License-Identifier: GPL-2.0

//! The architectures, of which the kernel's configuration picks one as [`Native`].
//!
//! Each folder implements [`Architecture`](crate::sources::Architecture): how to walk the stack of
//! the registers that an interrupt saved, and which sample sources the hardware has.
//! `Documentation/porting.rst` says how to add one.

#[cfg_attr(CONFIG_X86_64, path = "x86/mod.rs")]
#[cfg_attr(CONFIG_ARM64, path = "arm64/mod.rs")]
mod native;

pub(crate) use native::Native;

// Linux no longer runs on AVR32, so only the tests build it, together with a model of its hardware.
#[cfg(oprofile_avr32_model)]
pub(crate) mod avr32;
