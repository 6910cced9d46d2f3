// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes sample records: any one by itself, and those like it that follow at less cost.

use super::Decoder;
use crate::stacks::ANONYMOUS;
use crate::{Malformed, RawSample, attachments};
use anyhow::Result;
use oxprof_abi::{Head, attachment, kind};
use oxprof_profile::{ArchRecord, CallGraph, Repeat, Sample, Sink, StackEnd, ThreadId};

pub(super) fn arch_record(words: &[u64]) -> Option<ArchRecord<'_>> {
    let (head, words) = attachments(words).find(|(head, _)| head.kind() == attachment::ARCH)?;
    let kind = head.detail() as u8;
    Some(ArchRecord { kind, words })
}

impl Decoder {
    /// The fast path. Gathers the samples at the start of `words` that have the event of the sample
    /// whose head was `model`, and need nothing special. Returns how many words they had.
    #[inline(never)]
    pub(super) fn gather_repeats(&mut self, model: Head, words: &[u64]) -> usize {
        let (code, profile) = (&mut self.code, &mut self.profile);
        let mut rest = words;
        self.repeats.clear();
        'heads: while let Some(&head) = rest.first() {
            let length = Head(head).words();
            let detail = oxprof_abi::Sample::of(Head(head));
            let is_plain = Head(head).kind() == kind::SAMPLE
                && detail.event == oxprof_abi::Sample::of(model).event
                && length == 2 + detail.kernel_frames + detail.user_frames;
            let Some(end) = StackEnd::from_code(detail.end).filter(|_| is_plain) else {
                break;
            };
            loop {
                let Some((&[same, time, ref frames @ ..], after)) = rest.split_at_checked(length)
                else {
                    break 'heads;
                };
                if same != head {
                    break;
                }
                let (kernel, user) = frames.split_at(detail.kernel_frames);
                let stack = self.interner.intern(code, profile, kernel, user);
                if stack == ANONYMOUS {
                    break 'heads;
                }
                self.repeats.push(Repeat { time, stack, end });
                rest = after;
            }
        }
        // One CPU's samples of one event come in the order of time.
        let latest = self.repeats.last().map_or(0, |last| last.time);
        profile.about.end = profile.about.end.max(latest);
        profile.counts.recorded += self.repeats.len() as u64;
        self.samples += self.repeats.len() as u64;
        words.len() - rest.len()
    }

    /// Takes any sample. Returns it, without its architecture record, unless it was special.
    pub(super) fn sample<S: Sink + ?Sized>(
        &mut self,
        raw: &RawSample<'_>,
        sink: &mut S,
    ) -> Result<Option<Sample<'static>>> {
        let Some(&Some((event, cost))) = self.events.get(usize::from(raw.event)) else {
            return Err(Malformed("a sample's event has not been described").into());
        };
        let thread = match self.thread {
            Some(thread) => thread,
            None => self.enter_task()?,
        };
        self.samples += 1;
        self.profile.about.end = self.profile.about.end.max(raw.time);
        // Whatever reason a later release adds, the stack is not whole.
        let end = StackEnd::from_code(raw.end).unwrap_or(StackEnd::Unreadable);
        if end != StackEnd::NotWalked && self.profile.about.call_graph == CallGraph::None {
            self.profile.about.call_graph = CallGraph::FramePointers;
        }
        let mut record = None;
        if !raw.attachments.is_empty() {
            let mut kinds = attachments(raw.attachments).map(|(head, _)| head.kind());
            if self.hold.attachments && kinds.any(|kind| kind != attachment::ARCH) {
                let held = self.keep(raw, thread, (event, cost), end);
                self.held.push_back(held);
                return Ok(None);
            }
            record = arch_record(raw.attachments);
        }
        let (code, profile) = (&mut self.code, &mut self.profile);
        let stack = self.interner.intern(code, profile, raw.kernel, raw.user);
        if stack == ANONYMOUS {
            let held = self.keep(raw, thread, (event, cost), end);
            if !self.hold.anonymous {
                return self.release(&held, |_, _| None, sink).map(|()| None);
            }
            self.held.push_back(held);
            return Ok(None);
        }
        let sample = Sample {
            time: raw.time,
            cpu: self.cpu,
            event,
            thread,
            stack,
            end,
            count: 1,
            cost,
            record: None,
        };
        profile.counts.recorded += 1;
        sink.sample(profile, &Sample { record, ..sample })?;
        Ok(Some(sample))
    }

    #[inline(never)]
    fn enter_task(&mut self) -> Result<ThreadId, Malformed> {
        let task = self.task.as_ref();
        let task = task.ok_or(Malformed("a sample has no task"))?;
        let thread = self.tasks.thread(&mut self.profile, task);
        Ok(*self.thread.insert(thread))
    }
}
