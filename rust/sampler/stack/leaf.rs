// SPDX-License-Identifier: GPL-2.0

//! Attaches what tells whether an interrupted function in generated code has its frame.
//!
//! A JIT that keeps frame pointers still has prologues, epilogues and stubs, in which the frame
//! pointer is the caller's. Following it there skips that caller. The driver decodes no
//! instructions, so it sends them to the reader, with the words that may be the return address. The
//! reader then puts the caller back in.

use super::user_stack::{SafeMemory, UserStack};
use super::Stack;
use crate::abi::attachment::{self, LEAF_PLACES, LEAF_TEXT_WORDS};
use crate::sys::mapping_cache::Span;
use crate::unwind::{cursor::Cursor, rule::Machine};
use kernel::prelude::*;

/// How many places are looked up in all mappings, which is slow for a word that is no code. The
/// others count only if they point into the mapping of the function itself.
const SEARCHED_PLACES: usize = 2;

const LINK_REGISTER: u8 = 30;

/// An interrupted frame in generated code.
pub(super) struct Leaf {
    pc: u64,
    /// The mapping of `pc`.
    span: Span,
    /// The words that may be the return address. The rest are 0.
    places: [u64; LEAF_PLACES],
}

impl Leaf {
    #[inline(never)]
    pub(super) fn of(machine: Machine, at: &Cursor, span: Span, stack: &mut UserStack<'_>) -> Self {
        let mut places = [0; LEAF_PLACES];
        if machine == Machine::Arm64 {
            places[0] = at.value(machine, LINK_REGISTER, stack).unwrap_or(0) & at.address_mask();
        } else if machine == Machine::X86_64 && at.sp() >= stack.start {
            // A caller can be missing only if its return address lies below the frame pointer.
            let end = at.value(machine, machine.followed()[0], stack).unwrap_or(0);
            let words = end.min(stack.end()).saturating_sub(at.sp()) / 8;
            let places = &mut places[..LEAF_PLACES.min(words as usize)];
            if !stack.safe.memory.copy(at.sp(), places.as_mut_bytes()) {
                places.fill(0);
            }
        }
        let pc = at.pc();
        Self { pc, span, places }
    }
}

impl Stack<'_> {
    /// Attaches `leaf`, unless none of its places points into code.
    #[inline(never)]
    pub(super) fn attach_leaf(&mut self, leaf: &Leaf, memory: &mut SafeMemory<'_>) {
        let (mut frames, mut len) = ([0; LEAF_PLACES], 0);
        for (index, (frame, word)) in frames.iter_mut().zip(leaf.places).enumerate() {
            let call = word.wrapping_sub(1);
            let is_searched = index < SEARCHED_PLACES && super::may_be_address(word);
            let found = leaf.span.translate(call);
            if let Some(found) = found.or_else(|| is_searched.then(|| self.find(call).ok())?) {
                (*frame, len) = (found, index + 1);
            }
        }
        if len == 0 {
            return;
        }
        let mut text = [0u64; LEAF_TEXT_WORDS];
        let bytes = leaf.span.bytes_from(leaf.pc).min(size_of_val(&text) as u64);
        // Only a file can be a device's.
        let is_anonymous = leaf.span.translate(leaf.pc) == Some(leaf.pc);
        if is_anonymous || memory.allows(leaf.pc, bytes) {
            // What cannot be read stays zero, from which the reader concludes nothing.
            (memory.memory).copy(leaf.pc, &mut text.as_mut_bytes()[..bytes as usize]);
        }
        let before = self.out.len();
        self.out.record(attachment::LEAF, 0, |out| {
            out.words(&text);
            out.words(&frames[..len]);
        });
        self.attached += self.out.len() - before;
    }
}
