// SPDX-License-Identifier: MIT OR Apache-2.0

//! A snapshot of what it takes to name one file's code, and the rules for naming it.

use crate::elf::Format;
use crate::frames::FunctionBounds;
use crate::plt::{Plt, Target};
use crate::table::{Entry, Match, SymbolTable};
use crate::{Elf, ElfAddress, FileOffset, Segments, UnwindTables, identity, members, stamp};
use crate::{GoTable, UnwindExtras};
use anyhow::{Context, Result, ensure};
use object::elf;
use oxprof_profile::{BString, FileStamp};
use serde::{Deserialize, Serialize};
use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// A function of an [`Image`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// The linker's name, not demangled. It is empty if only the function's bounds are known, as in
    /// a stripped file. Functions that were folded into one have all their names here; see
    /// [`folded_names`](crate::folded_names).
    pub name: BString,
    /// Where the function begins.
    pub start: FileOffset,
    /// The size in bytes.
    pub size: u64,
}

/// Where a function of an [`Image`] begins, under one of its names.
#[derive(Clone, Debug)]
pub struct EntryPoint {
    /// The linker's name, without its version.
    pub name: BString,
    /// Where its first instruction is.
    pub offset: FileOffset,
    /// The function only chooses the code that is called under this name.
    pub is_resolver: bool,
    /// This is not the default version of the name.
    pub is_obsolete: bool,
}

/// A snapshot of the symbols, PLT stubs and unwind tables of an ELF file.
///
/// An image holds neither a descriptor nor a mapping, so the file may change or go away after the
/// image is taken. [`Image::lookup`] turns file offsets into functions. Where symbols are missing,
/// the unwind tables still give each function's bounds, so that its samples stay together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Image {
    format: Format,
    build_id: Vec<u8>,
    stamp: Option<FileStamp>,
    code_sum: Option<u32>,
    members: Vec<(u64, Image)>,
    segments: Segments,
    /// The sections of code.
    code: Vec<Range<ElfAddress>>,
    symbols: SymbolTable,
    /// `symbols` has only what the file exports.
    stripped: bool,
    plt: Plt,
    unwind: UnwindTables,
    go: Option<GoTable>,
    /// Empty in an image from [`Self::of`], which serves only for names.
    extras: UnwindExtras,
}

impl Image {
    /// [`Self::lookup`] finds no further function once the names that it has found are this long.
    pub const MAX_NAME_BYTES: usize = 64 << 20;

    /// Takes a snapshot of the ELF file `file`. This fails if the file is written meanwhile.
    pub fn read(file: &File) -> Result<Self> {
        Self::read_any(file)?.context("not an ELF file")
    }

    /// Like [`Self::read`], but `file` may be of any kind. The result is `None` if it neither is an
    /// ELF file nor has any among its [members](Self::members).
    pub fn read_any(file: &File) -> Result<Option<Self>> {
        /// A longer tail is probably no code, and searching it would slow the recording.
        const MAX_TAIL: u64 = 64 << 20;
        let before = stamp(&file.metadata()?);
        let mut magic = [0; 4];
        let is_elf = file.read_exact_at(&mut magic, 0).is_ok() && magic == elf::ELFMAG;
        let (mut image, mut tail) = (Self::default(), 0..before.size);
        if is_elf {
            let elf = Elf::new(file.try_clone()?)?;
            image = Self::with_extras(&elf)?;
            tail.start = elf.end;
        }
        if !is_elf || tail.end.saturating_sub(tail.start) <= MAX_TAIL {
            image.add_members(file, tail);
        }
        if !is_elf && image.members.is_empty() {
            return Ok(None);
        }
        let unchanged = stamp(&file.metadata()?) == before;
        ensure!(unchanged, "the file changed while it was read");
        image.stamp = Some(before);
        Ok(Some(image))
    }

    /// Adds the members that begin within `range` of `file`. A damaged one is left out.
    pub(crate) fn add_members(&mut self, file: &File, range: Range<u64>) {
        let found = members::find(file, range);
        let read = |(start, elf)| Some((start, Self::with_extras(&elf).ok()?));
        self.members.extend(found.filter_map(read));
    }

    /// The image of an ELF file in memory, such as [`own_vdso`](crate::own_vdso).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::with_extras(&Elf::from_bytes(bytes.to_vec())?)
    }

    /// The image of an open ELF file, with all that unwinding needs.
    pub(crate) fn with_extras(elf: &Elf) -> Result<Self> {
        let mut image = Self::of(elf)?;
        let names_landmarks = image.symbols.mentions(b"makecontext\0");
        image.extras = UnwindExtras::read(elf, &image.unwind, image.go.as_ref(), names_landmarks);
        Ok(image)
    }

    /// The image of an open ELF file.
    pub fn of(elf: &Elf) -> Result<Self> {
        let dynamic = SymbolTable::read(elf, elf::SHT_DYNSYM)?.unwrap_or_default();
        let full = SymbolTable::read(elf, elf::SHT_SYMTAB)?;
        let code = elf.sections().iter().filter(|section| section.is_code());
        Ok(Self {
            format: elf.format,
            build_id: elf.build_id().to_vec(),
            stamp: None,
            code_sum: identity::code_sum(elf).ok(),
            members: Vec::new(),
            segments: elf.segments().clone(),
            code: code.map(|code| code.range()).collect(),
            plt: Plt::read(elf, &dynamic)?,
            unwind: UnwindTables::read(elf)?,
            go: GoTable::read(elf),
            extras: UnwindExtras::default(),
            stripped: full.is_none(),
            symbols: full.unwrap_or(dynamic),
        })
    }

    /// The image of a debug file whose binary is missing. A debug file does not know the binary's
    /// offsets, so `segments` supplies them.
    pub(crate) fn of_debug_file(debug: &Elf, segments: Segments) -> Result<Self> {
        Ok(Self {
            format: debug.format,
            build_id: debug.build_id().to_vec(),
            segments,
            symbols: SymbolTable::read(debug, elf::SHT_SYMTAB)?.unwrap_or_default(),
            // `code` stays empty so that symbols without a size name nothing. A debug file has no
            // unwind tables that would show where they end.
            ..Self::default()
        })
    }

    /// Takes the symbols of `debug`, which the caller knows to be this file's debug file.
    pub fn add_debug_file(&mut self, debug: &Elf) -> Result<()> {
        if self.go.is_none() {
            self.extras.add_debug_frame(debug);
        }
        if let Some(symbols) = SymbolTable::read(debug, elf::SHT_SYMTAB)? {
            (self.symbols, self.stripped) = (symbols, false);
        }
        Ok(())
    }

    /// If this image of `binary` is stripped, adds the symbols in the binary's `.gnu_debugdata`.
    /// Decompressing them is slow, so the recorder does not do this.
    pub(crate) fn add_embedded(&mut self, binary: &Elf) {
        let read = || SymbolTable::read(&crate::embedded::unpack(binary)?, elf::SHT_SYMTAB).ok()?;
        if let Some(table) = self.stripped.then(read).flatten() {
            self.symbols.extend(table);
        }
    }

    /// The file's `e_machine`.
    pub fn machine(&self) -> u16 {
        self.format.machine
    }

    /// Whether the file's class is 64-bit.
    pub fn is_64_bit(&self) -> bool {
        self.format.wide
    }

    /// The file's build ID; empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// The file's size and modification time, if the image came from [`Self::read`].
    pub fn stamp(&self) -> Option<FileStamp> {
        self.stamp
    }

    /// The checksum of the file's code, as in [`oxprof_profile::File::code_sum`].
    pub fn code_sum(&self) -> Option<u32> {
        self.code_sum
    }

    /// Writes into `file` all by which the file of this image is recognised later.
    pub fn identify(&self, file: &mut oxprof_profile::File) {
        file.build_id.clone_from(&self.build_id);
        (file.stamp, file.code_sum) = (self.stamp, self.code_sum);
    }

    /// The ELF files that are stored inside this file, each with the offset at which it begins, in
    /// the order of those offsets. [`Self::lookup`] does not look into them, but a
    /// [`Namer`](crate::Namer) does.
    pub fn members(&self) -> &[(u64, Image)] {
        &self.members
    }

    /// The CRC-32 of the symbol table, which a build ID does not cover.
    pub fn symbols_checksum(&self) -> u32 {
        self.symbols.checksum()
    }

    /// The segments, which convert between the file's offsets and its addresses.
    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    /// The file's `.eh_frame` and `.eh_frame_hdr`.
    pub fn unwind_tables(&self) -> &UnwindTables {
        &self.unwind
    }

    /// The file's table of Go functions, if it has one.
    pub fn go_table(&self) -> Option<&GoTable> {
        self.go.as_ref()
    }

    /// What it takes to unwind the code that `.eh_frame` and Go's table do not cover.
    pub fn unwind_extras(&self) -> &UnwindExtras {
        &self.extras
    }

    /// The addresses at which symbols say that a function begins, in no order. The parts that a
    /// compiler has split off a function are left out, because they are entered with its frame.
    pub fn function_starts(&self, mut wanted: impl FnMut(ElfAddress) -> bool) -> Vec<ElfAddress> {
        let mut starts = Vec::new();
        self.symbols.each(|entry| {
            let is_part =
                || oxprof_profile::ByteSlice::contains_str(self.symbols.name(entry), ".cold");
            if !entry.is_label() && wanted(entry.start) && !is_part() {
                starts.push(entry.start);
            }
        });
        starts
    }

    /// Every function that has a symbol, once for each of its names.
    pub fn entry_points(&self) -> Vec<EntryPoint> {
        let mut all = Vec::new();
        self.symbols.each(|entry| {
            let mut parts = self.symbols.name(entry).splitn(2, |&byte| byte == b'@');
            let (name, version) = (parts.next().unwrap_or_default(), parts.next());
            let offset = self
                .segments
                .offset(entry.start)
                .filter(|_| !entry.is_label());
            all.extend(offset.map(|offset| EntryPoint {
                name: name.into(),
                offset,
                is_resolver: entry.is_resolver(),
                is_obsolete: entry.is_obsolete || version.is_some_and(|it| !it.starts_with(b"@")),
            }));
        });
        all
    }

    /// The ELF addresses of the PLT stubs, sorted.
    pub fn stubs(&self) -> impl Iterator<Item = Range<u64>> {
        self.plt.stubs().map(|stub| stub.start.0..stub.end.0)
    }

    /// Whether the image names only the functions that the file exports.
    pub fn is_stripped(&self) -> bool {
        self.stripped
    }

    /// Whether `.eh_frame` describes all code but the C runtime's stubs, so that a debug file would not
    /// help to unwind the file.
    pub fn describes_its_frames(&self) -> bool {
        const STUB_BYTES: usize = 1024;
        let others: usize = self.extras.code.iter().map(|it| it.bytes.len()).sum();
        others <= STUB_BYTES && 16 * others < self.unwind.eh_frame.bytes.len()
    }

    /// Returns the functions that hold `offsets`, and for each offset the index of its function in
    /// that list.
    ///
    /// Ask for many offsets at once. The first call makes a pass over the whole symbol table, the
    /// second sorts the table, and later calls are cheap.
    pub fn lookup(&self, offsets: &[FileOffset]) -> (Vec<Symbol>, Vec<Option<usize>>) {
        let wanted = offsets.iter().enumerate();
        let wanted = wanted.filter_map(|(at, &offset)| Some((self.segments.address(offset)?, at)));
        let mut wanted: Vec<_> = wanted.collect();
        wanted.sort_unstable_by_key(|wanted| wanted.0);
        let addresses: Vec<_> = wanted.iter().map(|wanted| wanted.0).collect();

        let frames = LazyCell::new(|| self.unwind.index());
        let (mut symbols, mut indices) = (Vec::new(), vec![None; offsets.len()]);
        let (mut last, mut room) = (Range::default(), Self::MAX_NAME_BYTES);
        // The functions that have a sized symbol are named together, after the loop.
        let (mut sized, mut entries) = (Vec::<usize>::new(), Vec::<Entry>::new());
        for ((address, at), found) in wanted.into_iter().zip(self.symbols.matches(&addresses)) {
            let known = match found.within {
                Some(entry) => entry.range() == last,
                None => last.contains(&address),
            };
            if !known {
                let Some((range, name)) = self.function(address, found, || &*frames) else {
                    continue;
                };
                let Some(start) = self.segments.offset(range.start) else {
                    continue;
                };
                // Symbols can share their bytes, so a small table can hold a vast amount of names.
                room = room.saturating_sub(name.len());
                if room == 0 {
                    break;
                }
                let size = range.end.0 - range.start.0;
                if let Some(entry) = found.within.filter(|&it| name == self.symbols.name(it)) {
                    sized.push(symbols.len());
                    entries.push(entry);
                }
                symbols.push(Symbol { name, start, size });
                last = range;
            }
            indices[at] = symbols.len().checked_sub(1);
        }
        for (index, name) in sized
            .into_iter()
            .zip(self.symbols.shown_names(&entries, room))
        {
            symbols[index].name = name.into();
        }
        (symbols, indices)
    }

    /// The function that holds `offset`. See [`Self::lookup`] for the cost.
    pub fn symbol(&self, offset: FileOffset) -> Option<Symbol> {
        self.lookup(&[offset]).0.pop()
    }

    /// The bounds and the name of the function at `address`, about which the symbols say `found`.
    ///
    /// The evidence is tried from the most certain to the least: a PLT stub, a symbol whose size
    /// covers the address, Go's table, an entry of the unwind tables, and last a symbol without a size.
    fn function<'a>(
        &self,
        address: ElfAddress,
        found: Match,
        frames: impl FnOnce() -> &'a FunctionBounds<'a>,
    ) -> Option<(Range<ElfAddress>, BString)> {
        // Stubs come first because mold gives them symbols, in a spelling of its own.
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
        if let Some(function) = self.go.as_ref().and_then(|go| go.find(address)) {
            let range = Some(function.range()).filter(|range| range.contains(&address));
            return Some((range?, function.name().into()));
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
        // In a stripped file another function may start in between without any symbol to show it.
        let label = label.filter(|_| !self.stripped)?;
        let section = self.code.iter().find(|code| code.contains(&address))?;
        let floor = frame.map_or(section.start, |frame| frame.end.max(section.start));
        let end = found.next.min(section.end);
        let end = next_frame.map_or(end, |next| next.min(end));
        (label.start >= floor && address < end)
            .then(|| (label.start..end, self.symbols.name(label).into()))
    }

    /// The name of a PLT stub that leads to `target`, such as `strlen@plt`.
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
