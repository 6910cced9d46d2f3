// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads Go's table of functions, `pclntab`.
//!
//! Go's runtime needs the name, the lines and the frame size of every function, so stripping leaves
//! the table in place. This reads the formats of Go 1.16 and later, as `runtime/symtab.go` defines
//! them.

use crate::elf::{Format, string};
use crate::{Elf, ElfAddress};
use object::{Endian, elf};
use oxprof_profile::SourceFrame;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The largest table that is read. That of Kubernetes' server has about 40 MB.
const MAX_BYTES: u64 = 256 << 20;

/// The index of the word `text` in the runtime's `moduledata`.
const MODULE_TEXT: usize = 22;

/// The formats of the table, by the release that introduced each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Version {
    Go116,
    Go118,
    Go120,
}

impl Version {
    fn of(format: Format, header: &[u8]) -> Option<Self> {
        let (&magic, &[0, 0, 1 | 2 | 4, word_size, ..]) = header.split_first_chunk()? else {
            return None;
        };
        match format.endian.read_u32_bytes(magic) {
            _ if usize::from(word_size) != format.word_size() => None,
            0xffff_fffa => Some(Self::Go116),
            0xffff_fff0 => Some(Self::Go118),
            0xffff_fff1 => Some(Self::Go120),
            _ => None,
        }
    }
}

/// A copy of the table of a Go program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GoTable {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    format: Format,
    version: Version,
    /// The address from which the functions' entries count.
    text: u64,
    count: usize,
    /// Where the table's parts begin in `bytes`.
    names: usize,
    units: usize,
    paths: usize,
    values: usize,
    functions: usize,
}

/// One function of a [`GoTable`].
#[derive(Clone, Copy)]
pub struct GoFunction<'a> {
    table: &'a GoTable,
    /// Where the function begins.
    pub start: ElfAddress,
    /// Where the next function begins.
    pub next: ElfAddress,
    /// Its `_func` record, from the field after the entry on.
    record: &'a [u8],
}

impl GoTable {
    /// Reads the table of `elf`. Returns `None` if it has none, or one that is damaged.
    pub fn read(elf: &Elf) -> Option<Self> {
        let named = [".gopclntab", ".data.rel.ro.gopclntab"];
        if let Some(section) = named.iter().find_map(|name| elf.section(name)) {
            let blob = (section.size <= MAX_BYTES).then(|| elf.blob(section).ok())??;
            return Self::parse(elf, blob.address, blob.bytes);
        }
        // An external linker merges the table of a position-independent program into other data.
        elf.section(".go.buildinfo")?;
        let section = elf.section(".data.rel.ro");
        let blob = elf.blob(section.filter(|it| it.size <= MAX_BYTES)?).ok()?;
        let starts = (0..blob.bytes.len()).step_by(elf.format.word_size());
        let starts = starts.filter(|&at| Version::of(elf.format, &blob.bytes[at..]).is_some());
        starts.take(8).find_map(|at| {
            let address = ElfAddress(blob.address.0.wrapping_add(at as u64));
            Self::parse(elf, address, blob.bytes[at..].to_vec())
        })
    }

    fn parse(elf: &Elf, address: ElfAddress, bytes: Vec<u8>) -> Option<Self> {
        let (format, version) = (elf.format, Version::of(elf.format, &bytes)?);
        let word = |index| usize::try_from(format.word(&bytes[8..], index)?).ok();
        let first = if version == Version::Go116 { 2 } else { 3 };
        let part = |index: usize| word(first + index).filter(|&at| at <= bytes.len());
        let text = match version {
            Version::Go116 => 0,
            _ => text_start(elf, address)?,
        };
        let table = Self {
            format,
            version,
            text,
            count: word(0).filter(|&count| count <= bytes.len() / 8)?,
            names: part(0)?,
            units: part(1)?,
            paths: part(2)?,
            values: part(3)?,
            functions: part(4)?,
            bytes,
        };
        // Searches rely on the order, and every function must lie in the file.
        let mut last = table.start(0)?;
        for index in 1..=table.count {
            last = table.start(index).filter(|&start| start >= last)?;
        }
        let is_loaded = |address| elf.segments().offset(address).is_some();
        (is_loaded(table.start(0)?) && is_loaded(ElfAddress(last.0.checked_sub(1)?)))
            .then_some(table)
    }

    /// The table from the part that begins `at` on.
    fn part(&self, at: usize) -> &[u8] {
        self.bytes.get(at..).unwrap_or_default()
    }

    /// The size of an entry, and of each of the two numbers in a row of the list of functions.
    fn entry_size(&self) -> usize {
        match self.version {
            Version::Go116 => self.format.word_size(),
            _ => 4,
        }
    }

    fn u32_at(&self, bytes: &[u8], index: usize) -> Option<u32> {
        let bytes = bytes.get(index.checked_mul(4)?..)?.first_chunk()?;
        Some(self.format.endian.read_u32_bytes(*bytes))
    }

    /// The `index`th number in the list of functions.
    fn listed(&self, index: usize) -> Option<u64> {
        let list = self.part(self.functions);
        match self.version {
            Version::Go116 => self.format.word(list, index),
            _ => self.u32_at(list, index).map(u64::from),
        }
    }

    /// Where the `index`th function starts. The list has one more row, for the end of the last.
    fn start(&self, index: usize) -> Option<ElfAddress> {
        Some(ElfAddress(self.text.checked_add(self.listed(2 * index)?)?))
    }

    fn function(&self, index: usize) -> Option<GoFunction<'_>> {
        let record = usize::try_from(self.listed(2 * index + 1)?).ok()?;
        let record = self.part(self.functions).get(record..)?;
        Some(GoFunction {
            table: self,
            start: self.start(index)?,
            next: self.start(index + 1)?,
            record: record.get(self.entry_size()..)?,
        })
    }

    /// The functions, in the order of their addresses.
    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        (0..self.count).filter_map(|index| self.function(index))
    }

    /// The last function that starts at or before `address`, if the table reaches that far.
    pub fn find(&self, address: ElfAddress) -> Option<GoFunction<'_>> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low + (high - low) / 2;
            if self.start(middle)? <= address {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let function = self.function(low.checked_sub(1)?)?;
        (address < function.next).then_some(function)
    }

    /// The function and the line at `address`. Code that was inlined has its own line, but the
    /// function into which it was inlined.
    pub fn line(&self, address: ElfAddress) -> Option<SourceFrame> {
        let function = self.find(address)?;
        let value = |field| {
            let found = function.values(field).find(|it| it.0.contains(&address));
            u32::try_from(found?.1).ok()
        };
        let file = function.field(GoFunction::UNIT)?;
        let file = file.checked_add(value(GoFunction::FILES)?)?;
        let path = self.u32_at(self.part(self.units), file as usize)?;
        Some(SourceFrame {
            function: function.name().into(),
            path: string(self.part(self.paths), path).into(),
            line: value(GoFunction::LINES)?,
        })
    }
}

impl<'a> GoFunction<'a> {
    // The indices of some 32-bit fields of `record`.
    const NAME: usize = 0;
    const FRAME_SIZES: usize = 3;
    const FILES: usize = 4;
    const LINES: usize = 5;
    const UNIT: usize = 7;

    fn field(&self, index: usize) -> Option<u32> {
        self.table.u32_at(self.record, index)
    }

    /// The function's name, such as `main.(*T).method`.
    pub fn name(&self) -> &'a [u8] {
        let names = self.table.part(self.table.names);
        self.field(Self::NAME).map_or(&[], |at| string(names, at))
    }

    /// The function's addresses, without the padding that follows it.
    pub fn range(&self) -> Range<ElfAddress> {
        self.start..self.frame_sizes().last().map_or(self.next, |it| it.0.end)
    }

    /// Whether the function sets the stack pointer in a way that [`Self::frame_sizes`] does not
    /// follow, as those do that switch stacks.
    pub fn moves_stack(&self) -> bool {
        const WRITES_SP: u8 = 2;
        let flags = if self.table.version == Version::Go120 {
            37
        } else {
            33
        };
        let is_flagged = self.record.get(flags).is_some_and(|it| it & WRITES_SP != 0);
        // Go 1.16 has no flags.
        let names = [
            "asmcgocall",
            "cgocallback",
            "mcall",
            "morestack",
            "systemstack",
        ];
        // C calls this, and on arm64 it lays its frame out as C does, which no flag says.
        if self.table.format.machine == elf::EM_AARCH64 && self.name() == b"crosscall2" {
            return true;
        }
        let name = self.name().strip_prefix(b"runtime.");
        match self.table.version {
            Version::Go116 => names.iter().any(|it| Some(it.as_bytes()) == name),
            _ => is_flagged,
        }
    }

    /// For each range of the function, by how many bytes it has lowered the stack pointer.
    pub fn frame_sizes(&self) -> impl Iterator<Item = (Range<ElfAddress>, i32)> + use<'a> {
        self.values(Self::FRAME_SIZES)
    }

    /// Decodes the list that the record's `field` points at. It has pairs of variable-length
    /// numbers: a change of the value, and the length of the code for which the new value holds.
    fn values(&self, field: usize) -> impl Iterator<Item = (Range<ElfAddress>, i32)> + use<'a> {
        let table = self.table;
        let list = self.field(field).filter(|&at| at != 0);
        let list = list.and_then(|at| table.part(table.values).get(at as usize..));
        let mut list = gimli::EndianSlice::new(list.unwrap_or_default(), gimli::LittleEndian);
        let (Self { start, next, .. }, unit) =
            (*self, u64::from(*table.bytes.get(6).unwrap_or(&1)));
        let (mut at, mut value) = (start, -1i32);
        let pairs = std::iter::from_fn(move || {
            let mut number = || u32::try_from(gimli::leb128::read::unsigned(&mut list).ok()?).ok();
            let change = number().filter(|&change| at < next && (change != 0 || at == start))?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let len = u64::from(number().filter(|&len| len > 0)?) * unit;
            let from = at;
            at = ElfAddress(at.0.saturating_add(len)).min(next);
            Some((from..at, value))
        });
        pairs.fuse()
    }
}

/// The address of the first Go function. The header at `table` has it up to Go 1.25, and later only
/// the runtime's `moduledata` does.
fn text_start(elf: &Elf, table: ElfAddress) -> Option<u64> {
    let field = |base: ElfAddress, index: usize| {
        let distance = (index * elf.format.word_size()) as u64;
        pointer(elf, ElfAddress(base.0.checked_add(distance)?))
    };
    match elf.section(".go.module") {
        Some(module) => field(module.address, MODULE_TEXT),
        None => field(ElfAddress(table.0.checked_add(8)?), 2),
    }
}

/// The pointer at `address`. Some linkers leave a zero there, and the value in a relocation.
fn pointer(elf: &Elf, address: ElfAddress) -> Option<u64> {
    let format = elf.format;
    let stored = format.word(&elf.read_loaded(address, 8).ok()?.bytes, 0)?;
    if stored != 0 {
        return Some(stored);
    }
    let (start, size) = (elf.dynamic(elf::DT_RELA)?, elf.dynamic(elf::DT_RELASZ)?);
    let all = elf
        .read_loaded(ElfAddress(start), size.min(MAX_BYTES))
        .ok()?;
    let mut all = all.bytes.chunks_exact(3 * format.word_size());
    format.word(all.find(|it| format.word(it, 0) == Some(address.0))?, 2)
}
