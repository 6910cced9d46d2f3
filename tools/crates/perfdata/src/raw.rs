// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts the data section of a file into records, and unpacks the compressed ones.

use crate::Mode;
use crate::bytes::Bytes;
use anyhow::{Context, Result, anyhow, bail};
use oxprof_profile::Allowance;
use perf_event_open_sys::bindings::*;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use zstd::stream::raw::{Decoder, Operation};

/// The types of records that the bindings lack. Those from `ATTR` on are added by the perf tool, and
/// come from its `enum perf_user_event_type`. The kernel's types are all lower.
pub(crate) mod kind {
    pub const CALLCHAIN_DEFERRED: u32 = 22;
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const TIME_CONV: u32 = 79;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
    /// The types that Android's simpleperf adds. Such a record has the upper half of its size in
    /// `misc`.
    pub const SIMPLEPERF: std::ops::Range<u32> = 32769..32832;
}

const HEADER: usize = 8;
/// The size of a read buffer. It holds two records of the greatest size, and is small enough to
/// stay in the processor's cache.
const BUFFER: usize = 128 << 10;

/// The bytes of one record, of which only the header has been parsed.
///
/// A raw record is enough to sort or copy a record. [`Parser::parse`](crate::Parser::parse) reads
/// what the record says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawRecord<'a> {
    /// The record's `PERF_RECORD_` type.
    pub kind: u32,
    /// The CPU mode, and flags whose meaning depends on the type.
    pub(crate) misc: u16,
    /// The whole record, header included.
    pub bytes: &'a [u8],
    /// For an `AUXTRACE` record, the range of the file that holds the trace. The trace follows the
    /// record and is not part of `bytes`.
    pub aux: Range<u64>,
    /// The record's position in the file, if [`RawRecords`] has just read it there uncompressed.
    pub(crate) place: Option<u64>,
}

impl<'a> RawRecord<'a> {
    /// The record at the start of `bytes`, or `None` if `bytes` does not hold all of it. A record
    /// that wraps around the end of a live ring must be copied into one piece first.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut header = Bytes(bytes);
        let (kind, misc, size) = (header.u32()?, header.u16()?, header.u16()?);
        let bytes = bytes.get(..size.into()).filter(|all| all.len() >= HEADER)?;
        Some(Self {
            kind,
            misc,
            bytes,
            aux: 0..0,
            place: None,
        })
    }

    /// The bytes after the header.
    #[inline]
    pub(crate) fn body(&self) -> &'a [u8] {
        Bytes::at(self.bytes, HEADER).0
    }

    /// Whether the header has the `PERF_RECORD_MISC_` flag `flag`.
    #[inline]
    pub(crate) fn has(&self, flag: u32) -> bool {
        u32::from(self.misc) & flag != 0
    }

    /// The address space that the record's addresses belong to.
    #[inline]
    pub(crate) fn mode(&self) -> Mode {
        match u32::from(self.misc) & PERF_RECORD_MISC_CPUMODE_MASK {
            PERF_RECORD_MISC_CPUMODE_UNKNOWN => Mode::Unknown,
            PERF_RECORD_MISC_KERNEL => Mode::Kernel,
            PERF_RECORD_MISC_USER => Mode::User,
            _ => Mode::Virtual,
        }
    }

    /// Whether the type is one of the kernel's, rather than one that the perf tool has added.
    #[inline]
    pub(crate) fn is_from_kernel(&self) -> bool {
        self.kind < kind::ATTR
    }
}

/// A buffer of bytes that have been read or unpacked, and are yet to be cut into records.
#[derive(Default)]
struct Window {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Window {
    /// Takes the next record, and returns its type and its range in the buffer. Returns `None` if
    /// the buffer does not hold the whole record, and an error if the header is impossible. Of a
    /// simpleperf record of 64 KiB or more, only the header is taken.
    #[inline]
    fn take(&mut self) -> Result<Option<(u32, Range<usize>)>, ()> {
        let mut header = Bytes(&self.bytes[self.unread.clone()]);
        let (Some(kind), Some(misc), Some(size)) = (header.u32(), header.u16(), header.u16())
        else {
            return Ok(None);
        };
        let is_simpleperf = kind::SIMPLEPERF.contains(&kind);
        let size = if is_simpleperf && misc != 0 {
            HEADER
        } else {
            size.into()
        };
        if size < HEADER || !((1..256).contains(&kind) || is_simpleperf) {
            return Err(());
        }
        if size > self.unread.len() {
            return Ok(None);
        }
        self.unread.start += size;
        Ok(Some((kind, self.unread.start - size..self.unread.start)))
    }

    /// Moves the unread bytes to the front of the buffer, and returns the free space after them.
    /// The buffer is allocated by the first call.
    fn room(&mut self) -> &mut [u8] {
        if self.bytes.is_empty() {
            self.bytes = vec![0; BUFFER];
        }
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        &mut self.bytes[self.unread.end..]
    }
}

/// Unpacks the records of `perf record -z`.
///
/// The compressed records of a file together carry a single zstd stream, which is cut into records
/// at arbitrary places. The decoder and its output must therefore live on from one compressed
/// record to the next.
#[derive(Default)]
struct Unpacker {
    /// This is `None` until the first compressed record.
    decoder: Option<Decoder<'static>>,
    /// The part of the current compressed record that the decoder has not consumed, as a range of
    /// the file's window. This is `None` while records come straight from the file.
    input: Option<Range<usize>>,
    window: Window,
}

impl Unpacker {
    /// Unpacks the next record, and returns its range in `self.window`. Returns `None` if there is
    /// no current compressed record, or if that is used up. `outer` is the file's window.
    #[inline]
    fn take(&mut self, outer: &[u8]) -> Result<Option<Range<usize>>, ()> {
        while let Some(input) = &mut self.input {
            if let Some((_, record)) = self.window.take()? {
                return Ok(Some(record));
            }
            let decoder = match &mut self.decoder {
                Some(decoder) => decoder,
                none => none.insert(Decoder::new().map_err(drop)?),
            };
            let step = decoder.run_on_buffers(&outer[input.clone()], self.window.room());
            let step = step.map_err(drop)?;
            input.start += step.bytes_read;
            self.window.unread.end += step.bytes_written;
            if step.bytes_read == 0 && step.bytes_written == 0 {
                self.input = None;
            }
        }
        Ok(None)
    }
}

/// Reads the records of a [`PerfFile`](crate::PerfFile) in the order in which they are stored.
///
/// This is not an `Iterator`, because each record borrows the reader's buffer until the next call
/// of [`read`](Self::read).
pub struct RawRecords<'a> {
    file: &'a File,
    /// The position in the file at which the records end.
    end: u64,
    window: Window,
    /// The position in the file of the first byte that has not been read into the window.
    position: u64,
    unpacker: Unpacker,
    /// Pays for the records that are unpacked.
    allowance: Allowance,
}

impl<'a> RawRecords<'a> {
    /// Reads the records in the range `data` of `file`.
    pub(crate) fn new(file: &'a File, data: Range<u64>) -> Self {
        let mut allowance = Allowance::default();
        allowance.earn(data.end);
        Self {
            file,
            end: data.end,
            allowance,
            window: Window::default(),
            position: data.start,
            unpacker: Unpacker::default(),
        }
    }

    /// The position in the file of the next record.
    fn position(&self) -> u64 {
        self.position - self.window.unread.len() as u64
    }

    /// Returns the next record, or `None` at the end. A record that is cut short or has an
    /// impossible header is an error, and nothing after it can be read.
    #[inline]
    pub fn read(&mut self) -> Result<Option<RawRecord<'_>>> {
        loop {
            let position = self.position();
            let damaged = |()| anyhow!("the file is damaged at byte {position}");
            if let Some(record) = self.unpacker.take(&self.window.bytes).map_err(damaged)? {
                self.allowance.spend(record.len())?;
                let record = RawRecord::new(&self.unpacker.window.bytes[record]);
                return record.ok_or(()).map(Some).map_err(damaged);
            }
            let Some((kind, record)) = self.window.take().map_err(damaged)? else {
                if self.refill()? {
                    continue;
                }
                return Ok(None);
            };
            let mut body = Bytes::at(&self.window.bytes[record.clone()], HEADER);
            let payload = match kind {
                kind::AUXTRACE => body.u64().unwrap_or(0),
                // An old simpleperf counts the data within the record's size, and perf does not.
                kind::TRACING_DATA if record.len() <= 2 * HEADER => body.u32().unwrap_or(0).into(),
                kind::COMPRESSED => {
                    self.unpacker.input = Some(record.start + HEADER..record.end);
                    continue;
                }
                kind::COMPRESSED2 => {
                    let packed = body.u64().and_then(|size| body.take(size));
                    let size = packed.ok_or(()).map_err(damaged)?.len();
                    let start = record.start + HEADER + 8;
                    self.unpacker.input = Some(start..start + size);
                    continue;
                }
                _ if kind::SIMPLEPERF.contains(&kind) => {
                    let halves = Bytes::at(&self.window.bytes[record.clone()], 4).u32();
                    let size = halves.unwrap_or(0).rotate_left(16);
                    self.skip(u64::from(size) - record.len() as u64)?;
                    continue;
                }
                _ => 0,
            };
            let (aux, place) = (self.skip(payload)?, Some(position));
            let record = RawRecord::new(&self.window.bytes[record]);
            return Ok(record.map(|record| RawRecord {
                aux,
                place,
                ..record
            }));
        }
    }

    /// Passes over the `size` bytes of data that follow some records without being counted in their
    /// headers. Returns the range of those bytes in the file.
    #[inline]
    fn skip(&mut self, size: u64) -> Result<Range<u64>> {
        if size == 0 {
            return Ok(0..0);
        }
        let start = self.position();
        let end = start.checked_add(size);
        let end = end.filter(|&end| end <= self.end);
        let end = end.with_context(|| format!("the file is cut short after byte {start}"))?;
        (self.position, self.window.unread) = (end, 0..0);
        Ok(start..end)
    }

    /// Reads more of the file into the window. Returns false at the end of the data, and an error
    /// if the data ends within a record.
    fn refill(&mut self) -> Result<bool> {
        let left = self.end - self.position;
        let room = self.window.room();
        let size = left.min(room.len() as u64) as usize;
        let read = self.file.read_at(&mut room[..size], self.position)?;
        self.position += read as u64;
        self.window.unread.end += read;
        let has_rest = !self.window.unread.is_empty() || !self.unpacker.window.unread.is_empty();
        if read == 0 && (left > 0 || has_rest) {
            bail!("the file is cut short after byte {}", self.position());
        }
        Ok(read > 0)
    }
}
