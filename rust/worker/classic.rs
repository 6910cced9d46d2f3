// SPDX-License-Identifier: GPL-2.0

//! Writes OProfile's classic stream, version 1, which `Documentation/streams.rst` describes.
//!
//! The classic stream has no records and no times. A sample is a pair of words, and *escape codes*
//! between the samples switch the CPU, the mode, the task and the cookie that the following samples
//! belong to. This file translates finished version 2 samples into that form. It also has the
//! classic rules for reading, under which a read waits for a whole batch.

use super::encoder::{ArchLayout, Encoder};
use super::event_buffer::{EventBuffer, Full};
use super::sample_notes::Sample;
use crate::abi::classic::*;
use crate::abi::{attachment, event, Cookie, Frame, Head, StackEnd, Task};
use crate::channel::{record::Writer, stats::Stats, ArchRecord, Content, Items};
use crate::sys::modules::ModuleStep;
use kernel::prelude::*;
use kernel::sync::Arc;

struct Classic {
    buffer: EventBuffer,
    stats: Arc<Stats>,
    layout: Arc<dyn ArchLayout>,
    /// The CPU of the current ring, or `None` if its switch did not fit in the buffer.
    cpu: Option<u32>,
    /// The task of the next sample.
    task: Task,
    switches: Switches,
    /// Whether the latest sample was an architecture record. Classic clients drop such a record if
    /// it is the last thing in a read, so another CPU switch is written after it.
    needs_padding: bool,
    /// Whether a read returns now.
    ready: bool,
}

/// What the escape codes since the latest CPU switch have said.
///
/// A client forgets this state at each read, and a read can begin at any CPU switch. So everything
/// is said again after one.
#[derive(Clone, Copy, Default)]
struct Switches {
    mode: Option<u64>,
    task: Option<[u32; 3]>,
    cookie: Option<u64>,
}

/// Makes the encoder. The classic stream has no header.
pub(crate) fn new(
    words: usize,
    stats: Arc<Stats>,
    layout: Arc<dyn ArchLayout>,
) -> Result<KBox<dyn Encoder>> {
    let classic = Classic {
        buffer: EventBuffer::new(words, 0)?,
        stats,
        layout,
        cpu: None,
        task: Task::default(),
        switches: Switches::default(),
        needs_padding: false,
        ready: false,
    };
    Ok(KBox::new(classic, GFP_KERNEL)?)
}

impl Encoder for Classic {
    /// A classic trace stays in the mode of its sample and has no place for attachments. Clients
    /// name a task by its executable, and expect the idle task's samples.
    fn content(&self) -> Content {
        Content {
            side_band: false,
            generated_symbols: false,
            user_frames_under_kernel: false,
            stack_copies: false,
            vdso_cookie: false,
            executables: true,
            idle_samples: true,
            periods: false,
            optional_records: false,
        }
    }

    fn buffer(&mut self) -> &mut EventBuffer {
        &mut self.buffer
    }

    fn can_start(&self) -> bool {
        true
    }

    fn stop(&mut self) {
        self.flush();
    }

    fn begin_ring(&mut self, cpu: u32) {
        (self.switches, self.needs_padding) = Default::default();
        let pushed = self.buffer.push(&[ESCAPE, CPU_SWITCH, cpu.into()]);
        self.cpu = pushed.is_ok().then_some(cpu);
    }

    fn end_ring(&mut self) {
        if let Some(cpu) = self.cpu.filter(|_| self.needs_padding) {
            self.begin_ring(cpu);
        }
    }

    fn task(&mut self, task: &Task) {
        self.task = *task;
    }

    fn sample(&mut self, sample: &Sample<'_>, _: &mut Items<'_>) -> Result<(), Full> {
        let record = sample.attachments.split_first().and_then(|(&head, words)| {
            let (head, kind) = (Head(head), Head(head).detail() as u8);
            (head.kind() == attachment::ARCH).then_some(ArchRecord { kind, words })
        });
        let first = sample.user.first().map(|&word| Frame::of(word));
        if record.is_none() && matches!(first, Some(Frame::Unknown(_))) {
            self.stats.worker.unmapped_samples.count(1);
            return Ok(());
        }
        self.cpu.ok_or(Full(2))?;

        // The switches count as said only if the sample fits, so they are made on a copy.
        let mut switches = self.switches;
        self.buffer.compose(|out| {
            let Some(record) = &record else {
                return switches.trace(&self.task, sample, &self.stats, out);
            };
            switches.task(&self.task, sample, out);
            let offset = match first {
                Some(frame) => switches.cookie(frame, out),
                None => sample.kernel.first().copied().unwrap_or(0),
            };
            out.words(&[ESCAPE, record.kind.into(), offset]);
            self.layout.write(record, out);
        })?;
        (self.switches, self.needs_padding) = (switches, record.is_some());
        Ok(())
    }

    fn module(&mut self, step: ModuleStep, _: &[u8]) -> Result<(), Full> {
        match step {
            ModuleStep::Loaded => self.buffer.push(&[ESCAPE, MODULE_LOADED]),
            ModuleStep::Initialised | ModuleStep::Unloading => Ok(()),
        }
    }

    fn flush(&mut self) {
        self.ready = true;
    }

    fn is_readable(&self) -> bool {
        self.ready
    }

    /// A read must ask for the whole buffer, and waits whatever `O_NONBLOCK` says.
    fn try_read(&mut self, bytes: usize, _: bool) -> Result<bool> {
        if bytes != self.buffer.size() * size_of::<u64>() {
            return Err(EINVAL);
        }
        Ok(core::mem::take(&mut self.ready))
    }

    fn interrupted(&self) -> Error {
        EINTR
    }
}

impl Switches {
    /// Switches to the mode of `sample` and to `task`, where those have changed.
    fn task(&mut self, task: &Task, sample: &Sample<'_>, out: &mut Writer<'_>) {
        let mode = match sample.kernel {
            [] => ENTER_USER,
            _ => ENTER_KERNEL,
        };
        if self.mode.replace(mode) != Some(mode) {
            out.words(&[ESCAPE, mode]);
        }
        let ids = [task.tid, task.executable.0, task.pid];
        if self.task.replace(ids) != Some(ids) {
            let [tid, executable, pid] = ids.map(u64::from);
            out.words(&[ESCAPE, CONTEXT_SWITCH, tid, executable]);
            out.words(&[ESCAPE, THREAD_GROUP, pid]);
        }
    }

    /// Switches to the cookie of `frame`, and returns the frame's offset or address.
    fn cookie(&mut self, frame: Frame, out: &mut Writer<'_>) -> u64 {
        let (cookie, value) = match frame {
            Frame::File { cookie, offset } => (cookie.0.into(), offset.0),
            Frame::Anonymous(address) => (Cookie::NONE.0.into(), address.0),
            Frame::Unknown(address) => (INVALID_COOKIE, address.0),
        };
        if self.cookie.replace(cookie) != Some(cookie) {
            out.words(&[ESCAPE, COOKIE_SWITCH, cookie]);
        }
        value
    }

    /// Writes a sample and its callers, up to the first whose mapping is unknown.
    fn trace(&mut self, task: &Task, sample: &Sample<'_>, stats: &Stats, out: &mut Writer<'_>) {
        if sample.head.end != StackEnd::NotWalked as u8 {
            out.words(&[ESCAPE, TRACE_BEGIN]);
        }
        self.task(task, sample, out);
        // The timer has no counter directory, and counts as counter 0.
        let counter = Some(sample.head.event).filter(|&number| number < event::TIMER);
        // The first pair is the instruction and the counter. The pair of a caller is its return
        // address, which is one more than its frame, and 0.
        let mut next = (0, u64::from(counter.unwrap_or(0)));
        let mut pair = |value: u64, out: &mut Writer<'_>| {
            let (past, counter) = core::mem::replace(&mut next, (1, 0));
            out.words(&[value.wrapping_add(past), counter]);
        };
        sample.kernel.iter().for_each(|&address| pair(address, out));
        for &word in sample.user {
            match Frame::of(word) {
                Frame::Unknown(_) => return stats.worker.unmapped_stacks.count(1),
                frame => pair(self.cookie(frame, out), out),
            }
        }
    }
}
