// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a perf.data file: another's events, records and features, and new samples among them.
//!
//! Branch stacks have no hardware index, which older converters cannot read.

use super::Output;
use super::spec::Spec;
use crate::flow::Lane;
use crate::layout::Layout;
use anyhow::{Result, ensure};
use oxprof_perfdata::sample_type::{ADDR, BRANCH_STACK, CPU, IDENTIFIER, IP, PERIOD, TID, TIME};
use oxprof_perfdata::{PerfFile, Record, feature, kind};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, SeekFrom};

const HEADER: u64 = 104;
/// The size of the `perf_event_attr` that has `branch_sample_type`.
const LEAST_ATTR: usize = 80;
const BUFFER: usize = 256 << 10;

const FEATURE_BRANCH_STACK: u32 = 15;
const FEATURE_SAMPLE_TIME: u32 = 21;
const INSTRUCTIONS: u64 = 1;
const BRANCHES: u64 = 4;
/// Of an event's flags: the `exclude_` bits and `sample_id_all`.
const INHERITED_FLAGS: u64 = 0x70 | 7 << 18;
const ANY_BRANCH: u64 = 1 << 3;
const PREDICTED: u64 = 2;

#[derive(Clone, Copy)]
pub struct Branch {
    pub from: u64,
    pub to: u64,
}

pub struct Sample<'a> {
    pub lane: &'a Lane,
    pub ip: u64,
    pub time: u64,
    pub period: u64,
    pub kind: Kind<'a>,
}

pub enum Kind<'a> {
    /// With the latest branches, newest first.
    Instructions(&'a VecDeque<Branch>),
    /// With its target.
    Branch(u64),
}

struct Event {
    attr: Vec<u8>,
    ids: Vec<u64>,
}

pub struct Writer<'a> {
    perf: &'a PerfFile,
    output: &'a mut dyn Output,
    strip: bool,
    has_times: bool,
    has_stacks: bool,
    /// The input's come first, in its order.
    events: Vec<Event>,
    /// The ID of instruction samples. That of branch samples is the next.
    id: u64,
    buffer: Vec<u8>,
    /// How much has left the buffer.
    written: u64,
    /// Where the events and the records begin.
    starts: [u64; 2],
    samples: u64,
    error: Option<io::Error>,
}

impl<'a> Writer<'a> {
    /// `own_times` says that samples have times even if the input's records do not.
    pub fn new(
        layout: &'a Layout,
        spec: &Spec,
        own_times: bool,
        strip: bool,
        output: &'a mut dyn Output,
    ) -> Self {
        let (perf, attrs) = (&layout.perf, layout.perf.attrs());
        let size = attrs
            .iter()
            .fold(LEAST_ATTR, |size, attr| size.max(attr.bytes.len()));
        // The kernel numbers events from 1, and never gets this far.
        let used = attrs
            .iter()
            .flat_map(|attr| &attr.ids)
            .filter(|&&id| id < 1 << 62);
        let id = used.max().unwrap_or(&0) + 1;
        let targets = if spec.has_branch_samples() { ADDR } else { 0 };
        // With several events, each record must say whose it is.
        let events = attrs.iter().zip(id + 2..).map(|(attr, spare)| {
            let mut bytes = attr.bytes.clone();
            bytes.resize(size, 0);
            // `perf script` refuses a field that any event lacks, even one without samples.
            let silent = strip || attr.is_dummy() || attr.pmu == layout.units[0].pmu;
            let wanted = if silent { IP | PERIOD | targets } else { 0 };
            set(&mut bytes, 3, attr.sample_type | IDENTIFIER | wanted);
            let ids = if attr.ids.is_empty() {
                vec![spare]
            } else {
                attr.ids.clone()
            };
            Event { attr: bytes, ids }
        });
        let mut events: Vec<_> = events.collect();

        let has_times = own_times || attrs.iter().any(|attr| attr.has(TIME));
        let common = IDENTIFIER | IP | TID | CPU | PERIOD | if has_times { TIME } else { 0 };
        let flags = crate::word(&events[0].attr, 5).unwrap_or(0) & INHERITED_FLAGS;
        let mut add = |id, config, period, fields: u64| {
            let mut attr = vec![0; size];
            let branches = if fields == BRANCH_STACK {
                ANY_BRANCH
            } else {
                0
            };
            let words = [
                (size as u64) << 32,
                config,
                period,
                common | fields,
                attrs[0].read_format,
                flags,
            ];
            for (index, word) in words.into_iter().enumerate().chain([(9, branches)]) {
                set(&mut attr, index, word);
            }
            events.push(Event {
                attr,
                ids: vec![id],
            });
        };
        if let Some(period) = spec.period {
            let fields = spec.depth.map_or(0, |_| BRANCH_STACK);
            add(id, INSTRUCTIONS, period.number(), fields);
        }
        if spec.has_branch_samples() {
            add(id + 1, BRANCHES, 1, ADDR);
        }

        let mut buffer = vec![0; HEADER as usize];
        let mut table = Vec::new();
        for event in &events {
            table.extend(&event.attr);
            put(
                &mut table,
                &[buffer.len() as u64, 8 * event.ids.len() as u64],
            );
            put(&mut buffer, &event.ids);
        }
        let starts = [buffer.len(), buffer.len() + table.len()].map(|start| start as u64);
        buffer.extend(table);
        Self {
            perf,
            output,
            strip,
            has_times,
            has_stacks: spec.depth.is_some(),
            events,
            id,
            buffer,
            written: 0,
            starts,
            samples: 0,
            error: None,
        }
    }

    /// Copies a record of the input, if it has a place in the output.
    pub fn record(&mut self, record: &Record<'_>) -> Result<()> {
        match record.kind {
            kind::SAMPLE | kind::AUX | kind::ITRACE_START | kind::AUX_OUTPUT_HW_ID
                if self.strip =>
            {
                return Ok(());
            }
            kind::BUILD_ID | kind::TIME_CONV => {}
            // The rest of perf's own records describe the input's layout.
            _ if !record.is_from_kernel() => return Ok(()),
            _ => {}
        }
        let index = self.perf.sample_id(record).map_or(0, |id| id.attr);
        let attr = &self.perf.attrs()[index];
        let is_sample = record.kind == kind::SAMPLE;
        let has_id = is_sample || attr.sample_id_all && record.is_from_kernel();
        let id = self.events[index].ids[0].to_le_bytes();
        let id = if has_id && !attr.has(IDENTIFIER) {
            &id[..]
        } else {
            &[]
        };
        let size = record.bytes.len() + id.len();
        ensure!(
            size <= u16::MAX.into(),
            "a record has no room for its event's ID; use --strip"
        );
        self.header(record.kind, record.misc, size);
        let parts = if is_sample {
            [id, record.body()]
        } else {
            [record.body(), id]
        };
        self.buffer.extend(parts.into_iter().flatten());
        Ok(())
    }

    pub fn sample(&mut self, sample: &Sample<'_>) {
        let (id, target, stack) = match sample.kind {
            Kind::Instructions(stack) => (self.id, None, self.has_stacks.then_some(stack)),
            Kind::Branch(target) => (self.id + 1, Some(target), None),
        };
        let task = sample.lane.task;
        let fields = [
            Some(id),
            Some(sample.ip),
            Some(u64::from(task.pid) | u64::from(task.tid) << 32),
            self.has_times.then_some(sample.time),
            target,
            Some(sample.lane.cpu.into()),
            Some(sample.period),
            stack.map(|stack| stack.len() as u64),
        ];
        let words = fields.iter().flatten().count() + 3 * stack.map_or(0, VecDeque::len);
        let mode = if sample.ip >> 63 == 0 { 2 } else { 1 };
        self.header(kind::SAMPLE, mode, 8 + 8 * words);
        for field in fields.into_iter().flatten() {
            put(&mut self.buffer, &[field]);
        }
        for branch in stack.into_iter().flatten() {
            put(&mut self.buffer, &[branch.from, branch.to, PREDICTED]);
        }
        self.samples += 1;
    }

    /// Fails once a write has. [`Self::finish`] gives the cause.
    pub fn check(&self) -> Result<()> {
        ensure!(self.error.is_none(), "the output cannot be written");
        Ok(())
    }

    /// Writes the features and the header, and returns the number of new samples.
    pub fn finish(mut self) -> io::Result<u64> {
        self.header(kind::FINISHED_ROUND, 0, 8);
        let data_end = self.written + self.buffer.len() as u64;
        let mut features: BTreeMap<_, _> = self.perf.features().collect();
        for stale in [feature::AUXTRACE, feature::COMPRESSED, FEATURE_SAMPLE_TIME] {
            features.remove(&stale);
        }
        features.retain(|&bit, _| bit < 256);
        features.extend(self.has_stacks.then_some((FEATURE_BRANCH_STACK, &[][..])));
        let (mut present, mut offset) = ([0; 4], data_end + 16 * features.len() as u64);
        for (&bit, bytes) in &features {
            present[bit as usize / 64] |= 1 << (bit % 64);
            put(&mut self.buffer, &[offset, bytes.len() as u64]);
            offset += bytes.len() as u64;
        }
        self.buffer.extend(features.into_values().flatten());
        self.flush();
        self.error.map_or(Ok(()), Err)?;

        let ([events, data], entry) = (self.starts, self.events[0].attr.len() as u64 + 16);
        let mut header = b"PERFILE2".to_vec();
        put(
            &mut header,
            &[
                HEADER,
                entry,
                events,
                data - events,
                data,
                data_end - data,
                0,
                0,
            ],
        );
        put(&mut header, &present);
        self.output.seek(SeekFrom::Start(0))?;
        self.output.write_all(&header)?;
        Ok(self.samples)
    }

    fn header(&mut self, kind: u32, misc: u16, size: usize) {
        if self.buffer.len() >= BUFFER {
            self.flush();
        }
        let word = u64::from(kind) | u64::from(misc) << 32 | (size as u64) << 48;
        put(&mut self.buffer, &[word]);
    }

    fn flush(&mut self) {
        if self.error.is_none() {
            self.error = self.output.write_all(&self.buffer).err();
        }
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
    }
}

#[inline]
fn put(bytes: &mut Vec<u8>, words: &[u64]) {
    for word in words {
        bytes.extend_from_slice(&word.to_le_bytes());
    }
}

fn set(bytes: &mut [u8], index: usize, word: u64) {
    bytes[8 * index..][..8].copy_from_slice(&word.to_le_bytes());
}
