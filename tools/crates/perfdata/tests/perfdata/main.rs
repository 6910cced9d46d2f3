// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests of the reader, on files that the tests build (`made`, `ways`, `damage`), that perf records
//! on this machine (`peer`, `dwarf`), and that come from other machines (`outside`).

// The other tests that include the builder use the rest of it.
#[allow(dead_code)]
mod builder;
mod damage;
mod dwarf;
mod made;
mod outside;
mod parser;
mod peer;
mod records;
mod support;
mod ways;
