// SPDX-License-Identifier: GPL-2.0

//! Finds user frames by unwind tables, as far as the reader has loaded them.
//!
//! At a frame whose file has no table, the walk stops and the rest of the stack is copied into the
//! sample. The reader finishes the walk, and loads the missing table for later samples.

use super::copy::Pointers;
use super::user_stack::UserStack;
use super::Stack;
use crate::abi::{registers, Cookie, Frame, StackEnd};
use crate::sys::shared::large;
use crate::sys::uaccess::UserMemory;
use crate::unwind::cursor::{Cursor, Memory};
use crate::unwind::rule::{self, form, Rule};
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
    pointers: Pointers,
    /// Whether stacks that the tables cover are copied too, for the reader to check the walk.
    copy_all: bool,
}

impl Unwinder {
    pub(in crate::sampler) fn new(tables: &Arc<Tables>, copy_all: bool) -> Result<Self> {
        Ok(Self {
            tables: tables.clone(),
            cache: KVVec::from_elem((0, Rule::default()), 1 << CACHE_BITS, large())?,
            pointers: Pointers::new()?,
            copy_all,
        })
    }
}

/// Looks up the rule for a `frame` that is not in the cache.
///
/// Returns the rule and whether it may be cached, or `None` if the driver has no table for the
/// frame. A rule that was worked out from the instructions at `pc` must not be cached.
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
                .map(|rows| match rule::look_up(rows, offset.0) {
                    rule if rule.form == form::NONE && cookie == Cookie::VDSO => {
                        (of_text().unwrap_or(rule), false)
                    }
                    rule => (rule, true),
                })
        }
        Frame::Anonymous(_) => of_text().map(|rule| (rule, false)),
        Frame::Unknown(_) => return Err(StackEnd::UnknownMapping),
    })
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
        let mut stack = UserStack::new(memory, mappings, cursor.sp());
        let first = unwinder.copy_all.then(|| (cursor.clone(), self.room()));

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
        if !copied && flags != registers::REPEAT {
            return Err(StackEnd::CopyExhausted);
        }
        Err(end)
    }

    /// Steps outwards until the stack ends, and returns how it ended as the error. `Ok` means that
    /// the walk stopped at a frame for which there is no table.
    ///
    /// Each step adds a frame, so the depth limit bounds the loop.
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
                    // A rule that must not be cached gets a key that no frame can have: no span
                    // reaches the greatest offset.
                    *entry = (if lasts { frame } else { u64::MAX }, rule);
                }
                frame = callers.frame(cursor.step(MACHINE, &entry.1, stack)?)?;
            },
        )
    }
}
