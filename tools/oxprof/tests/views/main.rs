// SPDX-License-Identifier: MIT OR Apache-2.0

//! `info`, `report`, `diff`, `export` and `top`, on profiles whose contents are known.

mod arcs;
mod browser;
mod diff;
mod export;
mod info;
mod model;
mod perf;
mod report;
mod support;
mod top;
