// SPDX-License-Identifier: MIT OR Apache-2.0

//! The places in a file from which unwind rules come.

mod code;
mod dwarf;
mod go;
mod known;

pub use code::Code;
pub use dwarf::{DebugFrames, EhFrames};
pub use go::Go;
pub use known::{landmarks, leaf_rule, stubs};

use crate::rows::Rows;
use crate::rule::{Machine, Rule};
use oxprof_symbols::{ElfAddress, Image};
use std::ops::Range;

/// A file whose rules are wanted.
#[derive(Clone, Copy)]
pub struct File<'a> {
    pub image: &'a Image,
    pub machine: Machine,
}

impl File<'_> {
    /// The file offsets of the code at `addresses`. They are empty if the code is not in the file.
    fn offsets(&self, addresses: Range<u64>) -> Range<u64> {
        let start = self.image.segments().offset(ElfAddress(addresses.start));
        let len = addresses.end.saturating_sub(addresses.start);
        start.map_or(0..0, |start| start.0..start.0.saturating_add(len))
    }
}

/// Knows the rules for some of a file's code. Both methods give the same rule for an offset.
pub trait Source: std::fmt::Debug + Send + Sync {
    /// The rule for the byte at `offset`. This is cheap enough for unwinding a stack copy.
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule>;

    /// All rules.
    fn rows(&self, file: File<'_>) -> Rows;
}

impl Source for Rows {
    fn at(&self, _: File<'_>, offset: u64) -> Option<Rule> {
        Rows::at(self, offset)
    }

    fn rows(&self, _: File<'_>) -> Rows {
        self.clone()
    }
}
