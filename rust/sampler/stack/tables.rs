// SPDX-License-Identifier: GPL-2.0

//! Finds user frames by unwind tables, as far as the driver has them.

use super::copy::Pointers;
use super::Stack;
use crate::abi::{cookie, registers, user_unwind, Frame, StackEnd};
use crate::sys::mm::AddressSpace;
use crate::sys::shared::large;
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::{Cursor, Memory};
use crate::unwind::rule::{self, form, Rule};
use crate::unwind::{Tables, MACHINE};
use kernel::prelude::*;
use kernel::sync::Arc;

/// 2,048 entries of 24 bytes. A large program has about that many calls on its hot paths.
const CACHE_BITS: u32 = 11;

/// What one context keeps for unwinding.
pub(in crate::sampler) struct Unwinder {
    tables: Arc<Tables>,
    /// Frames and their rules. A frame names a byte of one version of a file, and that file's table
    /// never changes, so an entry holds for every process and for good.
    cache: KVVec<(u64, Rule)>,
    pointers: Pointers,
    /// Whether each stack is copied as well.
    repeats: bool,
}

impl Unwinder {
    pub(in crate::sampler) fn new(tables: &Arc<Tables>, mode: u64) -> Result<Self> {
        Ok(Self {
            tables: tables.clone(),
            cache: KVVec::from_elem((0, Rule::default()), 1 << CACHE_BITS, large())?,
            pointers: Pointers::new()?,
            repeats: mode == user_unwind::BOTH,
        })
    }
}

/// The rule for `frame`, which is not in the cache, and whether it may be put there. `None` if only
/// the reader can know.
#[inline(never)]
fn find_rule(
    tables: &Tables,
    frame: u64,
    pc: u64,
    memory: &mut UserMemory<'_>,
) -> Result<Option<(Rule, bool)>, StackEnd> {
    let mut of_text = || Rule::of_text(MACHINE, memory.word(pc)?);
    Ok(match Frame::of(frame) {
        Frame::File { cookie, offset } => {
            tables
                .get(cookie)
                .map(|rows| match rule::look_up(rows, offset) {
                    rule if rule.form == form::NONE && cookie == cookie::VDSO => {
                        (of_text().unwrap_or(rule), false)
                    }
                    rule => (rule, true),
                })
        }
        Frame::Anonymous(_) => of_text().map(|rule| (rule, false)),
        Frame::Unknown(_) => return Err(StackEnd::UnknownMapping),
    })
}

/// The part of the task's memory that its stack pointer points into.
pub(super) struct UserStack<'a> {
    pub(super) memory: UserMemory<'a>,
    /// A multiple of 8.
    pub(super) start: u64,
    pub(super) words: u64,
    /// The stack pointer with which the program began.
    pub(super) origin: u64,
    /// One fewer than `words`, or 0.
    pairs: u64,
    space: AddressSpace<'a>,
}

impl UserStack<'_> {
    /// Confines reads to what lies between `sp`, less the red zone, and the `end` of its mapping.
    #[inline]
    fn bound(&mut self, mut end: u64, sp: u64) {
        // Arguments and the environment lie above the origin.
        if (sp..end).contains(&self.origin) {
            end = self.origin;
        }
        self.start = sp.saturating_sub(MACHINE.red_zone()) & !7;
        self.words = end.saturating_sub(self.start) / 8;
        self.pairs = self.words.saturating_sub(1);
    }
}

impl Memory for UserStack<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        // The rotation turns a misaligned address into a huge index.
        if address.wrapping_sub(self.start).rotate_right(3) >= self.words {
            return Err(StackEnd::BadPointer);
        }
        self.memory.word(address).ok_or(StackEnd::Unreadable)
    }

    #[inline(always)]
    fn pair(&mut self, address: u64) -> Result<[u64; 2], StackEnd> {
        if address.wrapping_sub(self.start).rotate_right(3) >= self.pairs {
            return Err(StackEnd::BadPointer);
        }
        self.memory.pair(address).ok_or(StackEnd::Unreadable)
    }

    fn enter(&mut self, sp: u64) -> Result<(), StackEnd> {
        self.bound(self.space.stack(sp).map_or(0, |stack| stack.end), sp);
        Ok(())
    }

    fn is_origin(&self, sp: u64) -> bool {
        sp == self.origin
    }
}

impl Stack<'_> {
    /// Whether user frames are to be found by [`Self::unwind`] rather than by frame pointers.
    #[inline]
    pub(crate) fn wants_tables(&self) -> bool {
        self.unwinder.is_some()
    }

    /// Adds the callers of the latest frame, whose registers `cursor` has. Where a table is
    /// missing, it attaches what the reader needs to go on.
    #[inline(never)]
    pub(crate) fn unwind(&mut self, cursor: &mut Cursor) -> Result<(), StackEnd> {
        let (Some(unwinder), Some(mappings), Some(memory)) = (
            self.unwinder.take(),
            self.mappings.as_mut(),
            UserMemory::new(self.irq),
        ) else {
            return Err(StackEnd::NoUserState);
        };
        let mut stack = UserStack {
            memory,
            start: 0,
            words: 0,
            origin: mappings.space().first_stack_pointer(),
            pairs: 0,
            space: mappings.space(),
        };
        stack.bound(mappings.stack_end(cursor.sp()), cursor.sp());
        let first = unwinder.repeats.then(|| (cursor.clone(), self.room()));

        let (end, flags, room) = match (self.walk(unwinder, cursor, &mut stack), first) {
            (Ok(()), _) => (StackEnd::NoRule, 0, self.room()),
            (Err(end), Some((first, room))) => {
                *cursor = first;
                stack.enter(cursor.sp())?;
                (end, registers::REPEAT, room)
            }
            (Err(end), None) => return Err(end),
        };
        let copied = self.attach_copy(cursor, flags, room, &mut stack, &mut unwinder.pointers);
        Err(match copied || flags == registers::REPEAT {
            true => end,
            false => StackEnd::CopyExhausted,
        })
    }

    /// Returns `Ok` at a frame that it has no table for. Each turn adds a frame, so the depth limit
    /// ends it if nothing else does.
    #[inline(never)]
    fn walk(
        &mut self,
        unwinder: &mut Unwinder,
        cursor: &mut Cursor,
        stack: &mut UserStack<'_>,
    ) -> Result<(), StackEnd> {
        let cache = unwinder.cache.first_chunk_mut::<{ 1 << CACHE_BITS }>();
        let cache = cache.ok_or(StackEnd::NoRule)?;
        let mut frame = self.out.last().ok_or(StackEnd::NoUserState)?;
        self.user_callers(
            #[inline(always)]
            |callers| loop {
                let index = frame.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - CACHE_BITS);
                let entry = &mut cache[index as usize];
                if entry.0 != frame {
                    let found = find_rule(&unwinder.tables, frame, cursor.pc(), &mut stack.memory)?;
                    let Some((rule, lasts)) = found else {
                        return Ok(());
                    };
                    // No frame has all bits set, as no span reaches the greatest offset.
                    *entry = (if lasts { frame } else { u64::MAX }, rule);
                }
                frame = callers.frame(cursor.step(MACHINE, &entry.1, stack)?)?;
            },
        )
    }
}
