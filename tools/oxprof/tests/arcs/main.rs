// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof arcs` and its library, on real programs.

mod aliases;
mod callgrind;
mod command;
mod costs;
mod counts;
mod harm;
mod support;
mod tables;
