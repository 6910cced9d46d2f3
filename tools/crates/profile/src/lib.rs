// SPDX-License-Identifier: MIT OR Apache-2.0

//! The profile: the model of one run that all of oxprof's tools share.
//!
//! A *reader* fills a [`Profile`] from one kind of input, such as a recording, a stream or a
//! perf.data file. A *view*, such as a report or an export, presents the profile. Readers and views
//! know only this crate and not each other, so every view works with every input.
//!
//! A profile holds everything but the samples, so its size depends on the number of distinct stacks
//! and not on the length of the run. A reader adds rows to the profile's tables, and hands each
//! [`Sample`] to a [`Sink`], which keeps what its view needs. A sample refers to a stack by ID, a
//! stack to [`Location`]s, and a location to a [`Function`] and a [`File`].
//!
//! Every ID in a sample is in the tables by the time that the sink gets the sample. However, a
//! location's function and a process's command line may be filled in as late as the end of the
//! input.
//!
//! # Examples
//!
//! A reader stores a stack in which `main` calls `parse`, and a view lists its frames:
//!
//! ```
//! use oxprof_profile::{File, Function, Location, Profile};
//!
//! let mut profile = Profile::default();
//! let file = profile.files.push(File { path: "/bin/app".into(), ..File::default() });
//! let [main, parse] = [("main", 0x1000), ("parse", 0x1100)].map(|(name, start)| {
//!     let function = Function { file, name: name.into(), start, size: 0x100 };
//!     let function = Some(profile.functions.push(function));
//!     profile.locations.push(Location { function, ..Location::new(file, start + 4) })
//! });
//! let stack = profile.stacks.intern_all([main, parse]).unwrap();
//!
//! let names = profile.stacks.frames(stack).map(|location| {
//!     let function = profile.locations[location].function.unwrap();
//!     profile.functions[function].name.to_string()
//! });
//! assert_eq!(names.collect::<Vec<_>>(), ["parse", "main"]);
//!
//! // Another sample with the same frames gets the same stack.
//! assert_eq!(profile.stacks.intern_all([main, parse]), Some(stack));
//! ```

#![forbid(unsafe_code)]

mod allowance;
mod cgroup;
mod code;
mod keys;
mod merge;
mod run;
mod runtime;
mod sample;
mod stacks;
mod sweep;
mod table;
pub mod text;

pub use allowance::{Allowance, TooLarge};
pub use bstr::{BStr, BString, ByteSlice};
pub use cgroup::CgroupName;
pub use code::{File, FileKind, FileStamp, Function, Location, SourceFrame};
pub use keys::{ProcessKey, ProgramKey};
pub use merge::{KeptSamples, Merger};
pub use oxprof_abi::{Cookie, FileOffset, Loss, RuntimeAddress, StackEnd, ThreadState};
pub use run::{About, CallGraph, Counts, Event, Origin, Process, Thread, Unit};
pub use runtime::Runtime;
pub use sample::{ArchRecord, CallArc, Repeat, Sample, Sink};
pub use stacks::Stacks;
pub use sweep::{Fates, Holder, Sweep};
pub use table::{EventId, FileId, FunctionId, Id, LocationId, ProcessId, StackId, Table, ThreadId};

/// The description of one run, and the tables that its samples refer to.
///
/// A reader starts from the default value and adds rows as it meets new processes, files and code.
/// Each table is indexed by its own type of ID, as in `profile.files[location.file]`. The samples
/// themselves are not stored here; they go to a [`Sink`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Where, when and how the profile was made.
    pub about: About,
    /// How many samples were taken, recorded and lost.
    pub counts: Counts,
    /// The events that were sampled or counted.
    pub events: Table<EventId, Event>,
    /// The processes that the threads belong to.
    pub processes: Table<ProcessId, Process>,
    /// The threads that samples and arcs are charged to.
    pub threads: Table<ThreadId, Thread>,
    /// The programs, libraries and other containers of code.
    pub files: Table<FileId, File>,
    /// The functions that the locations lie in.
    pub functions: Table<FunctionId, Function>,
    /// The bytes of some of the kernel's functions, as they were while they ran.
    pub code: std::collections::BTreeMap<FunctionId, Vec<u8>>,
    /// The instructions that stacks pass through.
    pub locations: Table<LocationId, Location>,
    /// The distinct stacks, each stored once.
    pub stacks: Stacks,
    /// The call arcs that an instrumented program counted. A profile that has arcs has no samples.
    pub arcs: Vec<CallArc>,
    /// Messages for the user, such as that the input was cut or a debug file was refused. Each is
    /// one line, and includes the remedy if there is one.
    pub warnings: Vec<String>,
}

impl Profile {
    /// How many warnings are kept. One more stands for all the rest.
    pub const MAX_WARNINGS: usize = 1000;

    /// Adds a process with one thread, both called `name`, to stand for a task that the input does
    /// not describe.
    pub fn add_placeholder_thread(&mut self, pid: u32, tid: u32, name: BString) -> ThreadId {
        let process = self.processes.push(Process {
            pid,
            name: name.clone(),
            ..Process::default()
        });
        self.threads.push(Thread { process, tid, name })
    }

    /// Adds a warning, unless the profile already has the same one.
    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        match self.warnings.len() {
            ..Self::MAX_WARNINGS if !self.warnings.contains(&warning) => {
                self.warnings.push(warning)
            }
            Self::MAX_WARNINGS => self.warnings.push("further warnings are left out".into()),
            _ => {}
        }
    }

    /// Checks that every sample that the producer took is either recorded or counted as lost.
    ///
    /// Call this when no more samples can arrive, with `counts.recorded` set to the number that
    /// really did arrive. A shortfall becomes a loss, in [`Counts::unaccounted`]. Either a
    /// shortfall or a surplus earns a warning that names `stage`, the place where the samples were
    /// counted. Without the producer's own count there is nothing to compare, and nothing happens.
    pub fn check_counts(&mut self, stage: &str) {
        let counts = &mut self.counts;
        let (taken, found) = (counts.taken(), counts.accounted());
        if found != taken {
            let missing = taken.saturating_sub(found);
            counts.lost_elsewhere += missing;
            counts.unaccounted = counts.unaccounted.saturating_add(missing);
            self.warn(format!(
                "the driver took {taken} samples, but {stage} accounts for {found}; unless a part \
                 of the input was removed, please report this as a bug"
            ));
        }
    }
}
