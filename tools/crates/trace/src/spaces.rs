// SPDX-License-Identifier: MIT OR Apache-2.0

//! The history of every process's mappings.
//!
//! A sample has an exact time, so the mappings of that moment name it. A fragment of trace has only
//! a window: the two records that it lies between. The decoder therefore asks what an address held
//! at any time in the window. If that was more than one file, and no timestamp decides between
//! them, the code is unknown and that part of the trace is skipped.

use crate::flow::{Moment, Site};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_profile::FileId;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The process ID under which the kernel's mappings are kept. Every process shares them.
pub const KERNEL: u32 = u32::MAX;

/// The two records between which a fragment of trace was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub from: Moment,
    pub to: Moment,
}

/// What an address held during a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Content {
    #[default]
    Nothing,
    /// A file, and what to add to an address to get its offset.
    File(FileId, u64),
    /// One of these two files, and there is no telling which.
    Either(FileId, FileId),
}

/// A range of addresses that all have the same content. The default region holds no address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    start: RuntimeAddress,
    size: u64,
    pub content: Content,
    /// Whether the content depends on the time, so that the region must be looked up again after
    /// the next timestamp.
    pub by_time: bool,
}

impl Region {
    #[inline]
    pub fn holds(&self, address: RuntimeAddress) -> bool {
        address.0.wrapping_sub(self.start.0) < self.size
    }

    #[inline]
    pub fn site(&self, address: RuntimeAddress) -> Option<Site> {
        let Content::File(file, shift) = self.content else {
            return None;
        };
        let offset = FileOffset(address.0.wrapping_add(shift));
        Some(Site { file, offset })
    }
}

/// A change to an address space: from the moment `born` on, `addresses` hold `content` in place of
/// whatever they held.
#[derive(Clone)]
struct Change {
    born: Moment,
    addresses: Range<RuntimeAddress>,
    content: Content,
}

/// The changes to each process's address space, by process ID and in the order of time.
#[derive(Default)]
pub struct Spaces {
    changes: FxHashMap<u32, Vec<Change>>,
}

impl Spaces {
    /// Notes a new mapping, whose first address has the code at `first`.
    pub fn map(&mut self, born: Moment, pid: u32, addresses: Range<RuntimeAddress>, first: Site) {
        let content = Content::File(first.file, first.offset.0.wrapping_sub(addresses.start.0));
        self.changes.entry(pid).or_default().push(Change {
            born,
            addresses,
            content,
        });
    }

    /// Notes that a process has lost all its mappings.
    pub fn exec(&mut self, born: Moment, pid: u32) {
        self.changes.entry(pid).or_default().push(Change {
            born,
            addresses: RuntimeAddress(0)..RuntimeAddress(u64::MAX),
            content: Content::Nothing,
        });
    }

    /// Gives `child` a copy of the mappings that `parent` has made since its last exec.
    pub fn fork(&mut self, born: Moment, parent: u32, child: u32) {
        let changes = self.changes.get(&parent).map_or(&[][..], Vec::as_slice);
        let current = changes.rsplit(|change| change.content == Content::Nothing);
        let inherited = current.take(1).flatten().cloned();
        let inherited: Vec<_> = inherited.map(|change| Change { born, ..change }).collect();
        self.exec(born, child);
        self.changes.entry(child).or_default().extend(inherited);
    }

    /// The files that were ever mapped below `limit`.
    pub fn files_below(&self, limit: RuntimeAddress) -> impl Iterator<Item = FileId> + '_ {
        let changes = self.changes.values().flatten();
        changes.filter_map(move |change| match change.content {
            Content::File(file, _) if change.addresses.end <= limit => Some(file),
            _ => None,
        })
    }

    /// Finds what the process `pid` had at `address` during `window`, and how far around `address`
    /// the same holds. `time` is the trace's latest timestamp on perf's clock, if there is one.
    pub fn region(
        &self,
        pid: u32,
        address: RuntimeAddress,
        window: Window,
        time: Option<u64>,
    ) -> Region {
        let in_kernel = address.0 >> 63 != 0;
        let changes = self.changes.get(if in_kernel { &KERNEL } else { &pid });
        let (mut start, mut end) = (address.0 & 1 << 63, u64::MAX >> u32::from(!in_kernel));
        // The changes that were in force at `address` for some part of the window.
        let mut held: Vec<&Change> = Vec::new();
        for change in changes.into_iter().flatten() {
            if change.born > window.to {
                break;
            }
            for edge in [change.addresses.start, change.addresses.end] {
                if edge <= address {
                    start = start.max(edge.0);
                } else {
                    end = end.min(edge.0);
                }
            }
            if change.addresses.contains(&address) {
                // A change that comes before the window hides all older changes. So does a change
                // at the same moment as they, as in a fork.
                held.retain(|old| change.born > window.from.max(old.born));
                held.push(change);
            }
        }
        let mut files = held.iter().filter_map(|change| match change.content {
            Content::File(file, _) => Some((file, change)),
            _ => None,
        });
        let first = files.next();
        let second = first.and_then(|(_, first)| files.find(|(_, c)| c.content != first.content));
        let content = match (first, second, time) {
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
            start: RuntimeAddress(start),
            size: end - start,
            content,
            by_time: second.is_some(),
        }
    }
}
