// SPDX-License-Identifier: GPL-2.0

//! Adds a run of user frames to a stack.
//!
//! This is the innermost loop of a sample. [`Callers`] holds the few values that each step needs,
//! apart from the rest of the [`Stack`], so that the compiler can keep them in registers.

use super::user_stack::SafeMemory;
use super::Stack;
use crate::abi::{Frame, RuntimeAddress, StackEnd};
use crate::channel::record::Writer;
use crate::sys::mapping_cache::Span;
use crate::sys::mm::LookupError;
use crate::sys::uaccess::UserMemory;
use crate::unwind::frame_pointers::Layout;
use core::slice::IterMut;

/// Takes the callers of a user frame, from the innermost outwards. An error ends the walk.
pub(crate) struct Callers<'b, 'a> {
    /// The words that frames are written to. There are as many as the depth limit allows.
    slots: IterMut<'b, u64>,
    /// The span of the latest frame, which the next is likely to share.
    pub(super) span: Span,
    stack: &'b mut Stack<'a>,
}

impl Callers<'_, '_> {
    /// Adds the call that returns to `address`.
    #[inline(always)]
    pub(crate) fn add(&mut self, address: RuntimeAddress) -> Result<(), StackEnd> {
        self.frame(address.0.wrapping_sub(1)).map(drop)
    }

    /// Adds the calls of an earlier stack, each given as its frame and its return address. Returns
    /// false, and adds none, if one of those addresses has another frame now.
    #[inline(always)]
    pub(super) fn repeat(
        &mut self,
        calls: impl Iterator<Item = [u64; 2]>,
    ) -> Result<bool, StackEnd> {
        let slots = core::mem::take(&mut self.slots).into_slice();
        let (mut free, mut outcome) = (slots.iter_mut(), Ok(true));
        for [frame, address] in calls {
            let call = address.wrapping_sub(1);
            if self.span.translate(call) != Some(frame) {
                let now = self.stack.caller_elsewhere(call);
                self.span = self.stack.span;
                if now != Ok(frame) {
                    self.slots = slots.iter_mut();
                    return Ok(false);
                }
            }
            let Some(slot) = free.next() else {
                outcome = Err(StackEnd::DepthLimit);
                break;
            };
            *slot = frame;
        }
        let left = free.len();
        let added = slots.len().wrapping_sub(left);
        self.slots = slots.get_mut(added..).unwrap_or_default().iter_mut();
        outcome
    }

    /// Adds the frame of `address`, if that is code, and returns it.
    #[inline(always)]
    pub(super) fn frame(&mut self, address: u64) -> Result<u64, StackEnd> {
        if self.slots.len() == 0 {
            return Err(StackEnd::DepthLimit);
        }
        let frame = match self.span.translate(address) {
            Some(frame) => frame,
            None => {
                let frame = self.stack.caller_elsewhere(address)?;
                self.span = self.stack.span;
                frame
            }
        };
        *self.slots.next().ok_or(StackEnd::DepthLimit)? = frame;
        Ok(frame)
    }
}

impl<'a> Stack<'a> {
    /// Adds the user frames that `walk` finds.
    #[inline(always)]
    pub(crate) fn user_callers(
        &mut self,
        walk: impl FnOnce(&mut Callers<'_, 'a>) -> Result<(), StackEnd>,
    ) -> Result<(), StackEnd> {
        let room = self.room();
        let mut out = core::mem::replace(&mut self.out, Writer::new(&mut []));
        let slots = out.spare().get_mut(..room).unwrap_or_default();
        let room = slots.len();
        let mut callers = Callers {
            slots: slots.iter_mut(),
            span: self.span,
            stack: self,
        };
        let end = walk(&mut callers);
        let added = room.wrapping_sub(callers.slots.len());
        out.skip(added);
        self.out = out;
        end
    }

    /// Adds the user frames on the chain of frame pointers that begins at `fp`. `strip` turns a
    /// saved return address into a plain one.
    #[inline(always)]
    pub(crate) fn follow_pointers(
        &mut self,
        layout: Layout,
        [sp, fp]: [u64; 2],
        strip: impl Fn(RuntimeAddress) -> RuntimeAddress,
    ) -> Result<(), StackEnd> {
        let (Some(mappings), Some(memory)) = (&mut self.mappings, UserMemory::new(self.irq)) else {
            return Err(StackEnd::NoUserState);
        };
        let mut memory = SafeMemory::new(memory, mappings, sp);
        self.user_callers(|callers| layout.walk(&mut memory, sp, fp, |at| callers.add(strip(at))))
    }

    /// The frame of a caller that lies outside the span of the previous frame.
    #[cold]
    #[inline(never)]
    fn caller_elsewhere(&mut self, address: u64) -> Result<u64, StackEnd> {
        match self.find(address) {
            Ok(frame) => Ok(frame),
            Err(LookupError::Unknown) => Ok(Frame::Unknown(RuntimeAddress(address)).word()),
            Err(LookupError::NotCode) => Err(StackEnd::NotCode),
        }
    }
}
