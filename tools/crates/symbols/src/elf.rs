// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads ELF files of either class and byte order.
//!
//! The headers are read when a file is opened, and any other part on request. Parts are read and
//! not mapped, so a file that shrinks gives an error and not a SIGBUS.

use crate::{ElfAddress, FileOffset, Segment, Segments, open_regular};
use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{Endian, Endianness, elf, pod};
use oxprof_profile::ByteSlice;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

/// The largest part that is read into memory. A web browser's symbols are about a fifth of this.
const MAX_PART: u64 = 2 << 30;
/// A part that is larger than this must not be mostly holes, which cost the file's owner nothing.
const MAX_SPARSE_PART: u64 = 8 << 20;
/// Notes are looked for in this many segments or sections, of at most this size.
const MAX_NOTES: (usize, u64) = (32, 1 << 20);

/// Some bytes of an ELF file, and the address at which they are linked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    /// The address of the first byte.
    pub address: ElfAddress,
    /// The bytes.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// A section header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    name: u32,
    /// An `SHT_` constant.
    pub kind: u32,
    /// `SHF_` bits.
    pub flags: u64,
    /// The address of the section's first byte.
    pub address: ElfAddress,
    /// Where the section begins in the file.
    pub offset: FileOffset,
    /// The size in bytes.
    pub size: u64,
    pub(crate) link: u32,
    pub(crate) entry_size: u64,
}

impl Section {
    /// Whether the section is one of code. In a debug file such a section has a header but no
    /// contents.
    pub fn is_code(&self) -> bool {
        self.flags & u64::from(elf::SHF_EXECINSTR) != 0
    }

    /// The addresses that the section covers.
    pub fn range(&self) -> Range<ElfAddress> {
        self.address..ElfAddress(self.address.0.saturating_add(self.size))
    }
}

/// How a file encodes its numbers, and the machine that it is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Format {
    /// The file's class is 64-bit.
    pub wide: bool,
    #[serde(with = "EndiannessForm")]
    pub endian: Endianness,
    pub machine: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Endianness")]
enum EndiannessForm {
    Little,
    Big,
}

impl Format {
    pub fn word_size(self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// The `index`th word of `bytes`.
    pub fn word(self, bytes: &[u8], index: usize) -> Option<u64> {
        let bytes = bytes.get(index * self.word_size()..)?;
        if self.wide {
            Some(self.endian.read_u64_bytes(*bytes.first_chunk()?))
        } else {
            Some(self.endian.read_u32_bytes(*bytes.first_chunk()?).into())
        }
    }

    pub fn dwarf_endian(self) -> gimli::RunTimeEndian {
        match self.endian {
            Endianness::Little => gimli::RunTimeEndian::Little,
            Endianness::Big => gimli::RunTimeEndian::Big,
        }
    }
}

#[derive(Debug)]
enum Contents {
    File(File),
    /// The part of a larger file that begins at this offset.
    Part(File, u64),
    Memory(Vec<u8>),
}

/// An open ELF file: a program, a library, a debug file or a vDSO.
///
/// Opening reads the program headers, the section headers and the build ID. The methods read
/// anything else when asked. Every offset and size is checked, so a damaged file gives an error and
/// never a panic. To name code, make an [`Image`](crate::Image) of the file.
#[derive(Debug)]
pub struct Elf {
    contents: Contents,
    size: u64,
    /// Where the last part that the headers describe ends. Other data may have been appended.
    pub(crate) end: u64,
    pub(crate) format: Format,
    segments: Segments,
    /// The segments that are not `PT_LOAD`, with their types.
    others: Vec<(u32, Segment)>,
    sections: Vec<Section>,
    section_names: Vec<u8>,
    build_id: Vec<u8>,
}

impl Elf {
    /// Reads the headers of `file`. No read depends on the file's position.
    pub fn new(file: File) -> Result<Self> {
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "not a regular file");
        Self::parse(Contents::File(file), metadata.len())
    }

    /// Opens `path`, if it is a regular file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(open_regular(path)?)
    }

    /// Reads the headers of the ELF file that begins at `start` inside `container`.
    pub(crate) fn inside(container: &File, start: u64) -> Result<Self> {
        let size = container.metadata()?.len().saturating_sub(start);
        Self::parse(Contents::Part(container.try_clone()?, start), size)
    }

    /// An ELF file in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let size = bytes.len() as u64;
        Self::parse(Contents::Memory(bytes), size)
    }

    fn parse(contents: Contents, size: u64) -> Result<Self> {
        let mut this = Self {
            contents,
            size,
            end: size,
            format: Format::default(),
            segments: Segments::default(),
            others: Vec::new(),
            sections: Vec::new(),
            section_names: Vec::new(),
            build_id: Vec::new(),
        };
        let head = this.read(FileOffset(0), size.min(64))?;
        match head.strip_prefix(&elf::ELFMAG) {
            Some([elf::ELFCLASS32, ..]) => this.headers::<elf::FileHeader32<_>>(&head)?,
            Some([elf::ELFCLASS64, ..]) => this.headers::<elf::FileHeader64<_>>(&head)?,
            _ => bail!("not an ELF file"),
        }
        Ok(this)
    }

    fn headers<H: FileHeader<Endian = Endianness>>(&mut self, head: &[u8]) -> Result<()> {
        let header = H::parse(head)?;
        let endian = header.endian()?;
        self.format = Format {
            wide: header.is_type_64(),
            endian,
            machine: header.e_machine(endian),
        };
        let (mut loaded, mut notes) = (Vec::new(), Vec::new());
        let count = header.e_phnum(endian).into();
        for entry in self.array::<H::ProgramHeader>(header.e_phoff(endian).into(), count)? {
            let segment = Segment {
                offset: FileOffset(entry.p_offset(endian).into()),
                address: ElfAddress(entry.p_vaddr(endian).into()),
                size: entry.p_filesz(endian).into(),
                executable: entry.p_flags(endian) & elf::PF_X != 0,
            };
            match entry.p_type(endian) {
                elf::PT_LOAD => loaded.push(segment),
                elf::PT_NOTE => notes.push((segment.offset, segment.size, entry.p_align(endian))),
                kind => self.others.push((kind, segment)),
            }
        }
        self.segments = Segments::new(loaded);

        // A program runs without its section headers, so their damage must not hide the rest.
        let sections = self.section_headers(header, &mut notes);
        self.sections = sections.unwrap_or_default();

        let table = (self.sections.len() * size_of::<H::SectionHeader>()) as u64;
        let stored = self.sections.iter().filter(|it| it.kind != elf::SHT_NOBITS);
        let parts = stored.map(|it| (it.offset.0, it.size));
        let parts = parts.chain(self.segments.iter().map(|it| (it.offset.0, it.size)));
        let parts = parts.chain([(header.e_shoff(endian).into(), table)]);
        let end = parts.map(|(start, size)| start.saturating_add(size)).max();
        self.end = end.unwrap_or(0).min(self.size);
        if let Contents::Part(..) = self.contents {
            self.size = self.end;
        }

        let notes = notes.into_iter().rev().take(MAX_NOTES.0);
        let mut notes = notes.filter(|&(_, size, _)| size <= MAX_NOTES.1);
        let build_id = notes.find_map(|(offset, size, align)| {
            build_id_in::<H>(&self.read(offset, size).ok()?, endian, align)
        });
        self.build_id = build_id.unwrap_or_default();
        Ok(())
    }

    /// Reads the section headers and their names, and adds the places of note sections to `notes`.
    fn section_headers<H: FileHeader<Endian = Endianness>>(
        &mut self,
        header: &H,
        notes: &mut Vec<(FileOffset, u64, H::Word)>,
    ) -> Result<Vec<Section>> {
        let endian = self.format.endian;
        let offset = header.e_shoff(endian).into();
        let mut count = u64::from(header.e_shnum(endian));
        // A count that does not fit in the file header is stored in the first section header.
        if count == 0 && offset != 0 {
            let first = self.array::<H::SectionHeader>(offset, 1)?;
            count = first[0].sh_size(endian).into();
        }
        let mut sections = Vec::new();
        for entry in self.array::<H::SectionHeader>(offset, count)? {
            let section = Section {
                name: entry.sh_name(endian),
                kind: entry.sh_type(endian),
                flags: entry.sh_flags(endian).into(),
                address: ElfAddress(entry.sh_addr(endian).into()),
                offset: FileOffset(entry.sh_offset(endian).into()),
                size: entry.sh_size(endian).into(),
                link: entry.sh_link(endian),
                entry_size: entry.sh_entsize(endian).into(),
            };
            if section.kind == elf::SHT_NOTE {
                notes.push((section.offset, section.size, entry.sh_addralign(endian)));
            }
            sections.push(section);
        }
        let names = match header.e_shstrndx(endian) {
            elf::SHN_XINDEX => sections.first().map_or(0, |first| first.link),
            index => index.into(),
        };
        if let Some(names) = sections.get(names as usize) {
            self.section_names = self.read(names.offset, names.size)?;
        }
        Ok(sections)
    }

    fn array<T: pod::Pod>(&self, offset: u64, count: u64) -> Result<Vec<T>> {
        let size = count.saturating_mul(size_of::<T>() as u64);
        let bytes = self.read(FileOffset(offset), size)?;
        Ok(entries(&bytes).to_vec())
    }

    /// Takes the sections of code for the segments, which a relocatable file does not have.
    pub(crate) fn load_code_sections(&mut self) {
        let stored = self
            .sections
            .iter()
            .filter(|it| it.is_code() && it.kind != elf::SHT_NOBITS);
        let segments = stored.map(|section| Segment {
            offset: section.offset,
            address: section.address,
            size: section.size,
            executable: true,
        });
        self.segments = Segments::new(segments.collect());
    }

    /// `size` bytes from `offset`.
    pub fn read(&self, offset: FileOffset, size: u64) -> Result<Vec<u8>> {
        let end = offset.0.checked_add(size).filter(|&end| end <= self.size);
        let end = end.context("the ELF file is cut short or damaged")?;
        ensure!(size <= MAX_PART, "an ELF section is larger than 2 GiB");
        let (file, start) = match &self.contents {
            Contents::Memory(bytes) => return Ok(bytes[offset.0 as usize..end as usize].to_vec()),
            Contents::File(file) => (file, offset.0),
            Contents::Part(file, base) => (file, base + offset.0),
        };
        ensure!(
            size <= MAX_SPARSE_PART || !crate::host::is_mostly_holes(file, start..start + size),
            "an ELF section lies in a hole of the file"
        );
        // Reading into spare capacity saves filling the buffer with zeros first.
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size as usize)?;
        while bytes.len() < size as usize {
            let position = start + bytes.len() as u64;
            let read = rustix::io::retry_on_intr(|| {
                rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), position)
            })?;
            ensure!(read > 0, "the file shrank while it was read");
        }
        bytes.truncate(size as usize);
        Ok(bytes)
    }

    /// The contents of `section`, as stored.
    pub fn blob(&self, section: &Section) -> Result<Blob> {
        Ok(Blob {
            address: section.address,
            bytes: self.read(section.offset, section.size)?,
        })
    }

    /// The loaded bytes from `address` to the end of their segment, but at most `limit` of them.
    pub fn read_loaded(&self, address: ElfAddress, limit: u64) -> Result<Blob> {
        let place = self.segments.iter().find_map(|segment| {
            let skip = address.0.checked_sub(segment.address.0)?;
            let left = segment.size.checked_sub(skip).filter(|&left| left > 0)?;
            Some((FileOffset(segment.offset.0.checked_add(skip)?), left))
        });
        let (offset, left) = place.context("the address is not in the file")?;
        let bytes = self.read(offset, left.min(limit))?;
        Ok(Blob { address, bytes })
    }

    /// The open file, unless the contents are in memory or only a part of a file.
    pub fn file(&self) -> Option<&File> {
        match &self.contents {
            Contents::File(file) => Some(file),
            Contents::Part(..) | Contents::Memory(_) => None,
        }
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The file's `e_machine`.
    pub fn machine(&self) -> u16 {
        self.format.machine
    }

    /// The file's build ID; empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// Whether the file has the build ID `recorded`.
    ///
    /// perf stores 20 bytes of a build ID. It cuts a longer one, and older versions pad a shorter
    /// one with zeros, so those forms match too.
    pub fn is_build(&self, recorded: &[u8]) -> bool {
        let fitted = self.build_id.iter().chain(&[0; 20]).take(20);
        !self.build_id.is_empty() && (recorded == self.build_id || recorded.iter().eq(fitted))
    }

    /// The loaded segments. Those of a debug file have the binary's addresses but not its offsets.
    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    /// The first segment of type `kind`, unless it is empty. `PT_LOAD` and `PT_NOTE` are never
    /// found.
    pub(crate) fn segment(&self, kind: u32) -> Option<&Segment> {
        let found = self.others.iter().find(|other| other.0 == kind);
        found
            .map(|other| &other.1)
            .filter(|segment| segment.size > 0)
    }

    /// The value of `tag` in the dynamic segment.
    pub(crate) fn dynamic(&self, tag: u32) -> Option<u64> {
        let (format, segment) = (self.format, self.segment(elf::PT_DYNAMIC)?);
        let dynamic = self.read(segment.offset, segment.size).ok()?;
        let mut entries = dynamic.chunks_exact(2 * format.word_size());
        let entry = entries.find(|entry| format.word(entry, 0) == Some(tag.into()));
        format.word(entry?, 1)
    }

    /// The section headers; empty if they are missing or damaged.
    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// The section called `name`, if its contents are in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| {
            let rest = self.section_names.get(section.name as usize..);
            let rest = rest.and_then(|rest| rest.strip_prefix(name.as_bytes()));
            matches!(rest, Some([0, ..])) && section.kind != elf::SHT_NOBITS
        })
    }

    /// Whether the file holds instructions. A separate debug file does not.
    pub fn has_code(&self) -> bool {
        if self.sections.is_empty() {
            return self.segments.iter().any(|segment| segment.executable);
        }
        let mut code = self.sections.iter().filter(|section| section.is_code());
        code.any(|section| section.kind != elf::SHT_NOBITS)
    }

    /// Whether the file has a full symbol table, as opposed to only its exports.
    pub fn has_symbols(&self) -> bool {
        let mut sections = self.sections.iter();
        sections.any(|section| section.kind == elf::SHT_SYMTAB)
    }

    /// Whether the file has DWARF debug information.
    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some() || self.section(".zdebug_info").is_some()
    }

    /// The name and the CRC-32 of the separate debug file, from `.gnu_debuglink`.
    pub(crate) fn debug_link(&self) -> Option<(Vec<u8>, u32)> {
        let bytes = self.blob(self.section(".gnu_debuglink")?).ok()?.bytes;
        let crc = self.format.endian.read_u32_bytes(*bytes.last_chunk()?);
        Some((string(&bytes, 0).to_vec(), crc))
    }
}

/// The build ID among the ELF notes in `bytes`, each of which is aligned to `align`.
pub(crate) fn build_id_in<H: FileHeader>(
    bytes: &[u8],
    endian: H::Endian,
    align: H::Word,
) -> Option<Vec<u8>> {
    let notes = NoteIterator::<H>::new(endian, align, bytes).ok()?;
    let note = notes.map_while(Result::ok).find(|note| {
        note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID
    });
    Some(note?.desc().to_vec())
}

/// Views `bytes` as an array of `T`, ignoring a partial entry at the end. The result is empty if
/// `bytes` is not aligned for `T`.
pub(crate) fn entries<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    let entries = pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>());
    entries.map_or(&[], |(entries, _)| entries)
}

/// The string at `offset` in a string table; empty if there is none.
pub(crate) fn string(table: &[u8], offset: u32) -> &[u8] {
    let rest = table.get(offset as usize..).unwrap_or_default();
    &rest[..rest.find_byte(0).unwrap_or(0)]
}
