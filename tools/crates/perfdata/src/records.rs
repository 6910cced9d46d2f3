// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records, in the order of the file.

use crate::PerfFile;
use crate::bytes::Bytes;
use anyhow::{Context, Result, anyhow, bail};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use zstd::stream::raw::{Decoder, Operation};

/// The types of records: `PERF_RECORD_` in `linux/perf_event.h` and, from 64, in perf's source.
#[allow(missing_docs)]
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const AUX: u32 = 11;
    pub const ITRACE_START: u32 = 12;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const KSYMBOL: u32 = 17;
    pub const AUX_OUTPUT_HW_ID: u32 = 21;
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
}

const HEADER: usize = 8;
/// Twice the greatest record, and small enough to stay in the processor's cache.
const BUFFER: usize = 128 << 10;

/// One record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// One of [`kind`].
    pub kind: u32,
    /// The processor's mode, and flags.
    pub misc: u16,
    /// All of it, with its header.
    pub bytes: &'a [u8],
    /// Where in the file the trace is that follows an `AUXTRACE` record.
    pub aux: Range<u64>,
    /// Where it is in the file, if [`Records`] has just found it there uncompressed.
    pub(crate) place: Option<u64>,
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, if all of it is there.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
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

    /// What follows its header.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        Bytes::at(self.bytes, HEADER).0
    }

    /// Whether the kernel made it, rather than perf.
    pub fn is_from_kernel(&self) -> bool {
        self.kind < kind::ATTR
    }
}

/// Bytes that wait to be cut into records.
struct Window {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Window {
    fn new() -> Self {
        Self {
            bytes: vec![0; BUFFER],
            unread: 0..0,
        }
    }

    /// Takes the next record, if all of it is here. The error is for one that cannot be a record.
    #[inline]
    fn take(&mut self) -> Result<Option<(u32, Range<usize>)>, ()> {
        let mut header = Bytes(&self.bytes[self.unread.clone()]);
        let (Some(kind), Some(_), Some(size)) = (header.u32(), header.u16(), header.u16()) else {
            return Ok(None);
        };
        let size = usize::from(size);
        if size < HEADER || !(1..256).contains(&kind) {
            return Err(());
        }
        if size > self.unread.len() {
            return Ok(None);
        }
        self.unread.start += size;
        Ok(Some((kind, self.unread.start - size..self.unread.start)))
    }

    /// Moves what is unread to the front, and gives the space after it.
    fn room(&mut self) -> &mut [u8] {
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        &mut self.bytes[self.unread.end..]
    }
}

/// Compressed records carry one zstd stream between them, and cut it anywhere.
struct Unpacker {
    decoder: Decoder<'static>,
    /// What is left of the current compressed record, in the outer window.
    input: Range<usize>,
    window: Window,
}

impl Unpacker {
    #[inline]
    fn take(&mut self, outer: &[u8]) -> Result<Option<Range<usize>>, ()> {
        loop {
            if let Some((_, record)) = self.window.take()? {
                return Ok(Some(record));
            }
            let input = &outer[self.input.clone()];
            let step = self.decoder.run_on_buffers(input, self.window.room());
            let step = step.map_err(drop)?;
            if step.bytes_read == 0 && step.bytes_written == 0 {
                self.input = 0..0;
                return Ok(None);
            }
            self.input.start += step.bytes_read;
            self.window.unread.end += step.bytes_written;
        }
    }
}

/// Reads the records of a [`PerfFile`].
pub struct Records<'a> {
    file: &'a PerfFile,
    window: Window,
    /// Where in the file the window ends.
    position: u64,
    unpacker: Option<Unpacker>,
    unpacking: bool,
}

impl<'a> Records<'a> {
    pub(crate) fn new(file: &'a PerfFile) -> Self {
        Self {
            file,
            window: Window::new(),
            position: file.data.start,
            unpacker: None,
            unpacking: false,
        }
    }

    /// Where in the file the next record is.
    pub fn position(&self) -> u64 {
        self.position - self.window.unread.len() as u64
    }

    /// The next record, or `None` at the end. A cut or damaged one is an error, and the last.
    #[inline]
    pub fn read(&mut self) -> Result<Option<Record<'_>>> {
        loop {
            let position = self.position();
            let damaged = |()| anyhow!("the file is damaged at byte {position}");
            if let Some(unpacker) = self.unpacker.as_mut().filter(|_| self.unpacking) {
                if let Some(record) = unpacker.take(&self.window.bytes).map_err(damaged)? {
                    let unpacker = self.unpacker.as_ref();
                    return Ok(unpacker.and_then(|it| Record::parse(&it.window.bytes[record])));
                }
                self.unpacking = false;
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
                kind::TRACING_DATA => body.u32().unwrap_or(0).into(),
                kind::COMPRESSED => {
                    self.unpack(record.start + HEADER..record.end)?;
                    continue;
                }
                kind::COMPRESSED2 => {
                    let packed = body.u64().and_then(|size| body.take(size));
                    let size = packed.ok_or(()).map_err(damaged)?.len();
                    let start = record.start + HEADER + 8;
                    self.unpack(start..start + size)?;
                    continue;
                }
                _ => 0,
            };
            let (aux, place) = (self.skip(payload)?, Some(position));
            let record = Record::parse(&self.window.bytes[record]);
            return Ok(record.map(|record| Record {
                aux,
                place,
                ..record
            }));
        }
    }

    fn unpack(&mut self, input: Range<usize>) -> Result<()> {
        let unpacker = match &mut self.unpacker {
            Some(unpacker) => unpacker,
            none => none.insert(Unpacker {
                decoder: Decoder::new()?,
                input: 0..0,
                window: Window::new(),
            }),
        };
        (unpacker.input, self.unpacking) = (input, true);
        Ok(())
    }

    /// Passes over `size` bytes that belong to no record.
    #[inline]
    fn skip(&mut self, size: u64) -> Result<Range<u64>> {
        if size == 0 {
            return Ok(0..0);
        }
        let start = self.position();
        let end = start.checked_add(size);
        let end = end.filter(|&end| end <= self.file.data.end);
        let end = end.with_context(|| format!("the file is cut short after byte {start}"))?;
        (self.position, self.window.unread) = (end, 0..0);
        Ok(start..end)
    }

    /// Whether there was more to read.
    fn refill(&mut self) -> Result<bool> {
        let left = self.file.data.end - self.position;
        let room = self.window.room();
        let size = left.min(room.len() as u64) as usize;
        let read = self.file.file.read_at(&mut room[..size], self.position)?;
        self.position += read as u64;
        self.window.unread.end += read;
        let inner = self
            .unpacker
            .as_ref()
            .map_or(0, |it| it.window.unread.len());
        if read == 0 && (left > 0 || inner > 0 || !self.window.unread.is_empty()) {
            bail!("the file is cut short after byte {}", self.position());
        }
        Ok(read > 0)
    }
}
