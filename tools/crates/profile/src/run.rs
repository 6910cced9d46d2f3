// SPDX-License-Identifier: MIT OR Apache-2.0

//! The run that was profiled: its machine, events, tasks and counts.

use crate::{Loss, ProcessId};
use bstr::BString;
use std::collections::BTreeMap;

/// Where, when and how a profile was made. A field that the input does not give is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct About {
    /// What made the samples.
    pub origin: Origin,
    /// How callers were found.
    pub call_graph: CallGraph,
    /// The command that was profiled.
    pub command: Vec<BString>,
    /// The host name of the machine that was profiled.
    pub host: BString,
    /// The machine's kernel release, as `uname -r` prints it.
    pub kernel: BString,
    /// The machine's architecture, as an ELF `e_machine`.
    pub machine: u16,
    /// The machine's processor, as `vendor,family,model` with the numbers in decimal.
    pub processor: String,
    /// The number of CPUs in the machine.
    pub cpus: u32,
    /// When the run began, on the clock of the samples, in nanoseconds.
    pub start: u64,
    /// When the run ended, on the same clock as `start`.
    pub end: u64,
    /// When the run began, in nanoseconds since the epoch.
    pub wall_start: u64,
    /// How many runs of one workload have been joined for a comparison, or 0.
    pub runs: u32,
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
    /// `oxprof record` with perf events.
    PerfEvents,
}

/// How the callers in a profile's stacks were found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallGraph {
    /// Callers were not recorded.
    #[default]
    None,
    /// The stacks were walked by following frame pointers.
    FramePointers,
    /// The stacks were walked with unwind tables.
    Table,
    /// The callers came from the processor's record of calls, as with `perf record --call-graph lbr`.
    Branches,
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
    /// Interrupts that found a process that was not being profiled. They are not among the samples
    /// taken either.
    pub unrelated: u64,
    /// Timer periods that passed without an interrupt.
    pub overruns: u64,
    /// The input ends early, so the counts leave out whatever happened after its end.
    pub cut: bool,
}

impl Counts {
    /// The samples lost, whatever the cause.
    pub fn lost(&self) -> u64 {
        let causes = self.lost.values();
        causes.fold(self.lost_elsewhere, |sum, &count| sum.saturating_add(count))
    }

    /// The number of samples lost for each cause, under the name that JSON output gives the cause.
    /// Causes without losses are left out.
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

    /// What has been counted since the counts were those of `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut counts = self.clone();
        counts.combine(earlier, u64::saturating_sub);
        counts.taken_by_producer =
            (self.taken_by_producer).map(|it| it.saturating_sub(earlier.accounted()));
        counts
    }

    /// Adds the counts of another run, or of another part of this one.
    pub fn add(&mut self, other: &Self) {
        let has_taken = self.taken_by_producer.or(other.taken_by_producer).is_some();
        self.taken_by_producer = has_taken.then(|| self.taken().saturating_add(other.taken()));
        self.cut |= other.cut;
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        for (own, other) in [
            (&mut self.recorded, other.recorded),
            (&mut self.lost_elsewhere, other.lost_elsewhere),
            (&mut self.unaccounted, other.unaccounted),
            (&mut self.idle, other.idle),
            (&mut self.unrelated, other.unrelated),
            (&mut self.overruns, other.overruns),
        ] {
            *own = with(*own, other);
        }
        for (&cause, &count) in &other.lost {
            let own = self.lost.entry(cause).or_default();
            *own = with(*own, count);
        }
        self.lost.retain(|_, count| *count > 0);
    }

    /// The samples that are either recorded or counted as lost.
    pub(crate) fn accounted(&self) -> u64 {
        self.recorded.saturating_add(self.lost())
    }
}

/// Something that was sampled or counted, such as time, cycles or cache misses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// The event's name, as the option `-e` spells it.
    pub name: String,
    /// The unit of the period, and of the costs of the event's samples.
    pub unit: Unit,
    /// The cost of one sample, or 0 if the cost varies from sample to sample.
    pub period: u64,
    /// How long the event's counter was enabled, in nanoseconds summed over CPUs; 0 if unknown.
    pub enabled: u64,
    /// For how much of the enabled time the counter was really counting. This is less than
    /// `enabled` if events had to take turns on the hardware.
    pub running: u64,
}

impl Event {
    /// The name of the wall clock, which samples threads whether they run or wait.
    pub const WALL: &str = "wall";
    /// The name of the event whose samples are the stacks that ended the wall clock's waits.
    pub const WAKEUP: &str = "wakeup";

    /// Returns whether this is the wall clock.
    #[inline]
    pub fn is_wall(&self) -> bool {
        self.name == Self::WALL
    }
}

/// The unit of a cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    /// Nanoseconds of time.
    #[default]
    Nanoseconds,
    /// Occurrences of the event.
    Count,
}

impl Unit {
    /// Returns the unit's name in JSON output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nanoseconds => "nanoseconds",
            Self::Count => "count",
        }
    }
}

/// A process while it runs one program under one name. After an exec, or a change of its name or its
/// cgroup, the same process gets a new row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Process {
    /// The process ID. Other rows may have the same ID, because the kernel reuses IDs.
    pub pid: u32,
    /// The name of the process's main thread.
    pub name: BString,
    /// The parent's process ID, if known.
    pub parent: Option<u32>,
    /// The command line. It is empty if it is unknown, or if the user chose not to record it.
    pub arguments: Vec<BString>,
    /// The path of its cgroup in the unified hierarchy; empty if unknown.
    pub cgroup: BString,
    /// The machine that it ran on, if the profile joins several recordings. See [`About::host`].
    pub host: BString,
    /// Which of the profile's [runs](About::runs) it belongs to.
    pub run: u32,
}

/// A thread while it has one name. A thread that is renamed gets a new row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Thread {
    /// The process that the thread belongs to.
    pub process: ProcessId,
    /// The thread ID.
    pub tid: u32,
    /// The thread's name, which the kernel calls `comm`.
    pub name: BString,
}
