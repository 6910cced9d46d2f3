// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds the registers and the piece of stack that the driver has attached to a sample.

use crate::cursor::{Cursor, Memory};
use crate::rule::{Machine, Rule, form};
use oxprof_abi::{
    Cookie, FileOffset, Frame, HOLE, Head, RuntimeAddress, StackEnd, attachment, registers,
};

/// Knows the rules of a process's code.
pub trait RuleSource {
    /// The rule for the byte at `offset` in the file of `cookie`.
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule;
    /// The rule for `address`, which is in no file.
    fn anonymous(&mut self, address: RuntimeAddress) -> Rule;
}

/// A frame whose callers are still to be found, and all that it takes.
#[derive(Clone, Debug)]
pub struct Snapshot<'a> {
    machine: Machine,
    cursor: Cursor,
    /// How many callers the depth limit allows.
    room: u64,
    stack: Stack<'a>,
    code: &'a [u64],
    texts: &'a [u64],
}

#[derive(Clone, Copy, Debug)]
struct Stack<'a> {
    start: u64,
    end: u64,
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
        // A saved register may well hold what a hole looks like.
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

impl<'a> Snapshot<'a> {
    /// Finds one among a sample's attachments.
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

    /// Whether it is of the sample's first user frame, whose callers the driver has found too.
    /// Otherwise it is of the last.
    pub fn is_repeat(&self) -> bool {
        self.cursor.flags() & registers::REPEAT != 0
    }

    /// The files whose rules it may need.
    pub fn cookies(&self) -> impl Iterator<Item = Cookie> {
        let ranges = self.code.chunks_exact(3);
        ranges.filter_map(|range| match Frame::of(range[2]) {
            Frame::File { cookie, .. } => Some(cookie),
            _ => None,
        })
    }

    fn frame(&self, address: u64) -> Option<u64> {
        self.code.chunks_exact(3).find_map(|range| {
            let distance = address.wrapping_sub(range[0]);
            (distance < range[1]).then(|| range[2].wrapping_add(distance))
        })
    }

    fn rule_of_text(&self) -> Option<Rule> {
        let mut texts = self.texts.chunks_exact(2);
        let text = texts.find(|text| text[0] == self.cursor.pc())?;
        Rule::of_text(self.machine, text[1])
    }

    /// Adds the callers of the last of `frames`, and says why they end.
    pub fn unwind(mut self, code: &mut impl RuleSource, frames: &mut Vec<u64>) -> StackEnd {
        loop {
            if let Err(end) = self.step(code, frames) {
                return end;
            }
        }
    }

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
