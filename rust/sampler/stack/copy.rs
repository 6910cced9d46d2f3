// SPDX-License-Identifier: GPL-2.0

//! Attaches the registers and the rest of the stack, for the reader to unwind.
//!
//! By the time that it does, the mappings may have changed or gone. So each word that could be a
//! return address is resolved now, and the sample carries the mappings that they point into.

use super::tables::UserStack;
use super::Stack;
use crate::abi::{attachment, cookie, limit, Frame, Head, HOLE};
use crate::record::Writer;
use crate::sampler::mappings::{Current, Span};
use crate::sampler::notes::Notes;
use crate::sampler::Sampler;
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::Cursor;
use crate::unwind::MACHINE;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The most mappings and gaps that one copy may point into. It is cut before the next.
const MAX_REGIONS: usize = 128;

/// The most places whose instructions one copy shows.
const MAX_TEXTS: usize = 128;

/// The most comparisons of words with regions and texts in one copy, which a program could
/// otherwise drive into the millions. Real stacks need a few for each word.
const MAX_EFFORT: usize = 1 << 17;

/// The reader is shown the copies whenever they come to this many words, so that it soon supplies
/// the tables that end them.
const HURRY_WORDS: usize = 1 << 13;

/// The words of all attachments, other than those of the stack itself.
const OTHER_WORDS: usize = (4 + 32) + 4 + (1 + 3 * MAX_REGIONS) + (1 + 2 * MAX_TEXTS);

/// The words that the attachments of a sample can take.
pub(in crate::sampler) const WORDS: usize = OTHER_WORDS + limit::MAX_COPY_WORDS;

static_assert!(WORDS + limit::MAX_DEPTH as usize + 3 <= Head::MAX_WORDS);

/// What the words of the current copy point at.
pub(super) struct Pointers {
    /// Each with whether it holds code.
    regions: KVec<(Span, bool)>,
    /// Addresses, and the bytes there.
    texts: KVec<[u64; 2]>,
    effort: usize,
    /// The words copied since the reader was last hurried.
    copied: usize,
}

/// What it takes to resolve an address.
struct Lookup<'a, 'b> {
    mappings: &'a mut Current<'b>,
    notes: &'a mut Notes,
    sampler: &'a Sampler,
}

impl Lookup<'_, '_> {
    #[inline(never)]
    fn region(&mut self, address: u64) -> (Span, bool) {
        let region = self.mappings.space().region(address);
        if !region.executable {
            return (Span::new(region.range, 0), false);
        }
        let Sampler { format, known, .. } = self.sampler;
        let span = self.mappings.find(address, *format, known, self.notes);
        let page = address & !(PAGE_SIZE as u64 - 1);
        let unknown = |_| Span::new(page..page + PAGE_SIZE as u64, Frame::Unknown(page).word());
        (span.unwrap_or_else(unknown), true)
    }
}

impl Pointers {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            regions: KVec::with_capacity(MAX_REGIONS, GFP_KERNEL)?,
            texts: KVec::with_capacity(MAX_TEXTS, GFP_KERNEL)?,
            effort: 0,
            copied: 0,
        })
    }

    /// Takes `address` for a return address. Returns false if the copy must end before it.
    #[inline(always)]
    fn note(
        &mut self,
        address: u64,
        lookup: &mut Lookup<'_, '_>,
        memory: &mut UserMemory<'_>,
    ) -> bool {
        // No architecture maps anything that low, or that high for user space.
        if !(PAGE_SIZE as u64..1 << 56).contains(&address) {
            return true;
        }
        let call = address - 1;
        let mut regions = self.regions.iter();
        let found = regions.find(|(span, _)| span.frame(call).is_some());
        self.effort += self.regions.len() - regions.len();
        let (span, is_code) = match found {
            _ if self.effort > MAX_EFFORT => return false,
            Some(&region) => region,
            None if self.regions.len() == MAX_REGIONS => return false,
            None => {
                let region = lookup.region(call);
                let _ = self.regions.push_within_capacity(region);
                region
            }
        };
        if is_code {
            self.note_text(address, span.frame(call), memory);
        }
        true
    }

    fn note_text(&mut self, address: u64, frame: Option<u64>, memory: &mut UserMemory<'_>) {
        let wanted = match frame.map(Frame::of) {
            Some(Frame::File { cookie, .. }) => cookie == cookie::VDSO,
            frame => matches!(frame, Some(Frame::Anonymous(_))),
        };
        if !wanted || self.texts.len() == MAX_TEXTS {
            return;
        }
        self.effort += self.texts.len();
        if self.texts.iter().all(|it| it[0] != address) {
            // A read that faults is slow, so it takes up a place too.
            let text = memory.word(address).unwrap_or(HOLE);
            let _ = self.texts.push_within_capacity([address, text]);
        }
    }

    /// Writes what has been noted, and forgets it.
    fn write(&mut self, out: &mut Writer<'_>) {
        out.record(attachment::CODE, 0, |out| {
            let code = self.regions.iter().filter(|(_, is_code)| *is_code);
            code.for_each(|(span, _)| out.words(&span.words()));
        });
        out.record(attachment::TEXT, 0, |out| {
            out.words(self.texts.as_flattened())
        });
        self.regions.clear();
        self.texts.clear();
        self.effort = 0;
    }
}

/// Fills `to` from `address` on. A large frame can have pages that were never touched.
fn copy_pages(memory: &mut UserMemory<'_>, mut address: u64, mut to: &mut [u64]) {
    while !to.is_empty() {
        let words = (PAGE_SIZE - address as usize % PAGE_SIZE).div_ceil(8);
        let (page, rest) = to.split_at_mut(words.min(to.len()));
        if !memory.copy(address, page.as_mut_bytes()) {
            page.fill(HOLE);
        }
        (address, to) = (address.wrapping_add(8 * words as u64), rest);
    }
}

impl Stack<'_> {
    /// Attaches the frame at `cursor`, which may have `room` callers, and as much of its stack as
    /// fits. Returns false if nothing does.
    #[inline(never)]
    pub(super) fn attach_copy(
        &mut self,
        cursor: &Cursor,
        flags: u64,
        room: usize,
        stack: &mut UserStack<'_>,
        pointers: &mut Pointers,
    ) -> bool {
        let spare = self.out.spare().len();
        let fitting = spare.checked_sub(OTHER_WORDS + Notes::WORDS);
        let (Some(fitting), Some(mappings)) = (fitting, &mut self.mappings) else {
            return false;
        };
        let mut lookup = Lookup {
            mappings,
            notes: self.notes,
            sampler: self.sampler,
        };
        let (out, mask) = (&mut self.out, cursor.address_mask());
        let before = out.len();

        let mut known = cursor.flags() | flags;
        out.words(&[0, cursor.pc(), mask, room as u64]);
        pointers.note(cursor.pc(), &mut lookup, &mut stack.memory);
        for register in 0..MACHINE.registers() {
            if let Ok(value) = cursor.value(MACHINE, register, stack) {
                known |= 1 << register;
                out.word(value);
                pointers.note(value & mask, &mut lookup, &mut stack.memory);
            }
        }
        out.set(
            before,
            Head::new(attachment::REGISTERS, out.len() - before, known).0,
        );

        let end = stack.start + 8 * stack.words;
        let start = cursor.sp().saturating_sub(MACHINE.red_zone()) & !7;
        let start = start.max(stack.start).min(end);
        let len = ((end - start) / 8) as usize;
        out.record(attachment::STACK, 0, |out| {
            out.words(&[start, end, stack.origin]);
            let len = len.min(fitting).min(limit::MAX_COPY_WORDS);
            let words = out.spare().get_mut(..len).unwrap_or_default();
            copy_pages(&mut stack.memory, start, words);
            let resolved = words.iter().take_while(|&&word| {
                word == HOLE || pointers.note(word & mask, &mut lookup, &mut stack.memory)
            });
            let len = resolved.count();
            out.skip(len);
        });
        pointers.write(out);
        self.attached = out.len() - before;
        pointers.copied += self.attached;
        if pointers.copied >= HURRY_WORDS {
            pointers.copied = 0;
            self.notes.hurry();
        }
        true
    }
}
