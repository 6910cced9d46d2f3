// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the symbols around a batch of addresses.
//!
//! A program has tens of thousands of symbols, and a profile meets only hundreds. So the first
//! search sorts the addresses and not the symbols, and makes one pass over the table as the file
//! stores it. A sorted index is built only if there is a second search. A name is read only when
//! its symbol is a candidate.

use crate::elf::{Format, entries, string};
use crate::{Elf, ElfAddress, Section};
use anyhow::{Context, Result};
use object::read::elf::Sym;
use object::{Endian, Endianness, elf};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::OnceLock;

/// A symbol that may name code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub start: ElfAddress,
    pub size: u64,
    /// The offset of the name in the string table.
    name: u32,
    /// The symbol's `st_info`, which holds its type and its binding.
    info: u8,
    /// The table of versions says that this is not the default version of the name.
    pub is_obsolete: bool,
}

/// What the symbols say about one address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Match {
    /// The innermost symbol whose size covers the address.
    pub within: Option<Entry>,
    /// The last symbol that starts at or before the address.
    pub before: Option<Entry>,
    /// The furthest end of the symbols that start at or before the address.
    pub covered: ElfAddress,
    /// The start of the first symbol after the address.
    pub next: ElfAddress,
}

/// A copy of a file's `.symtab` or `.dynsym`, with its strings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SymbolTable {
    format: Format,
    #[serde(with = "serde_bytes")]
    symbols: Vec<u8>,
    #[serde(with = "serde_bytes")]
    strings: Vec<u8>,
    /// The version of each of the first symbols. Only `.dynsym` has such a table.
    #[serde(with = "serde_bytes")]
    versions: Vec<u8>,
    /// Whether the file's linker is one that can fold functions.
    linker_folds: bool,
    /// Whether each section holds code. Empty if the file has no section headers.
    code: Vec<bool>,
    /// Set by the first search.
    #[serde(skip)]
    searched: OnceLock<()>,
    /// The entries in the order of their starts, each with the furthest end of it and those before
    /// it. The second search builds this index.
    #[serde(skip)]
    sorted: OnceLock<Vec<(Entry, ElfAddress)>>,
}

impl SymbolTable {
    /// Reads the table of type `kind`, which is `SHT_SYMTAB` or `SHT_DYNSYM`, if `elf` has one.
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
        let versions = sections.iter().find(|it| it.kind == elf::SHT_GNU_VERSYM);
        let versions = versions.filter(|_| kind == elf::SHT_DYNSYM);
        let contents = |section: Option<&Section>| Some(elf.blob(section?).ok()?.bytes);
        let comment = contents(elf.section(".comment")).unwrap_or_default();
        Ok(Some(Self {
            versions: contents(versions).unwrap_or_default(),
            linker_folds: oxprof_alias::names_folding_linker(&comment)
                || elf.section(oxprof_alias::GOLD_SECTION).is_some(),
            format: elf.format,
            symbols: elf.blob(symbols)?.bytes,
            strings: elf.blob(strings)?.bytes,
            code: sections.iter().map(|section| section.is_code()).collect(),
            ..Self::default()
        }))
    }

    /// Reads the dynamic symbols of a file that has no section headers. The dynamic segment does
    /// not state the table's size, so the table is taken to end where the next table starts.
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

    /// Whether any symbol's name has `text` in it.
    pub fn mentions(&self, text: &[u8]) -> bool {
        oxprof_profile::ByteSlice::contains_str(&self.strings[..], text)
    }

    /// The CRC-32 of the symbols and their names.
    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&self.symbols);
        sum.update(&self.strings);
        sum.finalize()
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

    /// The name of `entry`, without the `@VERSION` that a linker appends to some names.
    pub fn name(&self, entry: Entry) -> &[u8] {
        self.alias(entry).name
    }

    /// The name to show for each of `functions`: its best alias, or the names of all the functions
    /// that were folded into it. Such lists may take `room` bytes in all, and further ones are empty.
    pub fn shown_names(&self, functions: &[Entry], mut room: usize) -> Vec<Vec<u8>> {
        let starts = functions
            .iter()
            .map(|function| (function.start, Vec::new()));
        let mut symbols: FxHashMap<_, _> = starts.collect();
        if let Some(sorted) = self.sorted.get() {
            for (start, found) in &mut symbols {
                let from = &sorted[sorted.partition_point(|(entry, _)| entry.start < *start)..];
                let here = from.iter().take_while(|(entry, _)| entry.start == *start);
                found.extend(here.map(|&(entry, _)| self.alias(entry)));
            }
        } else if !functions.is_empty() {
            self.each(|entry| {
                if let Some(found) = symbols.get_mut(&entry.start) {
                    found.push(self.alias(entry));
                }
            });
        }
        let shown = |function: &Entry| {
            let mut alike = symbols[&function.start].clone();
            alike.retain(|symbol| symbol.size == function.size);
            let mut chosen = oxprof_alias::choose(&mut alike, self.linker_folds).to_vec();
            if chosen.len() > 1 {
                room = room.saturating_sub(oxprof_alias::spell(&chosen).map(<[u8]>::len).sum());
                if room == 0 {
                    return Vec::new();
                }
            }
            // The variants of a constructor, and the instances of a generic Rust function, differ
            // only in parts of their names that are not shown.
            if (2..=oxprof_alias::MAX_NAMES).contains(&chosen.len()) {
                let mut seen = rustc_hash::FxHashSet::default();
                chosen.retain(|symbol| seen.insert(crate::demangle(symbol.name)));
            }
            Vec::from_iter(oxprof_alias::spell(&chosen)).concat()
        };
        functions.iter().map(shown).collect()
    }

    /// The name of the `index`th symbol.
    pub fn name_at(&self, index: usize) -> Option<&[u8]> {
        let name = if self.format.wide {
            entries::<elf::Sym64<_>>(&self.symbols).get(index)?.st_name
        } else {
            entries::<elf::Sym32<_>>(&self.symbols).get(index)?.st_name
        };
        Some(string(&self.strings, name.get(self.format.endian))).filter(|name| !name.is_empty())
    }

    /// Visits each symbol that may name code.
    #[inline]
    pub fn each(&self, visit: impl FnMut(Entry)) {
        if self.format.wide {
            self.each_of::<elf::Sym64<_>>(visit);
        } else {
            self.each_of::<elf::Sym32<_>>(visit);
        }
    }

    fn each_of<S: Sym<Endian = Endianness>>(&self, mut visit: impl FnMut(Entry)) {
        let endian = self.format.endian;
        // The lowest bit of an Arm function's address says that it is Thumb code.
        let mask = !u64::from(self.format.machine == elf::EM_ARM);
        let versions = entries::<elf::Versym<Endianness>>(&self.versions);
        for (index, symbol) in entries::<S>(&self.symbols).iter().enumerate() {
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
                    start: ElfAddress(symbol.st_value(endian).into() & mask),
                    size: symbol.st_size(endian).into(),
                    name,
                    info: symbol.st_info(),
                    is_obsolete: (versions.get(index))
                        .is_some_and(|it| it.0.get(endian) & elf::VERSYM_HIDDEN != 0),
                });
            }
        }
    }

    /// Whether a symbol without a type is a label that a programmer wrote. Arm and RISC-V
    /// assemblers add `$x` and `$d` to mark code and data, and names that begin with `.L` are an
    /// assembler's own.
    fn is_label(&self, name: u32) -> bool {
        let name = self.strings.get(name as usize..).unwrap_or_default();
        !matches!(name, [] | [0 | b'$', ..] | [b'.', b'L', ..])
    }

    /// What the symbols say about each of `addresses`, which are sorted.
    pub fn matches(&self, addresses: &[ElfAddress]) -> Vec<Match> {
        let again = self.searched.set(()).is_err();
        let searched = again.then(|| self.search_sorted(addresses)).flatten();
        searched.unwrap_or_else(|| self.search_all(addresses))
    }

    /// Searches with the sorted index. Gives up if symbols overlap so much that
    /// [`Self::search_all`] is quicker.
    fn search_sorted(&self, addresses: &[ElfAddress]) -> Option<Vec<Match>> {
        let sorted = self.sorted.get_or_init(|| {
            let mut sorted = Vec::new();
            self.each(|entry| sorted.push((entry, ElfAddress(0))));
            sorted.sort_by_key(|(entry, _)| entry.start);
            sorted
                .iter_mut()
                .fold(ElfAddress(0), |reach, (entry, own)| {
                    *own = entry.range().end.max(reach);
                    *own
                });
            sorted
        });
        let mut steps = sorted.len() + 4 * addresses.len();
        let search = |&address: &ElfAddress| {
            let (below, above) =
                sorted.split_at(sorted.partition_point(|(entry, _)| entry.start <= address));
            let last = below.last().map(|(entry, reach)| (entry.start, *reach));
            let (nearest, covered) = last.unwrap_or_default();
            // The candidates are the nearest symbols, and all from the first that reaches past the
            // address.
            let first =
                below.partition_point(|(entry, reach)| *reach <= address && entry.start < nearest);
            steps = steps.checked_sub(below.len() - first)?;
            let mut found = Match {
                within: None,
                before: None,
                covered,
                next: above
                    .first()
                    .map_or(ElfAddress::MAX, |(entry, _)| entry.start),
            };
            for &(entry, _) in &below[first..] {
                self.offer(&mut found.before, entry);
                if address.0 - entry.start.0 < entry.size {
                    self.offer(&mut found.within, entry);
                }
            }
            Some(found)
        };
        addresses.iter().map(search).collect()
    }

    /// Searches by one pass over all symbols, each of which is offered to the addresses around it.
    fn search_all(&self, addresses: &[ElfAddress]) -> Vec<Match> {
        let none = Match {
            within: None,
            before: None,
            covered: ElfAddress(0),
            next: ElfAddress::MAX,
        };
        let mut matches = vec![none; addresses.len()];
        let index = AddressIndex::new(addresses);
        self.each(|entry| {
            let first = index.count_below(entry.start);
            if let Some(earlier) = matches[..first].last_mut() {
                earlier.next = earlier.next.min(entry.start);
            }
            let Some(later) = matches.get_mut(first) else {
                return;
            };
            self.offer(&mut later.before, entry);
            later.covered = later.covered.max(entry.range().end);
            for (address, later) in addresses[first..].iter().zip(&mut matches[first..]) {
                if address.0 - entry.start.0 >= entry.size {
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

    /// Replaces `best` with `entry` if `entry` starts later, or is a better alias at the same
    /// address.
    #[inline]
    pub fn offer(&self, best: &mut Option<Entry>, entry: Entry) {
        if best.is_none_or(|best| {
            entry.start > best.start
                || entry.start == best.start && self.alias(entry).order() < self.alias(best).order()
        }) {
            *best = Some(entry);
        }
    }

    #[inline(never)]
    fn alias(&self, entry: Entry) -> oxprof_alias::Symbol<'_> {
        let name = string(&self.strings, entry.name);
        let mut symbol = oxprof_alias::Symbol::new(name, entry.info, entry.size);
        symbol.is_obsolete |= entry.is_obsolete;
        symbol
    }
}

impl Entry {
    pub fn range(self) -> Range<ElfAddress> {
        self.start..ElfAddress(self.start.0.saturating_add(self.size))
    }

    /// Whether this is a label without a type, which may lie inside a function.
    pub fn is_label(self) -> bool {
        self.info & 0xf == elf::STT_NOTYPE
    }

    /// Whether this is an IFUNC resolver: a function that picks an implementation at load time, and
    /// whose symbol has the implementation's public name.
    pub fn is_resolver(self) -> bool {
        self.info & 0xf == elf::STT_GNU_IFUNC
    }
}

/// Finds how many of some sorted addresses lie below a value.
///
/// The span of the addresses is divided into buckets of `1 << shift` bytes from `base`. Most
/// buckets hold no address, so most values need no search.
struct AddressIndex<'a> {
    addresses: &'a [ElfAddress],
    base: u64,
    shift: u32,
    /// How many addresses lie below each bucket.
    below: Vec<u32>,
}

impl<'a> AddressIndex<'a> {
    fn new(addresses: &'a [ElfAddress]) -> Self {
        let base = addresses.first().map_or(0, |first| first.0);
        let span = addresses.last().map_or(0, |last| last.0 - base);
        let bucket_size = span / (4 * addresses.len() as u64 + 2) + 1;
        let shift = bucket_size.next_power_of_two().ilog2().min(63);
        let mut below = Vec::new();
        for (index, address) in addresses.iter().enumerate() {
            below.resize(((address.0 - base) >> shift) as usize + 1, index as u32);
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
    fn count_below(&self, value: ElfAddress) -> usize {
        let bucket = (value.0.saturating_sub(self.base) >> self.shift) as usize;
        let Some(&[from, to]) = self.below.get(bucket..).and_then(<[u32]>::first_chunk) else {
            return self.addresses.len();
        };
        let near = &self.addresses[from as usize..to as usize];
        from as usize + near.partition_point(|&address| address < value)
    }
}
