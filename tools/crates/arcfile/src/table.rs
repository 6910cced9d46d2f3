// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checked access to the records of one table.

use crate::layout::{self, CELL, HEADER_CELLS, Header, MAGIC, kind};
use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

const WORD: usize = size_of::<u64>();

/// One moment, on both the cycle clock and `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// The cycle clock, in ticks.
    pub ticks: u64,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
}

impl Moment {
    /// The moment in two words of a header; `None` if it was never set.
    pub(crate) fn of([ticks, time]: [u64; 2]) -> Option<Self> {
        (time != 0).then_some(Self { ticks, time })
    }
}

/// A copy of one arc table: what one process counted while it ran one program.
///
/// The table may be cut short or damaged, so every access to a record is checked. Pass the tables
/// of a process to [`profile`](crate::profile()) to get at the counts.
pub struct ArcTable {
    pub(crate) header: Header<u64>,
    bytes: Vec<u8>,
}

impl ArcTable {
    /// Takes a snapshot of the table at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = oxprof_symbols::open_regular(path)?;
        ensure!(
            file.metadata()?.len() <= layout::MAX_BYTES as u64,
            "an arc table has at most 4 GiB"
        );
        let mut bytes = Vec::new();
        (&file).read_to_end(&mut bytes)?;
        Self::from_bytes(bytes)
    }

    /// The table that has these bytes.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            bytes.starts_with(&MAGIC),
            "not an arc table of this version of oxprof"
        );
        let header = bytes.get(..size_of::<Header<u64>>());
        let header = header.context("the arc table is cut short; run the program again")?;
        Ok(Self {
            header: bytemuck::pod_read_unaligned(header),
            bytes,
        })
    }

    /// The ID of the table's process.
    pub fn pid(&self) -> u32 {
        self.header.pid as u32
    }

    /// When counting began, in `CLOCK_MONOTONIC` nanoseconds.
    pub fn start(&self) -> u64 {
        self.header.start[1]
    }

    /// Whether any instrumented function ran.
    pub fn has_arcs(&self) -> bool {
        self.header.lost_calls > 0 || self.numbers(kind::ARC).next().is_some()
    }

    pub(crate) fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// The warning that counting stopped when the process entered a sandbox, if it did.
    pub fn sandbox_warning(&self) -> Option<String> {
        let what = Some(self.text(self.header.forbidden)).filter(|what| !what.is_empty())?;
        Some(format!(
            "process {} entered a sandbox that forbids {}, so its {} later calls, and those of any \
             program that it ran, were not counted; run it without the sandbox",
            self.pid(),
            String::from_utf8_lossy(what),
            self.header.lost_calls
        ))
    }

    /// Whether records are missing, because the file is cut short or a damaged length reaches past
    /// its end.
    pub(crate) fn is_cut(&self) -> bool {
        let (size, end) = (self.bytes.len() as u64, self.records().last());
        size < self.header.bytes
            || end.is_some_and(|(cells, _)| cells.end > size.div_ceil(CELL as u64))
    }

    fn at<T: Pod>(&self, number: u64) -> Option<T> {
        let start = usize::try_from(number).ok()?.checked_mul(CELL)?;
        let bytes = self.bytes.get(start..)?.get(..size_of::<T>())?;
        Some(bytemuck::pod_read_unaligned(bytes))
    }

    /// The record in cell `number`, if that cell holds a record of this `kind`.
    pub(crate) fn record<T: Pod>(&self, kind: u64, number: u64) -> Option<T> {
        self.at::<u64>(number).filter(|&found| found == kind)?;
        self.at(number)
    }

    /// The text in cell `number`; empty if there is none.
    pub(crate) fn text(&self, number: u64) -> &[u8] {
        let text = || {
            let [_, length] = self.record::<[u64; 2]>(kind::TEXT, number)?;
            self.bytes[number as usize * CELL + 2 * WORD..].get(..usize::try_from(length).ok()?)
        };
        text().unwrap_or_default()
    }

    /// The cell numbers of the records of the `wanted` kind.
    pub(crate) fn numbers(&self, wanted: u64) -> impl Iterator<Item = u64> {
        let records = self.records().filter(move |&(_, kind)| kind == wanted);
        records.map(|(cells, _)| cells.start)
    }

    /// The cells and the kind of each record.
    fn records(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let mut next = HEADER_CELLS as u64;
        std::iter::from_fn(move || {
            let number = next;
            let [kind, length] = self.at::<[u64; 2]>(number)?;
            let bytes = match kind {
                kind::TEXT => length.saturating_add(2 * WORD as u64),
                kind::THREAD => size_of::<layout::Thread<u64>>() as u64,
                _ => 1,
            };
            next += bytes.div_ceil(CELL as u64);
            Some((number..next, kind))
        })
    }
}
