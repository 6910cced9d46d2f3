// SPDX-License-Identifier: MIT OR Apache-2.0

//! Samples that wait for their owner to unwind them, or to name their generated code.

use super::Decoder;
use super::samples::arch_record;
use crate::RawSample;
use anyhow::Result;
use oxprof_abi::{Frame, Task};
use oxprof_profile::{EventId, LocationId, Profile, Sample, Sink, StackEnd, StackId, ThreadId};

/// Which samples a [`Decoder`] holds back, so that their user frames can be completed or named.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    /// Those with an attachment that is not an architecture record.
    pub attachments: bool,
    /// Those with a frame in memory that has no file.
    pub anonymous: bool,
}

/// A sample that waits for [`Decoder::release`].
#[derive(Clone, Debug)]
pub struct Held {
    /// Who was running.
    pub task: Task,
    /// Its row.
    pub thread: ThreadId,
    /// When.
    pub time: u64,
    /// Its user frames as the stream has them, innermost first. The holder may change them.
    pub user: Vec<u64>,
    /// Why they end where they do. Likewise.
    pub end: StackEnd,
    /// What [`attachments`](crate::attachments) takes apart.
    pub attachments: Vec<u64>,
    cpu: Option<u32>,
    event: (EventId, u64),
    /// Named at once, as a later symbol may replace theirs.
    kernel: Vec<LocationId>,
}

impl Held {
    /// The heap that it owns, in bytes.
    pub fn bytes(&self) -> usize {
        8 * (self.user.len() + self.attachments.len()) + 4 * self.kernel.len()
    }
}

impl Decoder {
    #[inline(never)]
    pub(super) fn keep(
        &mut self,
        raw: &RawSample<'_>,
        thread: ThreadId,
        event: (EventId, u64),
        end: StackEnd,
    ) -> Held {
        let locate = |&address| self.code.kernel_location(&mut self.profile, address);
        let kernel = raw.kernel.iter().map(locate).collect();
        Held {
            task: self.task.unwrap_or_default(),
            thread,
            time: raw.time,
            user: raw.user.to_vec(),
            end,
            attachments: raw.attachments.to_vec(),
            cpu: self.cpu,
            event,
            kernel,
        }
    }

    /// Records a sample that was held back. `name` may give an anonymous address its location.
    pub fn release<S: Sink + ?Sized>(
        &mut self,
        held: &Held,
        mut name: impl FnMut(&mut Profile, u64) -> Option<LocationId>,
        sink: &mut S,
    ) -> Result<()> {
        let (code, profile) = (&mut self.code, &mut self.profile);
        let mut stack: Option<StackId> = None;
        for &word in held.user.iter().rev() {
            let named = match Frame::of(word) {
                Frame::Anonymous(address) => name(profile, address),
                _ => None,
            };
            let location = named.unwrap_or_else(|| code.user_location(profile, word));
            stack = Some(profile.stacks.intern(stack, location));
        }
        for &location in held.kernel.iter().rev() {
            stack = Some(profile.stacks.intern(stack, location));
        }
        let sample = Sample {
            time: held.time,
            cpu: held.cpu,
            event: held.event.0,
            thread: held.thread,
            stack: stack.unwrap_or_else(|| self.interner.intern(code, profile, &[], &[])),
            end: held.end,
            count: 1,
            cost: held.event.1,
            record: arch_record(&held.attachments),
        };
        profile.counts.recorded += 1;
        sink.sample(profile, &sample)
    }
}
