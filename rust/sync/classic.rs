// SPDX-License-Identifier: GPL-2.0

//! Encodes finished samples as the classic stream, version 1.

use super::event_buffer::{EventBuffer, Full};
use super::Parts;
use crate::abi::classic::*;
use crate::abi::{attachment, cookie, event, Frame, Head, StackEnd, Task};
use crate::ops::{ArchRecord, BackEnds};
use crate::record::Writer;
use crate::stats::SyncStats;

/// What the reader has been told since the latest CPU switch. It forgets at each read.
#[derive(Clone, Copy, Default)]
pub(super) struct Classic {
    /// `None` until the CPU switch is in the buffer.
    cpu: Option<u32>,
    mode: Option<u64>,
    task: Option<[u32; 3]>,
    cookie: Option<u64>,
    /// Whether the latest record was an architecture's, which old readers drop if it ends a read.
    needs_padding: bool,
}

impl Classic {
    /// Begins the records of `cpu`.
    pub(super) fn begin(&mut self, cpu: u32, buffer: &mut EventBuffer) {
        *self = Self::default();
        self.cpu = buffer
            .push(&[ESCAPE, CPU_SWITCH, cpu.into()])
            .ok()
            .map(|()| cpu);
    }

    /// Ends the records of a CPU.
    pub(super) fn end(&mut self, buffer: &mut EventBuffer) {
        if let Some(cpu) = self.cpu.filter(|_| self.needs_padding) {
            self.begin(cpu, buffer);
        }
    }

    pub(super) fn sample(
        &mut self,
        task: &Task,
        sample: &Parts<'_>,
        back_ends: &BackEnds,
        stats: &SyncStats,
        buffer: &mut EventBuffer,
    ) -> Result<(), Full> {
        let record = sample.attachments.split_first().and_then(|(&head, words)| {
            let head = Head(head);
            (head.kind() == attachment::ARCH).then_some(ArchRecord {
                kind: head.detail() as u8,
                words,
            })
        });
        let first = sample.user.first().map(|&word| Frame::of(word));
        if record.is_none() && matches!(first, Some(Frame::Unknown(_))) {
            stats.unmapped_samples.count(1);
            return Ok(());
        }
        self.cpu.ok_or(Full(2))?;

        // A sample that does not fit must leave no trace in what we remember.
        let mut next = *self;
        buffer.compose(|out| match &record {
            Some(record) => {
                next.switch(task, sample, out);
                let offset = match first {
                    Some(frame) => next.locate(frame, out),
                    None => sample.kernel.first().copied().unwrap_or(0),
                };
                back_ends
                    .iter()
                    .for_each(|ops| ops.encode(record, offset, out));
            }
            None => next.trace(task, sample, stats, out),
        })?;
        next.needs_padding = record.is_some();
        *self = next;
        Ok(())
    }

    fn switch(&mut self, task: &Task, sample: &Parts<'_>, out: &mut Writer<'_>) {
        let mode = if sample.kernel.is_empty() {
            ENTER_USER
        } else {
            ENTER_KERNEL
        };
        if self.mode.replace(mode) != Some(mode) {
            out.words(&[ESCAPE, mode]);
        }
        let ids = [task.tid, task.executable, task.pid];
        if self.task.replace(ids) != Some(ids) {
            let [tid, executable, pid] = ids.map(u64::from);
            out.words(&[
                ESCAPE,
                CONTEXT_SWITCH,
                tid,
                executable,
                ESCAPE,
                THREAD_GROUP,
                pid,
            ]);
        }
    }

    /// Switches to the cookie of `frame`, and returns the value that stands for it there.
    fn locate(&mut self, frame: Frame, out: &mut Writer<'_>) -> u64 {
        let (cookie, value) = match frame {
            Frame::File { cookie, offset } => (cookie.into(), offset),
            Frame::Anonymous(address) => (cookie::NONE.into(), address),
            Frame::Unknown(address) => (INVALID_COOKIE, address),
        };
        if self.cookie.replace(cookie) != Some(cookie) {
            out.words(&[ESCAPE, COOKIE_SWITCH, cookie]);
        }
        value
    }

    fn trace(&mut self, task: &Task, sample: &Parts<'_>, stats: &SyncStats, out: &mut Writer<'_>) {
        if sample.head.end != StackEnd::NotWalked as u8 {
            out.words(&[ESCAPE, TRACE_BEGIN]);
        }
        self.switch(task, sample, out);
        // The timer has no counter directory, and counts as counter 0.
        let counter = if sample.head.event < event::TIMER {
            sample.head.event
        } else {
            0
        };
        // Callers are return addresses here.
        let mut pair = (0, u64::from(counter));
        let mut frame = |value: u64, out: &mut Writer<'_>| {
            let (past, counter) = core::mem::replace(&mut pair, (1, 0));
            out.words(&[value.wrapping_add(past), counter]);
        };
        sample
            .kernel
            .iter()
            .for_each(|&address| frame(address, out));
        for &word in sample.user {
            match Frame::of(word) {
                Frame::Unknown(_) => return stats.unmapped_stacks.count(1),
                known => frame(self.locate(known, out), out),
            }
        }
    }
}
