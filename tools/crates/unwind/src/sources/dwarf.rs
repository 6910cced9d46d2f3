// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rules in a file's `.eh_frame` and `.debug_frame`, which differ only in their headers.

use super::{File, Source};
use crate::cfi::{Reader, Section};
use crate::rows::Rows;
use crate::rule::{MAX_ROWS, Rule, form};
use gimli::{DebugFrame, EhFrame, UnwindSection};
use std::sync::OnceLock;

/// For each function, the file offset of its code and the offset of its frame description entry
/// (FDE) in its section. The list is sorted by the first.
#[derive(Debug)]
struct Functions(Vec<(u64, usize)>);

impl Functions {
    /// Indexes the functions that `listed` gives by their addresses.
    fn new(file: File<'_>, listed: Vec<(u64, usize)>) -> Self {
        // The FDEs of the functions that a linker has dropped are left with the address 0.
        let placed = listed
            .into_iter()
            .filter(|it| it.0 != 0)
            .filter_map(|(start, entry)| {
                let offsets = file.offsets(start..start.saturating_add(1));
                (!offsets.is_empty()).then_some((offsets.start, entry))
            });
        let mut functions: Vec<_> = placed.collect();
        functions.sort_by_key(|function| function.0);
        Self(functions)
    }

    fn scan<'a>(file: File<'_>, section: &Section<'a, impl UnwindSection<Reader<'a>>>) -> Self {
        let entries = section.entries();
        Self::new(
            file,
            entries
                .map(|it| (it.initial_address(), it.offset()))
                .collect(),
        )
    }

    fn at<'a>(
        &self,
        mut section: Section<'a, impl UnwindSection<Reader<'a>>>,
        offset: u64,
    ) -> Option<Rule> {
        let after = self.0.partition_point(|it| it.0 <= offset);
        let &(start, entry) = self.0[..after].last()?;
        let entry = section.entry(entry)?;
        Some(section.rule(&entry, offset - start)).filter(|rule| rule.form != form::NONE)
    }

    fn rows<'a>(&self, mut section: Section<'a, impl UnwindSection<Reader<'a>>>) -> Rows {
        let mut rows = Rows::default();
        for (index, &(start, entry)) in self.0.iter().enumerate() {
            let next = self.0.get(index + 1).map_or(u64::MAX, |it| it.0);
            if let Some(entry) = section.entry(entry).filter(|_| rows.0.len() <= MAX_ROWS) {
                section.rules(&entry, next - start, |range, rule| {
                    rows.push(start + range.start..start + range.end, rule);
                });
            }
        }
        rows
    }
}

/// The rules in `.eh_frame`.
#[derive(Debug)]
pub struct EhFrames(Functions);

impl EhFrames {
    pub fn new(file: File<'_>) -> Self {
        let listed = Self::listed(file).map(|listed| Functions::new(file, listed));
        Self(listed.unwrap_or_else(|| Functions::scan(file, &Self::section(file))))
    }

    fn section(file: File<'_>) -> Section<'_, EhFrame<Reader<'_>>> {
        let eh_frame = &file.image.unwind_tables().eh_frame;
        Section::eh_frame(file.machine, &eh_frame.bytes, eh_frame.address.0)
    }

    /// Reads the address and the FDE offset of each function from `.eh_frame_hdr`, which is faster
    /// than scanning `.eh_frame`. Returns `None` unless that section has the encoding that linkers
    /// use: version 1, a 32-bit count, and 32-bit pointers that count from the section's start.
    fn listed(file: File<'_>) -> Option<Vec<(u64, usize)>> {
        let tables = file.image.unwind_tables();
        let (&[1, 0x1b, 0x03, 0x3b, _, _, _, _, ref count @ ..], pairs) =
            tables.eh_frame_hdr.bytes.split_first_chunk::<12>()?
        else {
            return None;
        };
        let field = |bytes: &[u8]| {
            let distance = i32::from_le_bytes(*bytes.first_chunk()?);
            Some((tables.eh_frame_hdr.address.0).wrapping_add_signed(distance.into()))
        };
        let pairs = pairs
            .chunks_exact(8)
            .take(u32::from_le_bytes(*count) as usize);
        let functions = pairs.map(|pair| {
            let entry = field(&pair[4..])?.checked_sub(tables.eh_frame.address.0)?;
            Some((field(pair)?, entry as usize))
        });
        functions.collect()
    }
}

impl Source for EhFrames {
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule> {
        self.0.at(Self::section(file), offset)
    }

    fn rows(&self, file: File<'_>) -> Rows {
        self.0.rows(Self::section(file))
    }
}

/// The rules in `.debug_frame`. That section has no index, so it is scanned when first needed.
#[derive(Debug, Default)]
pub struct DebugFrames(OnceLock<Functions>);

impl DebugFrames {
    fn section(file: File<'_>) -> Section<'_, DebugFrame<Reader<'_>>> {
        Section::debug_frame(file.machine, &file.image.unwind_extras().debug_frame)
    }

    fn functions(&self, file: File<'_>) -> &Functions {
        (self.0).get_or_init(|| Functions::scan(file, &Self::section(file)))
    }
}

impl Source for DebugFrames {
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule> {
        self.functions(file).at(Self::section(file), offset)
    }

    fn rows(&self, file: File<'_>) -> Rows {
        self.functions(file).rows(Self::section(file))
    }
}
