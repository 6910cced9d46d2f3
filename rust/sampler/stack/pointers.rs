// SPDX-License-Identifier: GPL-2.0

//! Finds out what the words of a stack copy point at.
//!
//! By the time that the reader unwinds a copy, the process's mappings may have changed or gone. So each
//! word that could be a return address is looked up during the interrupt, and the sample carries the
//! mappings of code that those words point into.

use crate::abi::{attachment, Frame, RuntimeAddress, HOLE};
use crate::channel::{record::Writer, Notes};
use crate::sampler::config::Config;
use crate::sampler::frames::Frames;
use crate::sys::mapping_cache::{Layout, Mappings, Span};
use crate::sys::uaccess::UserMemory;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The most mappings and gaps that are looked up for one copy. The copy ends before a word that
/// points into one more.
const MAX_REGIONS: usize = 128;

/// The most addresses for which one copy carries the instructions that they point at.
const MAX_TEXTS: usize = 128;

/// The most comparisons of words with texts in one copy, which a program could
/// otherwise drive into the millions. Real stacks need a few for each word.
const MAX_EFFORT: usize = 1 << 17;

/// The most words that [`Pointers::write`] writes.
pub(super) const WORDS: usize = (1 + 3 * MAX_REGIONS) + (1 + 2 * MAX_TEXTS);

/// How many regions are kept. A byte can index them.
const KEPT_REGIONS: usize = 2 * MAX_REGIONS;
static_assert!(KEPT_REGIONS == 1 << u8::BITS);
const HINTS: usize = 2048;

/// A mapping or a gap.
#[derive(Clone, Copy, Default)]
struct Region {
    span: Span,
    kind: Kind,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Data,
    Code,
    /// It held code for an earlier copy. A file can be written while it stays mapped, so code is looked
    /// up for each copy.
    EarlierCode,
}

/// What the words of the current copy point at.
///
/// The copies of one process point into the same regions again and again, so the regions are kept for as
/// long as no mapping changes.
pub(super) struct Pointers {
    /// The regions, in the order in which they were found.
    regions: KVec<Region>,
    /// The start and the index of each, sorted, because a runtime's heap can have hundreds.
    sorted: KVec<(u64, u8)>,
    /// For each region, the first and the number of the return addresses that need no further look.
    settled: [[u64; 2]; KEPT_REGIONS],
    /// The index of the region that a page is likely to be in.
    hints: [u8; HINTS],
    /// How many regions have been looked up for the current copy.
    looked_up: usize,
    /// The layout in which the regions were found.
    layout: Option<Layout>,
    /// Addresses in anonymous code, each with the eight bytes that it points at.
    texts: KVec<[u64; 2]>,
    /// The comparisons that have been made for the current copy.
    effort: usize,
}

#[inline(always)]
fn hint(address: u64) -> usize {
    (address >> 12) as usize % HINTS
}

/// What it takes to resolve an address.
pub(super) struct Lookup<'a, 'b> {
    pub(super) mappings: &'a mut Mappings<'b>,
    pub(super) notes: &'a mut Notes,
    pub(super) config: &'a Config,
}

impl Lookup<'_, '_> {
    /// The mapping or the gap that holds `address`.
    #[inline(never)]
    fn region(&mut self, address: u64) -> Region {
        let code = |span| Region {
            span,
            kind: Kind::Code,
        };
        if let Some(span) = self.mappings.cached(address) {
            return code(span);
        }
        let region = self.mappings.space().region(address);
        if !region.executable {
            let (span, kind) = (Span::new(region.range, 0), Kind::Data);
            return Region { span, kind };
        }
        let frames = Frames::new(self.config, self.notes, self.mappings.space());
        let span = self.mappings.find(address, frames);
        let page = address & !(PAGE_SIZE as u64 - 1);
        let first = Frame::Unknown(RuntimeAddress(page)).word();
        code(span.unwrap_or_else(|_| Span::new(page..page + PAGE_SIZE as u64, first)))
    }
}

impl Pointers {
    pub(super) fn new() -> Result<KBox<Self>> {
        let this = try_init!(Self {
            regions: KVec::with_capacity(KEPT_REGIONS, GFP_KERNEL)?,
            sorted: KVec::with_capacity(KEPT_REGIONS, GFP_KERNEL)?,
            settled <- pin_init::init_zeroed(),
            hints <- pin_init::init_zeroed(),
            looked_up: 0,
            layout: None,
            texts: KVec::with_capacity(MAX_TEXTS, GFP_KERNEL)?,
            effort: 0,
        });
        KBox::init(this, GFP_KERNEL)
    }

    /// Begins a copy in an address space that has this `layout`.
    pub(super) fn begin(&mut self, layout: Option<Layout>) {
        let keeps = layout.is_some() && layout == self.layout && self.regions.len() <= MAX_REGIONS;
        for (region, settled) in self.regions.iter_mut().zip(&mut self.settled) {
            if region.kind == Kind::Code || !keeps {
                (region.kind, settled[1]) = (Kind::EarlierCode, 0);
            }
        }
        if !keeps {
            self.regions.clear();
            self.sorted.clear();
        }
        self.texts.clear();
        (self.layout, self.looked_up, self.effort) = (layout, 0, 0);
    }

    /// Whether any word so far has pointed into anonymous code.
    pub(super) fn has_texts(&self) -> bool {
        !self.texts.is_empty()
    }

    /// Looks up `address` in case it is a return address. Returns false if a limit has been
    /// reached, so that the copy must end before this word.
    #[inline(always)]
    pub(super) fn note(
        &mut self,
        address: u64,
        lookup: &mut Lookup<'_, '_>,
        memory: &mut UserMemory<'_>,
    ) -> bool {
        if !super::may_be_address(address) {
            return true;
        }
        let [start, len] = self.settled[usize::from(self.hints[hint(address)])];
        address.wrapping_sub(start) < len || self.search(address, lookup, memory)
    }

    #[inline(never)]
    fn search(
        &mut self,
        address: u64,
        lookup: &mut Lookup<'_, '_>,
        memory: &mut UserMemory<'_>,
    ) -> bool {
        let call = address - 1;
        let holds = |index: &u8| {
            let region = self.regions.get(usize::from(*index));
            region.is_some_and(|it| it.span.translate(call).is_some())
        };
        let mut after = 0;
        let found = Some(self.hints[hint(address)]).filter(holds).or_else(|| {
            after = self.sorted.partition_point(|it| it.0 <= call);
            Some(self.sorted.get(after.wrapping_sub(1))?.1).filter(holds)
        });
        let index = found.unwrap_or(self.regions.len() as u8);
        let Region { span, kind } = match self.regions.get_mut(usize::from(index)) {
            Some(region) if found.is_some() && region.kind != Kind::EarlierCode => *region,
            _ if self.looked_up == MAX_REGIONS => return false,
            earlier => {
                let region = lookup.region(call);
                self.looked_up += 1;
                if let Some(earlier) = earlier {
                    *earlier = region;
                } else {
                    let _ = self.regions.push_within_capacity(region);
                    let place = (region.span.start(), index);
                    let _ = self.sorted.insert_within_capacity(after, place);
                }
                region
            }
        };
        self.hints[hint(address)] = index;
        if kind == Kind::Code && span.translate(call) == Some(call) {
            self.note_text(address, span, memory);
        } else {
            // A return address lies one byte after its call.
            let [start, len, _] = span.words();
            self.settled[usize::from(index)] = [start.wrapping_add(1), len];
        }
        self.effort <= MAX_EFFORT
    }

    /// Keeps the instructions at `address` in the anonymous `span`. The reader can recognise a few
    /// sequences that do nothing but return.
    fn note_text(&mut self, address: u64, span: Span, memory: &mut UserMemory<'_>) {
        if span.bytes_from(address) < 8 || self.texts.len() == MAX_TEXTS {
            return;
        }
        self.effort += self.texts.len();
        if self.texts.iter().all(|it| it[0] != address) {
            // A read that faults is slow, so it is remembered too and counts towards the limit.
            let text = memory.word(address).unwrap_or(HOLE);
            let _ = self.texts.push_within_capacity([address, text]);
        }
    }

    /// Writes the regions of code and the instructions as attachments.
    pub(super) fn write(&self, out: &mut Writer<'_>) {
        out.record(attachment::CODE, 0, |out| {
            let region = |it: &(u64, u8)| self.regions.get(usize::from(it.1));
            let regions = self.sorted.iter().filter_map(region);
            let code = regions.filter(|it| it.kind == Kind::Code);
            code.for_each(|region| out.words(&region.span.words()));
        });
        out.record(attachment::TEXT, 0, |out| {
            out.words(self.texts.as_flattened())
        });
    }
}
