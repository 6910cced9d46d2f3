// SPDX-License-Identifier: MIT OR Apache-2.0

//! Copies the build ID and the function names out of an ELF file.
//!
//! The copy is made when the file's code first runs, because the file may be rebuilt or deleted
//! before the table is read. The crate `oxprof-symbols` has a fuller reader of ELF, but that reader
//! may abort when memory runs out, which this library must not do.

use crate::{heap, sys};
use object::NativeEndian;
use object::elf::{self, FileHeader64, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use std::os::fd::OwnedFd;

/// An ELF file of this machine's class and byte order, mapped for reading.
///
/// # Invariants
///
/// The pointer is a whole mapping, which only `drop` unmaps.
pub struct Elf(*const [u8]);

/// A file's build ID; empty if the file has none.
#[derive(Clone, Default, PartialEq)]
pub struct BuildId {
    pub bytes: Vec<u8>,
    /// The file offset of the bytes.
    pub offset: u64,
}

/// The functions of one file.
#[derive(Default)]
pub struct Symbols {
    /// Sorted by offset.
    sorted: Vec<Symbol>,
    /// A copy of the file's string table.
    names: Vec<u8>,
    /// Whether the file's linker is one that can fold functions.
    linker_folds: bool,
}

struct Symbol {
    /// The file offset at which the function begins.
    offset: u64,
    /// The offset of the name in [`Symbols::names`].
    name: u32,
    /// In bytes; 0 if unknown.
    size: u32,
    /// The symbol's `st_info`, which holds its type and its binding.
    info: u8,
}

impl Elf {
    /// Maps the `size` bytes of `file`.
    pub fn map(file: &OwnedFd, size: usize) -> Option<Self> {
        let start = sys::map_file(file, 0..size, false).ok()?;
        Some(Self(std::ptr::slice_from_raw_parts(start, size)))
    }

    fn parse(&self) -> Option<(&FileHeader64<NativeEndian>, &[u8])> {
        // SAFETY: By the invariant the bytes stay mapped while `self` is borrowed. The program is
        // running this file's code, so it already depends on nobody changing the file.
        let data = unsafe { &*self.0 };
        Some((FileHeader64::parse(data).ok()?, data))
    }

    pub fn build_id(&self) -> Option<BuildId> {
        let (header, data) = self.parse()?;
        let segments = header.program_headers(NativeEndian, data).ok()?;
        let note = segments
            .iter()
            .filter_map(|segment| segment.notes(NativeEndian, data).ok()?)
            .flat_map(|notes| notes.map_while(Result::ok))
            .find(|note| {
                note.name() == elf::ELF_NOTE_GNU
                    && note.n_type(NativeEndian) == elf::NT_GNU_BUILD_ID
            })?;
        let offset = (note.desc().as_ptr() as usize - data.as_ptr() as usize) as u64;
        Some(BuildId {
            bytes: heap::copied(note.desc())?,
            offset,
        })
    }

    /// The functions of the full symbol table, or of the dynamic one if the file is stripped.
    pub fn symbols(&self) -> Option<Symbols> {
        let (header, data) = self.parse()?;
        let segments = header.program_headers(NativeEndian, data).ok()?;
        let file_offset = |address: u64| {
            let is_loaded = |segment: &&ProgramHeader64<_>| segment.p_type(NativeEndian) == PT_LOAD;
            segments.iter().filter(is_loaded).find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr(NativeEndian))?;
                let offset = segment.p_offset(NativeEndian).checked_add(within);
                offset.filter(|_| within < segment.p_filesz(NativeEndian))
            })
        };
        let sections = header.sections(NativeEndian, data).ok()?;
        let read = |kind| sections.symbols(NativeEndian, data, kind).ok();
        let tables = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter();
        let table = tables.filter_map(read).find(|table| !table.is_empty())?;
        let names = sections.section(table.string_section()).ok()?;
        let names = heap::copied(names.data(NativeEndian, data).ok()?)?;

        // Undefined functions are kept if they have an address. That address is the PLT stub, which
        // a program that is not position-independent uses as the function's own.
        let functions = table.iter().filter(|symbol| {
            matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
                && symbol.st_value(NativeEndian) != 0
        });
        let mut sorted = Vec::new();
        sorted.try_reserve_exact(functions.clone().count()).ok()?;
        sorted.extend(functions.filter_map(|entry| {
            Some(Symbol {
                offset: file_offset(entry.st_value(NativeEndian))?,
                name: entry.st_name(NativeEndian),
                size: entry.st_size(NativeEndian).try_into().unwrap_or(0),
                info: entry.st_info(),
            })
        }));
        sorted.sort_unstable_by_key(|symbol| symbol.offset);
        let section = |name: &str| Some(sections.section_by_name(NativeEndian, name.as_bytes())?.1);
        let comment = section(".comment").and_then(|it| it.data(NativeEndian, data).ok());
        let linker_folds = comment.is_some_and(oxprof_alias::names_folding_linker)
            || section(oxprof_alias::GOLD_SECTION).is_some();
        Some(Symbols {
            sorted,
            names,
            linker_folds,
        })
    }
}

impl Drop for Elf {
    fn drop(&mut self) {
        // SAFETY: By the invariant this is a whole mapping, and no borrow of `self` is left.
        let _ = unsafe { rustix::mm::munmap(self.0.cast_mut().cast(), self.0.len()) };
    }
}

impl Symbols {
    /// The name and size of the function that begins exactly at `offset`.
    pub fn at(&self, offset: u64) -> Option<(Vec<u8>, u32)> {
        let from = &self.sorted[self.sorted.partition_point(|it| it.offset < offset)..];
        let here = &from[..from.partition_point(|it| it.offset == offset)];
        let mut symbols = Vec::new();
        symbols.try_reserve_exact(here.len()).ok()?;
        symbols.extend(here.iter().map(|symbol| {
            let rest = self.names.get(symbol.name as usize..).unwrap_or_default();
            let name = rest.split(|&byte| byte == 0).next().unwrap_or_default();
            oxprof_alias::Symbol::new(name, symbol.info, symbol.size.into())
        }));
        let chosen = oxprof_alias::choose(&mut symbols, self.linker_folds);
        let (pieces, mut name) = (oxprof_alias::spell(chosen), Vec::new());
        name.try_reserve_exact(pieces.clone().map(<[u8]>::len).sum())
            .ok()?;
        pieces.for_each(|piece| name.extend_from_slice(piece));
        Some((name, chosen.first()?.size as u32))
    }
}
