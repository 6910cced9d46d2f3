// SPDX-License-Identifier: MIT OR Apache-2.0

//! Samples that cannot be finished from the stream alone.

use super::samples::{arch_record, emit};
use super::{Decoder, Verdict};
use crate::RawSample;
use anyhow::Result;
use oxprof_abi::{Frame, Periods, RuntimeAddress, Task, ThreadState};
use oxprof_profile::{
    ArchRecord, EventId, Holder, LocationId, Profile, Sample, Sink, StackEnd, Sweep, ThreadId,
};
use std::borrow::Cow;

/// A sample whose user frames still have to be unwound or named.
///
/// There are two reasons for that. The driver may have sent a copy of the stack instead of the
/// callers, which takes the unwind rules of the sampled files. Or a frame may be in anonymous
/// memory, which only the process's JIT can name.
///
/// The sample borrows from its record, so finishing it at once copies no stack. One that has to
/// wait is first made [owned](Self::into_owned). It does not count as recorded until it is passed
/// to [`Decoder::complete`].
#[derive(Clone, Debug)]
pub struct IncompleteSample<'a> {
    /// The task that was running.
    pub task: Task,
    /// When the sample was taken.
    pub time: u64,
    /// The user frames, innermost first, as the words of [`Frame`]s. Unwinding adds to them.
    pub user: Cow<'a, [u64]>,
    /// Why the user frames end where they do. Unwinding changes it.
    pub end: StackEnd,
    /// The words that [`attachments`](crate::attachments) parses. Unwinding empties them.
    pub attachments: Cow<'a, [u64]>,
    /// What the unwind rules say about a stack of frame pointers, once they have been asked.
    pub verdict: Option<Verdict>,
    /// The row of `task`.
    pub thread: ThreadId,
    cpu: Option<u32>,
    /// The sample came without attachments, so nothing has been put between its frames.
    is_plain: bool,
    /// The event's row and period.
    event: (EventId, u64),
    /// The kernel frames. They are named at once, because a later symbol may replace theirs.
    kernel: Vec<LocationId>,
    /// The kind and the words of the architecture record.
    record: Option<(u8, Vec<u64>)>,
    periods: Option<Periods>,
}

impl IncompleteSample<'_> {
    /// How many bytes of heap the sample takes when it is owned.
    pub fn bytes(&self) -> usize {
        let record = self.record.as_ref().map_or(0, |(_, words)| words.len());
        8 * (self.user.len() + self.attachments.len() + record) + 4 * self.kernel.len()
    }

    /// Copies what the sample borrows, so that it can outlive its record.
    pub fn into_owned(self) -> IncompleteSample<'static> {
        IncompleteSample {
            user: self.user.into_owned().into(),
            attachments: self.attachments.into_owned().into(),
            ..self
        }
    }
}

impl Holder for IncompleteSample<'_> {
    fn mark(&self, sweep: &mut Sweep) {
        sweep.threads.keep(self.thread);
        self.kernel.iter().for_each(|&id| sweep.locations.keep(id));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        sweep.threads.update(&mut self.thread);
        self.kernel.retain_mut(|id| sweep.locations.update(id));
    }
}

impl Decoder {
    #[inline(never)]
    pub(super) fn incomplete<'a>(
        &mut self,
        raw: &RawSample<'a>,
        thread: ThreadId,
        event: (EventId, u64),
        end: StackEnd,
        periods: Option<Periods>,
    ) -> IncompleteSample<'a> {
        let locate = |&word| (self.locations).kernel(&mut self.profile, RuntimeAddress(word));
        IncompleteSample {
            kernel: raw.kernel.iter().map(locate).collect(),
            task: self.task.unwrap_or_default(),
            time: raw.time,
            user: raw.user.into(),
            end,
            attachments: raw.attachments.into(),
            verdict: None,
            is_plain: raw.attachments.is_empty(),
            thread,
            cpu: self.cpu,
            event,
            record: arch_record(raw.attachments).map(|it| (it.kind, it.words.to_vec())),
            periods,
        }
    }

    /// Gives `sample` its verdict, if that follows from the stacks that have been judged while it waited.
    pub fn recall_verdict(&mut self, sample: &mut IncompleteSample<'_>) {
        if sample.is_plain && sample.kernel.is_empty() && sample.verdict.is_none() {
            let (locations, profile) = (&mut self.locations, &mut self.profile);
            let stack = (self.stack_cache).intern(locations, profile, &[], &sample.user);
            sample.verdict = self.verdicts.of(&profile.stacks, stack);
        }
    }

    /// Counts `sample` as recorded, and hands it to `sink`. `name` is asked for the location of
    /// each anonymous frame, and a frame for which it has none stays an address in `[anon]`.
    pub fn complete(
        &mut self,
        sample: &IncompleteSample<'_>,
        mut name: impl FnMut(&mut Profile, RuntimeAddress) -> Option<LocationId>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (locations, profile) = (&mut self.locations, &mut self.profile);
        let is_anonymous = |&word: &u64| matches!(Frame::of(word), Frame::Anonymous(_));
        // The cache takes the outer frames, up to the first that is anonymous.
        let inner = sample.user.iter().rposition(is_anonymous);
        let (inner, outer) = sample.user.split_at(inner.map_or(0, |last| last + 1));
        let cached = || self.stack_cache.intern(locations, profile, &[], outer);
        let mut stack = (!outer.is_empty()).then(cached);
        for &word in inner.iter().rev() {
            let named = match Frame::of(word) {
                Frame::Anonymous(address) => name(profile, address),
                _ => None,
            };
            let location = named.unwrap_or_else(|| locations.user(profile, word));
            stack = Some(profile.stacks.intern(stack, location));
        }
        for &location in sample.kernel.iter().rev() {
            stack = Some(profile.stacks.intern(stack, location));
        }
        if let (Some(stack), Some(verdict)) = (stack, sample.verdict.filter(|_| sample.is_plain)) {
            self.verdicts.insert(&profile.stacks, stack, verdict);
        }
        let (record, periods) = (sample.record.as_ref(), sample.periods);
        let sample = Sample {
            time: sample.time,
            cpu: sample.cpu,
            event: sample.event.0,
            thread: sample.thread,
            state: ThreadState::Running,
            stack: stack.unwrap_or_else(|| self.stack_cache.intern(locations, profile, &[], &[])),
            end: sample.verdict.map_or(sample.end, |it| it.apply(sample.end)),
            count: 1,
            cost: sample.event.1,
            record: record.map(|&(kind, ref words)| ArchRecord { kind, words }),
        };
        emit(profile, &sample, periods, sink)
    }
}
