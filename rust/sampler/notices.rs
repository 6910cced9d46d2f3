// SPDX-License-Identifier: GPL-2.0

//! Records forks, execs and exits. No name depends on them, so one that is lost costs only detail.

use super::{Sampler, MIN_RING_WORDS};
use crate::abi::{kind, limit::MAX_ARGUMENT_BYTES, pair};
use crate::record::{text_words, Writer};
use crate::sync::Format;
use crate::sys::hooks::ProcessWatcher;
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::task::Process;
use crate::sys::uaccess::UserMemory;
use kernel::prelude::*;

/// The length of the longest notice.
const NOTICE_WORDS: usize = 5 + text_words(MAX_ARGUMENT_BYTES);

static_assert!(NOTICE_WORDS <= MIN_RING_WORDS / 2);

impl Sampler {
    /// Writes a notice about the current process: the time, and then what `body` adds.
    fn notice(&self, irq: &Interrupt, kind: u8, body: impl FnOnce(Process, &mut Writer<'_>)) {
        if self.format == Format::Classic || !self.follows(irq.task().pid()) {
            return;
        }
        let written = self.producers.with(irq, |producer| {
            let entry = producer.ring.reserve(NOTICE_WORDS)?;
            let mut out = Writer::new(entry.words);
            out.record(kind, 0, |out| {
                out.word(machine::now());
                body(irq.task().identity().process, out);
            });
            let len = out.finish()?.len();
            let level = entry.commit(len);
            producer.committed(self, irq, level);
            Some(())
        });
        if written.flatten().is_none() {
            self.stats.of(irq).lost_notices.count(1);
        }
    }
}

impl ProcessWatcher for Sampler {
    fn forked(&self, irq: &Interrupt, child: Process) {
        if let Some(family) = &self.family {
            family.set(child.pid, family.contains(irq.task().pid()));
        }
        self.notice(irq, kind::FORK, |parent, out| {
            out.words(&[
                pair(child.pid, parent.pid),
                child.start_time,
                parent.start_time,
                child.exec_count,
            ]);
        });
    }

    fn executed(&self, irq: &Interrupt) {
        self.notice(irq, kind::EXEC, |process, out| {
            let task = irq.task();
            out.words(&[
                pair(process.pid, task.parent_pid()),
                process.start_time,
                process.exec_count,
            ]);
            let space = task.address_space().filter(|_| self.arguments);
            let arguments = space.map_or(0..0, |space| space.arguments());
            let len = arguments.end.saturating_sub(arguments.start) as usize;
            // The kernel has just written them, so their pages are resident.
            out.text_with(len.min(MAX_ARGUMENT_BYTES), |text| {
                UserMemory::new(irq).is_some_and(|mut memory| memory.copy(arguments.start, text))
            });
        });
    }

    fn exited(&self, irq: &Interrupt) {
        self.notice(irq, kind::EXIT, |process, out| {
            out.words(&[process.pid.into(), process.start_time])
        });
    }
}
