// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the frames of a sample, in whichever way its event has recorded them.
//!
//! The kernel's frames are always in the call chain. [`UserCallers`] lists where those of user space
//! can be.

use crate::attr::UserCallers;
use crate::bytes::Bytes;
use crate::unwinder::Unwinder;
use crate::{Attr, Mode, Sample, Tasks};
use oxprof_abi::{RuntimeAddress, StackEnd};
use perf_event_open_sys::bindings::*;

/// The most addresses in a deferred call chain: the kernel's `UNWIND_MAX_ENTRIES`.
const MAX_DEFERRED: usize = 510;

/// A place in the code that a sample's stack passes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Frame {
    /// An address within the instruction. For a caller this lies in the call, and is usually the
    /// return address minus one.
    pub address: RuntimeAddress,
    pub mode: Mode,
}

impl Frame {
    pub fn user(address: RuntimeAddress) -> Self {
        let mode = Mode::User;
        Self { address, mode }
    }
}

/// Finds the frames of one sample after another.
pub(crate) struct Callers<'a> {
    /// The frames of the latest sample, innermost first. There is at least one.
    pub frames: Vec<Frame>,
    pub unwinder: Unwinder<'a>,
}

impl Callers<'_> {
    /// Puts the frames of `sample` into `self.frames`, and returns the reason why they end.
    pub fn find(&mut self, tasks: &mut Tasks<'_>, attr: &Attr, sample: &Sample<'_>) -> StackEnd {
        let end = self.follow_chain(attr, sample);
        let callers = attr.user_callers();
        if callers == UserCallers::Absent {
            return StackEnd::NotWalked;
        }
        let mut first = self.frames.iter().position(|it| it.mode == Mode::User);
        // If the kernel's frames are cut off, the user's would not join on to them.
        if first.is_none() && callers == UserCallers::Copy && end == StackEnd::Whole {
            let pc = self.unwinder.pc(sample);
            first = pc.map(|_| self.frames.len());
            self.frames.extend(pc.map(Frame::user));
        }
        let pid = sample.id.task.pid;
        let Some(first) = first else {
            let is_program = || {
                tasks
                    .space(pid)
                    .is_some_and(|it| it.mappings().next().is_some())
            };
            let lacks_user =
                callers != UserCallers::Chain && end == StackEnd::Whole && is_program();
            return if lacks_user {
                StackEnd::NoUserState
            } else {
                end
            };
        };
        if tasks.is_in_exec(pid, sample.mode, self.frames[first].address) {
            self.frames.truncate(first.max(1));
            return StackEnd::NoUserState;
        }
        let (frames, unwinder) = (&mut self.frames, &mut self.unwinder);
        match callers {
            // The processor keeps only so many calls, and none from before the recording began.
            UserCallers::Branches => {
                frames.truncate(first + 1);
                frames.extend(sample.branches().map(|call| Frame::user(call.from)));
                unwinder.judge(tasks, sample, frames, StackEnd::DepthLimit)
            }
            // simpleperf unwinds while it records, and leaves the callers in place of the copy.
            UserCallers::Copy if frames.len() > first + 1 => {
                unwinder.judge(tasks, sample, frames, StackEnd::NoRule)
            }
            UserCallers::Copy => unwinder.unwind(tasks, sample, frames),
            UserCallers::Chain | UserCallers::Absent => end,
        }
    }

    /// Takes the sampled instruction and the call chain, with its deferred part if it has one.
    fn follow_chain(&mut self, attr: &Attr, sample: &Sample<'_>) -> StackEnd {
        self.frames.clear();
        let (address, mode) = (sample.ip, sample.mode);
        self.frames.push(Frame { address, mode });
        let is_deferred = sample.deferred_cookie().is_some();
        let chain = &sample.chain[..sample.chain.len() - 16 * usize::from(is_deferred)];
        match self.append(chain, mode, 0) {
            None => StackEnd::NoUserState,
            Some(depth) if depth >= attr.max_stack => StackEnd::DepthLimit,
            Some(_) if !is_deferred => StackEnd::Whole,
            Some(depth) => match self.append(sample.deferred, Mode::User, depth) {
                Some(all) if all - depth >= MAX_DEFERRED => StackEnd::DepthLimit,
                Some(all) if all > depth => StackEnd::Whole,
                _ => StackEnd::NoUserState,
            },
        }
    }

    /// Appends the frames in `words`, which begin in `mode` and come after `depth` addresses. Returns
    /// how many addresses there are then, or `None` if the chain goes on in a virtual machine.
    #[inline]
    fn append(&mut self, words: &[u8], mut mode: Mode, mut depth: usize) -> Option<usize> {
        let mut interrupted = true;
        for word in Bytes(words).words() {
            // Such a word is not an address but a marker, which gives the mode of the addresses
            // after it.
            if word >= PERF_CONTEXT_MAX {
                mode = match word {
                    PERF_CONTEXT_KERNEL => Mode::Kernel,
                    PERF_CONTEXT_USER => Mode::User,
                    _ => return None,
                };
                interrupted = true;
                continue;
            }
            // The chain's first address is the interrupted instruction. `sample.ip` is used
            // instead, because it is more exact if the event is precise.
            if depth > 0 || mode != self.frames[0].mode {
                let address = RuntimeAddress(word.wrapping_sub((!interrupted).into()));
                self.frames
                    .extend((word != 0).then_some(Frame { address, mode }));
            }
            (interrupted, depth) = (false, depth + 1);
        }
        Some(depth)
    }
}
