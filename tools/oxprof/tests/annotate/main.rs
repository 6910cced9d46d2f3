// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests `oxprof annotate` and `oxprof bundle` on real binaries, with made-up recordings whose
//! counts are known.

mod finding;
mod listing;
mod support;
