// SPDX-License-Identifier: GPL-2.0

//! Finds user frames by unwind tables, as far as the reader has loaded them.
//!
//! At a frame whose file has no table, the walk stops and the rest of the stack is copied into the
//! sample. The reader finishes the walk, and loads the missing table for later samples.
//! Generated code has no tables. The walk follows its frame pointers once the reader has said that
//! the program keeps them, and until then the stack is copied.

use super::copy::Pointers;
use super::leaf::Leaf;
use super::trail::Trail;
use super::user_stack::UserStack;
use super::Stack;
use crate::abi::{registers, Frame, StackEnd};
use crate::sys::mapping_cache::Span;
use crate::sys::shared::large;
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::Cursor;
use crate::unwind::rule::{self, form, Machine, Rule};
use crate::unwind::{Tables, MACHINE};
use kernel::prelude::*;
use kernel::sync::Arc;

/// The rule cache has 2,048 entries of 24 bytes. A large program has about that many call sites on
/// its hot paths.
const CACHE_BITS: u32 = 11;

/// What one context keeps for unwinding.
pub(in crate::sampler) struct Unwinder {
    tables: Arc<Tables>,
    /// A direct-mapped cache of frames and their rules. A frame names a byte of one version of a
    /// file, whose table never changes, so an entry is right for every process and never expires.
    cache: KVVec<(u64, Rule)>,
    trail: Trail,
    pointers: Pointers,
    /// Whether stacks that the tables cover are copied too, for the reader to check the walk.
    copy_all: bool,
}

impl Unwinder {
    pub(in crate::sampler) fn new(tables: &Arc<Tables>, copy_all: bool) -> Result<Self> {
        Ok(Self {
            tables: tables.clone(),
            cache: KVVec::from_elem((0, Rule::default()), 1 << CACHE_BITS, large())?,
            trail: Trail::new()?,
            pointers: Pointers::new()?,
            copy_all,
        })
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

    /// Adds the callers of the latest frame, whose registers `cursor` has. Where a table is
    /// missing, it attaches what the reader needs to go on.
    #[inline(always)]
    pub(crate) fn unwind(&mut self, machine: Machine, cursor: &mut Cursor) -> Result<(), StackEnd> {
        let (Some(unwinder), Some(mappings), Some(memory)) = (
            self.unwinder.take(),
            self.mappings.as_mut(),
            UserMemory::new(self.irq),
        ) else {
            return Err(StackEnd::NoUserState);
        };
        let mut stack = UserStack::new(memory, mappings, cursor.sp());
        let first = unwinder.copy_all.then(|| (cursor.clone(), self.room()));
        let mut generated = Generated {
            trusted: unwinder.tables.trusts(self.process),
            first_sp: cursor.sp(),
            leaf: None,
        };

        let walked = self.walk(machine, unwinder, cursor, &mut stack, &mut generated);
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
        let pointers = &mut unwinder.pointers;
        let copied = self.attach_copy(machine, cursor, flags, room, &mut stack, pointers);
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
        let cache = unwinder.cache.first_chunk_mut::<{ 1 << CACHE_BITS }>();
        let cache = cache.ok_or(StackEnd::NoRule)?;
        let mut frame = self.out.last().ok_or(StackEnd::NoUserState)?;
        // The trail deals in whole words, so it cannot serve 32-bit code.
        let (trail, has_trail) = (&mut unwinder.trail, machine == MACHINE);
        if has_trail {
            trail.begin(stack);
        }
        self.user_callers(
            #[inline(always)]
            |callers| loop {
                if has_trail && trail.join(frame, cursor, stack, callers)? {
                    trail.extend(None);
                    return Err(cursor.outermost_end());
                }
                let index = frame.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - CACHE_BITS);
                let entry = &mut cache[index as usize];
                if entry.0 != frame {
                    let (tables, place) = (&unwinder.tables, (frame, callers.span));
                    let found = find_rule(machine, tables, place, cursor, stack, generated)?;
                    let Some((rule, lasts)) = found else {
                        return Ok(());
                    };
                    // A rule that must not be cached gets a key that no frame can have: no span
                    // reaches the greatest offset.
                    *entry = (if lasts { frame } else { u64::MAX }, rule);
                }
                if has_trail && entry.1.form == form::OUTERMOST {
                    trail.extend(Some([frame, cursor.pc()]));
                } else if has_trail {
                    // A rule that must not be cached must not be part of the trail either.
                    let lasting = (entry.0 == frame).then_some(&entry.1);
                    trail.note(frame, lasting.unwrap_or(&Rule::default()), cursor, stack);
                }
                frame = callers.frame(cursor.step(machine, &entry.1, stack)?)?;
            },
        )
    }
}
