// SPDX-License-Identifier: MIT OR Apache-2.0

//! The two ways to point into an ELF file, and the segment table that links them.

/// A position in a file. Mappings and profiles use these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// An address as the linker gave it. Symbols, DWARF and disassemblers use these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// The part of a `PT_LOAD` segment that comes from the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it is in the file.
    pub offset: FileOffset,
    /// Where it is linked.
    pub address: ElfAddress,
    /// In bytes.
    pub size: u64,
    /// Whether it holds code.
    pub executable: bool,
}

/// A file's loaded segments.
///
/// Address minus offset is not one number for a file: lld and mold change it from one segment to
/// the next, and a file may have several segments of code.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segments(Vec<Segment>);

impl Segments {
    /// Where segments overlap, code wins.
    pub fn new(mut segments: Vec<Segment>) -> Self {
        segments.sort_by_key(|segment| !segment.executable);
        Self(segments)
    }

    /// The segments, those of code first.
    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.0.iter()
    }

    /// The address of the byte at `offset`, if it is loaded.
    pub fn address(&self, offset: FileOffset) -> Option<ElfAddress> {
        self.iter().find_map(|segment| {
            rebase(offset.0, segment.offset.0, segment.size, segment.address.0).map(ElfAddress)
        })
    }

    /// The offset of the byte at `address`, if the file holds it.
    pub fn offset(&self, address: ElfAddress) -> Option<FileOffset> {
        self.iter().find_map(|segment| {
            rebase(address.0, segment.address.0, segment.size, segment.offset.0).map(FileOffset)
        })
    }
}

fn rebase(value: u64, from: u64, size: u64, to: u64) -> Option<u64> {
    let distance = value
        .checked_sub(from)
        .filter(|&distance| distance < size)?;
    to.checked_add(distance)
}
