// SPDX-License-Identifier: MIT OR Apache-2.0

//! The directory that `perf record --threads` writes.
//!
//! Its main file, `data`, is an ordinary perf.data file that holds the events, the features and the
//! records that perf makes up. The contents of each ring are in a part of their own, from `data.0`
//! on, which has no header. A ring is in the order of time already, so perf writes no rounds, and
//! the parts need only be merged.

use crate::order::{Visit, Wanted};
use crate::{PerfFile, RawRecord, RawRecords};
use anyhow::{Context, Result, anyhow, ensure};
use oxprof_profile::Allowance;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::path::{Path, PathBuf};

const MAIN: &str = "data";
/// There is a part for each CPU, and Linux has at most this many.
const MAX_PARTS: usize = 8192;

/// A file that holds the records of one ring.
#[derive(Debug)]
pub(crate) struct Part {
    file: File,
    pub size: u64,
}

/// The file that has the header of the perf.data at `path`. That is `path` itself, unless perf has
/// written a directory, as it does with `--threads` or `--kcore`.
pub fn main_file(path: &Path) -> PathBuf {
    let inner = path.join(MAIN);
    if inner.is_file() { inner } else { path.into() }
}

/// Opens the parts that lie beside the main file at `path`.
pub(crate) fn open_parts(path: &Path) -> Result<Vec<Part>> {
    if !path.ends_with(MAIN) {
        return Ok(Vec::new());
    }
    let number = |entry: std::fs::DirEntry| {
        let name = entry.file_name();
        name.to_str()?.strip_prefix("data.")?.parse::<usize>().ok()
    };
    let entries = path.with_file_name(".").read_dir()?;
    let Some(last) = entries.filter_map(|entry| number(entry.ok()?)).max() else {
        return Ok(Vec::new());
    };
    ensure!(last < MAX_PARTS, "it has more than {MAX_PARTS} parts");
    // The samples in the other parts need the mappings in a missing one, so that is an error.
    let open = |number| {
        let name = format!("{MAIN}.{number}");
        let file = oxprof_symbols::open_regular(&path.with_file_name(&name));
        let file = file.with_context(|| format!("its part {name} cannot be opened"))?;
        let size = file.metadata()?.len();
        Ok(Part { file, size })
    };
    (0..=last).map(open).collect()
}

/// A file that is being merged, and its record that waits for its turn.
struct Lane<'a> {
    records: RawRecords<'a>,
    waiting: Vec<u8>,
}

/// Visits the records of all the files in the order of time, as [`PerfFile::in_order`] does. If one
/// file is damaged, the others are read only up to that time, since a mapping may be missing.
pub(crate) fn merge(perf: &PerfFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<Result<()>> {
    let parts = perf.parts.iter();
    let parts = parts.map(|part| RawRecords::new(&part.file, 0..part.size));
    let lane = |records| Lane {
        records,
        waiting: Vec::new(),
    };
    let mut lanes: Vec<_> = [perf.records()]
        .into_iter()
        .chain(parts)
        .map(lane)
        .collect();
    let mut allowance = Allowance::default();
    allowance.earn(perf.size());
    let mut turns: BinaryHeap<_> = (0..lanes.len()).map(|index| Reverse((0, index))).collect();
    while let Some(Reverse((_, index))) = turns.pop() {
        let Lane { records, waiting } = &mut lanes[index];
        if let Some(record) = RawRecord::new(waiting) {
            visit(&record)?;
        }
        loop {
            let record = match records.read() {
                Ok(Some(record)) => record,
                Ok(None) => break,
                Err(error) if index == 0 => return Ok(Err(error)),
                Err(error) => return Ok(Err(anyhow!("{MAIN}.{}: {error}", index - 1))),
            };
            if let Err(error) = allowance.spend(record.bytes.len()) {
                return Ok(Err(error.into()));
            }
            if !wanted(&record) {
                continue;
            }
            let Some(time) = perf.time_of(&record) else {
                visit(&record)?;
                continue;
            };
            record.bytes.clone_into(waiting);
            turns.push(Reverse((time, index)));
            break;
        }
    }
    Ok(Ok(()))
}
