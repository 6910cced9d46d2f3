// SPDX-License-Identifier: MIT OR Apache-2.0

//! The recording: a profile and its samples in one file that needs nothing else to be read.
//!
//! `Documentation/recording-format.rst` describes the format.

#![forbid(unsafe_code)]

mod chunk;
mod ids;
mod reader;
mod rows;
mod samples;
mod state;
mod wire;
mod writer;

pub use reader::read_from;
pub use writer::Writer;

/// The first bytes of a recording. The last of them is the version of the format.
pub const MAGIC: [u8; 8] = *b"OXPROF\0\x01";

/// The kinds of section in a chunk.
mod section {
    pub const SIZES: u64 = 1;
    pub const ABOUT: u64 = 2;
    pub const EVENTS: u64 = 3;
    pub const COUNTS: u64 = 4;
    pub const WARNINGS: u64 = 5;
    pub const FILES: u64 = 6;
    pub const PROCESSES: u64 = 7;
    pub const THREADS: u64 = 8;
    pub const FUNCTIONS: u64 = 9;
    pub const LOCATIONS: u64 = 10;
    pub const NAMINGS: u64 = 11;
    pub const STACKS: u64 = 12;
    pub const SAMPLES: u64 = 13;
    pub const ARCS: u64 = 14;
    pub const END: u64 = 15;
    pub const TAKEN: u64 = 16;
}
