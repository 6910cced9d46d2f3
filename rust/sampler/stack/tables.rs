// SPDX-License-Identifier: GPL-2.0

//! Finds user frames by unwind tables, as far as the reader has loaded them.
//!
//! At a frame whose file has no table, the walk stops and the rest of the stack is copied into the
//! sample. The reader finishes the walk, and loads the missing table for later samples.
//! Generated code has no tables. The walk follows its frame pointers once the reader has said that
//! the program keeps them, and until then the stack is copied.

use super::copy::Copies;
use super::leaf::Leaf;
use super::user_stack::UserStack;
use super::Stack;
use crate::abi::{registers, Frame, StackEnd};
use crate::sys::mapping_cache::Span;
use crate::sys::shared::large;
use crate::sys::uaccess::UserMemory;
use crate::sys::walks::{Position, Step, Steps};
use crate::unwind::cursor::Cursor;
use crate::unwind::rule::{self, form, Machine, Rule};
use crate::unwind::{Tables, MACHINE};
use kernel::prelude::*;
use kernel::sync::Arc;

/// The cache of unusual rules has 1,024 entries of 24 bytes.
const CACHE_BITS: u32 = 10;

/// Stands for a frame pointer whose value is not known. It is misaligned, so no step uses it.
const LOST_POINTER: u64 = 0x6c6f_7374_6c6f_7375;

/// What one context keeps for unwinding.
pub(in crate::sampler) struct Unwinder {
    tables: Arc<Tables>,
    /// The usual rules, by their frames. A frame names a byte of one version of a file, whose table
    /// never changes, so an entry is right for every process and never expires.
    steps: Steps,
    /// The same for all other rules, in a direct-mapped cache.
    cache: KVVec<(u64, Rule)>,
    copies: Copies,
    /// Whether stacks that the tables cover are copied too, for the reader to check the walk.
    copy_all: bool,
}

impl Unwinder {
    pub(in crate::sampler) fn new(tables: &Arc<Tables>, copy_all: bool) -> Result<Self> {
        Ok(Self {
            tables: tables.clone(),
            steps: Steps::new()?,
            cache: KVVec::from_elem((0, Rule::default()), 1 << CACHE_BITS, large())?,
            copies: Copies::new()?,
            copy_all,
        })
    }

    /// The place of `frame` in the cache of unusual rules.
    #[inline(always)]
    fn entry(&mut self, frame: u64) -> Option<&mut (u64, Rule)> {
        let index = frame.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - CACHE_BITS);
        self.cache.get_mut(index as usize)
    }

    /// The rule of `frame`, if it is in the cache of unusual rules.
    #[inline(always)]
    fn cached(&mut self, frame: u64) -> Option<Rule> {
        let entry = self.entry(frame)?;
        (entry.0 == frame).then_some(entry.1)
    }

    /// Keeps the `rule` of `frame` in the cache that suits it.
    fn keep(&mut self, machine: Machine, frame: u64, rule: Rule) {
        let (link, from_pointer) = (rule.link.into(), rule.base == machine.followed()[0]);
        let step = Step {
            from_pointer,
            size: rule.offset.into(),
            link,
            saved: (rule.slots).map(|words| (words != 0).then(|| link + 8 * i64::from(words))),
        };
        let is_usual = rule.form == form::PLAIN && (from_pointer || rule.base == machine.sp());
        if !(machine == MACHINE && is_usual && self.steps.insert(frame, step)) {
            if let Some(entry) = self.entry(frame) {
                *entry = (frame, rule);
            }
        }
    }
}

/// What one walk knows about generated code.
struct Generated {
    /// Whether the program's generated code keeps frame pointers.
    trusted: bool,
    /// The stack pointer of the innermost user frame.
    first_sp: u64,
    /// That frame, if it was in generated code and its frame pointer has been followed.
    leaf: Option<Leaf>,
}

/// Looks up the rule for the `frame` at `cursor`, which lies in `span` and is not in the cache.
///
/// Returns the rule and whether it may be cached, or `None` if the reader has to go on. A rule for
/// generated code depends on the process, and must not be cached.
#[inline(never)]
fn find_rule(
    machine: Machine,
    tables: &Tables,
    (frame, span): (u64, Span),
    cursor: &Cursor,
    stack: &mut UserStack<'_>,
    generated: &mut Generated,
) -> Result<Option<(Rule, bool)>, StackEnd> {
    let is_anonymous = match Frame::of(frame) {
        Frame::File { cookie, offset } => {
            match tables.get(cookie).map(|rows| rule::look_up(rows, offset.0)) {
                Some(rule) if rule.form == form::GENERATED => false,
                rule => return Ok(rule.map(|rule| (rule, true))),
            }
        }
        Frame::Anonymous(_) => true,
        Frame::Unknown(_) => return Err(StackEnd::UnknownMapping),
    };
    let pc = cursor.pc();
    let rule = if generated.trusted {
        if !cursor.is_interrupted() {
            Some(Rule::bare(form::FRAME_POINTER))
        } else if cursor.sp() == generated.first_sp {
            generated.leaf = Some(Leaf::of(machine, cursor, span, stack));
            Some(Rule::bare(form::FRAME_POINTER))
        } else {
            // A signal may have come before the function had set up its frame.
            Some(Rule::bare(form::GUESS))
        }
    } else if is_anonymous && span.bytes_from(pc) >= 8 {
        let text = stack.safe.memory.word(pc);
        text.and_then(|text| Rule::of_text(machine, text))
    } else {
        None
    };
    Ok(rule.map(|rule| (rule, false)))
}

impl Stack<'_> {
    /// Whether user frames are to be found by [`Self::unwind`] rather than by frame pointers.
    #[inline]
    pub(crate) fn wants_tables(&self) -> bool {
        self.unwinder.is_some()
    }

    /// Adds the callers of the latest frame, which has these values of its stack and frame pointers.
    /// Where a table is missing, it attaches what the reader needs to go on.
    ///
    /// `cursor` gives all registers of that frame, which most walks do not need. Saved return addresses
    /// are masked with `address_mask`.
    #[inline(always)]
    pub(crate) fn unwind(
        &mut self,
        machine: Machine,
        [sp, pointer]: [u64; 2],
        address_mask: u64,
        cursor: impl FnOnce() -> Cursor,
    ) -> Result<(), StackEnd> {
        let (Some(unwinder), Some(mappings), Some(memory), Some(frame)) = (
            self.unwinder.take(),
            self.mappings.as_mut(),
            UserMemory::new(self.irq),
            self.out.last(),
        ) else {
            return Err(StackEnd::NoUserState);
        };
        let mut stack = UserStack::new(memory, mappings, sp);
        let from = Position {
            frame,
            sp,
            pointer,
            other: 0,
        };
        let room = self.room();
        let bounds = stack.start..stack.end();
        let has_moved =
            machine == MACHINE && self.walk.begin(from, self.span, bounds, address_mask) && {
                self.expect_outer_span();
                self.run_walk(&mut stack.safe.memory, Some(&unwinder.steps), true)
            };
        let last = has_moved.then(|| unwinder.cached(self.walk.position().frame));
        if !unwinder.copy_all && last.flatten().is_some_and(|it| it.form == form::OUTERMOST) {
            return Ok(());
        }
        let moved_from = has_moved.then_some(from);
        self.go_on(machine, unwinder, cursor, (room, moved_from), &mut stack)
    }

    /// Adds the callers that `steps` lead to `from` a frame. Without `steps` it follows frame pointers,
    /// within the span of that frame. Returns whether it has added any.
    #[inline(always)]
    fn take_steps(
        &mut self,
        from: Position,
        address_mask: u64,
        steps: Option<&Steps>,
        stack: &mut UserStack<'_>,
    ) -> bool {
        (self.walk).begin(from, self.span, stack.start..stack.end(), address_mask)
            && self.run_walk(&mut stack.safe.memory, steps, steps.is_some())
    }

    /// Moves `cursor`, which is at the frame `from`, to where [`Self::take_steps`] has arrived. Returns
    /// the frame there.
    fn catch_up(&self, from: Position, cursor: &mut Cursor) -> u64 {
        let (to, frame) = (self.walk.position(), self.out.last().unwrap_or(0));
        let pc = self.span.address_of(frame).wrapping_add(1);
        let changed = |old, new| (old != new).then_some(new);
        let (pointer, other) = (changed(from.pointer, to.pointer), changed(0, to.other));
        cursor.skip_to(MACHINE, [pc, to.sp], pointer, other);
        frame
    }

    /// Finishes a walk that is not a plain one. Its first frame had `room` for so many callers. If the
    /// walk has `moved_from` that frame, it goes on from where it is.
    #[inline(never)]
    fn go_on(
        &mut self,
        machine: Machine,
        unwinder: &mut Unwinder,
        cursor: impl FnOnce() -> Cursor,
        (room, moved_from): (usize, Option<Position>),
        stack: &mut UserStack<'_>,
    ) -> Result<(), StackEnd> {
        let cursor = &mut cursor();
        let first = unwinder.copy_all.then(|| (cursor.clone(), room));
        let mut generated = Generated {
            trusted: unwinder.tables.trusts(self.process),
            first_sp: cursor.sp(),
            leaf: None,
        };
        if let Some(from) = moved_from {
            self.catch_up(from, cursor);
        }

        let walked = self.walk(machine, unwinder, cursor, stack, &mut generated);
        if cursor.is_planted() {
            self.out.take_back();
        }
        let room = self.room();
        if let Some(leaf) = &generated.leaf {
            self.attach_leaf(leaf, &mut stack.safe);
        }
        let (end, flags, room) = match (walked, first) {
            (Ok(()), _) => (StackEnd::NoRule, 0, room),
            (Err(end), Some((first, room))) => {
                *cursor = first;
                stack.bound(cursor.sp());
                (end, registers::REPEAT, room)
            }
            (Err(end), None) => return Err(end),
        };
        let copies = &mut unwinder.copies;
        let copied = self.attach_copy(machine, cursor, flags, room, stack, copies);
        if !copied && flags != registers::REPEAT {
            return Err(StackEnd::CopyExhausted);
        }
        Err(end)
    }

    /// Steps outwards until the stack ends, and returns how it ended as the error. `Ok` means that
    /// the walk stopped at a frame for which there is no table.
    ///
    /// Each step adds a frame, so the depth limit bounds the loop.
    #[inline(always)]
    fn walk(
        &mut self,
        machine: Machine,
        unwinder: &mut Unwinder,
        cursor: &mut Cursor,
        stack: &mut UserStack<'_>,
        generated: &mut Generated,
    ) -> Result<(), StackEnd> {
        let mut frame = self.out.last().ok_or(StackEnd::NoUserState)?;
        loop {
            let rule = match unwinder.cached(frame) {
                Some(rule) => rule,
                None => {
                    let (tables, place) = (&unwinder.tables, (frame, self.span));
                    match find_rule(machine, tables, place, cursor, stack, generated)? {
                        Some((rule, true)) => {
                            unwinder.keep(machine, frame, rule);
                            rule
                        }
                        Some((rule, false)) => rule,
                        None => return Ok(()),
                    }
                }
            };
            frame = self.user_frame(cursor.step(machine, &rule, stack)?)?;
            // The loops deal in whole words, so they cannot serve 32-bit code.
            if machine != MACHINE {
                continue;
            }
            // Frame pointers leave the stack pointer behind, which the next step does not mind: it
            // starts in the same span, and so follows a frame pointer too.
            let is_generated = matches!(Frame::of(frame), Frame::Anonymous(_));
            let steps = match is_generated {
                true if generated.trusted && !cursor.is_interrupted() => None,
                false if !cursor.sp_is_lower_bound(machine) => Some(&unwinder.steps),
                _ => continue,
            };
            let pointer = cursor.value(machine, machine.followed()[0], stack);
            let from = Position {
                frame,
                sp: cursor.sp(),
                pointer: pointer.unwrap_or(LOST_POINTER),
                other: 0,
            };
            if self.take_steps(from, cursor.address_mask(), steps, stack) {
                frame = self.catch_up(from, cursor);
            }
        }
    }
}
