// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a decoded trace says: runs of instructions, and what happened between them.

use anyhow::Result;
use oxprof_perfdata::Record;
use oxprof_profile::FileId;

/// Instructions that ran one after another. There is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The run-time address of the first.
    pub start: u64,
    /// Where that is in its file.
    pub site: Site,
    pub instructions: u32,
    /// Bit n is set if instruction n has two bytes rather than four, as in Thumb code.
    pub narrow: u64,
    pub exit: Exit,
}

impl Run {
    /// How many bytes its first `n` instructions have.
    #[inline]
    pub fn bytes_before(&self, n: u32) -> u64 {
        Self::size(n, self.narrow)
    }

    /// Likewise, for a run with these narrow instructions.
    #[inline]
    pub fn size(n: u32, narrow: u64) -> u64 {
        let first_n = u64::MAX.checked_shl(n).map_or(u64::MAX, |rest| !rest);
        let narrow = match narrow {
            0 => 0,
            narrow => (narrow & first_n).count_ones(),
        };
        4 * u64::from(n) - 2 * u64::from(narrow)
    }

    /// The run-time address of instruction `n`.
    #[inline]
    pub fn address(&self, n: u32) -> u64 {
        self.start.wrapping_add(self.bytes_before(n))
    }

    /// The run-time address of the last instruction.
    #[inline]
    pub fn last(&self) -> u64 {
        self.address(self.instructions - 1)
    }
}

/// A place in a file, as [`oxprof_profile::Location`] counts offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub file: FileId,
    pub offset: u64,
}

/// How a run was left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Not by a taken branch.
    Next,
    Jump,
    Call,
    Return,
}

/// One CPU's trace, and who is running there. A [`Flow::gap`] precedes each change of task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    /// Counts the traced CPUs from 0.
    pub index: usize,
    pub cpu: u32,
    pub task: Task,
}

/// A thread, and its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

impl Task {
    /// perf's way to say that nobody knows.
    pub const UNKNOWN: Self = Self {
        pid: u32::MAX,
        tid: u32::MAX,
    };
}

/// When something happened among a file's records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// Counts the records in the order of time.
    pub record: u64,
    /// On perf's clock; 0 if records have no times.
    pub time: u64,
}

/// Takes a decoded trace. Each lane comes in order, but lanes are interleaved in no useful way.
pub trait Flow {
    /// A piece of trace begins, which belongs just before the record at `moment`.
    fn begin(&mut self, _moment: Moment) {}

    /// A record of the file. They come in the order of time, between the pieces of trace.
    fn record(&mut self, _record: &Record<'_>) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, lane: &Lane, run: &Run);

    /// An exception was taken before the instruction at `resume`, or a handler returned.
    fn exception(&mut self, _lane: &Lane, _resume: Option<Site>) {}

    /// The runs so far were over by this time, in the trace's own ticks.
    fn timestamp(&mut self, _lane: &Lane, _ticks: u64) {}

    /// What ran next is not known.
    fn gap(&mut self, _lane: &Lane) {}

    /// The whole trace is over. `next` is where execution went on, if that is known.
    fn end(&mut self, lane: &Lane, _next: Option<(u64, Site)>) {
        self.gap(lane);
    }

    /// Called now and then, so that the methods above need not return errors.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }
}
