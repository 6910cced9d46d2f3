// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records, in the order of time.
//!
//! perf copies one CPU's buffer after another, and ends each round of them with a marker. Whatever
//! is older than the newest record of the round before can no longer be overtaken.

use crate::{PerfFile, Record, kind};
use anyhow::Result;

/// If this many bytes wait and no round has ended, the older half is let go.
const MAX_WAITING: usize = 256 << 20;

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// Each record's time, and its start in `bytes`.
    waiting: Vec<(u64, usize)>,
}

impl Queue {
    /// Visits the records up to `limit`, and packs the rest.
    fn flush(
        &mut self,
        limit: u64,
        visit: &mut dyn FnMut(&Record<'_>) -> Result<()>,
    ) -> Result<()> {
        // Stable, and quick on what is a few sorted runs.
        self.waiting.sort_by_key(|entry| entry.0);
        let ready = self.waiting.partition_point(|entry| entry.0 <= limit);
        for (_, start) in self.waiting.drain(..ready) {
            if let Some(record) = Record::parse(&self.bytes[start..]) {
                visit(&record)?;
            }
        }
        self.waiting.sort_by_key(|entry| entry.1);
        let mut packed = 0;
        for (_, start) in &mut self.waiting {
            let size = Record::parse(&self.bytes[*start..]).map_or(0, |it| it.bytes.len());
            self.bytes.copy_within(*start..*start + size, packed);
            (*start, packed) = (packed, packed + size);
        }
        self.bytes.truncate(packed);
        Ok(())
    }
}

impl PerfFile {
    /// Visits the records in the order of time. One that has no time is visited when it is read.
    ///
    /// The outer error is `visit`'s. The inner one says where the file is cut or damaged, and all
    /// that came before that place has been visited.
    pub fn in_order(&self, mut visit: impl FnMut(&Record<'_>) -> Result<()>) -> Result<Result<()>> {
        let (mut records, mut queue) = (self.records(), Queue::default());
        let (mut newest, mut settled) = (0, 0);
        let end = loop {
            let record = match records.read() {
                Ok(Some(record)) => record,
                end => break end.map(drop),
            };
            match self.sample_id(&record).and_then(|id| id.time) {
                None | Some(0 | u64::MAX) => visit(&record)?,
                Some(time) => {
                    newest = time.max(newest);
                    queue.waiting.push((time, queue.bytes.len()));
                    queue.bytes.extend_from_slice(record.bytes);
                }
            }
            if record.kind == kind::FINISHED_ROUND {
                queue.flush(std::mem::replace(&mut settled, newest), &mut visit)?;
            } else if queue.bytes.len() > MAX_WAITING {
                queue.waiting.sort_by_key(|entry| entry.0);
                queue.flush(queue.waiting[queue.waiting.len() / 2].0, &mut visit)?;
            }
        };
        queue.flush(u64::MAX, &mut visit)?;
        Ok(end)
    }
}
