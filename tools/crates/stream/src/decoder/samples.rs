// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes samples: any one sample by itself, and a run of plain samples in bulk.

use super::stacks::INCOMPLETE;
use super::{Decoded, Decoder};
use crate::{Malformed, RawSample, SampleRun, attachments};
use anyhow::Result;
use oxprof_abi::{Periods, attachment, event};
use oxprof_profile::{ArchRecord, CallGraph, Profile, Repeat, Sample, Sink};
use oxprof_profile::{StackEnd, ThreadId, ThreadState};

/// The architecture record among a sample's attachments, such as the registers of AMD IBS.
pub(super) fn arch_record(words: &[u64]) -> Option<ArchRecord<'_>> {
    let (head, words) = attachments(words).find(|(head, _)| head.kind() == attachment::ARCH)?;
    let kind = head.detail() as u8;
    Some(ArchRecord { kind, words })
}

/// Counts `sample` as recorded and hands it to `sink`. With `periods`, each of their phases becomes a
/// sample of its own, and `sample` gives the cost of one period.
pub(super) fn emit(
    profile: &mut Profile,
    sample: &Sample<'_>,
    periods: Option<Periods>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let Some(periods) = periods else {
        profile.counts.recorded = profile.counts.recorded.saturating_add(1);
        return sink.sample(profile, sample);
    };
    let mut time = periods.begin;
    periods.phases().try_for_each(|(state, count)| {
        let phase = Sample {
            time,
            state,
            count,
            cost: sample.cost.saturating_mul(count),
            ..*sample
        };
        time = time.saturating_add(phase.cost);
        profile.counts.recorded = profile.counts.recorded.saturating_add(count);
        sink.sample(profile, &phase)
    })
}

impl Decoder {
    /// The fast path, for use right after a [`Decoded::Sample`] of `model` and `event`. Takes the
    /// samples from `run` that differ from `model` only in their time and stack, and hands them to
    /// `sink` all at once.
    #[inline(never)]
    pub fn decode_run(
        &mut self,
        model: &Sample<'_>,
        event: u8,
        run: SampleRun<'_>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (locations, profile) = (&mut self.locations, &mut self.profile);
        self.repeats.clear();
        run.take_while(event, |time, end, kernel, user| {
            let stack = self.stack_cache.intern(locations, profile, kernel, user);
            let Some(end) = self
                .verdicts
                .end(&profile.stacks, stack, end)
                .filter(|_| stack != INCOMPLETE)
            else {
                return false;
            };
            self.repeats.push(Repeat { time, stack, end });
            if let Some(&leaf) = kernel.first().filter(|_| self.live) {
                *self.kernel_leaves.entry(leaf).or_default() += 1;
            }
            true
        });
        // One CPU's samples of one event come in the order of time, so the last is the latest.
        let Some(last) = self.repeats.last() else {
            return Ok(());
        };
        profile.about.end = profile.about.end.max(last.time);
        profile.counts.recorded =
            (profile.counts.recorded).saturating_add(self.repeats.len() as u64);
        sink.repeats(profile, model, &self.repeats)
    }

    #[inline]
    pub(super) fn sample<'a>(
        &mut self,
        raw: &RawSample<'a>,
        sink: &mut dyn Sink,
    ) -> Result<Decoded<'a>> {
        let Some(&Some((event, cost))) = self.events.get(usize::from(raw.event)) else {
            return Err(Malformed("a sample's event has not been described").into());
        };
        let thread = match self.thread {
            Some(thread) => thread,
            None => self.enter_task()?,
        };
        self.profile.about.end = self.profile.about.end.max(raw.time);
        if let Some(&leaf) = raw.kernel.first().filter(|_| self.live) {
            *self.kernel_leaves.entry(leaf).or_default() += 1;
        }
        // A later release may add reasons for a stack's end. Such a stack is surely not whole.
        let end = StackEnd::from_code(raw.end).unwrap_or(StackEnd::Unreadable);
        if end != StackEnd::NotWalked && self.profile.about.call_graph == CallGraph::None {
            self.profile.about.call_graph = CallGraph::FramePointers;
        }
        let (mut raw, mut periods) = (*raw, None);
        if raw.event == event::WALL {
            if let Some((others, found)) = Periods::split_off(raw.attachments) {
                (raw.attachments, periods) = (others, Some(found));
            }
        }
        // Every other attachment but an architecture record is for unwinding, which is done only live.
        let mut kinds = attachments(raw.attachments).map(|(head, _)| head.kind());
        let needs_unwinding = self.live && kinds.any(|kind| kind != attachment::ARCH);
        let (locations, profile) = (&mut self.locations, &mut self.profile);
        let stack = if needs_unwinding {
            INCOMPLETE
        } else {
            (self.stack_cache).intern(locations, profile, raw.kernel, raw.user)
        };
        let Some(end) = self
            .verdicts
            .end(&profile.stacks, stack, end)
            .filter(|_| stack != INCOMPLETE)
        else {
            let sample = self.incomplete(&raw, thread, (event, cost), end, periods);
            return Ok(Decoded::Incomplete(sample));
        };
        let sample = Sample {
            time: raw.time,
            cpu: self.cpu,
            event,
            thread,
            state: ThreadState::Running,
            stack,
            end,
            count: 1,
            cost,
            record: None,
        };
        let record = arch_record(raw.attachments);
        emit(profile, &Sample { record, ..sample }, periods, sink)?;
        // The next sample of this event will probably have such an attachment too, so no run follows.
        if record.is_some() || periods.is_some() {
            return Ok(Decoded::Done);
        }
        Ok(Decoded::Sample(sample, raw.event))
    }

    /// Finds the present task's row, at its first sample since the last task record.
    #[inline(never)]
    fn enter_task(&mut self) -> Result<ThreadId, Malformed> {
        let task = self.task.as_ref();
        let task = task.ok_or(Malformed("a sample has no task"))?;
        let thread = self.tasks.thread(&mut self.profile, task);
        Ok(*self.thread.insert(thread))
    }
}
