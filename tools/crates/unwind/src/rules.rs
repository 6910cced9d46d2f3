// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the unwind rule for each file offset of an ELF file.
//!
//! Most rules come from `.eh_frame`. Two kinds of code that it does not cover get rules too: PLT
//! stubs, whose effect on the stack is known, and large stretches of code that keep frame pointers.

use crate::cfi::Section;
use crate::rule::{MAX_ROWS, Machine, Row, Rule, form};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_symbols::{ElfAddress, Image};
use std::ops::Range;
use std::sync::Arc;

/// Code without FDEs is unwound by frame pointers if it is at least this long. A short gap is
/// usually a few assembly routines, about which nothing can be assumed. A long one comes from a
/// compiler that keeps frame pointers instead, such as Go's or the one for V8's builtins.
const WIDE_GAP: u64 = 512 << 10;

/// The offset in an x86-64 PLT stub from which a lazy stub has pushed its relocation index. Stubs
/// of other kinds have jumped away before this offset.
const STUB_HAS_PUSHED: u64 = 11;

/// Returns the architecture whose ELF `e_machine` is `number`, if its stacks can be unwound.
pub fn machine(number: u16) -> Option<Machine> {
    match number {
        62 => Some(Machine::X86_64),
        183 => Some(Machine::Arm64),
        _ => None,
    }
}

/// Returns the rule for `address` from the `.eh_frame` that a JIT gave for a piece of its code.
/// `section` is the address from which the relative pointers in `eh_frame` count.
pub fn jit_rule(
    machine: Machine,
    eh_frame: &[u8],
    RuntimeAddress(section): RuntimeAddress,
    RuntimeAddress(address): RuntimeAddress,
) -> Rule {
    let section = Section::new(machine, eh_frame, section);
    let entry = section.entries().find(|entry| entry.contains(address));
    let rule = entry.map(|entry| section.rule(&entry, address - entry.initial_address()));
    rule.unwrap_or_default()
}

/// The unwind rules of one ELF file.
///
/// Creating this value only indexes the file's functions. [`Self::at`] then evaluates one
/// function's call frame information, which is cheap enough for unwinding a stack copy.
/// [`Self::table`] evaluates all of it, to make an unwind table for the driver. Both give the same
/// rule for an offset.
#[derive(Debug)]
pub struct Rules {
    image: Arc<Image>,
    machine: Machine,
    /// For each function, the file offset of its code and the offset of its frame description entry
    /// (FDE) in `.eh_frame`. The list is sorted by the first.
    functions: Vec<(u64, usize)>,
    /// The file offsets of the PLT stubs, sorted by start.
    stubs: Vec<Range<u64>>,
}

impl Rules {
    /// Indexes the functions of `image`. Returns `None` unless it is a 64-bit file for x86-64 or
    /// arm64.
    pub fn new(image: Arc<Image>) -> Option<Self> {
        let machine = machine(image.machine()).filter(|_| image.is_64_bit())?;
        let mut rules = Self {
            image,
            machine,
            functions: Vec::new(),
            stubs: Vec::new(),
        };
        let listed = rules.listed().unwrap_or_else(|| {
            let section = rules.section();
            let entries = section.entries();
            entries
                .map(|it| (it.initial_address(), it.offset()))
                .collect()
        });
        let offset = |address| Some(rules.image.segments().offset(ElfAddress(address))?.0);
        let functions = listed.into_iter();
        let functions = functions.filter_map(|(start, entry)| Some((offset(start)?, entry)));
        let stubs = rules.image.stubs().filter_map(|stub| {
            let start = offset(stub.start)?;
            Some(start..start.checked_add(stub.end - stub.start)?)
        });
        (rules.functions, rules.stubs) = (functions.collect(), stubs.collect());
        rules.functions.sort_by_key(|function| function.0);
        rules.stubs.sort_by_key(|stub| stub.start);
        Some(rules)
    }

    /// Reads the address and the FDE offset of each function from `.eh_frame_hdr`, which is faster
    /// than scanning `.eh_frame`. Returns `None` unless that section has the encoding that linkers
    /// use: version 1, a 32-bit count, and 32-bit pointers that count from the section's start.
    fn listed(&self) -> Option<Vec<(u64, usize)>> {
        let tables = self.image.unwind_tables();
        let (&[1, 0x1b, 0x03, 0x3b, _, _, _, _, ref count @ ..], pairs) =
            tables.eh_frame_hdr.bytes.split_first_chunk::<12>()?
        else {
            return None;
        };
        let field = |bytes: &[u8]| {
            let distance = i32::from_le_bytes(*bytes.first_chunk()?);
            Some((tables.eh_frame_hdr.address.0).wrapping_add_signed(distance.into()))
        };
        let pairs = pairs
            .chunks_exact(8)
            .take(u32::from_le_bytes(*count) as usize);
        let functions = pairs.map(|pair| {
            let entry = field(&pair[4..])?.checked_sub(tables.eh_frame.address.0)?;
            Some((field(pair)?, entry as usize))
        });
        functions.collect()
    }

    fn section(&self) -> Section<'_> {
        let eh_frame = &self.image.unwind_tables().eh_frame;
        Section::new(self.machine, &eh_frame.bytes, eh_frame.address.0)
    }

    /// Returns the size of the file's `.eh_frame`, as a measure of how much work [`Self::table`]
    /// is.
    pub fn bytes(&self) -> usize {
        self.image.unwind_tables().eh_frame.bytes.len()
    }

    /// Returns the rule for the byte at `offset`. Its form is [`form::NONE`] if nothing is known.
    pub fn at(&self, FileOffset(offset): FileOffset) -> Rule {
        let piece = self.functions.partition_point(|it| it.0 <= offset);
        let mut found = Rule::default();
        self.piece(&mut self.section(), piece, |start, rule| {
            if start <= offset {
                found = rule;
            }
        });
        found
    }

    /// Compiles the file's unwind table. Returns `None` if the table would have more than
    /// [`MAX_ROWS`] rows, or an offset that does not fit in 32 bits.
    pub fn table(&self) -> Option<Vec<Row>> {
        let (mut section, mut rows) = (self.section(), Vec::<Row>::new());
        let mut fits = true;
        for piece in 0..=self.functions.len() {
            self.piece(&mut section, piece, |start, rule| {
                fits &= start <= u32::MAX.into();
                let start = start as u32;
                if rows.last().is_some_and(|last| last.start == start) {
                    rows.pop();
                }
                if rows.last().is_none_or(|last| last.rule != rule) {
                    rows.push(Row { start, rule });
                }
            });
            if !fits || rows.len() > MAX_ROWS {
                return None;
            }
        }
        Some(rows)
    }

    /// Calls `emit` with the start and the rule of each range in one piece of the file.
    ///
    /// The starts of the functions cut the file into pieces. Piece `index` reaches from the start
    /// of function `index - 1`, or of the file, to the start of function `index`. The starts that
    /// `emit` gets never fall, and of two rules with the same start the later one counts.
    fn piece<'a>(&self, section: &mut Section<'a>, index: usize, mut emit: impl FnMut(u64, Rule)) {
        let next = self.functions.get(index).map_or(u64::MAX, |it| it.0);
        let mut end = 0;
        if let Some(&(start, entry)) = self.functions[..index].last() {
            end = start;
            if let Some(entry) = section.entry(entry) {
                section.rules(&entry, next - start, |range, rule| {
                    emit(start + range.start, rule);
                    end = start + range.end;
                });
            }
        }
        if end < next {
            self.gap(end..next, emit);
        }
    }

    /// Calls `emit` like [`Self::piece`], for a range that no FDE covers. PLT stubs get their known
    /// rules. The rest is unwound by frame pointers if it has [`WIDE_GAP`] bytes of code, and
    /// otherwise has no rule.
    fn gap(&self, gap: Range<u64>, mut emit: impl FnMut(u64, Rule)) {
        let code = self.image.segments().iter().filter(|it| it.executable);
        let width = |segment: &oxprof_symbols::Segment| {
            let end = segment.offset.0.saturating_add(segment.size);
            end.min(gap.end)
                .saturating_sub(segment.offset.0.max(gap.start))
        };
        let is_wide = || gap.end - gap.start >= WIDE_GAP && code.map(width).max() >= Some(WIDE_GAP);
        let around = if is_wide() {
            Rule::bare(form::FRAME_POINTER)
        } else {
            Rule::default()
        };
        emit(gap.start, around);

        let mut end = gap.start;
        let first = self.stubs.partition_point(|stub| stub.start < gap.start);
        for stub in self.stubs[first..]
            .iter()
            .take_while(|it| it.end <= gap.end)
        {
            if stub.start < end {
                continue;
            }
            emit(stub.start, self.stub_rule(0));
            if self.machine == Machine::X86_64 && stub.end - stub.start > STUB_HAS_PUSHED {
                emit(stub.start + STUB_HAS_PUSHED, self.stub_rule(8));
            }
            end = stub.end;
            if end < gap.end {
                emit(end, around);
            }
        }
    }

    /// Returns the rule for code that, since it was called, has only pushed `bytes` onto the stack.
    fn stub_rule(&self, bytes: i32) -> Rule {
        let (form, offset, link) = match self.machine {
            Machine::X86_64 => (form::PLAIN, 8 + bytes, -8),
            Machine::Arm64 => (form::IN_REGISTER, bytes, 30),
        };
        Rule {
            offset,
            link,
            base: self.machine.sp(),
            ..Rule::bare(form)
        }
    }
}
