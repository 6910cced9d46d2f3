// SPDX-License-Identifier: MIT OR Apache-2.0

//! Pairs the kernel's `AUX` records with the trace bytes that perf stored.
//!
//! Each buffer is one long stream. An `AUX` record says which part of it a tracing session wrote,
//! and an `AUXTRACE` record stores some part, usually of several sessions.

use crate::flow::{Moment, Task};
use crate::spaces::Window;
use std::collections::BTreeMap;
use std::ops::Range;

const TRUNCATED: u64 = 1;
const OVERWRITE: u64 = 2;
const UNFRAMED: u64 = 0x100;
/// perf pads what it stores, by less than this.
const PADDING: u64 = 8;

/// Whose buffer it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Buffer {
    Cpu(u32),
    Thread(u32),
}

/// An `AUX` record.
pub struct Session {
    pub offset: u64,
    pub size: u64,
    pub flags: u64,
    pub task: Task,
    pub cpu: Option<u32>,
    /// When it began, if its buffer is its CPU's, and if it is its thread's.
    pub began: [Moment; 2],
    pub ended: Moment,
}

/// An `AUXTRACE` record.
pub struct Stored {
    pub offset: u64,
    pub bytes: Range<u64>,
    pub tid: u32,
}

/// Trace that is decoded in one go, from a fresh start.
#[derive(Clone, Debug)]
pub struct Fragment {
    /// Where its bytes are in the file.
    pub parts: Vec<Range<u64>>,
    pub framed: bool,
    pub per_thread: bool,
    pub cpu: Option<u32>,
    /// Who was running when it ended.
    pub task: Task,
    pub window: Window,
    /// The record that its samples go before.
    pub place: Moment,
}

impl Fragment {
    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.end - part.start).sum()
    }
}

/// `end` is the moment after the last record. What is amiss goes to `warnings`.
pub fn pair(
    sessions: &[Session],
    mut stored: BTreeMap<Buffer, Vec<Stored>>,
    end: Moment,
    warnings: &mut Vec<String>,
) -> Vec<Fragment> {
    let repeated: u64 = stored.values_mut().map(|parts| trim(parts)).sum();
    let (mut fragments, mut missing) = (Vec::new(), 0u64);
    let mut claims = BTreeMap::<Buffer, Vec<(Range<u64>, Fragment)>>::new();
    for session in sessions.iter().filter(|session| session.size > 0) {
        let per_cpu = session.cpu.map(Buffer::Cpu);
        let per_cpu = per_cpu.filter(|buffer| stored.contains_key(buffer));
        let buffer = per_cpu.unwrap_or(Buffer::Thread(session.task.tid));
        let range = match session.flags & OVERWRITE {
            0 => session.offset..session.offset.saturating_add(session.size),
            _ => session.offset.saturating_sub(session.size)..session.offset,
        };
        let fragment = Fragment {
            parts: Vec::new(),
            framed: session.flags & UNFRAMED == 0,
            per_thread: per_cpu.is_none(),
            cpu: session.cpu,
            task: session.task,
            window: Window {
                from: session.began[usize::from(per_cpu.is_none())],
                to: session.ended,
            },
            place: session.ended,
        };
        missing = missing.saturating_add(session.size);
        claims.entry(buffer).or_default().push((range, fragment));
    }
    for (buffer, stored) in &stored {
        let mut claims = claims.remove(buffer).unwrap_or_default();
        claims.sort_by_key(|(range, _)| range.start);
        // Bytes that no record claims are trace all the same, made at some time after the last.
        let mut unclaimed = Fragment {
            parts: Vec::new(),
            framed: sessions.first().is_none_or(|any| any.flags & UNFRAMED == 0),
            per_thread: matches!(buffer, Buffer::Thread(_)),
            cpu: match *buffer {
                Buffer::Cpu(cpu) => Some(cpu),
                Buffer::Thread(_) => None,
            },
            task: Task {
                pid: stored[0].tid,
                tid: stored[0].tid,
            },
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
    let truncated = sessions.iter().filter(|it| it.flags & TRUNCATED != 0);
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

/// Sorts a buffer's parts and cuts each where the next begins. Returns what was more than padding.
fn trim(stored: &mut [Stored]) -> u64 {
    stored.sort_by_key(|part| part.offset);
    let (mut limit, mut repeated) = (u64::MAX, 0);
    for part in stored.iter_mut().rev() {
        let size = part.bytes.end - part.bytes.start;
        let excess = size.saturating_sub(limit - part.offset);
        repeated += if excess < PADDING { 0 } else { excess };
        part.bytes.end -= excess;
        limit = part.offset;
    }
    repeated
}

/// A copy of `model` for each unbroken stretch of `range` that is stored.
fn fill(stored: &[Stored], range: Range<u64>, model: &Fragment) -> impl Iterator<Item = Fragment> {
    let first = stored.partition_point(|part| part.offset <= range.start);
    let (mut fragments, mut reached) = (Vec::<Fragment>::new(), None);
    let candidates = stored[first.saturating_sub(1)..].iter();
    for part in candidates.take_while(|part| part.offset < range.end) {
        let from = range.start.saturating_sub(part.offset);
        let to = (range.end - part.offset).min(part.bytes.end - part.bytes.start);
        if from >= to {
            continue;
        }
        if reached != Some(part.offset + from) {
            fragments.push(model.clone());
        }
        reached = Some(part.offset + to);
        if let Some(fragment) = fragments.last_mut() {
            (fragment.parts).push(part.bytes.start + from..part.bytes.start + to);
        }
    }
    fragments.into_iter()
}
