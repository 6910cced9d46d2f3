// SPDX-License-Identifier: MIT OR Apache-2.0

//! The container: a header, the events, the records, and after them the features.
//!
//! What perf writes to a pipe has only a magic number, and sends events and features as records.

use crate::bytes::Bytes;
use crate::{Attr, Records, feature, kind};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

const PIPE_HEADER: u64 = 16;
const FILE_HEADER: u64 = 104;
/// Limits on what is kept in memory: events, their IDs in all, and the size of one feature.
const MAX_ATTRS: u64 = 1 << 16;
const MAX_IDS: u64 = 1 << 24;
const MAX_FEATURE: u64 = 256 << 20;

/// An open perf.data file.
#[derive(Debug)]
pub struct PerfFile {
    pub(crate) file: File,
    size: u64,
    /// Where the records are.
    pub(crate) data: Range<u64>,
    pub(crate) attrs: Vec<Attr>,
    pub(crate) attr_of_id: FxHashMap<u64, usize>,
    features: BTreeMap<u32, Vec<u8>>,
    cut: bool,
}

/// Whether the perf.data file at `path` holds an instruction trace.
pub fn is_trace(path: &Path) -> Result<bool> {
    Ok(PerfFile::open(path)?.has_trace())
}

impl PerfFile {
    /// Reads all but the records. The error does not repeat `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = oxprof_symbols::open_regular(path)?;
        let size = file.metadata()?.len();
        let mut this = Self {
            file,
            size,
            data: PIPE_HEADER..size,
            attrs: Vec::new(),
            attr_of_id: FxHashMap::default(),
            features: BTreeMap::new(),
            cut: false,
        };
        let header = this.read(0..size.min(FILE_HEADER))?;
        match header.get(..8) {
            Some(b"PERFILE2") => {}
            Some(b"2ELIFREP") => bail!("perf.data from a big-endian machine is not supported"),
            _ => bail!("not a perf.data file"),
        }
        let read = match Bytes::at(&header, 8).u64() {
            Some(PIPE_HEADER) => this.read_pipe_header(),
            _ => this.read_file_header(Bytes::at(&header, 16)),
        };
        read.filter(|()| !this.attrs.is_empty())
            .context("the perf.data header is cut short or damaged; copy or record it again")?;
        ensure!(
            this.feature(feature::DIR_FORMAT).is_none(),
            "this is one part of the output of `perf record --threads`; record without that option"
        );
        for (index, attr) in this.attrs.iter().enumerate() {
            let ids = attr.ids.iter();
            this.attr_of_id.extend(ids.map(|&id| (id, index)));
        }
        for (index, name) in this.event_names().into_iter().enumerate() {
            if let Some(attr) = this.attrs.get_mut(index) {
                attr.name = name;
            }
        }
        Ok(this)
    }

    fn read_file_header(&mut self, mut header: Bytes<'_>) -> Option<()> {
        let attr_size = header.u64().filter(|size| (80..=4096).contains(size))?;
        let (attrs, data) = (section(&mut header)?, section(&mut header)?);
        header.take(16)?;
        let present = header.take(32)?;

        let attrs = self.read_at_most(attrs, MAX_ATTRS * attr_size)?;
        let mut room = MAX_IDS * 8;
        for entry in attrs.chunks_exact(attr_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids = self.read_at_most(section(&mut Bytes(ids))?, room)?;
            room -= ids.len() as u64;
            self.attrs.push(Attr::parse(attr, &ids));
        }

        // perf fills in the size of the data, and writes the features, only when it ends well.
        self.cut = data.is_empty() || data.end > self.size;
        if self.cut {
            self.data = data.start.min(self.size)..self.size;
            return Some(());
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
        Some(())
    }

    fn read_pipe_header(&mut self) -> Option<()> {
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
                kind::SAMPLE | kind::FINISHED_ROUND if !attrs.is_empty() => break,
                _ => {}
            }
        }
        (self.attrs, self.features) = (attrs, features);
        Some(())
    }

    fn read_at_most(&self, range: Range<u64>, limit: u64) -> Option<Vec<u8>> {
        (range.end - range.start <= limit).then(|| self.read(range).ok())?
    }

    /// Part of the file, such as [`Record::aux`](crate::Record::aux).
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        ensure!(range.end <= self.size, "the file is cut short");
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The events. There is at least one.
    pub fn attrs(&self) -> &[Attr] {
        &self.attrs
    }

    /// The features, in the order of their numbers.
    pub fn features(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.features.iter().map(|(&bit, bytes)| (bit, &bytes[..]))
    }

    /// One of [`feature`].
    pub fn feature(&self, bit: u32) -> Option<&[u8]> {
        self.features.get(&bit).map(Vec::as_slice)
    }

    /// Whether the header shows that the file's end is missing.
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// The records in the order of the file, from the first, with compressed ones unpacked.
    pub fn records(&self) -> Records<'_> {
        Records::new(self)
    }

    /// Whether it holds an instruction trace. perf says so before the first sample.
    pub fn has_trace(&self) -> bool {
        let mut records = self.records();
        while let Ok(Some(record)) = records.read() {
            match record.kind {
                kind::AUXTRACE_INFO | kind::AUXTRACE => return true,
                kind::SAMPLE => break,
                _ => {}
            }
        }
        false
    }
}

fn section(bytes: &mut Bytes<'_>) -> Option<Range<u64>> {
    let (offset, size) = (bytes.u64()?, bytes.u64()?);
    Some(offset..offset.checked_add(size)?)
}
