// SPDX-License-Identifier: MIT OR Apache-2.0

//! The reader, on files made by hand, by perf and by other machines.

mod damage;
mod made;
mod outside;
mod peer;
mod support;
mod writer;
