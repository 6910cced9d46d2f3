// SPDX-License-Identifier: MIT OR Apache-2.0

//! The run that was profiled: its machine, events, tasks and counts.

use crate::{Loss, ProcessId};
use bstr::BString;
use std::collections::BTreeMap;

/// Where, when and how a profile was made. What an input does not say is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct About {
    /// What made the samples.
    pub origin: Origin,
    /// How callers were found.
    pub call_graph: CallGraph,
    /// The command that was profiled.
    pub command: Vec<BString>,
    /// The machine's name.
    pub host: BString,
    /// Its kernel release.
    pub kernel: BString,
    /// Its architecture, as an ELF `e_machine`.
    pub machine: u16,
    /// Its processor, as `vendor,family,model` in decimal.
    pub processor: String,
    /// How many CPUs it has.
    pub cpus: u32,
    /// When the run began, on the clock of the samples, in nanoseconds.
    pub start: u64,
    /// When it ended, likewise.
    pub end: u64,
    /// When it began, in nanoseconds since the epoch.
    pub wall_start: u64,
}

/// What made a profile's samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// `oprofile.ko`.
    #[default]
    Driver,
    /// `perf record`.
    Perf,
    /// The hooks of an instrumented program.
    Arcs,
    /// An instruction trace: a sample's count is how often its instruction ran.
    Trace,
}

/// How callers were found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallGraph {
    /// They were not.
    #[default]
    None,
    /// By frame pointers.
    FramePointers,
    /// By unwind tables.
    Table,
}

/// What became of the samples that were taken.
///
/// Each sample is either recorded or lost, so `taken() == recorded + lost()`. That is a fact to be
/// checked and not a definition, because [`Self::taken`] is the producer's own count.
/// [`Profile::check_counts`](crate::Profile::check_counts) makes the check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// How many samples the producer says that it took. The driver says so at the end of its
    /// stream, so this is `None` during a run, in an input that was cut, and for other origins.
    pub taken_by_producer: Option<u64>,
    /// The samples in the profile.
    pub recorded: u64,
    /// The samples that the driver lost, by cause.
    pub lost: BTreeMap<Loss, u64>,
    /// The samples lost elsewhere: in a damaged part of the file, by perf, or for no known cause.
    pub lost_elsewhere: u64,
    /// The part of `lost_elsewhere` that has no known cause. The producer took these samples, but
    /// they never arrived, and no stage reported losing them.
    pub unaccounted: u64,
    /// Interrupts that found the CPU idle. They are not among the samples taken.
    pub idle: u64,
    /// Interrupts that found a process that was not being profiled. Likewise.
    pub unrelated: u64,
    /// Timer periods that passed without an interrupt.
    pub overruns: u64,
    /// The input ends early, so what happened after that point is not counted.
    pub cut: bool,
}

impl Counts {
    /// The samples lost, whatever the cause.
    pub fn lost(&self) -> u64 {
        let causes = self.lost.values();
        causes.fold(self.lost_elsewhere, |sum, &count| sum.saturating_add(count))
    }

    /// Each cause for which samples were lost, under the name that JSON gives it, with their number.
    pub fn lost_by_cause(&self) -> BTreeMap<&'static str, u64> {
        let explained = self.lost_elsewhere.saturating_sub(self.unaccounted);
        let causes = self.lost.iter().map(|(cause, &n)| (cause.name(), n));
        let causes = causes.chain([("elsewhere", explained), ("unaccounted", self.unaccounted)]);
        causes.filter(|&(_, count)| count > 0).collect()
    }

    /// The samples taken: the producer's own count if it is known, and else recorded plus lost.
    pub fn taken(&self) -> u64 {
        self.taken_by_producer.unwrap_or(self.accounted())
    }

    /// The samples that are either recorded or counted as lost.
    pub(crate) fn accounted(&self) -> u64 {
        self.recorded.saturating_add(self.lost())
    }
}

/// Something that was sampled or counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// As `-e` spells it.
    pub name: String,
    /// The unit of its period and of its samples' costs.
    pub unit: Unit,
    /// The cost of one sample; 0 if that varies.
    pub period: u64,
    /// How long its counter was enabled, in nanoseconds summed over CPUs; 0 if unknown.
    pub enabled: u64,
    /// How much of that time it really counted.
    pub running: u64,
}

/// The unit of a cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    /// Time.
    #[default]
    Nanoseconds,
    /// Occurrences of the event.
    Count,
}

impl Unit {
    /// As every JSON output spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nanoseconds => "nanoseconds",
            Self::Count => "count",
        }
    }
}

/// A process while it runs one program under one name. An exec or a rename begins another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    /// Its ID, which other processes may have had.
    pub pid: u32,
    /// The name of its first thread.
    pub name: BString,
    /// The ID of its parent, if known.
    pub parent: Option<u32>,
    /// Its command line; empty if unknown or withheld.
    pub arguments: Vec<BString>,
}

/// A thread while it has one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thread {
    /// What it is part of.
    pub process: ProcessId,
    /// Its ID.
    pub tid: u32,
    /// Its name.
    pub name: BString,
}
