// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes perf.data files, and parses the records of perf events.
//!
//! Most callers need only [`read`], which turns a file into a profile and names its code. It is
//! built from layers that the readers of traces and branch stacks use too:
//!
//! 1. A [`PerfFile`] is the container. It holds the events ([`Attr`]) and the optional sections
//!    that perf calls features, and yields each [`RawRecord`] in the order of the file or of time.
//!    The file is read through a small buffer and is never mapped, so it may be of any size.
//! 2. A [`Parser`] turns a raw record into a typed [`Record`]. It needs only the events and no
//!    file, so it also serves for bytes from the ring of a live perf event.
//! 3. [`Tasks`] follows the threads and their mappings from record to record, and at the end names
//!    the sampled code with those files that can be shown to be the ones that ran.
//!
//! A [`Writer`] makes a new perf.data file from an old one and additional samples.
//!
//! # Examples
//!
//! Parsing a record as the kernel writes it into a ring:
//!
//! ```
//! use oxprof_perfdata::{Attr, Parser, RawRecord, Record, Task};
//! use perf_event_open_sys::bindings::{PERF_SAMPLE_IP, PERF_SAMPLE_TID};
//!
//! // The bytes of the `perf_event_attr` that the event was opened with.
//! let mut attr = [0; 64];
//! attr[24..28].copy_from_slice(&(PERF_SAMPLE_IP | PERF_SAMPLE_TID).to_le_bytes());
//! let parser = Parser::new(vec![Attr::parse(&attr, &[])]);
//!
//! // A header (type 9, user mode, 24 bytes), an instruction's address, a process and a thread.
//! let ring = [9 | 2 << 32 | 24 << 48, 0x1234, 7 | 8 << 32].map(u64::to_le_bytes).concat();
//! let raw = RawRecord::new(&ring).expect("the record is whole");
//! let Some(Record::Sample(sample)) = parser.parse(&raw) else {
//!     panic!("the record is a sample");
//! };
//! assert_eq!((sample.ip.0, sample.id.task), (0x1234, Task::new(7, 8)));
//! ```

#![forbid(unsafe_code)]

mod attr;
mod bytes;
mod callers;
mod chain;
mod convert;
mod deferred;
mod directory;
mod features;
mod file;
mod jit;
mod kernel;
mod objects;
mod order;
mod parser;
mod provenance;
mod raw;
mod record;
mod space;
mod tasks;
mod unwinder;
mod user_stack;
mod wall;
mod writer;

pub use attr::Attr;
pub use convert::read;
pub use directory::main_file;
use features::feature;
pub use file::{PerfFile, is_trace};
pub use kernel::{KernelSymbol, each_kernel_symbol};
pub use objects::ObjectId;
pub use parser::{Branch, Parser, Sample, SampleId};
use raw::kind;
pub use raw::{RawRecord, RawRecords};
pub use record::{Aux, Auxtrace, Fork, Mmap, Mode, Record, Task, TimeConv};
pub use space::Mapping;
pub use tasks::Tasks;
pub use user_stack::{UserStack, unwinding_registers};
pub use wall::Switch;
pub use writer::{Output, Writer};
