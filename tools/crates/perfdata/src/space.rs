// SPDX-License-Identifier: MIT OR Apache-2.0

//! The address space of a process or of the kernel, at one moment.

use crate::ObjectId;
use immutable_chunkmap::map::Map;
use oxprof_abi::{FileOffset, RuntimeAddress};

/// A range of addresses, and the part of a file or other object that is mapped there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The first address.
    pub start: RuntimeAddress,
    /// The address after the last.
    pub end: RuntimeAddress,
    /// The file offset of `start`. Code that is neither in an ELF file nor in the vDSO is
    /// identified by its address, so its offset equals `start`.
    pub offset: FileOffset,
    /// What is mapped.
    pub object: ObjectId,
    /// The time at which the mapping was made, or 0 if that is not known.
    pub since: u64,
    /// Whether the memory is executable.
    pub(crate) is_code: bool,
    /// How many known ancestors the process had that made the mapping.
    pub(crate) generation: u32,
}

impl Mapping {
    /// The offset by which a profile identifies the code at `address`.
    #[inline]
    pub fn offset_of(&self, address: RuntimeAddress) -> FileOffset {
        FileOffset(
            self.offset
                .0
                .wrapping_add(address.0.wrapping_sub(self.start.0)),
        )
    }

    /// Whether `address` is in the mapping.
    #[inline]
    pub fn contains(&self, address: RuntimeAddress) -> bool {
        (self.start..self.end).contains(&address)
    }
}

/// The mappings of an address space, by their first address. No two of them overlap.
///
/// A clone shares all that neither side changes later, so a fork costs the same however many
/// mappings the parent has.
#[derive(Clone, Default)]
pub(crate) struct Space(Map<RuntimeAddress, Mapping, 16>);

impl Space {
    #[inline]
    pub fn find(&self, address: RuntimeAddress) -> Option<&Mapping> {
        let (_, mapping) = self.0.range(..=address).next_back()?;
        mapping.contains(address).then_some(mapping)
    }

    /// The mappings, in the order of their addresses.
    pub fn mappings(&self) -> impl DoubleEndedIterator<Item = &Mapping> {
        self.0.into_iter().map(|(_, mapping)| mapping)
    }

    /// Adds `new`. As with `mmap`, an older mapping loses the part that `new` overlaps and keeps
    /// the rest.
    pub fn insert(&mut self, new: Mapping) {
        let overlaps = |old: &Mapping| old.end > new.start;
        let last = |space: &Self| space.0.range(..new.end).next_back().map(|(_, &old)| old);
        while let Some(mut old) = last(self).filter(overlaps) {
            self.0.remove_cow(&old.start);
            if old.start < new.start {
                let end = new.start;
                self.0.insert_cow(old.start, Mapping { end, ..old });
            }
            if old.end > new.end {
                (old.start, old.offset) = (new.end, old.offset_of(new.end));
                self.0.insert_cow(old.start, old);
            }
        }
        self.0.insert_cow(new.start, new);
    }
}
