// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads perf.data files.
//!
//! [`read`] turns one into a profile. Beneath it, for readers of traces and branch stacks, a
//! [`PerfFile`] gives the [`Record`]s and parses [`Sample`]s, and [`Tasks`] follows threads and
//! mappings. The file is read through a small buffer and never mapped.

#![forbid(unsafe_code)]

mod attr;
mod bytes;
mod chain;
mod clock;
mod convert;
mod features;
mod file;
mod jit;
mod kernel;
mod objects;
mod order;
mod records;
mod sample;
mod space;
mod tasks;

pub use attr::{Attr, sample_type};
pub use convert::read;
pub use features::feature;
pub use file::{PerfFile, is_trace};
pub use objects::{Object, ObjectId};
pub use records::{Record, Records, kind};
pub use sample::{Branch, Sample, SampleId};
pub use space::Mapping;
pub use tasks::Tasks;
