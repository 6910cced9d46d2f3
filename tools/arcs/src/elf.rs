// SPDX-License-Identifier: MIT OR Apache-2.0

//! Copies the function names out of an ELF file, while it is still the one that is running.

use crate::heap;
use object::NativeEndian;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use rustc_hash::FxHashMap;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::OwnedFd;

/// A file, mapped for reading.
pub struct Elf(*const [u8]);

#[derive(Clone, Default, PartialEq)]
pub struct BuildId {
    pub bytes: Vec<u8>,
    /// Where they are in the file.
    pub offset: u64,
}

#[derive(Default)]
pub struct Symbols {
    by_offset: FxHashMap<u64, Symbol>,
    names: Vec<u8>,
}

struct Symbol {
    name: u32,
    size: u32,
    /// Among aliases, the greatest is used.
    rank: u8,
}

impl Elf {
    pub fn map(file: &OwnedFd, size: usize) -> Option<Self> {
        // SAFETY: The kernel picks a free address.
        let start = unsafe {
            mmap(
                std::ptr::null_mut(),
                size,
                ProtFlags::READ,
                MapFlags::PRIVATE,
                file,
                0,
            )
        };
        Some(Self(std::ptr::slice_from_raw_parts(
            start.ok()?.cast(),
            size,
        )))
    }

    fn parse(&self) -> Option<(&FileHeader64<NativeEndian>, &[u8])> {
        // SAFETY: It is mapped until we are dropped. The program is running this file's code, so it
        // already depends on nobody changing it.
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

    pub fn symbols(&self) -> Option<Symbols> {
        let (header, data) = self.parse()?;
        let segments = header.program_headers(NativeEndian, data).ok()?;
        let file_offset = |address: u64| {
            let mut loaded = segments
                .iter()
                .filter(|s| s.p_type(NativeEndian) == elf::PT_LOAD);
            loaded.find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr(NativeEndian))?;
                let offset = segment.p_offset(NativeEndian).checked_add(within);
                offset.filter(|_| within < segment.p_filesz(NativeEndian))
            })
        };
        let sections = header.sections(NativeEndian, data).ok()?;
        let table = [elf::SHT_SYMTAB, elf::SHT_DYNSYM]
            .into_iter()
            .find_map(|kind| {
                sections
                    .symbols(NativeEndian, data, kind)
                    .ok()
                    .filter(|table| !table.is_empty())
            })?;
        let names = sections
            .section(table.string_section())
            .ok()?
            .data(NativeEndian, data)
            .ok()?;

        let mut by_offset = FxHashMap::<u64, Symbol>::default();
        // An undefined function has an address if the program's stub stands in for it.
        let functions = table.iter().filter(|symbol| {
            symbol.st_type() == elf::STT_FUNC && symbol.st_value(NativeEndian) != 0
        });
        by_offset.try_reserve(functions.clone().count()).ok()?;
        for symbol in functions {
            let Some(offset) = file_offset(symbol.st_value(NativeEndian)) else {
                continue;
            };
            let rank = match symbol.st_bind() {
                elf::STB_LOCAL => 0,
                elf::STB_WEAK => 1,
                _ => 2,
            };
            if by_offset.get(&offset).is_none_or(|known| known.rank < rank) {
                let size = symbol.st_size(NativeEndian).try_into().unwrap_or(0);
                by_offset.insert(
                    offset,
                    Symbol {
                        name: symbol.st_name(NativeEndian),
                        size,
                        rank,
                    },
                );
            }
        }
        Some(Symbols {
            by_offset,
            names: heap::copied(names)?,
        })
    }
}

impl Drop for Elf {
    fn drop(&mut self) {
        // SAFETY: It is our mapping, and whatever was borrowed from it is gone.
        let _ = unsafe { munmap(self.0.cast_mut().cast(), self.0.len()) };
    }
}

impl Symbols {
    /// The name and size of the function that begins exactly at `offset`.
    pub fn at(&self, offset: u64) -> Option<(&[u8], u32)> {
        let symbol = self.by_offset.get(&offset)?;
        let rest = self.names.get(symbol.name as usize..)?;
        // What follows an `@` is a version.
        Some((
            rest.split(|&byte| byte == 0 || byte == b'@').next()?,
            symbol.size,
        ))
    }
}
