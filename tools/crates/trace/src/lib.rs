// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns branch traces into samples and compiler profiles.
//!
//! A perf.data file with an Arm CoreSight trace is surveyed (`layout`), and then decoded (`etm`)
//! into a stream of runs of instructions (`flow`) that is never stored. Three things take that
//! stream: [`read`] counts instructions, [`inject`] samples it, and [`autofdo`] counts lines.
//!
//! Without the `coresight` feature there is no decoder, and only branch stacks can be converted.

#![deny(unsafe_code)]
#![cfg_attr(not(feature = "coresight"), allow(dead_code))]

pub mod autofdo;
#[cfg(feature = "coresight")]
mod etm;
mod exact;
mod flow;
mod fragments;
pub mod inject;
mod layout;
mod spaces;
mod units;

pub use exact::read;

use oxprof_profile::FileId;
use oxprof_symbols::Elf;

const EM_386: u16 = 3;
const EM_ARM: u16 = 40;
const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;

/// A binary that the user has named, and the files of the trace that it stands for.
#[derive(Clone, Copy)]
struct Given<'a> {
    elf: &'a Elf,
    files: &'a [FileId],
}

/// The `index`th 64-bit word of a record's body.
fn word(body: &[u8], index: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*body.get(8 * index..)?.first_chunk()?))
}

#[cfg(not(feature = "coresight"))]
mod etm {
    use crate::{Given, flow::Flow, layout::Layout};
    use anyhow::{Result, bail};
    use oxprof_symbols::Search;

    const ABSENT: &str = "it holds a CoreSight trace, and this oxprof was built without its \
                          `coresight` feature; rebuild it, or decode with `perf inject --itrace`";

    pub fn decode(
        _: &Layout,
        _: &Search,
        _: Option<Given<'_>>,
        _: &mut impl Flow,
    ) -> Result<Vec<String>> {
        bail!(ABSENT)
    }

    pub fn has_timestamps(_: &Layout) -> Result<bool> {
        bail!(ABSENT)
    }
}
