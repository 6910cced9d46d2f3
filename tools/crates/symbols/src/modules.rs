// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the files of kernel modules, and reads them as if they had been linked.
//!
//! A module is a relocatable file, in which every section begins at address 0 and the debug information is
//! incomplete until its relocations are applied. [`Module::open`] gives each section addresses of its own
//! and applies them, so that the rest of this crate can treat the module like any program.

use crate::dwarf::decompress;
use crate::table::{Entry, SymbolTable};
use crate::{Elf, ElfAddress, FileOffset, Segment, Segments, open_regular};
use anyhow::{Context, Result, ensure};
use object::elf::{self, FileHeader64, Rela64, SectionHeader64, Sym64};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, pod};
use oxprof_profile::{BString, FileId, Function, Profile};
use rustc_hash::FxHashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

/// The greatest size of a module once it is unpacked, and of each of its sections.
const MAX_BYTES: u64 = 2 << 30;
/// The most files and folders that are looked at below one folder.
const MAX_ENTRIES: usize = 2_000_000;
/// A section's addresses are its index shifted by this many bits, plus the offsets within it.
const SECTION_SHIFT: u32 = 32;

/// A module's file, with its sections placed.
#[derive(Debug)]
pub(crate) struct Module {
    pub elf: Elf,
    /// Each place in its code that the loader fills in, with the name of the symbol, sorted.
    pub references: Vec<(ElfAddress, BString)>,
}

/// The offset within its section of an address in a module, which is the address that `objdump` shows.
pub fn section_offset(address: ElfAddress) -> u64 {
    address.0 & ((1 << SECTION_SHIFT) - 1)
}

/// The files below `root` that can be the module `name`, down to `depth` levels. Links are not followed.
pub(crate) fn files_named(root: &Path, depth: usize, name: &str) -> impl Iterator<Item = PathBuf> {
    let is_named = move |entry: &walkdir::DirEntry| {
        let parts = entry
            .file_name()
            .to_str()
            .and_then(|it| it.split_once(".ko"));
        parts.is_some_and(|(stem, suffix)| {
            stem.replace('-', "_") == name && ["", ".debug", ".xz", ".zst", ".gz"].contains(&suffix)
        })
    };
    let entries = walkdir::WalkDir::new(root).max_depth(depth).into_iter();
    let entries = entries
        .filter_entry(|it| it.file_name() != ".git")
        .take(MAX_ENTRIES);
    entries
        .flatten()
        .filter(is_named)
        .map(walkdir::DirEntry::into_path)
}

fn unpack(path: &Path) -> Result<Vec<u8>> {
    let file = std::io::BufReader::new(open_regular(path)?);
    let reader: Box<dyn Read> = match path.extension().and_then(|it| it.to_str()) {
        Some("xz") => Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, 128 << 10)),
        Some("zst") => Box::new(zstd::Decoder::with_buffer(file)?),
        Some("gz") => Box::new(flate2::bufread::GzDecoder::new(file)),
        _ => Box::new(file),
    };
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "the module is larger than 2 GiB"
    );
    Ok(bytes)
}

/// The place of `section` in a file of `len` bytes.
fn place(section: &SectionHeader64<LE>, len: usize) -> Result<std::ops::Range<usize>> {
    let start = section.sh_offset.get(LE);
    let end = start
        .checked_add(section.sh_size.get(LE))
        .filter(|&end| end <= len as u64);
    Ok(start as usize..end.context("a section is cut short")? as usize)
}

fn entries<T: pod::Pod>(bytes: &[u8], section: &SectionHeader64<LE>) -> Result<Vec<T>> {
    let aligned = bytes[place(section, bytes.len())?].to_vec();
    Ok(crate::elf::entries(&aligned).to_vec())
}

impl Module {
    pub fn open(path: &Path) -> Result<Self> {
        Self::link(unpack(path)?)
    }

    pub fn link(mut bytes: Vec<u8>) -> Result<Self> {
        let header = *FileHeader64::<LE>::parse(&*bytes)?;
        ensure!(
            header.e_type(LE) == elf::ET_REL && header.is_little_endian(),
            "it is no module"
        );
        let mut sections = header.section_headers(LE, &*bytes)?.to_vec();
        let has = |it: &SectionHeader64<LE>, flag: u32| it.sh_flags.get(LE) & u64::from(flag) != 0;
        let packed = sections.iter().any(|it| has(it, elf::SHF_COMPRESSED));
        let unlinked = packed.then(|| Elf::from_bytes(bytes.clone())).transpose()?;
        for (section, index) in sections.iter_mut().zip(0..) {
            if has(section, elf::SHF_ALLOC) {
                section.sh_addr.set(LE, index << SECTION_SHIFT);
            }
            if let Some(unlinked) = unlinked
                .as_ref()
                .filter(|_| has(section, elf::SHF_COMPRESSED))
            {
                let room = MAX_BYTES.saturating_sub(bytes.len() as u64);
                let plain = decompress(unlinked, &bytes[place(section, bytes.len())?], room)?;
                section.sh_flags.set(
                    LE,
                    section.sh_flags.get(LE) ^ u64::from(elf::SHF_COMPRESSED),
                );
                section.sh_offset.set(LE, bytes.len() as u64);
                section.sh_size.set(LE, plain.len() as u64);
                bytes.extend(plain);
            }
        }

        let table = sections
            .iter()
            .find(|it| it.sh_type.get(LE) == elf::SHT_SYMTAB);
        let table = table.context("it has no symbols")?;
        let mut symbols = entries::<Sym64<LE>>(&bytes, table)?;
        for symbol in &mut symbols {
            let section = sections.get(usize::from(symbol.st_shndx.get(LE)));
            let base = section.map_or(0, |it| it.sh_addr.get(LE));
            symbol
                .st_value
                .set(LE, symbol.st_value.get(LE).wrapping_add(base));
        }
        let names = sections
            .get(table.sh_link.get(LE) as usize)
            .context("it has no names")?;
        let names = bytes[place(names, bytes.len())?].to_vec();

        let mut references = Vec::new();
        for list in sections
            .iter()
            .filter(|it| it.sh_type.get(LE) == elf::SHT_RELA)
        {
            let target = sections
                .get(list.sh_info.get(LE) as usize)
                .context("it is damaged")?;
            let is_code = has(target, elf::SHF_EXECINSTR);
            if has(target, elf::SHF_ALLOC) && !is_code {
                continue;
            }
            for entry in entries::<Rela64<LE>>(&bytes, list)? {
                let symbol = symbols
                    .get(entry.r_sym(LE, false) as usize)
                    .context("it is damaged")?;
                let offset = entry.r_offset.get(LE);
                if is_code {
                    let name = crate::elf::string(&names, symbol.st_name.get(LE));
                    references.push((
                        ElfAddress(target.sh_addr.get(LE).wrapping_add(offset)),
                        name.into(),
                    ));
                    continue;
                }
                let size = match (header.e_machine(LE), entry.r_type(LE, false)) {
                    (elf::EM_X86_64, elf::R_X86_64_64)
                    | (elf::EM_AARCH64, elf::R_AARCH64_ABS64) => 8,
                    (elf::EM_X86_64, elf::R_X86_64_32)
                    | (elf::EM_AARCH64, elf::R_AARCH64_ABS32) => 4,
                    _ => continue,
                };
                let value = symbol
                    .st_value
                    .get(LE)
                    .wrapping_add_signed(entry.r_addend.get(LE));
                let section = place(target, bytes.len())?;
                let field = bytes[section]
                    .get_mut(offset as usize..)
                    .and_then(|it| it.get_mut(..size));
                field
                    .context("it is damaged")?
                    .copy_from_slice(&value.to_le_bytes()[..size]);
            }
        }
        references.sort_unstable();

        let changed = [
            (table.sh_offset.get(LE), pod::bytes_of_slice(&symbols)),
            (header.e_shoff(LE), pod::bytes_of_slice(&sections)),
        ];
        for (offset, new) in changed {
            let old = bytes
                .get_mut(offset as usize..)
                .and_then(|it| it.get_mut(..new.len()));
            old.context("it is damaged")?.copy_from_slice(new);
        }
        let mut elf = Elf::from_bytes(bytes)?;
        elf.load_code_sections();
        Ok(Self { elf, references })
    }
}

/// Where in `elf` each function of the module `file` is, by its name.
///
/// Of several functions with one name, that one is taken which has moved as far as the others of its
/// section. A function that cannot be told is left out.
pub(crate) fn place_functions(profile: &Profile, file: FileId, elf: &Elf) -> Option<Segments> {
    let table = SymbolTable::read(elf, elf::SHT_SYMTAB).ok()??;
    let mut named = FxHashMap::<&[u8], Vec<Entry>>::default();
    table.each(|entry| named.entry(table.name(entry)).or_default().push(entry));
    let functions = profile.functions.rows().iter().filter(|it| it.file == file);
    let functions = Vec::from_iter(functions.filter_map(|it| Some((it, named.get(&it.name[..])?))));
    let distance = |function: &Function, entry: &Entry| function.start.wrapping_sub(entry.start.0);
    let unique = functions.iter().filter(|it| it.1.len() == 1);
    let distances = rustc_hash::FxHashSet::from_iter(unique.map(|it| distance(it.0, &it.1[0])));
    let placed = functions.iter().filter_map(|&(function, entries)| {
        let mut fitting = entries
            .iter()
            .filter(|it| distances.contains(&distance(function, it)));
        let entry = fitting.next().filter(|_| fitting.next().is_none())?;
        Some(Segment {
            offset: FileOffset(function.start),
            address: entry.start,
            size: function.size,
            executable: true,
        })
    });
    Some(Segments::new(placed.collect()))
}
