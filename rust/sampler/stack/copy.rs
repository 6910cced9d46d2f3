// SPDX-License-Identifier: GPL-2.0

//! Attaches the registers and the rest of the stack to a sample, for the reader to unwind.
//!
//! This happens at a frame for which the driver has no unwind table. The sample also carries the
//! mappings that the copy's [`pointers`] lead into. `Documentation/ABI/unwind-tables.rst` describes the
//! attachments.

use super::pointers::{self, Lookup, Pointers};
use super::user_stack::UserStack;
use super::Stack;
use crate::abi::{attachment, limit, registers, Head, HOLE};
use crate::channel::{copies, record::Writer, Notes};
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::{Cursor, Memory};
use crate::unwind::rule::Machine;
use core::ops::Range;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

/// The worker is woken whenever this many words have been copied. The reader then soon sees which
/// unwind tables are missing and loads them, after which no more copies are needed.
const WAKE_WORDS: usize = 1 << 13;

/// How much is copied of a stack that lies somewhere in a much larger mapping, if nothing shows
/// where it ends.
const FIBER_BYTES: u64 = 32 << 10;

/// How much of such a stack is copied beyond the end of its chain of frame pointers.
const CHAIN_MARGIN: u64 = 1 << 10;

/// The words of all attachments, other than those of the stack itself.
const OTHER_WORDS: usize = (4 + 32) + 2 * 4 + pointers::WORDS;

/// The words that the attachments of a sample can take.
pub(in crate::sampler) const WORDS: usize = OTHER_WORDS + limit::MAX_COPY_WORDS;

static_assert!(!super::may_be_address(HOLE));
static_assert!(WORDS + limit::MAX_DEPTH as usize + 3 + attachment::LEAF_WORDS <= Head::MAX_WORDS);

/// What one context keeps from one copy to the next.
pub(super) struct Copies {
    pointers: KBox<Pointers>,
    /// The words copied since the worker was last woken.
    copied: usize,
}

impl Copies {
    pub(super) fn new() -> Result<Self> {
        let (pointers, copied) = (Pointers::new()?, 0);
        Ok(Self { pointers, copied })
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

/// Returns how far the stack of the frame at `cursor` is worth copying.
///
/// A thread's stack ends with its mapping, or with the `signal_stack` if it runs on that. The stack
/// of a goroutine or a fiber lies somewhere in the heap, and what follows it is of no use.
fn likely_end(
    machine: Machine,
    cursor: &Cursor,
    stack: &mut UserStack<'_>,
    signal_stack: &Range<u64>,
) -> u64 {
    let (sp, end) = (cursor.sp(), stack.end());
    if signal_stack.contains(&sp) {
        return end.min(signal_stack.end);
    }
    if end == stack.origin || stack.words <= limit::MAX_COPY_WORDS as u64 {
        return end;
    }
    let mut frame = cursor.value(machine, machine.followed()[0], stack);
    for _ in 0..limit::MAX_DEPTH {
        match frame.and_then(|frame| Ok((frame, stack.word(frame)?))) {
            Ok((last, next)) if next > last => frame = Ok(next),
            Ok((last, 0)) => return end.min(last + CHAIN_MARGIN),
            _ => break,
        }
    }
    end.min(sp.saturating_add(FIBER_BYTES))
}

/// Finds the stack pointer that a signal interrupted, in the `words` of the `signal_stack`. The
/// kernel's signal frame describes that stack, at a fixed distance from the saved registers.
fn interrupted_sp(machine: Machine, words: &[u64], signal_stack: &Range<u64>) -> Option<u64> {
    let distance = match machine {
        Machine::X86_64 => 18,
        Machine::Arm64 => 52,
        Machine::X86 => return None,
    };
    let size = signal_stack.end - signal_stack.start;
    let mut frames = words.windows(distance + 1).rev();
    let frame = frames.find(|frame| frame[0] == signal_stack.start && frame[2] == size)?;
    frame.last().copied()
}

/// A copy while it is being written.
struct Copier<'a, 'b> {
    machine: Machine,
    address_mask: u64,
    /// How many more words of stack may be copied.
    left: usize,
    lookup: Lookup<'a, 'b>,
    pointers: &'a mut Pointers,
}

impl Copier<'_, '_> {
    /// Looks up the addresses that `word` may hold, as [`Pointers::note`] does.
    #[inline(always)]
    fn note(&mut self, word: u64, memory: &mut UserMemory<'_>) -> bool {
        let mut note = |address| self.pointers.note(address, &mut self.lookup, memory);
        match self.machine {
            Machine::X86 => note(word >> 32) && note(word & u64::from(u32::MAX)),
            _ => note(word & self.address_mask),
        }
    }

    /// Notes `words` until a limit is reached, and returns how many that were.
    #[inline(never)]
    fn note_all(&mut self, words: &[u64], memory: &mut UserMemory<'_>) -> usize {
        let mut words = words.iter();
        let all = words.len();
        let stop = if self.machine == Machine::X86_64 {
            // A hole is no address, and no bits have to be masked, so this loop is the shortest.
            let (pointers, lookup) = (&mut *self.pointers, &mut self.lookup);
            words.position(|&word| !pointers.note(word, lookup, memory))
        } else {
            words.position(|&word| word != HOLE && !self.note(word, memory))
        };
        stop.unwrap_or(all)
    }

    /// Writes the attachment `kind`, with the words of `stack` from `sp` up to `end`. `look` is
    /// shown those words.
    fn stack(
        &mut self,
        out: &mut Writer<'_>,
        kind: u8,
        stack: &mut UserStack<'_>,
        Range { start: sp, end }: Range<u64>,
        look: impl FnOnce(&[u64]),
    ) {
        let start = sp.saturating_sub(self.machine.red_zone()) & !7;
        let start = start.max(stack.start).min(stack.end());
        let len = (end.min(stack.end()).saturating_sub(start) / 8) as usize;
        out.record(kind, 0, |out| {
            out.words(&[start, stack.end(), stack.origin]);
            let words = out.spare().get_mut(..len.min(self.left));
            let (words, memory) = (words.unwrap_or_default(), &mut stack.safe.memory);
            copy_pages(memory, start, words);
            look(words);
            let len = self.note_all(words, memory);
            self.left -= len;
            out.skip(len);
        });
    }
}

impl Stack<'_> {
    /// Attaches the registers of the frame at `cursor`, and as much of its stack as the ring and the
    /// budget allow. `room` is the number of callers that the depth limit allows that frame.
    ///
    /// Returns false if they allow too little.
    #[inline(never)]
    pub(super) fn attach_copy(
        &mut self,
        machine: Machine,
        cursor: &Cursor,
        flags: u64,
        room: usize,
        stack: &mut UserStack<'_>,
        Copies { pointers, copied }: &mut Copies,
    ) -> bool {
        let spare = self.out.spare().len();
        let fitting = spare.saturating_sub(OTHER_WORDS + Notes::WORDS);
        let left = fitting.min(self.copy_words).min(limit::MAX_COPY_WORDS);
        let (copies::MIN_WORDS.., Some(mappings)) = (left, &mut self.mappings) else {
            return false;
        };
        pointers.begin(mappings.layout());
        let mut copier = Copier {
            machine,
            address_mask: cursor.address_mask(),
            left,
            lookup: Lookup {
                mappings,
                notes: self.notes,
                config: &self.shared.config,
            },
            pointers,
        };
        let (out, pc) = (&mut self.out, cursor.pc());
        let before = out.len();

        let compat = u64::from(machine == Machine::X86) * registers::COMPAT;
        let mut known = cursor.flags() | flags | compat;
        out.words(&[0, pc, cursor.address_mask(), room as u64]);
        copier.note(pc, &mut stack.safe.memory);
        // The instructions that follow show whether interrupted code has set up its frame.
        if cursor.is_interrupted() && copier.pointers.has_texts() {
            for index in 1..attachment::LEAF_TEXT_WORDS as u64 {
                copier.note(pc.wrapping_add(8 * index), &mut stack.safe.memory);
            }
        }
        let mut values = [0; 32];
        let (registers, len) = cursor.known_values(machine, stack, &mut values);
        known |= u64::from(registers);
        let values = values.get(..len).unwrap_or_default();
        out.words(values);
        copier.note_all(values, &mut stack.safe.memory);
        let head = Head::new(attachment::REGISTERS, out.len() - before, known);
        out.set(before, head.0);

        let (sp, signal_stack) = (cursor.sp(), self.irq.task().signal_stack());
        let end = likely_end(machine, cursor, stack, &signal_stack);
        let mut other = None;
        copier.stack(out, attachment::STACK, stack, sp..end, |words| {
            if signal_stack.contains(&sp) {
                other = interrupted_sp(machine, words, &signal_stack);
            }
        });
        if let Some(sp) = other {
            stack.bound(sp);
            let huge = stack.end() != stack.origin && stack.words > limit::MAX_COPY_WORDS as u64;
            let end = sp.saturating_add(if huge { FIBER_BYTES } else { u64::MAX });
            copier.stack(out, attachment::OTHER_STACK, stack, sp..end, |_| {});
        }
        pointers.write(out);
        self.attached += out.len() - before;
        *copied += out.len() - before;
        if *copied >= WAKE_WORDS {
            *copied = 0;
            self.notes.wake_worker();
        }
        true
    }
}
