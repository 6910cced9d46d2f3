// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds a stack copy: the registers and stack memory that the driver attaches to a sample.
//!
//! `Documentation/ABI/unwind-tables.rst` specifies the four attachments that make up a copy.

use crate::cursor::{Cursor, Memory};
use crate::rule::{Machine, Rule, form};
use oxprof_abi::{
    Cookie, FileOffset, Frame, HOLE, Head, RuntimeAddress, StackEnd, attachment, registers,
};

/// Supplies the rules for the frames of one sample to [`StackCopy::unwind`]. For code without a
/// rule, both methods return the default rule, whose form is [`form::NONE`].
pub trait RuleSource {
    /// Returns the rule for the byte at `offset` in the file of `cookie`.
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule;
    /// Returns the rule for `address` in anonymous memory, such as a JIT's code.
    fn anonymous(&mut self, address: RuntimeAddress) -> Rule;
}

/// A stack copy that is ready to be unwound.
///
/// [`Self::of`] parses the copy from a sample's attachments, and [`Self::unwind`] finds the
/// callers. The copy includes the mappings that its words point into, as they were at the time of
/// the sample. Unwinding therefore needs nothing from the process, which may have exited.
#[derive(Clone, Debug)]
pub struct StackCopy<'a> {
    machine: Machine,
    cursor: Cursor,
    /// How many more callers the depth limit allows.
    room: u64,
    stack: Stack<'a>,
    /// The [`attachment::CODE`] words. Each range of code has three: its address, its length, and
    /// the [`Frame`] of its first byte.
    code: &'a [u64],
    /// The [`attachment::TEXT`] words: pairs of an address and the 8 bytes of machine code there.
    texts: &'a [u64],
}

/// The copied part of a thread's stack.
#[derive(Clone, Copy, Debug)]
struct Stack<'a> {
    /// The address of the first copied word.
    start: u64,
    /// The address at which the stack ends. The copy may stop before it.
    end: u64,
    /// The stack pointer with which the program began.
    origin: u64,
    words: &'a [u64],
}

impl Memory for Stack<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        if !(self.start..self.end).contains(&address) || address % 8 != 0 {
            return Err(StackEnd::BadPointer);
        }
        match self.words.get(((address - self.start) / 8) as usize) {
            None => Err(StackEnd::CopyExhausted),
            Some(&HOLE) => Err(StackEnd::Unreadable),
            Some(&word) => Ok(word),
        }
    }

    fn pair(&mut self, address: u64) -> Result<[u64; 2], StackEnd> {
        // The first word is a saved register, whose real value may equal `HOLE`. Only the second,
        // the return address, is checked for being unreadable.
        let first = match self.word(address) {
            Err(StackEnd::Unreadable) => HOLE,
            first => first?,
        };
        Ok([first, self.word(address.wrapping_add(8))?])
    }

    fn enter(&mut self, sp: u64) -> Result<(), StackEnd> {
        let is_copied = (self.start..=self.end).contains(&sp);
        is_copied.then_some(()).ok_or(StackEnd::CopyExhausted)
    }

    fn is_origin(&self, sp: u64) -> bool {
        sp == self.origin
    }
}

impl<'a> StackCopy<'a> {
    /// Parses the stack copy among a sample's attachments. Returns `None` if one of its four parts
    /// is missing or too short.
    pub fn of(
        machine: Machine,
        attachments: impl Iterator<Item = (Head, &'a [u64])>,
    ) -> Option<Self> {
        let (mut frame, mut stack, mut code, mut texts) = (None, None, None, None);
        for (head, words) in attachments {
            match head.kind() {
                attachment::REGISTERS => frame = Some((head.detail(), words)),
                attachment::STACK => stack = Some(words),
                attachment::CODE => code = Some(words),
                attachment::TEXT => texts = Some(words),
                _ => {}
            }
        }
        let (known, words) = frame?;
        let (&[pc, address_mask, room], words) = words.split_first_chunk()?;
        let (mut values, mut words) = ([0; 32], words.iter());
        for register in (0..32).filter(|register| known & (1 << register) != 0) {
            values[register] = *words.next()?;
        }
        let (&[start, end, origin], words) = stack?.split_first_chunk()?;
        Some(Self {
            machine,
            cursor: Cursor::new(machine, pc, known, values, address_mask),
            room,
            stack: Stack {
                start,
                end,
                origin,
                words,
            },
            code: code?,
            texts: texts?,
        })
    }

    /// Returns whether this copy serves only to check the driver's own walk. Such a copy starts at
    /// the sample's first user frame, and repeats that walk. Any other copy starts at the last user
    /// frame, where the driver stopped.
    pub fn is_repeat(&self) -> bool {
        self.cursor.flags() & registers::REPEAT != 0
    }

    /// Lists the files that the copy points into, whose rules [`Self::unwind`] may need.
    pub fn cookies(&self) -> impl Iterator<Item = Cookie> {
        let ranges = self.code.chunks_exact(3);
        ranges.filter_map(|range| match Frame::of(range[2]) {
            Frame::File { cookie, .. } => Some(cookie),
            _ => None,
        })
    }

    /// Converts a run-time address to an encoded [`Frame`]. Returns `None` if the address is not in
    /// code.
    fn frame(&self, address: u64) -> Option<u64> {
        self.code.chunks_exact(3).find_map(|range| {
            let distance = address.wrapping_sub(range[0]);
            (distance < range[1]).then(|| range[2].wrapping_add(distance))
        })
    }

    /// Derives a rule from the machine code at the current PC, if the driver copied that code and
    /// [`Rule::of_text`] recognises it.
    fn rule_of_text(&self) -> Option<Rule> {
        let mut texts = self.texts.chunks_exact(2);
        let text = texts.find(|text| text[0] == self.cursor.pc())?;
        Rule::of_text(self.machine, text[1])
    }

    /// Appends the callers to `frames`, and returns why the walk ended. `frames` holds encoded
    /// [`Frame`]s, of which the last must be the frame at which the copy starts.
    pub fn unwind(mut self, code: &mut impl RuleSource, frames: &mut Vec<u64>) -> StackEnd {
        loop {
            if let Err(end) = self.step(code, frames) {
                return end;
            }
        }
    }

    /// Finds the caller of the last of `frames` and appends it. An error is the reason why the walk
    /// ends.
    fn step(&mut self, code: &mut impl RuleSource, frames: &mut Vec<u64>) -> Result<(), StackEnd> {
        let rule = match Frame::of(*frames.last().ok_or(StackEnd::NoUserState)?) {
            Frame::File { cookie, offset } => match code.in_file(cookie, offset) {
                rule if rule.form == form::NONE => self.rule_of_text().unwrap_or(rule),
                rule => rule,
            },
            Frame::Anonymous(at) => self.rule_of_text().unwrap_or_else(|| code.anonymous(at)),
            Frame::Unknown(_) => return Err(StackEnd::UnknownMapping),
        };
        let place = self.cursor.step(self.machine, &rule, &mut self.stack)?;
        self.room = self.room.checked_sub(1).ok_or(StackEnd::DepthLimit)?;
        frames.push(self.frame(place).ok_or(StackEnd::NotCode)?);
        Ok(())
    }
}
