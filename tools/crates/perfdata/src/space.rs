// SPDX-License-Identifier: MIT OR Apache-2.0

//! What one process, or the kernel, has at each address.

use crate::ObjectId;
use std::collections::BTreeMap;

/// A range of addresses and what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// The file offset of `start`. Outside ELF files and the vDSO, it is `start`.
    pub offset: u64,
    /// What is mapped.
    pub object: ObjectId,
    /// When it was mapped; 0 if unknown.
    pub since: u64,
}

impl Mapping {
    /// The offset, as profiles mean it, of `address`.
    #[inline]
    pub fn offset_of(&self, address: u64) -> u64 {
        self.offset.wrapping_add(address.wrapping_sub(self.start))
    }

    #[inline]
    pub(crate) fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }
}

/// Mappings by their start. They never overlap.
#[derive(Clone, Default)]
pub(crate) struct Space(BTreeMap<u64, Mapping>);

impl Space {
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        let (_, mapping) = self.0.range(..=address).next_back()?;
        mapping.contains(address).then_some(mapping)
    }

    /// In the order of their addresses.
    pub fn mappings(&self) -> impl DoubleEndedIterator<Item = &Mapping> {
        self.0.values()
    }

    /// Adds `new` in place of whatever it overlaps.
    pub fn insert(&mut self, new: Mapping) {
        let overlaps = |old: &Mapping| old.end > new.start;
        let last = |space: &Self| space.0.range(..new.end).next_back().map(|(_, &old)| old);
        while let Some(old) = last(self).filter(overlaps) {
            self.0.remove(&old.start);
            if old.start < new.start {
                let end = new.start;
                self.0.insert(old.start, Mapping { end, ..old });
            }
            if old.end > new.end {
                let (start, offset) = (new.end, old.offset_of(new.end));
                let rest = Mapping {
                    start,
                    offset,
                    ..old
                };
                self.0.insert(start, rest);
            }
        }
        self.0.insert(new.start, new);
    }
}
