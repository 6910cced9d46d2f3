// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof annotate` and `oxprof bundle`, on recordings of real binaries with known counts.

mod finding;
mod listing;
mod support;
