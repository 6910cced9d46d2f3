// SPDX-License-Identifier: MIT OR Apache-2.0

//! Every mapping that each process ever had, and when.
//!
//! A piece of trace has no exact time, only the records that it lies between. If an address held
//! two different files within that window, and no timestamp decides, its code is not known.

use crate::flow::{Moment, Site, Task};
use oxprof_profile::FileId;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Mappings that are in every process.
pub const KERNEL: u32 = u32::MAX;

/// The records between which a piece of trace was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub from: Moment,
    pub to: Moment,
}

/// What is at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Nothing,
    /// A file, and what to add to an address to get its offset.
    File(FileId, u64),
    Either(FileId, FileId),
}

/// Addresses that have one content.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: u64,
    pub size: u64,
    pub content: Content,
    /// It was chosen by a timestamp, so the next may choose another.
    pub by_time: bool,
}

impl Region {
    pub const EMPTY: Self = Self {
        start: 0,
        size: 0,
        content: Content::Nothing,
        by_time: false,
    };

    #[inline]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size
    }

    #[inline]
    pub fn site(&self, address: u64) -> Option<Site> {
        let Content::File(file, shift) = self.content else {
            return None;
        };
        let offset = address.wrapping_add(shift);
        Some(Site { file, offset })
    }
}

/// From `born` on, `addresses` hold `content` in place of whatever they held.
#[derive(Clone)]
struct Change {
    born: Moment,
    addresses: Range<u64>,
    content: Content,
}

#[derive(Default)]
pub struct Spaces {
    changes: FxHashMap<u32, Vec<Change>>,
    /// The processes that each thread ID has been part of.
    processes: FxHashMap<u32, Vec<(Moment, u32)>>,
}

impl Spaces {
    pub fn map(&mut self, born: Moment, pid: u32, addresses: Range<u64>, first: Site) {
        let content = Content::File(first.file, first.offset.wrapping_sub(addresses.start));
        self.changes.entry(pid).or_default().push(Change {
            born,
            addresses,
            content,
        });
    }

    pub fn exec(&mut self, born: Moment, pid: u32) {
        self.changes.entry(pid).or_default().push(Change {
            born,
            addresses: 0..u64::MAX,
            content: Content::Nothing,
        });
    }

    pub fn fork(&mut self, born: Moment, parent: u32, child: u32) {
        let changes = self.changes.get(&parent).map_or(&[][..], Vec::as_slice);
        let current = changes.rsplit(|change| change.content == Content::Nothing);
        let inherited = current.take(1).flatten().cloned();
        let inherited: Vec<_> = inherited.map(|change| Change { born, ..change }).collect();
        self.exec(born, child);
        self.changes.entry(child).or_default().extend(inherited);
    }

    /// Notes which process a thread is part of.
    pub fn meet(&mut self, moment: Moment, task: Task) {
        let processes = self.processes.entry(task.tid).or_default();
        if processes.last().is_none_or(|&(_, pid)| pid != task.pid) {
            processes.push((moment, task.pid));
        }
    }

    pub fn task(&self, tid: u32, window: Window) -> Option<Task> {
        let processes = self.processes.get(&tid)?;
        let known = processes.partition_point(|&(since, _)| since <= window.to);
        let (_, pid) = processes[known.saturating_sub(1)];
        Some(Task { pid, tid })
    }

    /// The files that were ever mapped below `limit`.
    pub fn files_below(&self, limit: u64) -> impl Iterator<Item = FileId> + '_ {
        let changes = self.changes.values().flatten();
        changes.filter_map(move |change| match change.content {
            Content::File(file, _) if change.addresses.end <= limit => Some(file),
            _ => None,
        })
    }

    /// What was at `address` within `window`. `time` is the trace's latest, on perf's clock.
    pub fn region(&self, pid: u32, address: u64, window: Window, time: Option<u64>) -> Region {
        let in_kernel = address >> 63 != 0;
        let changes = self.changes.get(if in_kernel { &KERNEL } else { &pid });
        let (mut start, mut end) = (address & 1 << 63, u64::MAX >> u32::from(!in_kernel));
        let mut held: Vec<&Change> = Vec::new();
        for change in changes.into_iter().flatten() {
            if change.born > window.to {
                break;
            }
            for edge in [change.addresses.start, change.addresses.end] {
                if edge <= address {
                    start = start.max(edge);
                } else {
                    end = end.min(edge);
                }
            }
            if change.addresses.contains(&address) {
                // What it replaces had no share of the window, if it comes this early.
                held.retain(|old| change.born > window.from.max(old.born));
                held.push(change);
            }
        }
        let mut files = held.iter().filter_map(|change| match change.content {
            Content::File(file, _) => Some((file, change)),
            _ => None,
        });
        let first = files.next();
        let rival = first.and_then(|(_, first)| files.find(|(_, c)| c.content != first.content));
        let content = match (first, rival, time) {
            (None, ..) => Content::Nothing,
            (Some((_, only)), None, _) => only.content,
            (Some((one, _)), Some((other, _)), None) => Content::Either(one, other),
            (Some(_), Some(_), Some(time)) => {
                let past = held.partition_point(|change| change.born.time <= time);
                let since = held[past.saturating_sub(1)..].iter();
                let mut contents = since.map(|change| change.content);
                let file = contents.find(|&content| content != Content::Nothing);
                file.unwrap_or(Content::Nothing)
            }
        };
        Region {
            start,
            size: end - start,
            content,
            by_time: rival.is_some(),
        }
    }
}
