// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds where functions begin and end from `.eh_frame`, which stripping leaves in place.

use crate::dwarf::Reader;
use crate::elf::Format;
use crate::{Blob, Elf, ElfAddress};
use anyhow::Result;
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, UnwindSection};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A copy of a file's unwind tables. Either table may be empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UnwindTables {
    /// `.eh_frame`. In a file without section headers its end is unknown, so the rest of its
    /// segment is included.
    pub eh_frame: Blob,
    /// `.eh_frame_hdr`.
    pub eh_frame_hdr: Blob,
    format: Format,
}

impl UnwindTables {
    pub(crate) fn read(elf: &Elf) -> Result<Self> {
        let mut tables = Self {
            format: elf.format,
            ..Self::default()
        };
        if let Some(segment) = elf.segment(object::elf::PT_GNU_EH_FRAME) {
            tables.eh_frame_hdr = elf.read_loaded(segment.address, segment.size)?;
        }
        if let Some(section) = elf.section(".eh_frame") {
            tables.eh_frame = elf.blob(section)?;
        } else if let Some(Ok(address)) = tables.header().map(|hdr| hdr.eh_frame_ptr().direct()) {
            tables.eh_frame = elf.read_loaded(ElfAddress(address), u64::MAX)?;
        }
        Ok(tables)
    }

    fn bases(&self) -> BaseAddresses {
        let bases = BaseAddresses::default().set_eh_frame(self.eh_frame.address.0);
        bases.set_eh_frame_hdr(self.eh_frame_hdr.address.0)
    }

    fn header(&self) -> Option<gimli::ParsedEhFrameHdr<Reader<'_>>> {
        let header = EhFrameHdr::new(&self.eh_frame_hdr.bytes, self.format.dwarf_endian());
        let word_size = self.format.word_size() as u8;
        header.parse(&self.bases(), word_size).ok()
    }

    /// Prepares for look-ups. All of `.eh_frame` is parsed only if the header has no usable search
    /// table.
    pub(crate) fn index(&self) -> FunctionBounds<'_> {
        let mut section = EhFrame::new(&self.eh_frame.bytes, self.format.dwarf_endian());
        section.set_address_size(self.format.word_size() as u8);
        let mut frames = FunctionBounds {
            tables: self,
            section,
            bases: self.bases(),
            searchable: self.search_table(),
            parsed: Vec::new(),
        };
        if frames.searchable.is_empty() {
            let mut entries = section.entries(&frames.bases);
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(fde) = entry {
                    let range = fde.parse(EhFrame::cie_from_offset).ok().map(bounds);
                    frames.parsed.extend(range.filter(|it| !it.is_empty()));
                }
            }
            frames.parsed.sort_unstable_by_key(|range| range.start);
        }
        frames
    }

    /// The search table of `.eh_frame_hdr`, or nothing unless it has the encoding that linkers use.
    ///
    /// Each row is two signed 32-bit distances from the header: to a function, and to the
    /// function's frame description entry.
    fn search_table(&self) -> &[[u8; 8]] {
        match self.eh_frame_hdr.bytes.split_first_chunk::<12>() {
            Some(([1, 0x1b, 0x03, 0x3b, count @ ..], rows)) => {
                let count = self.signed(&count[4..]) as usize;
                let rows = crate::elf::entries::<[u8; 8]>(rows);
                match rows.get(..count).unwrap_or(rows) {
                    // lld sorts the distances as unsigned numbers. If code lies on both sides of
                    // the header, the table is then out of order and cannot be searched.
                    [first, .., last] if self.signed(first) > self.signed(last) => &[],
                    rows => rows,
                }
            }
            _ => &[],
        }
    }

    fn signed(&self, bytes: &[u8]) -> i64 {
        use object::Endian;
        let bytes = bytes.first_chunk().copied().unwrap_or_default();
        self.format.endian.read_i32_bytes(bytes).into()
    }
}

/// The addresses that a frame description entry covers.
fn bounds(fde: gimli::FrameDescriptionEntry<Reader<'_>>) -> Range<ElfAddress> {
    ElfAddress(fde.initial_address())..ElfAddress(fde.end_address())
}

/// Finds the bounds of functions, each of which has one frame description entry.
pub(crate) struct FunctionBounds<'a> {
    tables: &'a UnwindTables,
    section: EhFrame<Reader<'a>>,
    bases: BaseAddresses,
    /// The header's search table, if it is usable.
    searchable: &'a [[u8; 8]],
    /// Otherwise, the bounds of all functions, sorted.
    parsed: Vec<Range<ElfAddress>>,
}

impl FunctionBounds<'_> {
    /// The last function that starts at or before `address`, and the start of the one after it.
    pub fn around(&self, address: ElfAddress) -> (Option<Range<ElfAddress>>, Option<ElfAddress>) {
        if self.searchable.is_empty() {
            let after = self.parsed.partition_point(|range| range.start <= address);
            let next = self.parsed.get(after).map(|range| range.start);
            return (self.parsed[..after].last().cloned(), next);
        }
        let rows = self.searchable;
        let after = rows.partition_point(|row| self.field(row) <= address);
        let before = rows[..after].last().and_then(|row| {
            let entry = self.field(&row[4..]).0;
            let offset = entry.checked_sub(self.tables.eh_frame.address.0)?;
            let offset = gimli::EhFrameOffset(usize::try_from(offset).ok()?);
            let (section, bases) = (&self.section, &self.bases);
            let fde = section.fde_from_offset(bases, offset, EhFrame::cie_from_offset);
            fde.ok().map(bounds)
        });
        (before, rows.get(after).map(|row| self.field(row)))
    }

    /// The bounds of all functions, sorted.
    pub fn all(self) -> Vec<Range<ElfAddress>> {
        if self.searchable.is_empty() {
            return self.parsed;
        }
        let frames = &self.tables.eh_frame;
        let of_row = |row: &[u8; 8]| {
            // Nearly every entry has a 32-bit start that counts from its own place, and then a
            // 32-bit length. Reading those is far quicker than parsing the entry.
            let (start, place) = (self.field(row), self.field(&row[4..]).0.wrapping_add(8));
            let fields = frames
                .bytes
                .get(place.wrapping_sub(frames.address.0) as usize..)?;
            if place.wrapping_add_signed(self.tables.signed(fields)) != start.0 {
                return self.around(start).0;
            }
            let len = u64::try_from(self.tables.signed(fields.get(4..)?)).ok()?;
            Some(start..ElfAddress(start.0.checked_add(len)?))
        };
        self.searchable.iter().filter_map(of_row).collect()
    }

    /// The address that the field of the search table at the start of `bytes` points to.
    fn field(&self, bytes: &[u8]) -> ElfAddress {
        let base = self.tables.eh_frame_hdr.address.0;
        ElfAddress(base.wrapping_add_signed(self.tables.signed(bytes)))
    }
}
