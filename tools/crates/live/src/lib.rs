// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes samples as they are produced, names them, and stores them.
//!
//! A live sample passes through three stages, each of which knows the next only as an interface:
//!
//! ```text
//! producer  --typed records-->  pipeline  --samples-->  sink
//! (driver)                      (one queue, one count)  (Store, or a live view)
//! ```
//!
//! - A [`Producer`] yields typed records and gives access to the sampled files. The [`driver`]
//!   module is the producer for `oprofile.ko`, and holds all that knows about oprofilefs. [`perf`] is
//!   the producer for any other kernel.
//! - The [`Pipeline`] owns each sample from its record until the sink has it. It unwinds stack
//!   copies, names files and JIT code, and checks its count against the producer's at the end.
//! - A [`Store`] is the sink of `oxprof record`: a growing recording, a series of pieces, or the
//!   flight recorder.
//!
//! A [`LiveSession`] starts a producer as a [`SamplingConfig`] says, and joins it to a pipeline.
//! [`record`] runs a session for a command, a process or the whole machine. [`Agents`] gets the
//! JVMTI agent into JVMs, so that they report their compiled code.
//!
//! The thread that drains the producer touches no file of a profiled program. That is the work of
//! helpers, which are processes of their own while a [`HelperServer`] lives.
//!
//! # Examples
//!
//! A pipeline accepts records from anywhere. This producer took three samples and delivered one:
//!
//! ```
//! use oxprof_abi::{Task, Totals};
//! use oxprof_live::{CookieFiles, Pipeline, PipelineOptions, SamplingConfig};
//! use oxprof_profile::{Cookie, Profile, Sample};
//! use oxprof_stream::{Malformed, RawSample, Record, Records};
//! use std::{fs::File, io, sync::Arc};
//!
//! struct List(std::vec::IntoIter<Record<'static>>);
//! impl Records for List {
//!     fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
//!         Ok(self.0.next())
//!     }
//! }
//! struct NoFiles;
//! impl CookieFiles for NoFiles {
//!     fn locate(&self, _: Cookie) -> io::Result<File> {
//!         Err(io::ErrorKind::NotFound.into())
//!     }
//! }
//!
//! let (kernel, user, attachments) = (&[0xffff_0000][..], &[][..], &[][..]);
//! let records = vec![
//!     Record::Event { number: 0, period: 1000, name: "cycles".into() },
//!     Record::Task(Task::default()),
//!     Record::Sample(RawSample { event: 0, end: 0, time: 500, kernel, user, attachments }),
//!     Record::End(Totals { taken: 3, ..Totals::default() }),
//! ];
//!
//! let (config, options) = (SamplingConfig::default(), PipelineOptions::default());
//! let mut pipeline = Pipeline::new(Arc::new(NoFiles), &config, options);
//! let mut sink = |_: &Profile, sample: &Sample<'_>| Ok(assert_eq!(sample.time, 500));
//! pipeline.feed(&mut List(records.into_iter()), &mut sink)?;
//! let counts = pipeline.finish(&mut sink)?.counts;
//! assert_eq!((counts.taken(), counts.recorded, counts.unaccounted), (3, 1, 2));
//! # anyhow::Ok(())
//! ```

pub mod driver;
mod java;
pub mod perf;
mod pipeline;
pub mod probes;
mod producer;
mod recorder;
mod sampling;
mod session;
mod store;
mod target;

pub use java::{AGENT, Agents};
pub use oxprof_helper::Server as HelperServer;
pub use pipeline::{Pipeline, PipelineOptions};
pub use producer::{CookieFiles, Filled, Producer};
pub use recorder::{Outcome, Request, record};
pub use sampling::{Backend, EventSpec, SampleSource, SamplingConfig, UnwindRoute, offered_events};
pub use session::LiveSession;
pub use store::{Bound, Keeping, Rotation, Store};
pub use target::Target;
