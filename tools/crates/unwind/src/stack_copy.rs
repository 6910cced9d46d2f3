// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds a stack copy: the registers and stack memory that the driver attaches to a sample.
//!
//! `Documentation/ABI/unwind-tables.rst` specifies the attachments that make up a copy.

use crate::cursor::{self, Cursor, Memory};
use crate::generated::{self, Leaf};
use crate::rule::{Machine, Rule, form, slot};
use crate::sources::leaf_rule;
use oxprof_abi::{
    Cookie, FileOffset, Frame, HOLE, Head, RuntimeAddress, StackEnd, attachment, registers,
};

/// Supplies the rules for the frames of one sample to [`StackCopy::unwind`]. For code without a
/// rule, both methods return the default rule, whose form is [`form::NONE`]. For generated code they
/// return [`form::FRAME_POINTER`] if its JIT keeps frame pointers, and otherwise [`form::GUESS`].
pub trait RuleSource {
    /// Returns the rule for the byte at `offset` in the file of `cookie`.
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule;
    /// Returns the rule for `address` in anonymous memory, such as a JIT's code.
    fn anonymous(&mut self, address: RuntimeAddress) -> Rule;
    /// Returns whether the program's JIT may run much code before it sets up a function's frame.
    fn has_long_prologues(&mut self) -> bool {
        false
    }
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
    stacks: Stacks<'a>,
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

impl<'a> Stack<'a> {
    fn of(words: &'a [u64]) -> Option<Self> {
        let (&[start, end, origin], words) = words.split_first_chunk()?;
        Some(Self {
            start,
            end,
            origin,
            words,
        })
    }

    /// Whether a stack pointer of `sp` belongs to the copied part.
    fn holds(&self, sp: u64) -> bool {
        sp.wrapping_sub(self.start) <= 8 * self.words.len() as u64
    }
}

/// The stack that the walk is in, and the other one if the sample was taken on a signal stack.
#[derive(Clone, Copy, Debug)]
struct Stacks<'a> {
    now: Stack<'a>,
    other: Option<Stack<'a>>,
}

impl Memory for Stacks<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        let stack = &self.now;
        if !(stack.start..stack.end).contains(&address) || address % 8 != 0 {
            return Err(StackEnd::BadPointer);
        }
        match stack.words.get(((address - stack.start) / 8) as usize) {
            None => Err(StackEnd::CopyExhausted),
            Some(&word) => Ok(word),
        }
    }

    fn word_elsewhere(&mut self, _: u64) -> Result<u64, StackEnd> {
        Err(StackEnd::CopyExhausted)
    }

    fn enter(&mut self, sp: u64) -> Result<(), StackEnd> {
        if !self.now.holds(sp) {
            let other = self.other.take_if(|other| other.holds(sp));
            self.now = other.ok_or(StackEnd::CopyExhausted)?;
        }
        Ok(())
    }

    fn is_origin(&self, sp: u64) -> bool {
        sp == self.now.origin
    }
}

impl<'a> StackCopy<'a> {
    /// Parses the stack copy among a sample's attachments. Returns `None` if one of its parts
    /// is missing or too short. `machine` is the kernel's, and the copy may be of 32-bit code.
    pub fn of(
        machine: Machine,
        attachments: impl Iterator<Item = (Head, &'a [u64])>,
    ) -> Option<Self> {
        let (mut frame, mut stack, mut code, mut texts) = (None, None, None, None);
        let mut other = None;
        for (head, words) in attachments {
            match head.kind() {
                attachment::REGISTERS => frame = Some((head.detail(), words)),
                attachment::STACK => stack = Some(words),
                attachment::OTHER_STACK => other = Stack::of(words),
                attachment::CODE => code = Some(words),
                attachment::TEXT => texts = Some(words),
                _ => {}
            }
        }
        let (known, words) = frame?;
        let (&[pc, address_mask, room], words) = words.split_first_chunk()?;
        let (mut values, mut words) = ([0; 32], words.iter());
        let mut left = known as u32;
        while left != 0 {
            values[left.trailing_zeros() as usize % 32] = *words.next()?;
            left &= left - 1;
        }
        let is_compat = known & registers::COMPAT != 0;
        let machine = if is_compat { Machine::X86 } else { machine };
        Some(Self {
            machine,
            cursor: Cursor::new(machine, pc, known, values, address_mask),
            room,
            stacks: Stacks {
                now: Stack::of(stack?)?,
                other,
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
        Self::cookies_in(self.code)
    }

    /// Like [`Self::cookies`], for a copy that has not been parsed, and whose [`attachment::CODE`] has
    /// these words.
    pub fn cookies_in(code: &[u64]) -> impl Iterator<Item = Cookie> {
        code.chunks_exact(3)
            .filter_map(|range| match Frame::of(range[2]) {
                Frame::File { cookie, .. } => Some(cookie),
                _ => None,
            })
    }

    /// Returns whether the [`attachment::STACK`] with these `words` ends before its stack does.
    pub fn is_partial(words: &[u64]) -> bool {
        Stack::of(words).is_some_and(|stack| !stack.holds(stack.end))
    }

    /// Converts a run-time address to an encoded [`Frame`]. Returns `None` if the address is not in
    /// code.
    fn frame(&self, address: u64) -> Option<u64> {
        self.code.chunks_exact(3).find_map(|range| {
            let distance = address.wrapping_sub(range[0]);
            (distance < range[1]).then(|| range[2].wrapping_add(distance))
        })
    }

    /// Returns the machine that the copied code runs on.
    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// Yields the words of machine code from the current PC on, as far as the driver copied them.
    fn text(&self) -> impl Iterator<Item = u64> {
        (0..attachment::LEAF_TEXT_WORDS as u64).map_while(|index| {
            let address = self.cursor.pc().wrapping_add(8 * index);
            let text = self.texts.chunks_exact(2).find(|text| text[0] == address);
            text.map(|text| text[1]).filter(|&word| word != HOLE)
        })
    }

    /// Returns whether the word that lies `place` words above the stack pointer may be a return
    /// address, or `None` if it was not copied.
    fn may_return_to(&self, place: u64) -> Option<bool> {
        let size = u64::from(self.machine.word_size());
        let address = self.cursor.sp().checked_add(place.checked_mul(size)?)?;
        let word = cursor::load(self.machine, &mut self.stacks.clone(), address).ok()?;
        Some(
            self.frame((word & self.cursor.address_mask()).wrapping_sub(1))
                .is_some(),
        )
    }

    /// Returns whether following the frame pointer cannot skip a caller, because no return address
    /// lies between the stack pointer and the frame pointer.
    fn hides_nothing(&self) -> bool {
        let (machine, cursor) = (self.machine, &self.cursor);
        let pointer = cursor.value(machine, machine.followed()[0], &mut self.stacks.clone());
        let bytes = pointer.ok().and_then(|it| it.checked_sub(cursor.sp()));
        let places = bytes.map(|bytes| 0..bytes / u64::from(machine.word_size()));
        places.is_some_and(|mut places| places.all(|it| self.may_return_to(it) == Some(false)))
    }

    /// Returns the best rule for the current frame, for which `rule` says to follow the frame pointer.
    fn check_pointer(&self, rule: Rule, code: &mut impl RuleSource) -> Rule {
        let (machine, is_interrupted) = (self.machine, self.cursor.is_interrupted());
        let uses_link = is_interrupted && machine == Machine::Arm64;
        let is_proven = || rule.form == form::FRAME_POINTER || self.hides_nothing();
        let in_body = || {
            Rule::bare(if is_proven() {
                form::FRAME_POINTER
            } else {
                form::GUESS
            })
        };
        if !is_interrupted || (!uses_link && self.hides_nothing()) {
            return in_body();
        }
        let text: Vec<_> = self.text().flat_map(u64::to_le_bytes).collect();
        let is_code = |place| uses_link || self.may_return_to(place as u64) == Some(true);
        match generated::leaf(machine, &text, is_code) {
            Leaf::InBodyOrLongPrologue if code.has_long_prologues() => Rule::bare(form::GUESS),
            Leaf::InBody | Leaf::InBodyOrLongPrologue => in_body(),
            Leaf::Frameless(place) if !uses_link => leaf_rule(
                machine,
                (place as i32).wrapping_mul(machine.word_size().into()),
            ),
            Leaf::Frameless(_) | Leaf::Unknown => Rule::bare(form::GUESS),
        }
    }

    /// Returns `rule` without the slots that lie below the copy.
    ///
    /// After an epilogue has popped a register, the rules of x86-64 still point at its old place,
    /// which is then in the red zone. A copy from perf events lacks the red zone, but the register
    /// itself has the caller's value again.
    fn without_popped(&self, mut rule: Rule) -> Rule {
        let is_from_sp = rule.kind() == form::PLAIN && rule.base == self.machine.sp();
        if self.machine == Machine::X86_64 && self.cursor.is_interrupted() && is_from_sp {
            for index in 0..rule.slots.len() {
                let distance = i64::from(rule.offset) + i64::from(rule.link);
                let distance = distance + 8 * i64::from(rule.slots[index]);
                let is_below =
                    self.cursor.sp().wrapping_add_signed(distance) < self.stacks.now.start;
                if is_below && rule.slot_kind(index) == slot::NEAR_LINK {
                    rule.slots[index] = 0;
                }
            }
        }
        rule
    }

    /// Appends the callers to `frames`, and returns why the walk ended. `frames` holds encoded
    /// [`Frame`]s, of which the last must be the frame at which the copy starts.
    pub fn unwind(mut self, code: &mut impl RuleSource, frames: &mut Vec<u64>) -> StackEnd {
        loop {
            if let Err(end) = self.step(code, frames) {
                if self.cursor.is_planted() {
                    frames.pop();
                }
                return end;
            }
        }
    }

    /// Finds the caller of the last of `frames` and appends it. An error is the reason why the walk
    /// ends.
    fn step(&mut self, code: &mut impl RuleSource, frames: &mut Vec<u64>) -> Result<(), StackEnd> {
        let of_text = (!self.texts.is_empty())
            .then(|| self.text().next())
            .flatten();
        let of_text = of_text.and_then(|text| Rule::of_text(self.machine, text));
        let rule = match (
            Frame::of(*frames.last().ok_or(StackEnd::NoUserState)?),
            of_text,
        ) {
            (Frame::File { cookie, offset }, _) => code.in_file(cookie, offset),
            (Frame::Anonymous(_), Some(rule)) => rule,
            (Frame::Anonymous(at), None) => code.anonymous(at),
            (Frame::Unknown(_), _) => return Err(StackEnd::UnknownMapping),
        };
        let rule = match rule.form {
            form::FRAME_POINTER | form::GUESS if of_text.is_none() => {
                self.check_pointer(rule, code)
            }
            _ => self.without_popped(rule),
        };
        let place = self.cursor.step(self.machine, &rule, &mut self.stacks)?;
        // A saved register may have the value of a hole, but a return address cannot.
        let hole = (HOLE >> (64 - 8 * self.machine.word_size())) & self.cursor.address_mask();
        if self.cursor.pc() == hole {
            return Err(StackEnd::Unreadable);
        }
        self.room = self.room.checked_sub(1).ok_or(StackEnd::DepthLimit)?;
        frames.push(self.frame(place).ok_or(StackEnd::NotCode)?);
        Ok(())
    }
}
