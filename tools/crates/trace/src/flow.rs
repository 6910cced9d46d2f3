// SPDX-License-Identifier: MIT OR Apache-2.0

//! The output of the decoder: runs of instructions, and what happened between them.

use anyhow::Result;
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_perfdata::{RawRecord, Task};
use oxprof_profile::FileId;

/// Instructions at consecutive addresses that ran one after another. There is at least one, and
/// only the last can be a taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The address of the first instruction.
    pub start: RuntimeAddress,
    /// The file and offset of the first instruction.
    pub site: Site,
    pub instructions: u32,
    /// Bit n is set if instruction n has two bytes rather than four, as in Thumb code.
    pub narrow: u64,
    pub exit: Exit,
}

impl Run {
    /// The size in bytes of the run's first `n` instructions.
    #[inline]
    pub fn bytes_before(&self, n: u32) -> u64 {
        Self::size(n, self.narrow)
    }

    /// The size in bytes of the first `n` instructions of a run that has the bits `narrow`.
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
    pub fn address(&self, n: u32) -> RuntimeAddress {
        RuntimeAddress(self.start.0.wrapping_add(self.bytes_before(n)))
    }

    /// The run-time address of the last instruction.
    #[inline]
    pub fn last(&self) -> RuntimeAddress {
        self.address(self.instructions - 1)
    }
}

/// The place of an instruction in a file, which is the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub file: FileId,
    pub offset: FileOffset,
}

/// How execution left a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// No branch was taken, so execution went on with the next instruction.
    Next,
    Jump,
    Call,
    Return,
}

/// The trace of one CPU, and the task that is running there.
///
/// The decoder calls [`Flow::gap`] before each change of `task`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    /// The index of the CPU's trace unit in `Layout::units`. Per-lane state is kept in vectors by
    /// this index.
    pub index: usize,
    pub cpu: u32,
    pub task: Task,
}

/// A position among the records of a file, when these are sorted by time. Unlike a time, it orders
/// events even in a file whose records have no times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// The number of the record, counted from 1.
    pub record: u64,
    /// The time on perf's clock, or 0 if the records have no times.
    pub time: u64,
}

/// A consumer of a decoded trace.
///
/// The calls for each lane come in the order of execution. The calls for different lanes are
/// interleaved in no meaningful order, so a consumer keeps its state by lane.
pub trait Flow {
    /// A fragment of trace begins, which belongs just before the record at `moment`.
    fn begin(&mut self, _moment: Moment) {}

    /// Receives a record of the file. The records come in the order of time, between the fragments.
    fn record(&mut self, _record: &RawRecord<'_>) -> Result<()> {
        Ok(())
    }

    /// The instructions of `run` were executed.
    fn run(&mut self, lane: &Lane, run: &Run);

    /// An exception was taken before the instruction at `resume`, or a handler returned.
    fn exception(&mut self, _lane: &Lane, _resume: Option<Site>) {}

    /// The lane's runs so far had ended by this time, which is in the trace's own ticks.
    fn timestamp(&mut self, _lane: &Lane, _ticks: u64) {}

    /// The lane's trace breaks off, so the next run does not continue the previous one.
    fn gap(&mut self, _lane: &Lane) {}

    /// The whole trace is over. `next` is where execution went on, if that is known.
    fn end(&mut self, lane: &Lane, _next: Option<(RuntimeAddress, Site)>) {
        self.gap(lane);
    }

    /// Reports an error of the consumer, which ends the decoding. The decoder calls this after each
    /// chunk of trace, so that the frequent methods need not return errors.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }
}
