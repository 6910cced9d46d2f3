// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes recordings, the files that `oxprof record` makes.
//!
//! A recording holds a profile and its samples. It includes the names of all sampled functions, so
//! it can be reported on a machine that lacks the binaries. [`Writer`] appends to a recording while
//! the profile is still growing, and [`read_from`] rebuilds the profile and passes the samples to a
//! sink.
//!
//! After [`MAGIC`], the file is a series of *chunks*, each compressed and checksummed on its own,
//! so a file that is cut or damaged loses only the affected chunks. A chunk holds *sections*, such
//! as a batch of samples or new rows of a table. A section holds *columns*, which keep similar
//! values together so that they compress well. `Documentation/recording-format.rst` specifies the
//! format.
//!
//! # Examples
//!
//! Write a recording with one sample, and read it back:
//!
//! ```
//! use oxprof_profile::{Event, File, Location, Process, Profile, Sample, Sink, StackEnd, Thread};
//! use oxprof_recording::{Writer, read_from};
//!
//! let mut profile = Profile::default();
//! let process = profile.processes.push(Process { pid: 42, ..Process::default() });
//! let file = profile.files.push(File { path: "/bin/app".into(), ..File::default() });
//! let location = profile.locations.push(Location::new(file, 0x1234));
//! let sample = Sample {
//!     time: 5_000,
//!     cpu: Some(0),
//!     event: profile.events.push(Event::default()),
//!     thread: profile.threads.push(Thread { process, tid: 42, name: "app".into() }),
//!     stack: profile.stacks.intern(None, location),
//!     end: StackEnd::Whole,
//!     state: oxprof_profile::ThreadState::Running,
//!     count: 1,
//!     cost: 500_000,
//!     record: None,
//! };
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("oxprof.data");
//! let mut writer = Writer::create(&path)?;
//! writer.sample(&profile, &sample)?;
//! writer.finish(&profile)?;
//!
//! let mut cost = 0;
//! let copy = read_from(std::fs::File::open(path)?, &mut |_: &Profile, sample: &Sample<'_>| {
//!     cost += sample.cost;
//!     Ok(())
//! })?;
//! assert_eq!((copy.counts.recorded, cost), (1, 500_000));
//! assert_eq!(copy.files, profile.files);
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod chunk;
mod ids;
mod piece;
mod reader;
mod rows;
mod samples;
mod state;
mod wire;
mod writer;

pub use piece::PieceName;
pub use reader::{read_about, read_from};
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
    pub const CODE: u64 = 17;
}
