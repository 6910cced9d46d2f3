// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses the parts of records whose layout depends on their event: samples, and the trailer of
//! other records.

use crate::bytes::Bytes;
use crate::{Attr, Mode, RawRecord, Record, Task, UserStack, record};
use oxprof_abi::RuntimeAddress;
use perf_event_open_sys::bindings::*;
use rustc_hash::FxHashMap;

/// The times that may come with the counter values in a sample.
const TIMES: u32 = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
/// The fields that say which event wrote a record, apart from `PERF_SAMPLE_IDENTIFIER`.
const IDS: u32 = PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID;
/// The fields that say in which task, and when, a record was written.
const TASK_AND_TIME: u32 = PERF_SAMPLE_TID | PERF_SAMPLE_TIME;

/// `PERF_CONTEXT_USER_DEFERRED`, which ends a call chain together with the cookie after it.
const CONTEXT_USER_DEFERRED: u64 = -640i64 as u64;

/// The event, task, time and CPU of a record. A field is unknown if the event did not ask for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleId {
    /// The event, as an index into the list that the [`Parser`] was made with.
    pub attr: usize,
    /// The task that was running, or [`Task::UNKNOWN`].
    pub task: Task,
    /// The time in nanoseconds, on the event's clock.
    pub time: Option<u64>,
    /// The CPU that the record was written on.
    pub cpu: Option<u32>,
    /// The record's `PERF_SAMPLE_IDENTIFIER`, or 0. Only [`Parser::sample_id`] reads it.
    pub event: u64,
}

/// A sample. The fields that its event did not ask for are empty or 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    /// The event, task, time and CPU.
    pub id: SampleId,
    /// The address space that `ip` is in.
    pub mode: Mode,
    /// The sampled instruction.
    pub ip: RuntimeAddress,
    /// How many events the sample stands for.
    pub period: u64,
    /// Data in a format of the PMU's own, such as the registers of IBS.
    pub raw: &'a [u8],
    /// The user registers, and the copy of the user stack.
    pub user: UserStack<'a>,
    /// The ID of the task's cgroup. It is 0 if the sample has none, or has other fields before it that are
    /// not read.
    pub cgroup: u64,
    /// A value, an ID and perhaps a loss count for each counter of the event's group.
    group: &'a [u8],
    /// The call chain as 64-bit words: addresses, innermost first, and markers of their mode.
    pub(crate) chain: &'a [u8],
    /// The user addresses of a deferred call chain, once they have been found in a later record.
    pub(crate) deferred: &'a [u8],
    /// The branch stack, with three words for each branch.
    branches: &'a [u8],
}

/// A taken branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Branch {
    /// The address of the branch instruction.
    pub from: RuntimeAddress,
    /// The address of the branch's target.
    pub to: RuntimeAddress,
}

impl<'a> Sample<'a> {
    /// The words of the call chain: addresses, innermost first, and markers of their mode.
    pub fn chain(&self) -> impl Iterator<Item = u64> + use<'a> {
        Bytes(self.chain).words()
    }

    /// If the user part of the call chain is deferred, the cookie of the record that will bring it.
    #[inline]
    pub(crate) fn deferred_cookie(&self) -> Option<u64> {
        let mut end = Bytes::at(self.chain, self.chain.len().checked_sub(16)?);
        end.u64().filter(|&word| word == CONTEXT_USER_DEFERRED)?;
        end.u64()
    }

    /// Takes the task, the period and the call chain from the raw data, where `perf record --off-cpu`
    /// puts them. The usual fields are 0, or describe the task that was leaving the CPU.
    fn read_off_cpu(&mut self) -> Option<()> {
        let mut raw = Bytes(self.raw);
        (self.id.task, self.period) = (raw.task()?, raw.u64()?);
        let count = raw.u64()?;
        self.chain = raw.take(count.checked_mul(8)?)?;
        self.ip = Bytes::at(self.chain, 8).address().unwrap_or_default();
        self.mode = Mode::User;
        Some(())
    }

    /// The sample's branch stack, newest first.
    pub fn branches(
        &self,
    ) -> impl DoubleEndedIterator<Item = Branch> + ExactSizeIterator + use<'a> {
        self.branches.chunks_exact(24).map(|entry| {
            let address = |offset| Bytes::at(entry, offset).address().unwrap_or_default();
            let (from, to) = (address(0), address(8));
            Branch { from, to }
        })
    }

    /// The ID and the value of each counter that was read along with the sample. Values without IDs
    /// cannot be told apart, and are left out.
    pub(crate) fn group(&self, attr: &Attr) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        let values = (attr.read_format & PERF_FORMAT_ID != 0).then_some(self.group);
        let values = values
            .unwrap_or_default()
            .chunks_exact(value_size(attr) as usize);
        values.filter_map(|value| Some((Bytes::at(value, 8).u64()?, Bytes(value).u64()?)))
    }
}

/// The size in bytes of the fields in `bits`, each of which is one word.
fn size_of_words(bits: u32) -> u64 {
    8 * u64::from(bits.count_ones())
}

/// The size in bytes of one counter's entry in a sample.
fn value_size(attr: &Attr) -> u64 {
    8 + size_of_words(attr.read_format & (PERF_FORMAT_ID | PERF_FORMAT_LOST))
}

/// A cursor over optional fields, of which only those in the bits of `present` are stored.
struct Fields<'a> {
    bytes: Bytes<'a>,
    present: u32,
}

impl Fields<'_> {
    /// Reads the field `bit`. Returns `Some(None)` if the event lacks the field, and `None` if the
    /// record is too short.
    #[inline]
    fn word(&mut self, bit: u32) -> Option<Option<u64>> {
        match self.present & bit {
            0 => Some(None),
            _ => self.bytes.u64().map(Some),
        }
    }

    /// Reads the fields from `TID` to `CPU`, which are in the same order in a sample and in the
    /// trailer of another record.
    #[inline]
    fn id(&mut self, attr: usize) -> Option<SampleId> {
        let (task, time) = (self.word(PERF_SAMPLE_TID)?, self.word(PERF_SAMPLE_TIME)?);
        let unused = self.present & (PERF_SAMPLE_ADDR | IDS);
        self.bytes.take(size_of_words(unused))?;
        Some(SampleId {
            attr,
            task: task.map_or(Task::UNKNOWN, |ids| {
                Task::new(ids as u32, (ids >> 32) as u32)
            }),
            time,
            cpu: self.word(PERF_SAMPLE_CPU)?.map(|cpu| cpu as u32),
            event: 0,
        })
    }
}

/// Turns raw records into typed ones.
///
/// A parser knows the events whose records share a file or a ring. It finds the event of each
/// record by the ID in the record, and reads the fields that this event asked for. It keeps no
/// state between records, and no input makes it panic.
#[derive(Clone, Debug, Default)]
pub struct Parser {
    pub(crate) attrs: Vec<Attr>,
    /// The index in `attrs` of the event that has each ID.
    pub(crate) attr_of_id: FxHashMap<u64, usize>,
}

impl Parser {
    /// Makes a parser for the records of the events `attrs`.
    pub fn new(attrs: Vec<Attr>) -> Self {
        let mut attr_of_id = FxHashMap::default();
        for (index, attr) in attrs.iter().enumerate() {
            attr_of_id.extend(attr.ids.iter().map(|&id| (id, index)));
        }
        Self { attrs, attr_of_id }
    }

    /// Parses a record of any type. Returns `None` if the record is too short for its fields, or is
    /// a sample of an unknown event.
    #[inline]
    pub fn parse<'a>(&self, raw: &RawRecord<'a>) -> Option<Record<'a>> {
        match raw.kind {
            PERF_RECORD_SAMPLE => self.sample(raw).map(Record::Sample),
            _ => record::side_band(raw),
        }
    }

    /// Finds the event that wrote `record`. perf makes sure that all events put their ID in the
    /// same place, so the first event's layout tells where the ID is.
    #[inline]
    fn attr_of(&self, record: &RawRecord<'_>) -> Option<usize> {
        let (first, body) = (self.attrs.first()?, record.body());
        if self.attrs.len() == 1 || !first.has(PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_ID) {
            return Some(0);
        }
        let words = |bits| size_of_words(first.sample_type & bits) as usize;
        let is_sample = record.kind == PERF_RECORD_SAMPLE;
        let offset = match (is_sample, first.has(PERF_SAMPLE_IDENTIFIER)) {
            (true, true) => 0,
            (true, false) => words(PERF_SAMPLE_IP | TASK_AND_TIME | PERF_SAMPLE_ADDR),
            (false, _) if !first.sample_id_all => return Some(0),
            (false, true) => body.len().checked_sub(8)?,
            (false, false) => body.len().checked_sub(words(IDS | PERF_SAMPLE_CPU))?,
        };
        match Bytes::at(body, offset).u64()? {
            // perf makes up records for the tasks that were running before it started, and gives
            // them the ID 0.
            0 => Some(0),
            id => self.attr_of_id.get(&id).copied(),
        }
    }

    /// Reads only the event, task, time and CPU of a record, which is enough to sort it. Returns
    /// `None` if the record is damaged or is one of perf's own, which have none of these.
    #[inline]
    pub fn sample_id(&self, record: &RawRecord<'_>) -> Option<SampleId> {
        let index = record.is_from_kernel().then(|| self.attr_of(record))??;
        let (attr, body) = (&self.attrs[index], record.body());
        let (present, start);
        if record.kind == PERF_RECORD_SAMPLE {
            present = attr.sample_type;
            start = size_of_words(present & (PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP)) as usize;
        } else {
            let trailer = TASK_AND_TIME | IDS | PERF_SAMPLE_CPU | PERF_SAMPLE_IDENTIFIER;
            present = attr.sample_type & if attr.sample_id_all { trailer } else { 0 };
            start = body.len().checked_sub(size_of_words(present) as usize)?;
        }
        let bytes = Bytes::at(body, start);
        let mut id = Fields { bytes, present }.id(index)?;
        if present & PERF_SAMPLE_IDENTIFIER != 0 {
            let is_last = record.kind != PERF_RECORD_SAMPLE;
            id.event = Bytes::at(body, usize::from(is_last) * (body.len() - 8)).u64()?;
        }
        Some(id)
    }

    /// Parses a sample up to its user stack. The fields after that are not read.
    #[inline]
    fn sample<'a>(&self, record: &RawRecord<'a>) -> Option<Sample<'a>> {
        let index = self.attr_of(record)?;
        let attr = &self.attrs[index];
        let mut fields = Fields {
            bytes: Bytes(record.body()),
            present: attr.sample_type,
        };
        fields.word(PERF_SAMPLE_IDENTIFIER)?;
        let mut sample = Sample {
            mode: record.mode(),
            ip: RuntimeAddress(fields.word(PERF_SAMPLE_IP)?.unwrap_or(0)),
            id: fields.id(index)?,
            period: fields
                .word(PERF_SAMPLE_PERIOD)?
                .or(attr.period)
                .unwrap_or(1),
            ..Sample::default()
        };
        let mut bytes = fields.bytes;
        if attr.has(PERF_SAMPLE_READ) {
            let times = size_of_words(attr.read_format & TIMES);
            if attr.read_format & PERF_FORMAT_GROUP != 0 {
                let count = bytes.u64()?;
                bytes.take(times)?;
                sample.group = bytes.take(count.checked_mul(value_size(attr))?)?;
            } else {
                bytes.take(times + value_size(attr))?;
            }
        }
        if attr.has(PERF_SAMPLE_CALLCHAIN) {
            let count = bytes.u64()?;
            sample.chain = bytes.take(count.checked_mul(8)?)?;
        }
        if attr.has(PERF_SAMPLE_RAW) {
            let size = bytes.u32()?;
            sample.raw = bytes.take(size.into())?;
            if attr.is_off_cpu {
                sample.read_off_cpu()?;
            }
        }
        if attr.has(PERF_SAMPLE_BRANCH_STACK) {
            let count = bytes.u64()?;
            let hardware_index = attr.branch_sample_type & PERF_SAMPLE_BRANCH_HW_INDEX;
            bytes.take(size_of_words(hardware_index))?;
            sample.branches = bytes.take(count.checked_mul(24)?)?;
            if attr.branch_sample_type & PERF_SAMPLE_BRANCH_COUNTERS != 0 {
                bytes.take(8 * count)?;
            }
        }
        let user = &mut sample.user;
        if attr.has(PERF_SAMPLE_REGS_USER) {
            user.abi = bytes.u64()?;
            user.mask = attr.user_registers * u64::from(user.abi != 0);
            user.registers = bytes.take(8 * u64::from(user.mask.count_ones()))?;
        }
        if attr.has(PERF_SAMPLE_STACK_USER) {
            // The room for the copy comes first, and then how much of it is used.
            let size = bytes.u64()?;
            if size > 0 {
                let (room, used) = (bytes.take(size)?, bytes.u64()?);
                (user.bytes, user.is_short) = (&room[..used.min(size) as usize], used < size);
            }
        }
        let unread = PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT | PERF_SAMPLE_DATA_SRC;
        let unread =
            unread | PERF_SAMPLE_TRANSACTION | PERF_SAMPLE_REGS_INTR | PERF_SAMPLE_PHYS_ADDR;
        if attr.has(PERF_SAMPLE_CGROUP) && !attr.has(unread) {
            sample.cgroup = bytes.u64()?;
        }
        Some(sample)
    }
}
