// SPDX-License-Identifier: GPL-2.0

//! Picks the architecture. `Documentation/porting.rst` says what each must provide.

// The model takes the place of the machine's own back ends.
#![cfg_attr(oprofile_avr32_model, allow(dead_code))]

mod directory;
mod perf;

#[cfg_attr(CONFIG_X86_64, path = "x86/mod.rs")]
#[cfg_attr(CONFIG_ARM64, path = "arm64/mod.rs")]
mod native;

pub(crate) use native::*;

// Linux no longer runs on AVR32. Only the tests build its back end, with a model of the hardware.
#[cfg(oprofile_avr32_model)]
mod avr32;
#[cfg(oprofile_avr32_model)]
#[path = "../tools/testing/modules/avr32/mod.rs"]
mod model;
#[cfg(oprofile_avr32_model)]
pub(crate) use model::back_ends;
