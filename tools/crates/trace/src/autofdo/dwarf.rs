// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads from DWARF which source line each address of the executed functions belongs to.
//!
//! Each function is cut into pieces, within which the line and the chain of inlined calls stay the
//! same. The symbols crate has a reader of lines too, but a compiler's profile also needs
//! discriminators and the first line of each function.

use super::counts::Coverage;
use anyhow::{Context, Result, ensure};
use gimli::{AttributeValue, EndianSlice, RunTimeEndian, UnitOffset};
use oxprof_profile::{BString, ByteSlice};
use oxprof_symbols::ElfAddress;
use std::ops::Range;

/// How deep calls may be inlined. Real code stays below 100.
pub const MAX_INLINING: usize = 500;
/// How many `DW_AT_abstract_origin` and `DW_AT_specification` references are followed from one
/// entry. The limit ends a cycle in damaged DWARF.
const MAX_ORIGINS: usize = 16;

pub type Reader<'a> = EndianSlice<'a, RunTimeEndian>;
type Entry<'u, 'a> = gimli::DebuggingInformationEntry<'u, 'u, Reader<'a>>;
type Unit<'a> = gimli::Unit<Reader<'a>>;

/// A source line, and the discriminator that says which of the line's blocks or copies is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// The line's number, or 0 if the code belongs to no line.
    pub number: u32,
    pub discriminator: u32,
}

/// A function's own code, or a call that was inlined into it.
#[derive(Debug, Default)]
pub struct Scope {
    pub name: BString,
    /// Whether `name` is the mangled symbol rather than the name in the source.
    pub has_linkage_name: bool,
    /// The line of the function's declaration, or 0 if that is unknown.
    pub first_line: u32,
    /// For an inlined call, the index of the calling scope, which is always an earlier one, and the
    /// line of the call.
    pub call: Option<(usize, Line)>,
    ranges: Vec<Range<ElfAddress>>,
}

/// A range of code that belongs to one line in one scope. `scope` is an index into
/// [`Function::scopes`].
#[derive(Debug)]
pub struct Piece {
    pub addresses: Range<ElfAddress>,
    pub scope: usize,
    pub line: Line,
}

/// A function that has code of its own in the binary.
#[derive(Debug)]
pub struct Function {
    pub entry: ElfAddress,
    /// The function itself, and then the calls that were inlined into it.
    pub scopes: Vec<Scope>,
    pub pieces: Vec<Piece>,
    pub producer: Compiler,
    /// Whether this is a `.part` function: the rest of a function whose beginning GCC has split
    /// off.
    pub is_part: bool,
}

/// The compiler, as far as it decides what discriminators mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    /// GCC, with its major version.
    Gcc(u32),
    Llvm,
    Other,
}

/// Describes the functions in which `coverage` has any count.
pub fn functions(dwarf: &gimli::Dwarf<Reader<'_>>, coverage: &Coverage) -> Result<Vec<Function>> {
    let walk = Walk::new(dwarf)?;
    let mut functions = Vec::new();
    for header in &walk.headers {
        // Most compilation units of a large program never ran. This unit is therefore parsed
        // outside the walk's cache, and its memory is freed at once.
        let unit = dwarf.unit(*header)?;
        let ranges = collect(dwarf.unit_ranges(&unit)?)?;
        if ranges.iter().any(|range| coverage.touches(range)) {
            ensure!(
                unit.dwo_id.is_none(),
                "its debug information is split off; build it without -gsplit-dwarf"
            );
            walk.read_unit(&unit, coverage, &mut functions)?;
        }
    }
    Ok(functions)
}

/// Collects the ranges that hold code. The linker leaves the ranges of discarded code at address 0,
/// and these are dropped.
fn collect(mut ranges: gimli::RangeIter<Reader<'_>>) -> Result<Vec<Range<ElfAddress>>> {
    let mut kept = Vec::new();
    while let Some(range) = ranges.next()? {
        if 0 < range.begin && range.begin < range.end {
            kept.push(ElfAddress(range.begin)..ElfAddress(range.end));
        }
    }
    Ok(kept)
}

/// The DWARF of one file, with what it takes to follow references between its compilation units.
struct Walk<'d, 'a> {
    dwarf: &'d gimli::Dwarf<Reader<'a>>,
    headers: Vec<gimli::UnitHeader<Reader<'a>>>,
    /// A cache of the units that other units have referred to, as happens with link-time
    /// optimisation.
    units: Vec<std::cell::OnceCell<Unit<'a>>>,
    /// The file into which `dwz` moved declarations.
    shared: Option<Box<Self>>,
}

impl<'d, 'a> Walk<'d, 'a> {
    fn new(dwarf: &'d gimli::Dwarf<Reader<'a>>) -> gimli::Result<Self> {
        let (mut all, mut headers) = (dwarf.units(), Vec::new());
        while let Some(header) = all.next()? {
            headers.push(header);
        }
        Ok(Self {
            dwarf,
            units: headers.iter().map(|_| std::cell::OnceCell::new()).collect(),
            headers,
            shared: dwarf.sup().map(Self::new).transpose()?.map(Box::new),
        })
    }

    /// Adds the functions of `unit` that ran to `functions`.
    fn read_unit(
        &self,
        unit: &Unit<'a>,
        coverage: &Coverage,
        functions: &mut Vec<Function>,
    ) -> Result<()> {
        let first = functions.len();
        let mut producer = Compiler::Other;
        // The functions and inlined calls that enclose the current entry. Each has its depth in the
        // tree and, if it is part of a function that ran, the indices of that function and of its
        // scope.
        let mut open: Vec<(isize, Option<(usize, usize)>)> = Vec::new();
        let (mut entries, mut depth) = (unit.entries(), 0);
        while let Some((step, entry)) = entries.next_dfs()? {
            depth += step;
            while open.last().is_some_and(|&(outer, _)| outer >= depth) {
                open.pop();
            }
            let inside = open.last().and_then(|&(_, inside)| inside);
            match (entry.tag(), inside) {
                (gimli::DW_TAG_compile_unit, _) => {
                    if let Some(text) = entry.attr_value(gimli::DW_AT_producer)? {
                        producer = producer_of(self.dwarf.attr_string(unit, text)?.slice());
                    }
                }
                (gimli::DW_TAG_subprogram, _) => {
                    let ranges = collect(self.dwarf.die_ranges(unit, entry)?)?;
                    let ran = ranges.iter().any(|range| coverage.touches(range));
                    open.push((depth, ran.then_some((functions.len(), 0))));
                    if ran {
                        functions.push(Function {
                            entry: ranges[0].start,
                            scopes: vec![self.scope(unit, entry, ranges)?],
                            pieces: Vec::new(),
                            producer,
                            is_part: false,
                        });
                    }
                }
                (gimli::DW_TAG_inlined_subroutine, Some((function, parent))) => {
                    ensure!(
                        open.len() <= MAX_INLINING,
                        "calls are inlined more than {MAX_INLINING} deep"
                    );
                    let ranges = collect(self.dwarf.die_ranges(unit, entry)?)?;
                    let mut scope = self.scope(unit, entry, ranges)?;
                    let line = Line {
                        number: number(entry, gimli::DW_AT_call_line)?,
                        discriminator: number(entry, gimli::DW_AT_GNU_discriminator)?,
                    };
                    scope.call = Some((parent, line));
                    let scopes = &mut functions[function].scopes;
                    open.push((depth, Some((function, scopes.len()))));
                    scopes.push(scope);
                }
                _ => {}
            }
        }
        let rows = rows(unit)?;
        for function in &mut functions[first..] {
            function.pieces = cut(&function.scopes, &rows);
        }
        Ok(())
    }

    /// Describes the function or inlined call `entry`. Its name and first line are often only in an
    /// entry that it refers to, so the references are followed, and the first value found is kept.
    fn scope(
        &self,
        unit: &Unit<'a>,
        entry: &Entry<'_, 'a>,
        ranges: Vec<Range<ElfAddress>>,
    ) -> Result<Scope> {
        let mut scope = Scope {
            ranges,
            ..Scope::default()
        };
        let (mut walk, mut unit, mut offset) = (self, unit, entry.offset());
        for _ in 0..MAX_ORIGINS {
            let entry = unit.entry(offset)?;
            let either =
                |a, b| Ok::<_, gimli::Error>(entry.attr_value(a)?.or(entry.attr_value(b)?));
            let linkage_name = either(gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name)?;
            let name = match linkage_name {
                Some(name) if !scope.has_linkage_name => Some(name),
                _ if scope.name.is_empty() => entry.attr_value(gimli::DW_AT_name)?,
                _ => None,
            };
            if let Some(name) = name {
                scope.name = walk.dwarf.attr_string(unit, name)?.slice().into();
                scope.has_linkage_name = linkage_name.is_some();
            }
            if scope.first_line == 0 {
                scope.first_line = number(&entry, gimli::DW_AT_decl_line)?;
            }
            match either(gimli::DW_AT_abstract_origin, gimli::DW_AT_specification)? {
                Some(AttributeValue::UnitRef(origin)) => offset = origin,
                Some(AttributeValue::DebugInfoRef(origin)) => (unit, offset) = walk.find(origin)?,
                Some(AttributeValue::DebugInfoRefSup(origin)) => {
                    walk = walk.shared.as_ref().context("its dwz file is missing")?;
                    (unit, offset) = walk.find(origin)?;
                }
                _ => break,
            }
        }
        Ok(scope)
    }

    /// Resolves a reference across units to the unit and the offset within it.
    fn find(&self, offset: gimli::DebugInfoOffset) -> gimli::Result<(&Unit<'a>, UnitOffset)> {
        let start = |header: &gimli::UnitHeader<_>| header.offset().as_debug_info_offset();
        let after = (self.headers).partition_point(|header| start(header) <= Some(offset));
        let index = after.saturating_sub(1);
        let inside = self
            .headers
            .get(index)
            .and_then(|it| offset.to_unit_offset(it));
        let inside = inside.ok_or(gimli::Error::NoEntryAtGivenOffset)?;
        Ok((self.unit(index)?, inside))
    }

    fn unit(&self, index: usize) -> gimli::Result<&Unit<'a>> {
        if let Some(unit) = self.units[index].get() {
            return Ok(unit);
        }
        let unit = self.dwarf.unit(self.headers[index])?;
        Ok(self.units[index].get_or_init(|| unit))
    }
}

/// The value of a numeric attribute, or 0 if `entry` lacks it.
fn number(entry: &Entry<'_, '_>, name: gimli::DwAt) -> gimli::Result<u32> {
    let value = entry.attr_value(name)?;
    Ok(value.and_then(|value| value.udata_value()).unwrap_or(0) as u32)
}

/// Recognises the compiler in a `DW_AT_producer`. GCC writes, for example, "GNU C17 12.2.0 -O2".
fn producer_of(text: &[u8]) -> Compiler {
    let version = || {
        let word = text
            .strip_prefix(b"GNU ")?
            .fields_with(|c| c == ' ')
            .nth(1)?;
        word.to_str().ok()?.split('.').next()?.parse().ok()
    };
    if text.contains_str("clang") {
        Compiler::Llvm
    } else {
        version().map_or(Compiler::Other, Compiler::Gcc)
    }
}

/// The unit's line table: each address at which a line begins, in order. If several rows have one
/// address, the last of them applies.
fn rows(unit: &Unit<'_>) -> Result<Vec<(ElfAddress, Line)>> {
    let Some(program) = unit.line_program.clone() else {
        return Ok(Vec::new());
    };
    let (mut sequences, mut sequence) = (Vec::new(), Vec::new());
    let mut program = program.rows();
    while let Some((_, row)) = program.next_row()? {
        let number = row.line().filter(|_| !row.end_sequence());
        let line = Line {
            number: number.map_or(0, |number| number.get() as u32),
            discriminator: row.discriminator() as u32,
        };
        sequence.push((ElfAddress(row.address()), line));
        if row.end_sequence() {
            sequences.push(std::mem::take(&mut sequence));
        }
    }
    sequences.retain(|sequence| sequence[0].0 != ElfAddress(0));
    sequences.sort_by_key(|sequence| sequence[0].0);
    let mut rows = sequences.concat();
    rows.sort_by_key(|row| row.0);
    Ok(rows)
}

/// Cuts a function into pieces at each edge of one of its `scopes` and at each of its `rows`.
fn cut(scopes: &[Scope], rows: &[(ElfAddress, Line)]) -> Vec<Piece> {
    let ranges = scopes.iter().flat_map(|scope| &scope.ranges);
    let mut cuts: Vec<_> = ranges.flat_map(|range| [range.start, range.end]).collect();
    for range in &scopes[0].ranges {
        let rows = &rows[rows.partition_point(|row| row.0 < range.start)..];
        let addresses = rows.iter().map(|row| row.0);
        cuts.extend(addresses.take_while(|&address| address < range.end));
    }
    cuts.sort_unstable();
    cuts.dedup();
    // An inner scope comes after the scopes around it, so the innermost scope is the last to be
    // written.
    let mut owners = vec![None; cuts.len()];
    for (index, scope) in scopes.iter().enumerate() {
        for range in &scope.ranges {
            let at = |address| cuts.partition_point(|&cut| cut < address);
            owners[at(range.start)..at(range.end)].fill(Some(index));
        }
    }
    let pieces = cuts.windows(2).zip(owners).filter_map(|(cuts, owner)| {
        let row = rows.partition_point(|row| row.0 <= cuts[0]).checked_sub(1);
        Some(Piece {
            addresses: cuts[0]..cuts[1],
            scope: owner?,
            line: row.map_or(Line::default(), |row| rows[row].1),
        })
    });
    pieces.collect()
}
