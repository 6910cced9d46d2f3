// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts the functions that ran into pieces of one source line in one inlined call.

use super::counts::Coverage;
use anyhow::{Context, Result, ensure};
use gimli::{AttributeValue, EndianSlice, RunTimeEndian, UnitOffset};
use oxprof_profile::{BString, ByteSlice};
use std::ops::Range;

/// How deep calls may be inlined. Real code stays below 100.
pub const MAX_INLINING: usize = 500;
/// How long a chain of origins and specifications may be.
const MAX_ORIGINS: usize = 16;

pub type Reader<'a> = EndianSlice<'a, RunTimeEndian>;
type Entry<'u, 'a> = gimli::DebuggingInformationEntry<'u, 'u, Reader<'a>>;
type Unit<'a> = gimli::Unit<Reader<'a>>;

/// A line, and which of its blocks or copies is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// 0 if the code belongs to none.
    pub number: u32,
    pub discriminator: u32,
}

/// A function's own code, or a call that was inlined into it.
#[derive(Debug, Default)]
pub struct Scope {
    pub name: BString,
    /// `name` is the symbol, not just the name in the source.
    pub has_linkage_name: bool,
    /// The line of the declaration; 0 if unknown.
    pub first_line: u32,
    /// The scope that it was inlined into, which comes earlier, and the line of the call.
    pub call: Option<(usize, Line)>,
    ranges: Vec<Range<u64>>,
}

#[derive(Debug)]
pub struct Piece {
    pub addresses: Range<u64>,
    pub scope: usize,
    pub line: Line,
}

#[derive(Debug)]
pub struct Function {
    pub entry: u64,
    /// The first is the function itself.
    pub scopes: Vec<Scope>,
    pub pieces: Vec<Piece>,
    pub producer: Producer,
    /// It is the rest of a function whose beginning GCC has split off.
    pub is_part: bool,
}

/// The compiler, as far as it decides what discriminators mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Producer {
    /// With its major version.
    Gcc(u32),
    Llvm,
    Other,
}

/// The functions that `coverage` touches.
pub fn functions(dwarf: &gimli::Dwarf<Reader<'_>>, coverage: &Coverage) -> Result<Vec<Function>> {
    let walk = Walk::new(dwarf)?;
    let mut functions = Vec::new();
    for header in &walk.headers {
        // Most units of a large program never ran, so none is kept for having been asked.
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

/// The ranges that hold code. What the linker discarded is left at address 0.
fn collect(mut ranges: gimli::RangeIter<Reader<'_>>) -> Result<Vec<Range<u64>>> {
    let mut kept = Vec::new();
    while let Some(range) = ranges.next()? {
        if 0 < range.begin && range.begin < range.end {
            kept.push(range.begin..range.end);
        }
    }
    Ok(kept)
}

struct Walk<'d, 'a> {
    dwarf: &'d gimli::Dwarf<Reader<'a>>,
    headers: Vec<gimli::UnitHeader<Reader<'a>>>,
    /// The units that other units refer to, as happens with link-time optimisation.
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

    fn read_unit(
        &self,
        unit: &Unit<'a>,
        coverage: &Coverage,
        functions: &mut Vec<Function>,
    ) -> Result<()> {
        let first = functions.len();
        let mut producer = Producer::Other;
        // The entries that enclose this one: depth, and function and scope if it ran.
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

    /// Takes each fact from the first entry that has it, on the way to the declaration.
    fn scope(
        &self,
        unit: &Unit<'a>,
        entry: &Entry<'_, 'a>,
        ranges: Vec<Range<u64>>,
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

fn number(entry: &Entry<'_, '_>, name: gimli::DwAt) -> gimli::Result<u32> {
    let value = entry.attr_value(name)?;
    Ok(value.and_then(|value| value.udata_value()).unwrap_or(0) as u32)
}

/// GCC writes, for example, "GNU C17 12.2.0 -O2".
fn producer_of(text: &[u8]) -> Producer {
    let version = || {
        let word = text
            .strip_prefix(b"GNU ")?
            .fields_with(|c| c == ' ')
            .nth(1)?;
        word.to_str().ok()?.split('.').next()?.parse().ok()
    };
    if text.contains_str("clang") {
        Producer::Llvm
    } else {
        version().map_or(Producer::Other, Producer::Gcc)
    }
}

/// Each address where a line begins, in order. Of several at one address, the last holds.
fn rows(unit: &Unit<'_>) -> Result<Vec<(u64, Line)>> {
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
        sequence.push((row.address(), line));
        if row.end_sequence() {
            sequences.push(std::mem::take(&mut sequence));
        }
    }
    sequences.retain(|sequence| sequence[0].0 != 0);
    sequences.sort_by_key(|sequence| sequence[0].0);
    let mut rows = sequences.concat();
    rows.sort_by_key(|row| row.0);
    Ok(rows)
}

fn cut(scopes: &[Scope], rows: &[(u64, Line)]) -> Vec<Piece> {
    let ranges = scopes.iter().flat_map(|scope| &scope.ranges);
    let mut cuts: Vec<u64> = ranges.flat_map(|range| [range.start, range.end]).collect();
    for range in &scopes[0].ranges {
        let rows = &rows[rows.partition_point(|row| row.0 < range.start)..];
        let addresses = rows.iter().map(|row| row.0);
        cuts.extend(addresses.take_while(|&address| address < range.end));
    }
    cuts.sort_unstable();
    cuts.dedup();
    // An inner scope comes after the scopes around it, and paints over them.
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
