// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records, in the order of time.
//!
//! perf copies one CPU's buffer after another, and ends each round of them with a marker. Whatever
//! is older than the newest record of the round before can no longer be overtaken.
//!
//! Two rounds can be many megabytes, so a record waits as its place in the file and is read again.
//! Only one that came out of a compressed record waits as a copy.

use crate::{PerfFile, Record, kind};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// If this many bytes of places and copies wait and no round has ended, the older half is let go.
const MAX_WAITING: usize = 256 << 20;
/// Marks a place among the copies rather than in the file.
const COPIED: u64 = 1 << 63;

type Visit<'a> = &'a mut dyn FnMut(&Record<'_>) -> Result<()>;

/// Pieces of the file by their offsets: one for each CPU's run of records that is being merged.
struct Pieces<'a> {
    file: &'a PerfFile,
    pieces: BTreeMap<u64, Vec<u8>>,
}

impl Pieces<'_> {
    const MAX_PIECES: usize = 1024;
    /// Enough for most records, and for all.
    const SIZES: [u64; 2] = [16 << 10, 64 << 10];

    #[inline]
    fn visit(&mut self, place: u64, visit: Visit<'_>) -> Result<()> {
        if let Some((&start, piece)) = self.pieces.range(..=place).next_back() {
            if let Some(rest) = piece.get((place - start) as usize..) {
                if let Some(record) = Record::parse(rest) {
                    return visit(&record);
                }
                self.pieces.remove(&start);
            }
        }
        if self.pieces.len() >= Self::MAX_PIECES {
            self.pieces.clear();
        }
        let piece = Self::SIZES.iter().find_map(|size| {
            let piece = self.file.read(place..self.file.data.end.min(place + size));
            piece.ok().filter(|piece| Record::parse(piece).is_some())
        });
        let piece = piece.context("the perf.data file changed while it was read")?;
        self.pieces.insert(place, piece);
        self.visit(place, visit)
    }
}

struct Queue<'a> {
    /// Each record's time and place.
    waiting: Vec<(u64, u64)>,
    copies: Vec<u8>,
    pieces: Pieces<'a>,
}

impl Queue<'_> {
    #[inline]
    fn push(&mut self, time: u64, record: &Record<'_>) {
        let place = record.place.unwrap_or_else(|| {
            self.copies.extend_from_slice(record.bytes);
            COPIED | (self.copies.len() - record.bytes.len()) as u64
        });
        self.waiting.push((time, place));
    }

    /// Visits the records up to `limit`.
    fn flush(&mut self, limit: u64, visit: Visit<'_>) -> Result<()> {
        // Stable, and quick on what is a few sorted runs.
        self.waiting.sort_by_key(|entry| entry.0);
        let ready = self.waiting.partition_point(|entry| entry.0 <= limit);
        for (_, place) in self.waiting.drain(..ready) {
            if place < COPIED {
                self.pieces.visit(place, visit)?;
            } else if let Some(record) = Record::parse(&self.copies[(place - COPIED) as usize..]) {
                visit(&record)?;
            }
        }
        self.pieces.pieces.clear();
        if !self.copies.is_empty() {
            self.pack();
        }
        Ok(())
    }

    /// Moves the copies that still wait to the front.
    fn pack(&mut self) {
        self.waiting.sort_by_key(|entry| entry.1);
        let mut packed = 0;
        for (_, place) in self.waiting.iter_mut().filter(|entry| entry.1 >= COPIED) {
            let start = (*place - COPIED) as usize;
            let size = Record::parse(&self.copies[start..]).map_or(0, |it| it.bytes.len());
            self.copies.copy_within(start..start + size, packed);
            *place = COPIED | packed as u64;
            packed += size;
        }
        self.copies.truncate(packed);
    }
}

impl PerfFile {
    /// Visits the records in the order of time. One that has no time is visited when it is read.
    ///
    /// The outer error is `visit`'s. The inner one says where the file is cut or damaged, and all
    /// that came before that place has been visited.
    pub fn in_order(&self, mut visit: impl FnMut(&Record<'_>) -> Result<()>) -> Result<Result<()>> {
        let mut queue = Queue {
            waiting: Vec::new(),
            copies: Vec::new(),
            pieces: Pieces {
                file: self,
                pieces: BTreeMap::new(),
            },
        };
        let (mut records, mut newest, mut settled) = (self.records(), 0, 0);
        let end = loop {
            let record = match records.read() {
                Ok(Some(record)) => record,
                end => break end.map(drop),
            };
            match self.sample_id(&record).and_then(|id| id.time) {
                None | Some(0 | u64::MAX) => visit(&record)?,
                Some(time) => {
                    newest = time.max(newest);
                    queue.push(time, &record);
                }
            }
            if record.kind == kind::FINISHED_ROUND {
                queue.flush(std::mem::replace(&mut settled, newest), &mut visit)?;
            } else if size_of_val(&queue.waiting[..]) + queue.copies.len() > MAX_WAITING {
                queue.waiting.sort_by_key(|entry| entry.0);
                queue.flush(queue.waiting[queue.waiting.len() / 2].0, &mut visit)?;
            }
        };
        queue.flush(u64::MAX, &mut visit)?;
        Ok(end)
    }
}
