// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests `info`, `report`, `diff`, `export` and `top` by running them on profiles whose contents
//! are known.

mod arcs;
mod browser;
mod diff;
mod export;
mod gate;
mod info;
mod many;
mod model;
mod perf;
mod report;
mod script;
mod support;
mod top;
mod wall;
