// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where functions begin and end according to `.eh_frame`, which stripping leaves in place.

use crate::elf::Format;
use crate::{Blob, Elf, ElfAddress};
use anyhow::Result;
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, UnwindSection};
use std::ops::Range;

type Reader<'a> = EndianSlice<'a, gimli::RunTimeEndian>;

/// A file's unwind tables. Either may be empty.
#[derive(Clone, Debug, Default)]
pub struct UnwindTables {
    /// `.eh_frame`. In a file without section headers, whatever follows it is included.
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

    /// Prepares for look-ups. Only a file without a search table is parsed whole.
    pub(crate) fn index(&self) -> Frames<'_> {
        let mut section = EhFrame::new(&self.eh_frame.bytes, self.format.dwarf_endian());
        section.set_address_size(self.format.word_size() as u8);
        let mut frames = Frames {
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
                    let fde = fde.parse(EhFrame::cie_from_offset).ok();
                    let range = fde.map(|fde| fde.initial_address()..fde.end_address());
                    frames
                        .parsed
                        .extend(range.filter(|range| !range.is_empty()));
                }
            }
            frames.parsed.sort_unstable_by_key(|range| range.start);
        }
        frames
    }

    /// The header's pairs of function and entry, if they have the encoding that linkers use.
    fn search_table(&self) -> &[[u8; 8]] {
        match self.eh_frame_hdr.bytes.split_first_chunk::<12>() {
            Some(([1, 0x1b, 0x03, 0x3b, count @ ..], rows)) => {
                let count = self.signed(&count[4..]) as usize;
                let rows = crate::elf::entries::<[u8; 8]>(rows);
                match rows.get(..count).unwrap_or(rows) {
                    // lld sorts without the sign, which shows if code lies on both sides.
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

/// Finds frame description entries.
pub(crate) struct Frames<'a> {
    tables: &'a UnwindTables,
    section: EhFrame<Reader<'a>>,
    bases: BaseAddresses,
    searchable: &'a [[u8; 8]],
    parsed: Vec<Range<u64>>,
}

impl Frames<'_> {
    /// The last function that starts at or before `address`, and the start of the one after it.
    pub fn around(&self, address: u64) -> (Option<Range<u64>>, Option<u64>) {
        if self.searchable.is_empty() {
            let after = self.parsed.partition_point(|range| range.start <= address);
            let next = self.parsed.get(after).map(|range| range.start);
            return (self.parsed[..after].last().cloned(), next);
        }
        let rows = self.searchable;
        let after = rows.partition_point(|row| self.field(row) <= address);
        let before = rows[..after].last().and_then(|row| {
            let entry = self.field(&row[4..]);
            let offset = entry.checked_sub(self.tables.eh_frame.address.0)?;
            let offset = gimli::EhFrameOffset(usize::try_from(offset).ok()?);
            let fde = self
                .section
                .fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset);
            fde.ok().map(|fde| fde.initial_address()..fde.end_address())
        });
        (before, rows.get(after).map(|row| self.field(row)))
    }

    fn field(&self, bytes: &[u8]) -> u64 {
        let base = self.tables.eh_frame_hdr.address.0;
        base.wrapping_add_signed(self.tables.signed(bytes))
    }
}
