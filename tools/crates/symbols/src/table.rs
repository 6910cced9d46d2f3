// SPDX-License-Identifier: MIT OR Apache-2.0

//! A symbol table as the file stores it, matched against sorted addresses: first in one pass, and
//! from then on through an index.
//!
//! A program has tens of thousands of symbols and a profile meets hundreds, so the table is never
//! sorted, and a name is looked at only when its symbol is a candidate.

use crate::elf::{Format, entries, string};
use crate::{Elf, ElfAddress};
use anyhow::{Context, Result};
use object::read::elf::Sym;
use object::{Endian, Endianness, elf};
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;

/// A symbol that may name code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub start: u64,
    pub size: u64,
    name: u32,
    info: u8,
}

/// What the symbols say about one address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Match {
    /// The innermost symbol whose size covers it.
    pub within: Option<Entry>,
    /// The last symbol that starts at or before it.
    pub before: Option<Entry>,
    /// The furthest end of the symbols that start at or before it.
    pub covered: u64,
    /// The start of the first symbol after it.
    pub next: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    format: Format,
    symbols: Vec<u8>,
    strings: Vec<u8>,
    /// Whether each section holds code. Empty if the file has no section headers.
    code: Vec<bool>,
    /// Set once it has been searched.
    searched: OnceLock<()>,
    /// The entries by start, each with the furthest end up to it. One search is cheaper without.
    sorted: OnceLock<Vec<(Entry, u64)>>,
}

impl Table {
    /// The table of type `kind`, if there is one.
    pub fn read(elf: &Elf, kind: u32) -> Result<Option<Self>> {
        let sections = elf.sections();
        if sections.is_empty() && kind == elf::SHT_DYNSYM {
            return Ok(Self::from_dynamic_segment(elf));
        }
        let Some(symbols) = sections.iter().find(|section| section.kind == kind) else {
            return Ok(None);
        };
        let strings = sections.get(symbols.link as usize);
        let strings = strings.context("the symbol table has no strings")?;
        Ok(Some(Self {
            format: elf.format,
            symbols: elf.blob(symbols)?.bytes,
            strings: elf.blob(strings)?.bytes,
            code: sections.iter().map(|section| section.is_code()).collect(),
            ..Self::default()
        }))
    }

    /// Without section headers the table has no stated size: it ends where the next table starts.
    fn from_dynamic_segment(elf: &Elf) -> Option<Self> {
        let (format, value) = (elf.format, |tag| elf.dynamic(tag));
        let start = value(elf::DT_SYMTAB)?;
        let tables = [
            elf::DT_STRTAB,
            elf::DT_VERSYM,
            elf::DT_GNU_HASH,
            elf::DT_HASH,
        ];
        let tables = tables.into_iter().filter_map(value);
        let end = tables.filter(|&table| table > start).min()?;
        let read = |address, size| Some(elf.read_loaded(ElfAddress(address), size).ok()?.bytes);
        Some(Self {
            format,
            symbols: read(start, end - start)?,
            strings: read(value(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?)?,
            ..Self::default()
        })
    }

    /// Adds the symbols of `other`, which has the same sections.
    pub fn extend(&mut self, other: Self) {
        let (size, endian) = (if self.format.wide { 24 } else { 16 }, self.format.endian);
        let Some(base) = u32::try_from(self.strings.len())
            .ok()
            .filter(|_| other.format == self.format)
        else {
            return;
        };
        self.symbols.truncate(self.symbols.len() / size * size);
        // In both classes a symbol begins with the offset of its name.
        for (name, rest) in other
            .symbols
            .chunks_exact(size)
            .filter_map(<[u8]>::split_first_chunk)
        {
            let name = endian.read_u32_bytes(*name).saturating_add(base);
            self.symbols
                .extend(endian.write_u32_bytes(name).iter().chain(rest));
        }
        self.strings.extend(other.strings);
    }

    /// Without the version that a linker appends to some names.
    pub fn name(&self, entry: Entry) -> &[u8] {
        let name = string(&self.strings, entry.name);
        let version = oxprof_profile::ByteSlice::find_byte(name, b'@');
        &name[..version.filter(|&at| at > 0).unwrap_or(name.len())]
    }

    /// The name of the `index`th symbol.
    pub fn name_at(&self, index: usize) -> Option<&[u8]> {
        let name = match self.format.wide {
            true => entries::<elf::Sym64<_>>(&self.symbols).get(index)?.st_name,
            false => entries::<elf::Sym32<_>>(&self.symbols).get(index)?.st_name,
        };
        Some(string(&self.strings, name.get(self.format.endian))).filter(|name| !name.is_empty())
    }

    /// Visits each symbol that may name code.
    #[inline]
    pub fn each(&self, visit: impl FnMut(Entry)) {
        match self.format.wide {
            true => self.each_of::<elf::Sym64<_>>(visit),
            false => self.each_of::<elf::Sym32<_>>(visit),
        }
    }

    fn each_of<S: Sym<Endian = Endianness>>(&self, mut visit: impl FnMut(Entry)) {
        let endian = self.format.endian;
        // The lowest bit of an Arm function's address says that it is Thumb code.
        let mask = !u64::from(self.format.machine == elf::EM_ARM);
        for symbol in entries::<S>(&self.symbols) {
            let (section, name) = (symbol.st_shndx(endian), symbol.st_name(endian));
            let wanted = match symbol.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => section != elf::SHN_UNDEF,
                elf::STT_NOTYPE => {
                    self.code.get(usize::from(section)) == Some(&true) && self.is_label(name)
                }
                _ => false,
            };
            if wanted {
                visit(Entry {
                    start: symbol.st_value(endian).into() & mask,
                    size: symbol.st_size(endian).into(),
                    name,
                    info: symbol.st_info(),
                });
            }
        }
    }

    /// Arm and RISC-V mark code and data with `$x` and `$d`, and `.L` is an assembler's own label.
    fn is_label(&self, name: u32) -> bool {
        let name = self.strings.get(name as usize..).unwrap_or_default();
        !matches!(name, [] | [0 | b'$', ..] | [b'.', b'L', ..])
    }

    /// What the symbols say about each of `addresses`, which are sorted.
    pub fn matches(&self, addresses: &[u64]) -> Vec<Match> {
        let again = self.searched.set(()).is_err();
        let searched = again.then(|| self.search_sorted(addresses)).flatten();
        searched.unwrap_or_else(|| self.search_all(addresses))
    }

    /// `None` if symbols overlap so much that one pass over all of them is quicker.
    fn search_sorted(&self, addresses: &[u64]) -> Option<Vec<Match>> {
        let sorted = self.sorted.get_or_init(|| {
            let mut sorted = Vec::new();
            self.each(|entry| sorted.push((entry, 0)));
            sorted.sort_by_key(|(entry, _)| entry.start);
            sorted.iter_mut().fold(0, |reach, (entry, own)| {
                *own = entry.range().end.max(reach);
                *own
            });
            sorted
        });
        let mut steps = sorted.len() + 4 * addresses.len();
        let search = |&address: &u64| {
            let (below, above) =
                sorted.split_at(sorted.partition_point(|(entry, _)| entry.start <= address));
            let (nearest, covered) = below
                .last()
                .map_or((0, 0), |(entry, reach)| (entry.start, *reach));
            let first =
                below.partition_point(|(entry, reach)| *reach <= address && entry.start < nearest);
            steps = steps.checked_sub(below.len() - first)?;
            let mut found = Match {
                within: None,
                before: None,
                covered,
                next: above.first().map_or(u64::MAX, |(entry, _)| entry.start),
            };
            for &(entry, _) in &below[first..] {
                self.offer(&mut found.before, entry);
                if address - entry.start < entry.size {
                    self.offer(&mut found.within, entry);
                }
            }
            Some(found)
        };
        addresses.iter().map(search).collect()
    }

    fn search_all(&self, addresses: &[u64]) -> Vec<Match> {
        let none = Match {
            within: None,
            before: None,
            covered: 0,
            next: u64::MAX,
        };
        let mut matches = vec![none; addresses.len()];
        let ranks = Ranks::new(addresses);
        self.each(|entry| {
            let first = ranks.count_below(entry.start);
            if let Some(earlier) = matches[..first].last_mut() {
                earlier.next = earlier.next.min(entry.start);
            }
            let Some(later) = matches.get_mut(first) else {
                return;
            };
            self.offer(&mut later.before, entry);
            later.covered = later.covered.max(entry.range().end);
            for (address, later) in addresses[first..].iter().zip(&mut matches[first..]) {
                if address - entry.start >= entry.size {
                    break;
                }
                self.offer(&mut later.within, entry);
            }
        });
        // So far each address knows only of the symbols between itself and its neighbours.
        for index in 1..matches.len() {
            matches[index].before = matches[index].before.or(matches[index - 1].before);
            matches[index].covered = matches[index].covered.max(matches[index - 1].covered);
        }
        for index in (1..matches.len()).rev() {
            matches[index - 1].next = matches[index - 1].next.min(matches[index].next);
        }
        matches
    }

    /// Keeps the symbol that starts later, or the better of two aliases.
    #[inline]
    pub fn offer(&self, best: &mut Option<Entry>, entry: Entry) {
        if best.is_none_or(|best| {
            entry.start > best.start
                || entry.start == best.start && self.merit(entry) > self.merit(best)
        }) {
            *best = Some(entry);
        }
    }

    /// Ranks aliases as perf does, so that both tools call a function the same.
    #[inline(never)]
    fn merit(&self, entry: Entry) -> impl Ord {
        let name = string(&self.strings, entry.name);
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        let (binding, kind) = (entry.info >> 4, entry.info & 0xf);
        (
            entry.size != 0,
            kind != elf::STT_NOTYPE,
            binding != elf::STB_WEAK,
            binding == elf::STB_GLOBAL,
            Reverse(underscores),
            name.len(),
        )
    }
}

impl Entry {
    pub fn range(self) -> Range<u64> {
        self.start..self.start.saturating_add(self.size)
    }

    /// Whether it is a function that picks an implementation, and bears that one's public name.
    pub fn is_resolver(self) -> bool {
        self.info & 0xf == elf::STT_GNU_IFUNC
    }
}

/// Places a value among sorted addresses. Most buckets hold no address, and need no search.
struct Ranks<'a> {
    addresses: &'a [u64],
    base: u64,
    shift: u32,
    /// How many addresses lie below each bucket.
    below: Vec<u32>,
}

impl<'a> Ranks<'a> {
    fn new(addresses: &'a [u64]) -> Self {
        let base = addresses.first().copied().unwrap_or(0);
        let span = addresses.last().map_or(0, |last| last - base);
        let bucket_size = span / (4 * addresses.len() as u64 + 2) + 1;
        let shift = bucket_size.next_power_of_two().ilog2().min(63);
        let mut below = Vec::new();
        for (index, address) in addresses.iter().enumerate() {
            below.resize(((address - base) >> shift) as usize + 1, index as u32);
        }
        below.push(addresses.len() as u32);
        Self {
            addresses,
            base,
            shift,
            below,
        }
    }

    #[inline]
    fn count_below(&self, value: u64) -> usize {
        let bucket = (value.saturating_sub(self.base) >> self.shift) as usize;
        let Some(&[from, to]) = self.below.get(bucket..).and_then(<[u32]>::first_chunk) else {
            return self.addresses.len();
        };
        let near = &self.addresses[from as usize..to as usize];
        from as usize + near.partition_point(|&address| address < value)
    }
}
