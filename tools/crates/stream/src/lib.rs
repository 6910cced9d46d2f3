// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses the driver's stream (version 2) into typed records, and decodes records into a profile.
//!
//! The work has two halves, which meet at the trait [`Records`]:
//!
//! 1. A [`Buffer`] takes bytes in pieces of any size, and yields one [`Record`] after another. It
//!    knows the stream's layout and nothing about profiles.
//! 2. A [`Decoder`] takes records from any source, builds a profile from them, and hands each
//!    sample to a sink. It knows nothing about bytes.
//!
//! [`read_from`] joins the halves to read a *raw stream*: a stream that was saved to a file as it
//! came from the driver. The crate `oxprof-live` joins them to read the driver while it samples.
//! `Documentation/streams.rst` describes the format.
//!
//! # Examples
//!
//! Read a stream in which the driver took three samples, and delivered only one:
//!
//! ```
//! use oxprof_abi::{Head, MAGIC, Task, event, kind};
//! use oxprof_profile::{Profile, Sample};
//!
//! let mut bytes = MAGIC.to_vec();
//! let mut put = |kind, detail, body: &[u64]| {
//!     bytes.extend(Head::new(kind, 1 + body.len(), detail).0.to_le_bytes());
//!     bytes.extend(body.iter().flat_map(|word| word.to_le_bytes()));
//! };
//! let timer = event::TIMER.into();
//! put(kind::EVENT, timer, &[1_000_000, 0]); // A period of 1 ms, and an empty name.
//! put(kind::TASK, 0, &Task::default().words());
//! put(kind::SAMPLE, timer | 1 << 16, &[500, 0xffff_0000]); // A time, and one kernel frame.
//! put(kind::END, 0, &[600, 3, 0, 0, 0, 0]);
//!
//! let mut times = Vec::new();
//! let mut sink = |_: &Profile, sample: &Sample<'_>| Ok(times.push(sample.time));
//! let counts = oxprof_stream::read_from(&bytes[..], None, &mut sink)?.counts;
//! assert_eq!(times, [500]);
//! assert_eq!((counts.taken(), counts.recorded, counts.lost()), (3, 1, 2));
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod buffer;
mod decoder;
mod raw;
mod record;

pub use buffer::{Buffer, Records, SampleRun};
pub use decoder::{Decoded, Decoder, IncompleteSample, Preexisting, UNVERIFIABLE, Verdict};
pub use raw::{each_record, read_from};
pub use record::{CookieRecord, Malformed, RawSample, Record};
pub use record::{attachments, split_arguments, until_nul};
