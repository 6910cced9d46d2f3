// SPDX-License-Identifier: MIT OR Apache-2.0

//! The two ways to point into an ELF file, and the segment table that links them.

use oxprof_abi::FileOffset;
use serde::{Deserialize, Serialize};

/// An address as the linker assigned it, before the loader moves the file.
///
/// Symbols, DWARF and disassemblers use these, while mappings and profiles use a [`FileOffset`].
/// [`Segments`] converts between the two.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ElfAddress(pub u64);

impl ElfAddress {
    pub(crate) const MAX: Self = Self(u64::MAX);
}

/// Serialises a [`FileOffset`], whose own crate the driver compiles too.
#[derive(Serialize, Deserialize)]
#[serde(remote = "FileOffset")]
struct FileOffsetForm(u64);

/// The part of a `PT_LOAD` segment that comes from the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Where the segment begins in the file.
    #[serde(with = "FileOffsetForm")]
    pub offset: FileOffset,
    /// The address of the segment's first byte.
    pub address: ElfAddress,
    /// The size in the file, in bytes.
    pub size: u64,
    /// Whether the segment holds code.
    pub executable: bool,
}

/// A file's loaded segments, which convert between its offsets and its addresses.
///
/// The difference between address and offset is not the same throughout a file. lld and mold change
/// it from one segment to the next, and a file may have several segments of code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segments(Vec<Segment>);

impl Segments {
    /// Collects `segments`. Where two overlap, conversions use the one that holds code.
    pub fn new(mut segments: Vec<Segment>) -> Self {
        segments.sort_by_key(|segment| !segment.executable);
        Self(segments)
    }

    /// The segments, those of code first.
    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.0.iter()
    }

    /// The address of the byte at `offset`, if that byte is loaded.
    pub fn address(&self, offset: FileOffset) -> Option<ElfAddress> {
        self.iter().find_map(|segment| {
            rebase(offset.0, segment.offset.0, segment.size, segment.address.0).map(ElfAddress)
        })
    }

    /// Whether the byte at `offset` is in a segment of code.
    pub fn is_code(&self, offset: FileOffset) -> bool {
        let mut code = self.iter().filter(|segment| segment.executable);
        code.any(|segment| rebase(offset.0, segment.offset.0, segment.size, 0).is_some())
    }

    /// The offset of the byte at `address`, if the file holds that byte.
    pub fn offset(&self, address: ElfAddress) -> Option<FileOffset> {
        self.iter().find_map(|segment| {
            rebase(address.0, segment.address.0, segment.size, segment.offset.0).map(FileOffset)
        })
    }
}

/// If `value` is among the `size` bytes that begin at `from`, the same position counted from `to`.
fn rebase(value: u64, from: u64, size: u64, to: u64) -> Option<u64> {
    let distance = value
        .checked_sub(from)
        .filter(|&distance| distance < size)?;
    to.checked_add(distance)
}
