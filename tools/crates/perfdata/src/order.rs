// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sorts the records of a file by time, without holding the file in memory.
//!
//! perf copies the ring of one CPU after another into the file, so the file consists of runs that
//! are each sorted. After each pass over all the rings, perf writes a `FINISHED_ROUND` record. No
//! later record can be older than the newest record of the round before that one, so everything up
//! to that time can be sorted and handed out.
//!
//! Two rounds can be many megabytes. The queue therefore holds only each record's position in the
//! file, and the record is read again when its turn comes. A record that was unpacked from a
//! compressed one has no such position, and waits as a copy.

use crate::{PerfFile, RawRecord, kind};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// The most bytes that the queue may hold. If a round is so long that the queue outgrows this, the
/// older half of the queue is handed out early.
const MAX_WAITING: usize = 256 << 20;
/// Set in a position that refers to `Queue::copies` rather than to the file.
const COPIED: u64 = 1 << 63;

pub(crate) type Visit<'a> = &'a mut dyn FnMut(&RawRecord<'_>) -> Result<()>;
pub(crate) type Wanted<'a> = &'a mut dyn FnMut(&RawRecord<'_>) -> bool;

/// A cache for reading the queued records again. It holds pieces of the file by their offsets,
/// usually one for each CPU's run of records that is being merged.
#[derive(Default)]
struct Pieces(BTreeMap<u64, Vec<u8>>);

impl Pieces {
    const MAX_PIECES: usize = 1024;
    /// The sizes to try for a new piece. The first is enough for most records, and the second for
    /// any record.
    const SIZES: [u64; 2] = [16 << 10, 64 << 10];

    /// Calls `visit` with the record at the position `place` of `file`.
    #[inline]
    fn visit(&mut self, file: &PerfFile, place: u64, visit: Visit<'_>) -> Result<()> {
        if let Some((&start, piece)) = self.0.range(..=place).next_back() {
            if let Some(rest) = piece.get((place - start) as usize..) {
                if let Some(record) = RawRecord::new(rest) {
                    return visit(&record);
                }
                self.0.remove(&start);
            }
        }
        if self.0.len() >= Self::MAX_PIECES {
            self.0.clear();
        }
        let piece = Self::SIZES.iter().find_map(|size| {
            let piece = file.read(place..file.data.end.min(place + size));
            piece.ok().filter(|piece| RawRecord::new(piece).is_some())
        });
        let piece = piece.context("the perf.data file changed while it was read")?;
        self.0.insert(place, piece);
        self.visit(file, place, visit)
    }
}

/// The records that have been read, and that an older record may still have to precede.
#[derive(Default)]
struct Queue {
    /// The time and the position of each record.
    waiting: Vec<(u64, u64)>,
    /// The bytes of the waiting records that came out of compressed records.
    copies: Vec<u8>,
    pieces: Pieces,
}

impl Queue {
    #[inline]
    fn push(&mut self, time: u64, record: &RawRecord<'_>) {
        let place = record.place.unwrap_or_else(|| {
            self.copies.extend_from_slice(record.bytes);
            COPIED | (self.copies.len() - record.bytes.len()) as u64
        });
        self.waiting.push((time, place));
    }

    /// Visits and removes the records whose time is at most `limit`, oldest first.
    fn flush(&mut self, file: &PerfFile, limit: u64, visit: Visit<'_>) -> Result<()> {
        // The stable sort keeps records of equal time in the order of the file, and is quick on a
        // few sorted runs.
        self.waiting.sort_by_key(|entry| entry.0);
        let ready = self.waiting.partition_point(|entry| entry.0 <= limit);
        for (_, place) in self.waiting.drain(..ready) {
            if place < COPIED {
                self.pieces.visit(file, place, visit)?;
            } else if let Some(record) = RawRecord::new(&self.copies[(place - COPIED) as usize..]) {
                visit(&record)?;
            }
        }
        self.pieces.0.clear();
        if !self.copies.is_empty() {
            self.pack();
        }
        Ok(())
    }

    /// Frees the space of the visited copies, by moving the waiting copies to the front.
    fn pack(&mut self) {
        self.waiting.sort_by_key(|entry| entry.1);
        let mut packed = 0;
        for (_, place) in self.waiting.iter_mut().filter(|entry| entry.1 >= COPIED) {
            let start = (*place - COPIED) as usize;
            let size = RawRecord::new(&self.copies[start..]).map_or(0, |it| it.bytes.len());
            self.copies.copy_within(start..start + size, packed);
            *place = COPIED | packed as u64;
            packed += size;
        }
        self.copies.truncate(packed);
    }
}

impl PerfFile {
    /// Calls `visit` with each record, in the order of time. A record that has no time is visited
    /// as soon as it is read.
    ///
    /// The outer error is one that `visit` returned. The inner error says where the file is cut or
    /// damaged; all the records before that place have then been visited.
    pub fn in_order(
        &self,
        mut visit: impl FnMut(&RawRecord<'_>) -> Result<()>,
    ) -> Result<Result<()>> {
        self.some_in_order(|_| true, &mut visit)
    }

    /// The time by which `record` is sorted, if it has one.
    #[inline]
    pub(crate) fn time_of(&self, record: &RawRecord<'_>) -> Option<u64> {
        let time = self.parser.sample_id(record).and_then(|id| id.time);
        time.filter(|time| ![0, u64::MAX].contains(time))
    }

    /// Like [`Self::in_order`], but sorts and visits only the records that `wanted` accepts.
    pub(crate) fn some_in_order(
        &self,
        mut wanted: impl FnMut(&RawRecord<'_>) -> bool,
        visit: Visit<'_>,
    ) -> Result<Result<()>> {
        if !self.parts.is_empty() {
            return crate::directory::merge(self, &mut wanted, visit);
        }
        let mut queue = Queue::default();
        let (mut records, mut newest, mut settled) = (self.records(), 0, 0);
        let end = loop {
            let record = match records.read() {
                Ok(Some(record)) => record,
                end => break end.map(drop),
            };
            match self.time_of(&record) {
                _ if !wanted(&record) => {}
                None => visit(&record)?,
                Some(time) => {
                    newest = time.max(newest);
                    queue.push(time, &record);
                }
            }
            if record.kind == kind::FINISHED_ROUND {
                queue.flush(self, std::mem::replace(&mut settled, newest), visit)?;
            } else if size_of_val(&queue.waiting[..]) + queue.copies.len() > MAX_WAITING {
                queue.waiting.sort_by_key(|entry| entry.0);
                queue.flush(self, queue.waiting[queue.waiting.len() / 2].0, visit)?;
            }
        };
        queue.flush(self, u64::MAX, visit)?;
        Ok(end)
    }
}
