// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns branch traces into samples and compiler profiles.
//!
//! An Arm CoreSight trace records the outcome of every branch in a few bits. Together with the
//! program's code, that tells every instruction that ran. `perf record -e cs_etm//u` stores such a
//! trace in a perf.data file, which this crate reads in two passes:
//!
//! 1. `layout` surveys the records. It finds the trace units (`units`), the mappings that each
//!    process had over time (`spaces`), and the pieces of trace that can be decoded (`fragments`).
//! 2. `etm` decodes the fragments into runs of instructions, and hands each run to a `Flow`
//!    (`flow`). The runs are never stored, so memory does not grow with the length of the trace.
//!
//! There are three kinds of `Flow`, one for each entry point. [`read`] counts how often each
//! instruction ran, [`inject`] writes samples into a new perf.data file, and [`autofdo`] counts
//! source lines for a compiler.
//!
//! Without the `coresight` feature there is no decoder, and only [`autofdo`] works, on files that
//! hold branch stacks.
//!
//! # Examples
//!
//! [`inject::inject`] is told which samples to make in the syntax of perf's `--itrace`:
//!
//! ```
//! use oxprof_trace::inject::Spec;
//!
//! // A sample every 100 microseconds, each with the last 64 branches. Both are the defaults.
//! assert_eq!("i100usl64".parse::<Spec>()?, "il".parse()?);
//! // A branch stack needs an instruction sample to be part of.
//! assert!("l64".parse::<Spec>().is_err());
//! # Ok::<(), String>(())
//! ```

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

use oxprof_symbols::Elf;

/// A binary that the user has named. The code of the traced files that it stands for is read from
/// `elf` instead of being searched for.
#[derive(Clone, Copy)]
struct UserBinary<'a> {
    elf: &'a Elf,
    /// For each file of the trace, whether `elf` stands for it.
    is_file: &'a [bool],
}

/// Takes the place of the decoder when it is not built, and says how to do without it.
#[cfg(not(feature = "coresight"))]
mod etm {
    use crate::{UserBinary, flow::Flow, layout::Layout};
    use anyhow::{Result, bail};
    use oxprof_symbols::Search;

    const ABSENT: &str = "it holds a CoreSight trace, and this oxprof was built without its \
                          `coresight` feature; rebuild it, or decode with `perf inject --itrace`";

    pub fn decode(
        _: &Layout,
        _: &Search,
        _: Option<UserBinary<'_>>,
        _: &mut impl Flow,
    ) -> Result<Vec<String>> {
        bail!(ABSENT)
    }

    pub fn has_timestamps(_: &Layout) -> Result<bool> {
        bail!(ABSENT)
    }
}
