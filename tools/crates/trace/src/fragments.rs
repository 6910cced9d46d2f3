// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts the stored trace into fragments, by pairing the kernel's `AUX` records with perf's
//! `AUXTRACE` records.
//!
//! Each CPU or each thread has an AUX buffer, whose contents form one long stream. Whenever tracing
//! stops, as at a context switch, the kernel writes an `AUX` record that announces the new part of
//! the stream. From time to time perf copies the buffer into the file under an `AUXTRACE` record,
//! which usually covers several announced parts. Each announced part must be decoded on its own,
//! with the task and the mappings of its time.

use crate::flow::Moment;
use crate::spaces::Window;
use oxprof_perfdata::{Aux, Auxtrace, Task};
use perf_event_open_sys::bindings::*;
use std::collections::BTreeMap;
use std::ops::Range;

/// perf pads the bytes that it stores to a multiple of this size.
const PADDING: u64 = 8;

/// The owner of an AUX buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffer {
    Cpu(u32),
    Thread(u32),
}

/// A part of a stream that the kernel has announced in an `AUX` record.
pub struct Announced {
    pub aux: Aux,
    pub task: Task,
    pub cpu: Option<u32>,
    /// The earliest moment at which the tracing can have begun: first if the buffer is the CPU's,
    /// then if it is the thread's. Which of them it is shows only once all records have been read.
    pub began: [Moment; 2],
    pub ended: Moment,
}

impl Announced {
    fn is_framed(&self) -> bool {
        self.aux.flags & PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW == 0
    }
}

/// A part of a stream that perf has stored under an `AUXTRACE` record.
pub struct Stored {
    pub record: Auxtrace,
    /// The range of the file that holds the trace.
    pub bytes: Range<u64>,
}

/// A stretch of trace that is decoded in one go, by decoders that start afresh.
#[derive(Clone, Debug)]
pub struct Fragment {
    /// The ranges of the file that hold the fragment's bytes, in order.
    pub parts: Vec<Range<u64>>,
    /// Whether the bytes are in frames, in which the output of several trace units may be mixed.
    pub framed: bool,
    /// Whether the buffer was a thread's rather than a CPU's.
    pub per_thread: bool,
    pub cpu: Option<u32>,
    /// The task that was running when the fragment ended.
    pub task: Task,
    pub window: Window,
    /// The record before which the fragment is decoded, and its samples are written.
    pub place: Moment,
}

impl Fragment {
    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.end - part.start).sum()
    }
}

/// Makes fragments of all the stored trace. `end` is the moment after the last record. Trace that
/// is missing, lost or stored twice is reported in `warnings`.
pub fn pair(
    announced: &[Announced],
    mut stored: BTreeMap<Buffer, Vec<Stored>>,
    end: Moment,
    warnings: &mut Vec<String>,
) -> Vec<Fragment> {
    let repeated: u64 = stored.values_mut().map(|parts| trim(parts)).sum();
    let (mut fragments, mut missing) = (Vec::new(), 0u64);
    let mut claims = BTreeMap::<Buffer, Vec<(Range<u64>, Fragment)>>::new();
    for part in announced.iter().filter(|part| part.aux.size > 0) {
        let per_cpu = part.cpu.map(Buffer::Cpu);
        let per_cpu = per_cpu.filter(|buffer| stored.contains_key(buffer));
        let buffer = per_cpu.unwrap_or(Buffer::Thread(part.task.tid));
        // In a buffer that is overwritten, the offset is that of the part's end.
        let range = match part.aux.flags & PERF_AUX_FLAG_OVERWRITE {
            0 => part.aux.offset..part.aux.offset.saturating_add(part.aux.size),
            _ => part.aux.offset.saturating_sub(part.aux.size)..part.aux.offset,
        };
        let fragment = Fragment {
            parts: Vec::new(),
            framed: part.is_framed(),
            per_thread: per_cpu.is_none(),
            cpu: part.cpu,
            task: part.task,
            window: Window {
                from: part.began[usize::from(per_cpu.is_none())],
                to: part.ended,
            },
            place: part.ended,
        };
        missing = missing.saturating_add(part.aux.size);
        claims.entry(buffer).or_default().push((range, fragment));
    }
    for (buffer, stored) in &stored {
        let mut claims = claims.remove(buffer).unwrap_or_default();
        claims.sort_by_key(|(range, _)| range.start);
        // Stored bytes that no `AUX` record announces are trace all the same. They were made at
        // some time after the announced part before them. This is the model for their fragments.
        let Auxtrace { tid, cpu, .. } = stored[0].record;
        let mut unclaimed = Fragment {
            parts: Vec::new(),
            framed: announced.first().is_none_or(Announced::is_framed),
            per_thread: cpu.is_none(),
            cpu,
            task: Task::new(tid, tid),
            window: Window {
                from: Moment::default(),
                to: end,
            },
            place: claims.first().map_or(end, |(_, first)| first.place),
        };
        let (mut done, is_trace) = (0, |it: &Fragment| it.size() >= PADDING);
        for (range, fragment) in claims {
            fragments.extend(fill(stored, done..range.start, &unclaimed).filter(is_trace));
            for claimed in fill(stored, range.start.max(done)..range.end, &fragment) {
                missing = missing.saturating_sub(claimed.size());
                fragments.push(claimed);
            }
            done = range.end.max(done);
            (unclaimed.window.from, unclaimed.place) = (fragment.window.to, fragment.place);
        }
        fragments.extend(fill(stored, done..u64::MAX, &unclaimed).filter(is_trace));
    }
    let truncated = announced
        .iter()
        .filter(|it| it.aux.flags & PERF_AUX_FLAG_TRUNCATED != 0);
    let truncated = truncated.count();
    if missing > 0 {
        warnings.push(format!(
            "{missing} bytes of trace that the kernel announced are not in the file; \
             record again with a larger buffer (perf record -m ,PAGES)"
        ));
    }
    if truncated > 0 {
        warnings.push(format!(
            "trace was lost as its buffer was full (times: {truncated}); \
             record with a larger one (perf record -m ,PAGES)"
        ));
    }
    if repeated > 0 {
        warnings.push(format!(
            "{repeated} bytes of trace were stored twice, and are decoded once"
        ));
    }
    fragments
}

/// Sorts the stored parts of one buffer, and cuts each off where the next begins. Returns how many
/// bytes were stored twice, padding aside.
fn trim(stored: &mut [Stored]) -> u64 {
    stored.sort_by_key(|part| part.record.offset);
    let (mut limit, mut repeated) = (u64::MAX, 0);
    for part in stored.iter_mut().rev() {
        let size = part.bytes.end - part.bytes.start;
        let excess = size.saturating_sub(limit - part.record.offset);
        repeated += if excess < PADDING { 0 } else { excess };
        part.bytes.end -= excess;
        limit = part.record.offset;
    }
    repeated
}

/// Finds the stored bytes of `range`, which is a range of the stream. Returns a copy of `model` for
/// each unbroken stretch of them.
fn fill(stored: &[Stored], range: Range<u64>, model: &Fragment) -> impl Iterator<Item = Fragment> {
    let first = stored.partition_point(|part| part.record.offset <= range.start);
    let (mut fragments, mut reached) = (Vec::<Fragment>::new(), None);
    let candidates = stored[first.saturating_sub(1)..].iter();
    for part in candidates.take_while(|part| part.record.offset < range.end) {
        let from = range.start.saturating_sub(part.record.offset);
        let to = (range.end - part.record.offset).min(part.bytes.end - part.bytes.start);
        if from >= to {
            continue;
        }
        if reached != Some(part.record.offset + from) {
            fragments.push(model.clone());
        }
        reached = Some(part.record.offset + to);
        if let Some(fragment) = fragments.last_mut() {
            (fragment.parts).push(part.bytes.start + from..part.bytes.start + to);
        }
    }
    fragments.into_iter()
}
