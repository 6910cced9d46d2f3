// SPDX-License-Identifier: MIT OR Apache-2.0

//! The fields of a sample, whose layout its event decides.

use crate::bytes::Bytes;
use crate::sample_type::*;
use crate::{Attr, PerfFile, Record, kind};

/// `PERF_FORMAT_` bits.
const FORMAT_TIMES: u64 = 0b11;
const FORMAT_ID: u64 = 1 << 2;
const FORMAT_GROUP: u64 = 1 << 3;
const FORMAT_LOST: u64 = 1 << 4;
/// `PERF_SAMPLE_BRANCH_HW_INDEX`.
const BRANCH_HW_INDEX: u64 = 1 << 17;

/// Whose a record is, and when and where it was made, as far as its event asked for that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleId {
    /// An index into [`PerfFile::attrs`].
    pub attr: usize,
    /// The process.
    pub pid: Option<u32>,
    /// The thread.
    pub tid: Option<u32>,
    /// In nanoseconds.
    pub time: Option<u64>,
    /// The CPU.
    pub cpu: Option<u32>,
}

/// A `SAMPLE` record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    /// Whose it is.
    pub id: SampleId,
    /// The instruction; 0 if not recorded.
    pub ip: u64,
    /// How many events it stands for.
    pub period: u64,
    /// What the PMU added.
    pub raw: &'a [u8],
    /// A value, an ID and perhaps a loss count for each counter of the event's group.
    group: &'a [u8],
    pub(crate) chain: &'a [u8],
    branches: &'a [u8],
}

/// A taken branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Branch {
    /// The address of the branch instruction.
    pub from: u64,
    /// Where it went.
    pub to: u64,
    /// The bit fields of `struct perf_branch_entry`.
    pub flags: u64,
}

impl<'a> Sample<'a> {
    /// Its branch stack, newest first.
    pub fn branches(
        &self,
    ) -> impl DoubleEndedIterator<Item = Branch> + ExactSizeIterator + use<'a> {
        self.branches.chunks_exact(24).map(|entry| {
            let word = |offset| Bytes::at(entry, offset).u64().unwrap_or(0);
            Branch {
                from: word(0),
                to: word(8),
                flags: word(16),
            }
        })
    }

    /// The ID and value of each counter that was read with it.
    pub(crate) fn group(&self, attr: &Attr) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        let values = if attr.read_format & FORMAT_ID != 0 {
            self.group
        } else {
            &[]
        };
        let values = values.chunks_exact(value_size(attr) as usize);
        values.filter_map(|value| Some((Bytes::at(value, 8).u64()?, Bytes(value).u64()?)))
    }
}

fn size_of_words(bits: u64) -> u64 {
    8 * u64::from(bits.count_ones())
}

fn value_size(attr: &Attr) -> u64 {
    8 + size_of_words(attr.read_format & (FORMAT_ID | FORMAT_LOST))
}

/// Reads the fields that an event has, and passes over none of those it lacks.
struct Fields<'a> {
    bytes: Bytes<'a>,
    present: u64,
}

impl Fields<'_> {
    /// The outer `None` means that the record is too short.
    #[inline]
    fn word(&mut self, bit: u64) -> Option<Option<u64>> {
        match self.present & bit {
            0 => Some(None),
            _ => self.bytes.u64().map(Some),
        }
    }

    /// The run of fields that samples and other records have in common.
    #[inline]
    fn id(&mut self, attr: usize) -> Option<SampleId> {
        let (task, time) = (self.word(TID)?, self.word(TIME)?);
        let unused = self.present & (ADDR | ID | STREAM_ID);
        self.bytes.take(size_of_words(unused))?;
        Some(SampleId {
            attr,
            pid: task.map(|task| task as u32),
            tid: task.map(|task| (task >> 32) as u32),
            time,
            cpu: self.word(CPU)?.map(|cpu| cpu as u32),
        })
    }
}

impl PerfFile {
    /// The event of a record. perf makes sure that all events put their ID in the same place.
    #[inline]
    fn attr_of(&self, record: &Record<'_>) -> Option<usize> {
        let (first, body) = (self.attrs.first()?, record.body());
        if self.attrs.len() == 1 || !first.has(IDENTIFIER | ID) {
            return Some(0);
        }
        let words = |bits| size_of_words(first.sample_type & bits) as usize;
        let offset = match (record.kind == kind::SAMPLE, first.has(IDENTIFIER)) {
            (true, true) => 0,
            (true, false) => words(IP | TID | TIME | ADDR),
            (false, _) if !first.sample_id_all => return Some(0),
            (false, true) => body.len().checked_sub(8)?,
            (false, false) => body.len().checked_sub(words(ID | STREAM_ID | CPU))?,
        };
        match Bytes::at(body, offset).u64()? {
            // What perf makes up for tasks that were there before it has no ID.
            0 => Some(0),
            id => self.attr_of_id.get(&id).copied(),
        }
    }

    /// The task, time and CPU of any record that the kernel made. `None` if it is damaged.
    #[inline]
    pub fn sample_id(&self, record: &Record<'_>) -> Option<SampleId> {
        let index = record.is_from_kernel().then(|| self.attr_of(record))??;
        let (attr, body) = (&self.attrs[index], record.body());
        let (present, start);
        if record.kind == kind::SAMPLE {
            present = attr.sample_type;
            start = size_of_words(present & (IDENTIFIER | IP)) as usize;
        } else {
            let trailer = TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER;
            present = attr.sample_type & if attr.sample_id_all { trailer } else { 0 };
            start = body.len().checked_sub(size_of_words(present) as usize)?;
        }
        let bytes = Bytes::at(body, start);
        Fields { bytes, present }.id(index)
    }

    /// Parses a `SAMPLE` record. `None` if it is damaged.
    #[inline]
    pub fn sample<'a>(&self, record: &Record<'a>) -> Option<Sample<'a>> {
        let index = self.attr_of(record)?;
        let attr = &self.attrs[index];
        let mut fields = Fields {
            bytes: Bytes(record.body()),
            present: attr.sample_type,
        };
        fields.word(IDENTIFIER)?;
        let mut sample = Sample {
            ip: fields.word(IP)?.unwrap_or(0),
            id: fields.id(index)?,
            period: fields.word(PERIOD)?.or(attr.period).unwrap_or(1),
            ..Sample::default()
        };
        let mut bytes = fields.bytes;
        if attr.has(READ) {
            let times = size_of_words(attr.read_format & FORMAT_TIMES);
            if attr.read_format & FORMAT_GROUP != 0 {
                let count = bytes.u64()?;
                bytes.take(times)?;
                sample.group = bytes.take(count.checked_mul(value_size(attr))?)?;
            } else {
                bytes.take(times + value_size(attr))?;
            }
        }
        if attr.has(CALLCHAIN) {
            let count = bytes.u64()?;
            sample.chain = bytes.take(count.checked_mul(8)?)?;
        }
        if attr.has(RAW) {
            let size = bytes.u32()?;
            sample.raw = bytes.take(size.into())?;
        }
        if attr.has(BRANCH_STACK) {
            let count = bytes.u64()?;
            bytes.take(size_of_words(attr.branch_sample_type & BRANCH_HW_INDEX))?;
            sample.branches = bytes.take(count.checked_mul(24)?)?;
        }
        Some(sample)
    }
}
