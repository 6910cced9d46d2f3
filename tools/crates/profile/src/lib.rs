// SPDX-License-Identifier: MIT OR Apache-2.0

//! The one profile model: readers fill it, views read it, and neither knows the other.
//!
//! A [`Profile`] holds everything but the samples, so its size follows the number of distinct
//! stacks. A reader adds to its tables and hands each [`Sample`] to a [`Sink`], which keeps what
//! its view needs. Every ID in a sample is in the tables by then, but a location's function and a
//! process's command line may be filled in as late as the end of the input.

#![forbid(unsafe_code)]

mod code;
mod keys;
mod run;
mod runtime;
mod sample;
mod stacks;
mod table;
pub mod text;

pub use bstr::{BStr, BString, ByteSlice};
pub use code::{File, FileKind, FileStamp, Function, Location, SourceFrame};
pub use keys::{ProcessKey, ProgramKey};
pub use oxprof_abi::{Cookie, FileOffset, Loss, RuntimeAddress, StackEnd};
pub use run::{About, CallGraph, Counts, Event, Origin, Process, Thread, Unit};
pub use runtime::Runtime;
pub use sample::{ArchRecord, CallArc, Repeat, Sample, Sink};
pub use stacks::Stacks;
pub use table::{EventId, FileId, FunctionId, Id, LocationId, ProcessId, StackId, Table, ThreadId};

/// Everything that samples refer to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Where, when and how it was made.
    pub about: About,
    /// What was taken and what was lost.
    pub counts: Counts,
    /// What was sampled or counted.
    pub events: Table<EventId, Event>,
    /// The processes.
    pub processes: Table<ProcessId, Process>,
    /// The threads.
    pub threads: Table<ThreadId, Thread>,
    /// Whatever holds code.
    pub files: Table<FileId, File>,
    /// The functions that hold a location.
    pub functions: Table<FunctionId, Function>,
    /// The instructions that stacks pass through.
    pub locations: Table<LocationId, Location>,
    /// Each distinct stack, once.
    pub stacks: Stacks,
    /// Exact call arcs. A profile that has them has no samples.
    pub arcs: Vec<CallArc>,
    /// What the user should know, one line each with its remedy: a cut file, a refused debug file.
    pub warnings: Vec<String>,
}

impl Profile {
    /// Adds a warning, unless it was given already.
    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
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
