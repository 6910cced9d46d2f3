// SPDX-License-Identifier: MIT OR Apache-2.0

//! A snapshot of what it takes to name one file's code, and the rules for naming it.

use crate::frames::Frames;
use crate::plt::{Plt, Target};
use crate::table::{Match, Table};
use crate::{Elf, ElfAddress, FileOffset, Segments, UnwindTables, stamp};
use anyhow::{Result, ensure};
use object::elf;
use oxprof_profile::{BString, FileStamp};
use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;

/// A function of an [`Image`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Not demangled. Empty in stripped code.
    pub name: BString,
    /// Its first byte.
    pub start: FileOffset,
    /// In bytes.
    pub size: u64,
}

/// The symbols, stubs and unwind tables of an ELF file. It holds neither a descriptor nor a
/// mapping, so the file may change or go away.
#[derive(Clone, Debug)]
pub struct Image {
    machine: u16,
    wide: bool,
    build_id: Vec<u8>,
    stamp: Option<FileStamp>,
    segments: Segments,
    /// The sections of code.
    code: Vec<Range<u64>>,
    symbols: Table,
    /// `symbols` has only what the file exports.
    stripped: bool,
    plt: Plt,
    unwind: UnwindTables,
}

impl Image {
    /// Takes a snapshot of `file`. It fails if the file is written meanwhile.
    pub fn read(file: &File) -> Result<Self> {
        let before = stamp(&file.metadata()?);
        let mut image = Self::of(&Elf::new(file.try_clone()?)?)?;
        let unchanged = stamp(&file.metadata()?) == before;
        ensure!(unchanged, "the file changed while it was read");
        image.stamp = Some(before);
        Ok(image)
    }

    /// The image of an ELF file in memory, such as [`own_vdso`](crate::own_vdso).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::of(&Elf::from_bytes(bytes.to_vec())?)
    }

    /// The image of an open ELF file.
    pub fn of(elf: &Elf) -> Result<Self> {
        let dynamic = Table::read(elf, elf::SHT_DYNSYM)?.unwrap_or_default();
        let full = Table::read(elf, elf::SHT_SYMTAB)?;
        let code = elf.sections().iter().filter(|section| section.is_code());
        Ok(Self {
            machine: elf.machine(),
            wide: elf.format.wide,
            build_id: elf.build_id().to_vec(),
            stamp: None,
            segments: elf.segments().clone(),
            code: code.map(|code| code.address.0..code.end().0).collect(),
            plt: Plt::read(elf, &dynamic)?,
            unwind: UnwindTables::read(elf)?,
            stripped: full.is_none(),
            symbols: full.unwrap_or(dynamic),
        })
    }

    /// The image of a debug file alone, whose offsets `segments` gives.
    pub(crate) fn of_debug_file(debug: &Elf, segments: Segments) -> Result<Self> {
        Ok(Self {
            machine: debug.machine(),
            wide: debug.format.wide,
            build_id: debug.build_id().to_vec(),
            stamp: None,
            segments,
            // Without unwind tables, nothing bounds a symbol that has no size.
            code: Vec::new(),
            symbols: Table::read(debug, elf::SHT_SYMTAB)?.unwrap_or_default(),
            stripped: false,
            plt: Plt::default(),
            unwind: UnwindTables::default(),
        })
    }

    /// Takes the symbols of `debug`, which the caller knows to be this file's debug file.
    pub fn add_debug_file(&mut self, debug: &Elf) -> Result<()> {
        if let Some(symbols) = Table::read(debug, elf::SHT_SYMTAB)? {
            (self.symbols, self.stripped) = (symbols, false);
        }
        Ok(())
    }

    /// Adds the symbols that `binary`, which this shows, has packed away. That is slow.
    pub(crate) fn add_embedded(&mut self, binary: &Elf) {
        let embedded = self.stripped.then(|| crate::embedded::unpack(binary));
        let table = embedded
            .flatten()
            .and_then(|it| Table::read(&it, elf::SHT_SYMTAB).ok()?);
        if let Some(table) = table {
            self.symbols.extend(table);
        }
    }

    /// Its `e_machine`.
    pub fn machine(&self) -> u16 {
        self.machine
    }

    /// Whether its class is 64-bit.
    pub fn is_64_bit(&self) -> bool {
        self.wide
    }

    /// Its build ID; empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// Its size and time, if it came from [`Self::read`].
    pub fn stamp(&self) -> Option<FileStamp> {
        self.stamp
    }

    /// Converts between its offsets and addresses.
    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    /// Its `.eh_frame` and `.eh_frame_hdr`.
    pub fn unwind_tables(&self) -> &UnwindTables {
        &self.unwind
    }

    /// The addresses of its PLT stubs, sorted.
    pub fn stubs(&self) -> impl Iterator<Item = Range<u64>> {
        self.plt.stubs()
    }

    /// Whether it names only what it exports.
    pub fn is_stripped(&self) -> bool {
        self.stripped
    }

    /// The functions that hold `offsets`, and for each offset the index of its function.
    ///
    /// The first call passes over the symbol table, and the second sorts it.
    pub fn lookup(&self, offsets: &[FileOffset]) -> (Vec<Symbol>, Vec<Option<usize>>) {
        let wanted = offsets.iter().enumerate();
        let wanted =
            wanted.filter_map(|(at, &offset)| Some((self.segments.address(offset)?.0, at)));
        let mut wanted: Vec<_> = wanted.collect();
        wanted.sort_unstable_by_key(|wanted| wanted.0);
        let addresses: Vec<_> = wanted.iter().map(|wanted| wanted.0).collect();

        let frames = LazyCell::new(|| self.unwind.index());
        let (mut symbols, mut indices) = (Vec::new(), vec![None; offsets.len()]);
        let mut last = 0..0;
        for ((address, at), found) in wanted.into_iter().zip(self.symbols.matches(&addresses)) {
            let known = match found.within {
                Some(entry) => entry.range() == last,
                None => last.contains(&address),
            };
            if !known {
                let Some((range, name)) = self.function(address, found, || &*frames) else {
                    continue;
                };
                let Some(start) = self.segments.offset(ElfAddress(range.start)) else {
                    continue;
                };
                let size = range.end - range.start;
                symbols.push(Symbol { name, start, size });
                last = range;
            }
            indices[at] = symbols.len().checked_sub(1);
        }
        (symbols, indices)
    }

    /// The function that holds `offset`. See [`Self::lookup`] for the cost.
    pub fn symbol(&self, offset: FileOffset) -> Option<Symbol> {
        self.lookup(&[offset]).0.pop()
    }

    fn function<'a>(
        &self,
        address: u64,
        found: Match,
        frames: impl FnOnce() -> &'a Frames<'a>,
    ) -> Option<(Range<u64>, BString)> {
        // mold gives its stubs symbols, which spell them in a way of its own.
        let stub = self.plt.find(address);
        if let Some((range, Some(target))) = stub {
            return Some((range, self.stub_name(target).unwrap_or_default()));
        }
        if let Some(entry) = found.within {
            return Some((entry.range(), self.symbols.name(entry).into()));
        }
        if let Some((range, _)) = stub {
            return Some((range, BString::default()));
        }
        let (frame, next_frame) = frames().around(address);
        // A symbol without a size reaches only as far as nothing shows another function to start.
        let label = found.before.filter(|entry| entry.start >= found.covered);
        if let Some(frame) = frame.clone().filter(|frame| frame.contains(&address)) {
            let end = frame.end.min(found.next);
            if let Some(label) = label.filter(|label| label.start >= frame.start) {
                return Some((label.start..end, self.symbols.name(label).into()));
            }
            return Some((frame.start.max(found.covered)..end, BString::default()));
        }
        // Among exports alone, nothing would show it.
        let label = label.filter(|_| !self.stripped)?;
        let section = self.code.iter().find(|code| code.contains(&address))?;
        let floor = frame.map_or(0, |frame| frame.end).max(section.start);
        let end = next_frame
            .unwrap_or(u64::MAX)
            .min(found.next)
            .min(section.end);
        (label.start >= floor && address < end)
            .then(|| (label.start..end, self.symbols.name(label).into()))
    }

    fn stub_name(&self, target: &Target) -> Option<BString> {
        let name = match *target {
            Target::Name(ref name) => name,
            Target::Resolver(address) => {
                let mut best = None;
                self.symbols.each(|entry| {
                    if entry.start == address && entry.is_resolver() {
                        self.symbols.offer(&mut best, entry);
                    }
                });
                self.symbols.name(best?)
            }
        };
        Some([name, b"@plt"].concat().into())
    }
}
