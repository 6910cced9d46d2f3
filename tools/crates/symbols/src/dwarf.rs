// SPDX-License-Identifier: MIT OR Apache-2.0

//! Looks up lines and inlined calls in one file's DWARF.
//!
//! Large sections are mapped and not read, and a compilation unit is parsed only when an address in
//! it is first looked up.

use crate::dropped::Dropped;
use crate::search::{by_name, path};
use crate::{Elf, ElfAddress, FileOffset, Search, Section, dwz};
use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use anyhow::{Result, bail};
use gimli::{EndianSlice, RunTimeEndian, SectionId};
use memmap2::{Mmap, MmapOptions};
use object::{CompressedData, CompressionFormat, Endian, elf};
use oxprof_profile::SourceFrame;
use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use typed_arena::Arena;

pub(crate) type Reader<'a> = EndianSlice<'a, RunTimeEndian>;

/// The greatest size of a section once it is decompressed.
const MAX_SECTION: u64 = 8 << 30;

/// Keeps sections for as long as the parser borrows them.
#[derive(Default)]
struct Storage {
    mappings: Arena<Mmap>,
    copies: Arena<Vec<u8>>,
}

/// The state of the look-ups, which borrows sections from a [`Storage`].
struct Parser<'a> {
    context: addr2line::Context<Reader<'a>>,
    dropped: Dropped<'a>,
    /// The `.dwp` file of a program that was built with `-gsplit-dwarf`.
    package: Option<gimli::DwarfPackage<Reader<'a>>>,
    /// Where a `.dwo` file is looked for, if it is not where the compiler left it.
    directories: Vec<PathBuf>,
    /// Says which file was the first to be missed, and what to do.
    missing: OnceCell<String>,
}

self_cell::self_cell! {
    pub(crate) struct Dwarf {
        owner: Storage,
        #[not_covariant]
        dependent: Parser,
    }
}

impl Dwarf {
    /// Loads the DWARF in `elf`, which is at `place` and describes the program that ran as `binary`.
    pub fn load(place: &Path, elf: &Elf, binary: &Path, search: &Search) -> Result<Self> {
        Self::try_new(Storage::default(), |storage| {
            // The line tables stay in the file itself, so they serve even without the shared file.
            let missing = OnceCell::new();
            let shared = dwz::shared_file(place, elf, search);
            let shared = shared.map_err(|error| missing.set(error.to_string()));
            let dwarf = Arc::new(storage.dwarf(elf, shared.ok().flatten().map(|it| it.0))?);
            let homes = [binary, place].into_iter().filter_map(Path::parent);
            let mut directories = Vec::from_iter(homes.map(Path::to_owned));
            directories.extend_from_slice(&search.symbol_dirs);
            let package = oxprof_host::path::with_suffix(binary, ".dwp");
            let mut packages = directories.iter().flat_map(|it| by_name(it, &package));
            let package = packages.find_map(|package| {
                let package = Elf::open(&package).ok()?;
                let empty = Reader::new(&[], elf.format.dwarf_endian());
                let section = |id| storage.section(&package, id, id.dwo_name());
                gimli::DwarfPackage::load(section, empty).ok()
            });
            let context = addr2line::Context::from_arc_dwarf(dwarf.clone())?;
            let dropped = Dropped::new(dwarf);
            Ok(Parser {
                context,
                dropped,
                package,
                directories,
                missing,
            })
        })
    }

    /// If look-ups have lacked inlined calls because a file is missing, says which one.
    pub fn missing(&self) -> Option<String> {
        self.with_dependent(|_, parser| parser.missing.get().cloned())
    }

    /// The line at `address` and the calls that were inlined there, innermost first.
    pub fn frames(&self, address: ElfAddress) -> Result<Vec<SourceFrame>> {
        self.with_dependent(|storage, parser| {
            parser.dropped.check(address)?;
            let mut lookup = parser.context.find_frames(address.0);
            let mut found = loop {
                match lookup {
                    LookupResult::Output(found) => break found?,
                    LookupResult::Load { load, continuation } => {
                        let unit = storage.split_unit(parser, &load);
                        lookup = continuation.resume(unit.map(Arc::new));
                    }
                }
            };
            let mut frames = Vec::new();
            while let Some(frame) = found.next()? {
                let function = frame.function.map(|function| function.name.slice());
                frames.push(source_frame(function.unwrap_or_default(), frame.location));
            }
            Ok(frames)
        })
    }

    /// The line at `address`, from the line table alone.
    pub fn line(&self, address: ElfAddress) -> Result<Option<SourceFrame>> {
        self.with_dependent(|_, parser| {
            parser.dropped.check(address)?;
            let location = parser.context.find_location(address.0)?;
            Ok(location.map(|location| source_frame(b"", Some(location))))
        })
    }
}

fn source_frame(function: &[u8], location: Option<addr2line::Location<'_>>) -> SourceFrame {
    let (path, line) = location.map_or((None, None), |location| (location.file, location.line));
    SourceFrame {
        function: function.into(),
        path: path.unwrap_or_default().into(),
        line: line.unwrap_or(0),
    }
}

/// Calls `visit` with the DWARF in `elf`, which is at `place`. Sections are decompressed, and a
/// `dwz` file is attached if one is needed.
pub fn with_dwarf<T>(
    place: &Path,
    elf: &Elf,
    search: &Search,
    visit: impl FnOnce(&gimli::Dwarf<Reader<'_>>) -> Result<T>,
) -> Result<T> {
    let shared = dwz::shared_file(place, elf, search)?;
    visit(&Storage::default().dwarf(elf, shared.map(|it| it.0))?)
}

impl Storage {
    /// The DWARF in `elf`, with what `dwz` has moved to the file `shared`.
    fn dwarf(&self, elf: &Elf, shared: Option<Elf>) -> Result<gimli::Dwarf<Reader<'_>>> {
        let mut dwarf = gimli::Dwarf::load(|id| self.section(elf, id, Some(id.name())))?;
        if let Some(shared) = shared {
            dwarf.load_sup(|id| self.section(&shared, id, Some(id.name())))?;
        }
        dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
        Ok(dwarf)
    }

    /// The contents of the section `id`, which is called `name` in this file. A missing section is
    /// empty.
    fn section(&self, elf: &Elf, id: SectionId, name: Option<&str>) -> Result<Reader<'_>> {
        // The largest sections say where variables are, which does not matter here.
        let name = name.filter(|_| !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists));
        let old_style = || elf.section(&name?.replacen('.', ".z", 1));
        let bytes = match (name.and_then(|name| elf.section(name)), old_style()) {
            (Some(section), _) if section.flags & u64::from(elf::SHF_COMPRESSED) == 0 => {
                self.stored(elf, section)?
            }
            (Some(section), _) | (None, Some(section)) => {
                let bytes = decompress(elf, &elf.blob(section)?.bytes, MAX_SECTION)?;
                self.copies.alloc(bytes)
            }
            // In a `.dwp` package, gimli checks the sizes of the location lists although it never
            // reads them.
            (None, None) => match id.dwo_name().and_then(|name| elf.section(name)) {
                Some(section) => self.stored(elf, section)?,
                None => &[],
            },
        };
        Ok(Reader::new(bytes, elf.format.dwarf_endian()))
    }

    /// The contents of a section that is not compressed: mapped if large, and else copied.
    fn stored(&self, elf: &Elf, section: &Section) -> Result<&[u8]> {
        let Some(file) = elf.file().filter(|_| section.size > 1 << 20) else {
            return Ok(self.copies.alloc(elf.blob(section)?.bytes));
        };
        // Fails unless the file holds the whole section.
        elf.read(FileOffset(section.offset.0.saturating_add(section.size)), 0)?;
        let mut options = MmapOptions::new();
        options.offset(section.offset.0).len(section.size as usize);
        // SAFETY: The mapping is read-only, lies within the file, and is parsed as untrusted
        // bytes. Linkers and package managers replace a file rather than write into it.
        let mapping = unsafe { options.map(file) }?;
        Ok(self.mappings.alloc(mapping))
    }

    /// Loads a unit that `-gsplit-dwarf` left in the `.dwp` package or in a `.dwo` file of its own.
    fn split_unit<'a>(
        &'a self,
        parser: &Parser<'a>,
        load: &SplitDwarfLoad<Reader<'a>>,
    ) -> Option<gimli::Dwarf<Reader<'a>>> {
        let package = parser.package.as_ref();
        let packed = package.and_then(|it| it.find_cu(load.dwo_id, &load.parent).ok()?);
        if packed.is_some() {
            return packed;
        }
        let name = path(load.path?.slice());
        let built = path(load.comp_dir.map_or(&[], |directory| directory.slice())).join(name);
        let moved = parser.directories.iter();
        let moved = moved.flat_map(|it| by_name(it, name).chain(by_name(it, &built).take(1)));
        let found = [built.clone()].into_iter().chain(moved).find_map(|place| {
            let elf = Elf::open(&place).ok()?;
            let mut dwarf = gimli::Dwarf::load(|id| self.section(&elf, id, id.dwo_name())).ok()?;
            dwarf.make_dwo(&load.parent);
            let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
            (unit.dwo_id == Some(load.dwo_id)).then_some(dwarf)
        });
        if found.is_none() {
            let built = built.display();
            let _ = parser.missing.set(format!(
                "it needs {built}, from -gsplit-dwarf; give --symbol-dir a directory that holds \
                 the .dwo files of this build"
            ));
        }
        found
    }
}

/// The contents of the debug section `name`, decompressed. `None` if it is missing, damaged or
/// larger than `limit`.
pub(crate) fn contents(elf: &Elf, name: &str, limit: u64) -> Option<Vec<u8>> {
    let plain = elf.section(name);
    let section = plain.or_else(|| elf.section(&name.replacen('.', ".z", 1)))?;
    let stored = (section.size <= limit).then(|| elf.blob(section).ok())??;
    if plain.is_some() && section.flags & u64::from(elf::SHF_COMPRESSED) == 0 {
        return Some(stored.bytes);
    }
    decompress(elf, &stored.bytes, limit).ok()
}

/// Decompresses a section that begins with either GNU's old `ZLIB` header or ELF's compression
/// header.
pub(crate) fn decompress(elf: &Elf, stored: &[u8], limit: u64) -> Result<Vec<u8>> {
    let header_size = 3 * elf.format.word_size();
    let (kind, size, data) = match stored.split_first_chunk() {
        Some((b"ZLIB", rest)) if rest.len() >= 8 => {
            let size = rest.first_chunk().copied().map(u64::from_be_bytes);
            (elf::ELFCOMPRESS_ZLIB, size, &rest[8..])
        }
        Some((&kind, _)) if stored.len() >= header_size => {
            let kind = elf.format.endian.read_u32_bytes(kind);
            (kind, elf.format.word(stored, 1), &stored[header_size..])
        }
        _ => bail!("a compressed section is cut short"),
    };
    let format = match kind {
        elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
        elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
        _ => bail!("a section has an unknown compression"),
    };
    let Some(uncompressed_size) = size.filter(|&size| size <= limit) else {
        bail!("a section is larger than {} MiB", limit >> 20);
    };
    let data = CompressedData {
        format,
        data,
        uncompressed_size,
    };
    Ok(data.decompress()?.into_owned())
}
