// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a perf.data file that is derived from another, as `perf inject` does.

use crate::bytes::put;
use crate::file::{FILE_HEADER, MAGIC};
use crate::{Attr, Branch, PerfFile, RawRecord, SampleId, feature, kind};
use anyhow::{Result, ensure};
use oxprof_abi::pair;
use perf_event_open_sys::bindings::*;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Seek, Write};

/// The buffer is written out when it holds this many bytes.
const BUFFER: usize = 256 << 10;

/// Where a perf.data file can be written. Seeking is needed because the header is filled in last.
pub trait Output: Write + Seek {}

impl<T: Write + Seek> Output for T {}

/// Writes the events, chosen records and features of an input file, with new samples among them.
///
/// Call [`copy`](Self::copy) and [`sample`](Self::sample) in the order of time, and then
/// [`finish`](Self::finish). The output has several events, so the writer makes every record carry
/// its event's ID. An error of the output is kept until `finish`, which spares the caller's inner
/// loop a check for each sample; [`check`](Self::check) tells whether going on is of any use.
pub struct Writer<'a> {
    input: &'a PerfFile,
    output: &'a mut dyn Output,
    /// Each event has at least one ID.
    events: Vec<Attr>,
    buffer: Vec<u8>,
    /// How many bytes have left the buffer.
    written: u64,
    /// Where in the output the table of events begins, and where the records begin.
    starts: [u64; 2],
    error: Option<io::Error>,
}

impl<'a> Writer<'a> {
    /// Begins a file with `events`, which must be those of `input` in their order, followed by the
    /// new ones. An event that has no ID is given an unused one.
    pub fn new(input: &'a PerfFile, mut events: Vec<Attr>, output: &'a mut dyn Output) -> Self {
        // The kernel numbers events from 1 and never gets near 2^62. Ignoring greater IDs, which
        // only damage can produce, keeps the new IDs from overflowing.
        let ids = events.iter().flat_map(|event| event.ids.iter().copied());
        let first_unused = ids.filter(|&id| id < 1 << 62).max().unwrap_or(0) + 1;
        let without_id = events.iter_mut().filter(|event| event.ids.is_empty());
        for (event, id) in without_id.zip(first_unused..) {
            event.ids.push(id);
        }

        let size = events.iter().map(|event| event.bytes.len());
        let size = size.fold(Attr::LEAST_SIZE, usize::max);
        let (mut buffer, mut table) = (vec![0; FILE_HEADER as usize], Vec::new());
        for event in &mut events {
            event.bytes.resize(size, 0);
            event.sample_type |= PERF_SAMPLE_IDENTIFIER;
            event.bytes[24..28].copy_from_slice(&event.sample_type.to_le_bytes());
            table.extend(&event.bytes);
            let ids_section = [buffer.len(), 8 * event.ids.len()];
            put(&mut table, ids_section.map(|number| number as u64));
            put(&mut buffer, event.ids.iter().copied());
        }
        let starts = [buffer.len(), buffer.len() + table.len()].map(|start| start as u64);
        buffer.extend(table);
        Self {
            input,
            output,
            events,
            buffer,
            written: 0,
            starts,
            error: None,
        }
    }

    /// Copies a record of the input. Most of perf's own records describe the layout of the input,
    /// and are left out.
    pub fn copy(&mut self, record: &RawRecord<'_>) -> Result<()> {
        if !record.is_from_kernel() && ![kind::BUILD_ID, kind::TIME_CONV].contains(&record.kind) {
            return Ok(());
        }
        let index = self.input.parser.sample_id(record).map_or(0, |id| id.attr);
        let attr = &self.input.attrs()[index];
        let is_sample = record.kind == PERF_RECORD_SAMPLE;
        let needs_id = is_sample || attr.sample_id_all && record.is_from_kernel();
        let id = self.events[index].ids[0].to_le_bytes();
        let id = (needs_id && !attr.has(PERF_SAMPLE_IDENTIFIER)).then_some(&id[..]);
        let mut parts = [record.body(), id.unwrap_or_default()];
        let size = 8 + parts[0].len() + parts[1].len();
        ensure!(
            size <= u16::MAX.into(),
            "a record has no room for its event's ID; use --strip"
        );
        // The ID is the first field of a sample, and the last field of any other record.
        parts.rotate_left(is_sample.into());
        self.header(record.kind, record.misc, size);
        self.buffer.extend(parts.into_iter().flatten());
        Ok(())
    }

    /// Writes a new sample of the event `id.attr`, which stands for `period` events.
    ///
    /// `at.from` is the sampled instruction. `at.to` is the sample's `ADDR` field, in which perf
    /// expects the target if the sample is of a branch. `stack` is the branch stack, newest first.
    /// It is written without a hardware index, which older AutoFDO converters cannot read. Of all
    /// these, only the fields that the event asks for are written.
    #[inline]
    pub fn sample(&mut self, id: SampleId, at: Branch, period: u64, stack: &VecDeque<Branch>) {
        /// The flags of a branch. perf marks every branch that comes from a trace as predicted.
        const PREDICTED: u64 = 2;
        let (event, present) = (&self.events[id.attr], self.events[id.attr].sample_type);
        let depth = usize::from(event.has(PERF_SAMPLE_BRANCH_STACK)) * stack.len();
        let fields = [
            (PERF_SAMPLE_IDENTIFIER, event.ids[0]),
            (PERF_SAMPLE_IP, at.from.0),
            (PERF_SAMPLE_TID, pair(id.task.pid, id.task.tid)),
            (PERF_SAMPLE_TIME, id.time.unwrap_or(0)),
            (PERF_SAMPLE_ADDR, at.to.0),
            (PERF_SAMPLE_CPU, id.cpu.unwrap_or(u32::MAX).into()),
            (PERF_SAMPLE_PERIOD, period),
            (PERF_SAMPLE_BRANCH_STACK, depth as u64),
        ];
        let fields = fields.iter().filter(|(bit, _)| present & bit != 0);
        // The kernel (mode 1) has the upper half of the address space, and users (mode 2) the rest.
        let mode = if at.from.0 >> 63 == 0 { 2 } else { 1 };
        let words = 1 + fields.clone().count() + 3 * depth;
        self.header(PERF_RECORD_SAMPLE, mode, 8 * words);
        put(&mut self.buffer, fields.map(|&(_, word)| word));
        for branch in stack.range(..depth) {
            put(&mut self.buffer, [branch.from.0, branch.to.0, PREDICTED]);
        }
    }

    /// Fails if a write to the output has failed. [`Self::finish`] returns the cause.
    pub fn check(&self) -> Result<()> {
        ensure!(self.error.is_none(), "the output cannot be written");
        Ok(())
    }

    /// Writes the features and the header. The features are the input's, without those that
    /// describe its trace, its compression and the times of its samples.
    pub fn finish(mut self) -> io::Result<()> {
        self.header(kind::FINISHED_ROUND, 0, 8);
        let end = self.written + self.buffer.len() as u64;
        let stale = [feature::AUXTRACE, feature::COMPRESSED, feature::SAMPLE_TIME];
        let kept = self.input.features.range(..256);
        let kept = kept.filter(|(bit, _)| !stale.contains(bit));
        let mut features: BTreeMap<_, _> = kept.map(|(&bit, bytes)| (bit, &bytes[..])).collect();
        let new_events = &self.events[self.input.attrs().len()..];
        if new_events
            .iter()
            .any(|event| event.has(PERF_SAMPLE_BRANCH_STACK))
        {
            features.insert(feature::BRANCH_STACK, &[]);
        }
        let (mut present, mut offset) = ([0; 4], end + 16 * features.len() as u64);
        for (&bit, bytes) in &features {
            present[bit as usize / 64] |= 1 << (bit % 64);
            put(&mut self.buffer, [offset, bytes.len() as u64]);
            offset += bytes.len() as u64;
        }
        self.buffer.extend(features.into_values().flatten());
        self.flush();
        self.error.map_or(Ok(()), Err)?;

        // The header has two sizes, three sections (of which the last is unused) and a bitmap.
        let ([events, data], mut header) = (self.starts, MAGIC.to_vec());
        let entry_size = self.events[0].bytes.len() as u64 + 16;
        put(&mut header, [FILE_HEADER, entry_size]);
        put(&mut header, [events, data - events, data, end - data, 0, 0]);
        put(&mut header, present);
        self.output.rewind()?;
        self.output.write_all(&header)
    }

    /// Begins a record of `size` bytes, header included.
    #[inline]
    fn header(&mut self, kind: u32, misc: u16, size: usize) {
        if self.buffer.len() >= BUFFER {
            self.flush();
        }
        let word = u64::from(kind) | u64::from(misc) << 32 | (size as u64) << 48;
        put(&mut self.buffer, [word]);
    }

    fn flush(&mut self) {
        if self.error.is_none() {
            self.error = self.output.write_all(&self.buffer).err();
        }
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
    }
}
