// SPDX-License-Identifier: MIT OR Apache-2.0

//! The container format of perf.data.
//!
//! A file has a header, a table of events, the records, and last the features, which are optional
//! sections about the machine and the recording. What perf writes to a pipe has only a short
//! header, and sends the events and the features as records. `perf record --threads` writes a
//! [directory], in which most of the records are in further files.

use crate::bytes::Bytes;
use crate::directory::{self, Part, main_file};
use crate::{Attr, Parser, RawRecords, feature, kind};
use anyhow::{Context, Result, bail, ensure};
use perf_event_open_sys::bindings::*;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(crate) const MAGIC: &[u8] = b"PERFILE2";
/// The header's sizes in bytes, by which the two forms of perf.data are told apart.
const PIPE_HEADER: u64 = 16;
pub(crate) const FILE_HEADER: u64 = 104;
/// Limits on what is kept in memory: events, their IDs in all, and the size of one feature.
const MAX_ATTRS: u64 = 1 << 16;
const MAX_IDS: u64 = 1 << 24;
const MAX_FEATURE: u64 = 256 << 20;
/// `PERF_AUXTRACE_CS_ETM`, the type of trace that oxprof decodes.
const CORESIGHT: u32 = 3;

/// An open perf.data file.
///
/// Opening a file reads its events and features into memory. The records stay on disk: read them
/// with [`in_order`](Self::in_order) or [`records`](Self::records), as often as needed, and parse
/// them with [`parser`](Self::parser). A file whose end is missing can still be opened, as long as
/// its events are whole.
#[derive(Debug)]
pub struct PerfFile {
    pub(crate) file: File,
    size: u64,
    /// The range of the file that holds the records.
    pub(crate) data: Range<u64>,
    /// The further files of records, if perf was given `--threads`.
    pub(crate) parts: Vec<Part>,
    pub(crate) parser: Parser,
    /// The bytes of each feature, by its number.
    pub(crate) features: BTreeMap<u32, Vec<u8>>,
    cut: bool,
}

/// Whether the perf.data file at `path` holds an instruction trace of Arm CoreSight.
pub fn is_trace(path: &Path) -> Result<bool> {
    Ok(PerfFile::open(path)?.trace_type() == Some(CORESIGHT))
}

impl PerfFile {
    /// Opens the file or directory, and reads everything but its records. An error does not name
    /// `path`, so the caller should add it.
    pub fn open(path: &Path) -> Result<Self> {
        let path = &main_file(path);
        let file = oxprof_symbols::open_regular(path)?;
        let size = file.metadata()?.len();
        let mut this = Self {
            file,
            size,
            data: PIPE_HEADER..size,
            parts: Vec::new(),
            parser: Parser::default(),
            features: BTreeMap::new(),
            cut: false,
        };
        let header = this.read(0..size.min(FILE_HEADER))?;
        match header.get(..8) {
            Some(MAGIC) => {}
            Some(b"2ELIFREP") => bail!("perf.data from a big-endian machine is not supported"),
            _ => bail!("not a perf.data file"),
        }
        let attrs = match Bytes::at(&header, 8).u64() {
            Some(PIPE_HEADER) => this.read_pipe_header(),
            _ => this.read_file_header(Bytes::at(&header, 16)),
        };
        let mut attrs = attrs
            .filter(|attrs| !attrs.is_empty())
            .context("the perf.data header is cut short or damaged; copy or record it again")?;
        let has_parts = this.features.contains_key(&feature::DIR_FORMAT);
        // A perf that was killed has written no features, so only the parts themselves tell.
        if has_parts || this.cut {
            this.parts = directory::open_parts(path)?;
        }
        ensure!(
            !has_parts || !this.parts.is_empty(),
            "this is one part of the output of `perf record --threads`; name its whole directory"
        );
        for (attr, name) in attrs.iter_mut().zip(this.event_names()) {
            attr.set_name(name);
        }
        this.parser = Parser::new(attrs);
        Ok(this)
    }

    /// Finds the records, reads the features, and returns the events. `header` begins after the
    /// magic number and the header's size.
    fn read_file_header(&mut self, mut header: Bytes<'_>) -> Option<Vec<Attr>> {
        let attr_size = header.u64().filter(|size| (80..=4096).contains(size))?;
        let (table, data) = (section(&mut header)?, section(&mut header)?);
        header.take(16)?;
        let present = header.take(32)?;

        let table = self.read_at_most(table, MAX_ATTRS * attr_size)?;
        let (mut attrs, mut room) = (Vec::new(), MAX_IDS * 8);
        for entry in table.chunks_exact(attr_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids = self.read_at_most(section(&mut Bytes(ids))?, room)?;
            room -= ids.len() as u64;
            attrs.push(Attr::parse(attr, &ids));
        }

        // perf fills in the size of the data, and writes the features, only when it ends well.
        self.cut = data.is_empty() || data.end > self.size;
        if self.cut {
            self.data = data.start.min(self.size)..self.size;
            return Some(attrs);
        }
        self.data = data;
        let bits = (0..256).filter(|bit| present[bit / 8] >> (bit % 8) & 1 != 0);
        for (index, bit) in bits.enumerate() {
            let entry = self.data.end + 16 * index as u64;
            let bytes = self
                .read(entry..entry + 16)
                .ok()
                .and_then(|entry| self.read_at_most(section(&mut Bytes(&entry))?, MAX_FEATURE));
            match bytes {
                Some(bytes) => drop(self.features.insert(bit as u32, bytes)),
                None => self.cut = true,
            }
        }
        Some(attrs)
    }

    /// Collects the events and the features from the records before the first sample, and returns
    /// the events.
    fn read_pipe_header(&mut self) -> Option<Vec<Attr>> {
        let (mut attrs, mut features) = (Vec::new(), BTreeMap::new());
        let mut records = self.records();
        while let Ok(Some(record)) = records.read() {
            match record.kind {
                kind::ATTR if (attrs.len() as u64) < MAX_ATTRS => {
                    let size = Bytes::at(record.body(), 4).u32()?;
                    let (attr, ids) = record.body().split_at_checked(size as usize)?;
                    attrs.push(Attr::parse(attr, ids));
                }
                kind::FEATURE => {
                    let mut body = Bytes(record.body());
                    features.insert(body.u64()? as u32, body.0.to_vec());
                }
                PERF_RECORD_SAMPLE | kind::FINISHED_ROUND if !attrs.is_empty() => break,
                _ => {}
            }
        }
        self.features = features;
        Some(attrs)
    }

    fn read_at_most(&self, range: Range<u64>, limit: u64) -> Option<Vec<u8>> {
        (range.end - range.start <= limit).then(|| self.read(range).ok())?
    }

    /// Reads a range of the file, such as [`RawRecord::aux`](crate::RawRecord::aux).
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        ensure!(range.end <= self.size, "the file is cut short");
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// The parser for this file's records.
    #[inline]
    pub fn parser(&self) -> &Parser {
        &self.parser
    }

    /// The events. There is at least one.
    #[inline]
    pub fn attrs(&self) -> &[Attr] {
        &self.parser.attrs
    }

    /// Whether the header shows that the file's end is missing.
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// The records in the order of the file, from the first, with compressed ones unpacked. Of a
    /// directory, these are only the records of its main file.
    pub fn records(&self) -> RawRecords<'_> {
        RawRecords::new(&self.file, self.data.clone())
    }

    /// The size in bytes of the file, and of the other files of its directory.
    pub fn size(&self) -> u64 {
        let parts = self.parts.iter().map(|part| part.size);
        parts.fold(self.size, u64::saturating_add)
    }

    /// Whether the file holds an instruction trace of any kind.
    pub fn has_trace(&self) -> bool {
        self.trace_type().is_some()
    }

    /// The `PERF_AUXTRACE_` type of the file's trace. perf announces a trace before the first sample,
    /// so only the start of the file is read. A trace whose announcement is damaged is taken for
    /// CoreSight, whose reader then says what is wrong.
    fn trace_type(&self) -> Option<u32> {
        let mut records = self.records();
        while let Ok(Some(record)) = records.read() {
            match record.kind {
                kind::AUXTRACE_INFO => return Bytes(record.body()).u32().or(Some(CORESIGHT)),
                kind::AUXTRACE => return Some(CORESIGHT),
                PERF_RECORD_SAMPLE => break,
                _ => {}
            }
        }
        None
    }
}

/// Reads a `perf_file_section`, which is an offset and a size, as a range of the file.
fn section(bytes: &mut Bytes<'_>) -> Option<Range<u64>> {
    let (offset, size) = (bytes.u64()?, bytes.u64()?);
    Some(offset..offset.checked_add(size)?)
}
