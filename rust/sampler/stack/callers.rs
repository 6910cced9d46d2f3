// SPDX-License-Identifier: GPL-2.0

//! Adds the callers of a user frame to a stack: many at a time where the steps are the usual ones,
//! and otherwise one by one.

use super::user_stack::SafeMemory;
use super::Stack;
use crate::abi::{Frame, RuntimeAddress, StackEnd};
use crate::sys::mm::LookupError;
use crate::sys::uaccess::UserMemory;
use crate::sys::walks::{Position, Steps};
use crate::unwind::frame_pointers::Layout;

impl Stack<'_> {
    /// Adds the user call that returns to `address`. An error ends the walk.
    #[inline(always)]
    pub(crate) fn user_caller(&mut self, address: RuntimeAddress) -> Result<(), StackEnd> {
        self.user_frame(address.0.wrapping_sub(1)).map(drop)
    }

    /// Adds the frame of `address`, if that is code, and returns it.
    #[inline(always)]
    pub(super) fn user_frame(&mut self, address: u64) -> Result<u64, StackEnd> {
        if self.room() == 0 {
            return Err(StackEnd::DepthLimit);
        }
        let known = self.span.translate(address);
        let frame = match known.map_or_else(|| self.find(address), Ok) {
            Ok(frame) => frame,
            Err(LookupError::Unknown) => Frame::Unknown(RuntimeAddress(address)).word(),
            Err(LookupError::NotCode) => return Err(StackEnd::NotCode),
        };
        self.out.word(frame);
        Ok(frame)
    }

    /// Gives the walk the span that an earlier one had to stop for. Nearly every stack ends in the C
    /// library, and a stop costs more than this does.
    #[inline(always)]
    pub(super) fn expect_outer_span(&mut self) {
        let call = *self.outer_call;
        if let Some(span) = self.mappings.as_mut().and_then(|it| it.cached(call)) {
            self.walk.add_span(span);
        }
    }

    /// Runs the walk that has been begun, by `steps` or else by frame pointers, for as long as nothing
    /// is unusual. Unless `may_leave`, it stays in its first span. Returns whether it has added a frame.
    #[inline(always)]
    pub(super) fn run_walk(
        &mut self,
        memory: &mut UserMemory<'_>,
        steps: Option<&Steps>,
        may_leave: bool,
    ) -> bool {
        let before = self.out.len();
        loop {
            let room = self.room();
            let out = self.out.spare().get_mut(..room).unwrap_or_default();
            let (added, wanted) = self.walk.run(memory, steps, out);
            self.out.skip(added);
            // A walk takes only a few spans, which bounds this loop whatever other threads do.
            *self.outer_call = wanted.unwrap_or(*self.outer_call);
            let is_found = wanted.is_some_and(|call| may_leave && self.find(call).is_ok());
            if !(is_found && self.walk.add_span(self.span)) {
                self.span = self.walk.span();
                return self.out.len() != before;
            }
        }
    }

    /// Adds the user frames on the chain of frame pointers that begins at `pointer`. Saved return
    /// addresses are masked with `address_mask`.
    #[inline(always)]
    pub(crate) fn follow_pointers(
        &mut self,
        layout: Layout,
        [sp, mut pointer]: [u64; 2],
        address_mask: u64,
    ) -> Result<(), StackEnd> {
        let (Some(mappings), Some(memory)) = (&mut self.mappings, UserMemory::new(self.irq)) else {
            return Err(StackEnd::NoUserState);
        };
        let mut memory = SafeMemory::new(memory, mappings, sp);
        let bounds = memory.range();
        loop {
            let at = Position {
                frame: 0,
                sp,
                pointer,
                other: 0,
            };
            if layout.is_native() && self.walk.begin(at, self.span, bounds.clone(), address_mask) {
                self.run_walk(&mut memory.memory, None, true);
                pointer = self.walk.position().pointer;
            }
            let stepped = layout.step(
                &mut memory,
                sp,
                pointer,
                #[inline(always)]
                |at| self.user_caller(RuntimeAddress(at.0 & address_mask)),
            );
            match stepped? {
                Some(next) => pointer = next,
                None => return Ok(()),
            }
        }
    }
}
