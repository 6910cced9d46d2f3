// SPDX-License-Identifier: GPL-2.0

//! Attaches the registers and the rest of the stack to a sample, for the reader to unwind.
//!
//! This happens at a frame for which the driver has no unwind table. By the time that the reader
//! unwinds the copy, the process's mappings may have changed or gone. So each word that could be a
//! return address is looked up during the interrupt, and the sample carries the mappings that those
//! words point into. `Documentation/ABI/unwind-tables.rst` describes the four attachments.

use super::user_stack::UserStack;
use super::Stack;
use crate::abi::{attachment, limit, Cookie, Frame, Head, RuntimeAddress, HOLE};
use crate::channel::{record::Writer, Notes};
use crate::sampler::config::Config;
use crate::sampler::frames::Frames;
use crate::sys::mapping_cache::{Mappings, Span};
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::Cursor;
use crate::unwind::MACHINE;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The most mappings and gaps that one copy may point into. The copy ends before a word that
/// points into one more.
const MAX_REGIONS: usize = 128;

/// The most addresses for which one copy carries the instructions that they point at.
const MAX_TEXTS: usize = 128;

/// The most comparisons of words with regions and texts in one copy, which a program could
/// otherwise drive into the millions. Real stacks need a few for each word.
const MAX_EFFORT: usize = 1 << 17;

/// The worker is woken whenever this many words have been copied. The reader then soon sees which
/// unwind tables are missing and loads them, after which no more copies are needed.
const WAKE_WORDS: usize = 1 << 13;

/// The words of all attachments, other than those of the stack itself.
const OTHER_WORDS: usize = (4 + 32) + 4 + (1 + 3 * MAX_REGIONS) + (1 + 2 * MAX_TEXTS);

/// The words that the attachments of a sample can take.
pub(in crate::sampler) const WORDS: usize = OTHER_WORDS + limit::MAX_COPY_WORDS;

static_assert!(WORDS + limit::MAX_DEPTH as usize + 3 <= Head::MAX_WORDS);

/// What the words of the current copy point at.
pub(super) struct Pointers {
    /// The mappings and gaps that have been found, each with whether it holds code.
    regions: KVec<(Span, bool)>,
    /// Addresses in the vDSO or in anonymous code, each with the eight bytes that it points at.
    texts: KVec<[u64; 2]>,
    /// The comparisons that have been made for the current copy.
    effort: usize,
    /// The words copied since the worker was last woken.
    copied: usize,
}

/// What it takes to resolve an address.
struct Lookup<'a, 'b> {
    mappings: &'a mut Mappings<'b>,
    notes: &'a mut Notes,
    config: &'a Config,
}

impl Lookup<'_, '_> {
    /// The mapping or the gap that holds `address`, and whether it is code.
    #[inline(never)]
    fn region(&mut self, address: u64) -> (Span, bool) {
        let region = self.mappings.space().region(address);
        if !region.executable {
            return (Span::new(region.range, 0), false);
        }
        let frames = Frames::new(self.config, self.notes, self.mappings.space());
        let span = self.mappings.find(address, frames);
        let page = address & !(PAGE_SIZE as u64 - 1);
        let first = Frame::Unknown(RuntimeAddress(page)).word();
        let unknown = |_| Span::new(page..page + PAGE_SIZE as u64, first);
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

    /// Looks up `address` in case it is a return address. Returns false if a limit has been
    /// reached, so that the copy must end before this word.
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
        let found = regions.find(|(span, _)| span.translate(call).is_some());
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
            self.note_text(address, span.translate(call), memory);
        }
        true
    }

    /// Keeps the instructions at `address` if no file has them. The reader can recognise a few
    /// sequences that do nothing but return.
    fn note_text(&mut self, address: u64, frame: Option<u64>, memory: &mut UserMemory<'_>) {
        let wanted = match frame.map(Frame::of) {
            Some(Frame::File { cookie, .. }) => cookie == Cookie::VDSO,
            frame => matches!(frame, Some(Frame::Anonymous(_))),
        };
        if !wanted || self.texts.len() == MAX_TEXTS {
            return;
        }
        self.effort += self.texts.len();
        if self.texts.iter().all(|it| it[0] != address) {
            // A read that faults is slow, so it is remembered too and counts towards the limit.
            let text = memory.word(address).unwrap_or(HOLE);
            let _ = self.texts.push_within_capacity([address, text]);
        }
    }

    /// Writes the regions of code and the instructions as attachments, and forgets them.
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

/// Fills `to` from `address` on. A large frame can have pages that were never touched, so a page
/// that is not resident becomes [`HOLE`]s and the copy goes on.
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
    /// Attaches the registers of the frame at `cursor`, and as much of its stack as fits in the
    /// ring. `room` is the number of callers that the depth limit allows that frame.
    ///
    /// Returns false if not even the registers fit.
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
            config: &self.shared.config,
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
        if pointers.copied >= WAKE_WORDS {
            pointers.copied = 0;
            self.notes.wake_worker();
        }
        true
    }
}
