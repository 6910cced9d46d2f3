// SPDX-License-Identifier: GPL-2.0

//! Picks the architecture. `Documentation/porting.rst` says what each must provide.

mod directory;
mod perf;

#[cfg_attr(CONFIG_X86_64, path = "x86/mod.rs")]
#[cfg_attr(CONFIG_ARM64, path = "arm64/mod.rs")]
mod native;

pub(crate) use native::*;
