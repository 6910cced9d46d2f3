// SPDX-License-Identifier: GPL-2.0

//! Writes the side-band records of processes: forks, execs and exits.
//!
//! They give the reader each process's parent and command line. No function name depends on them,
//! so one that is lost costs only detail.

use super::config::MIN_RING_WORDS;
use super::Sampler;
use crate::abi::{kind, limit::MAX_ARGUMENT_BYTES, pair};
use crate::channel::record::{text_words, Writer};
use crate::sys::hooks::ProcessWatcher;
use crate::sys::interrupt::Interrupt;
use crate::sys::task::Process;
use crate::sys::uaccess::UserMemory;
use crate::sys::work::wait_until;
use kernel::prelude::*;
use kernel::time::Delta;

/// The length of the longest side-band record, which is that of an exec.
const RECORD_WORDS: usize = 5 + text_words(MAX_ARGUMENT_BYTES);

static_assert!(RECORD_WORDS <= MIN_RING_WORDS / 2);

impl Sampler {
    /// Writes a record about the current process: the time, and then what `body` adds.
    fn side_band(&self, irq: &Interrupt, kind: u8, body: impl FnOnce(Process, &mut Writer<'_>)) {
        if !self.shared.config.content.side_band || !self.follows(irq.task().pid()) {
            return;
        }
        let wake = self.contexts.with(irq, |context| {
            let mut entry = context.ring.reserve(RECORD_WORDS)?;
            let mut out = Writer::new(entry.words());
            out.record(kind, 0, |out| {
                out.word(irq.now());
                body(irq.task().identity().process, out);
            });
            let len = out.len();
            entry.commit(len, None)
        });
        match wake.flatten() {
            Some(wake) => self.shared.wake(irq, wake),
            None => self.stats().of(irq).lost_side_band.count(1),
        }
    }
}

impl ProcessWatcher for Sampler {
    fn forked(&self, irq: &Interrupt, child: Process) {
        if let Some(filter) = &self.filter {
            filter.forked(irq.task().pid(), child.pid);
        }
        self.side_band(irq, kind::FORK, |parent, out| {
            out.words(&[
                pair(child.pid, parent.pid),
                child.start_time,
                parent.start_time,
                child.exec_count,
            ]);
        });
    }

    fn executed(&self, irq: &Interrupt) {
        if let Some(filter) = &self.filter {
            filter.executed(irq.task().pid());
        }
        self.side_band(irq, kind::EXEC, |process, out| {
            let task = irq.task();
            out.words(&[
                pair(process.pid, task.parent_pid()),
                process.start_time,
                process.exec_count,
            ]);
            let space = task
                .address_space()
                .filter(|_| self.shared.config.arguments);
            let arguments = space.map_or(0..0, |space| space.arguments());
            let len = arguments.end.saturating_sub(arguments.start) as usize;
            // The exec has just written the arguments, so their pages are resident.
            out.text_with(len.min(MAX_ARGUMENT_BYTES), |text| {
                UserMemory::new(irq).is_some_and(|mut memory| memory.copy(arguments.start, text))
            });
        });
    }

    fn exited(&self, irq: &Interrupt) {
        self.side_band(irq, kind::EXIT, |process, out| {
            out.words(&[process.pid.into(), process.start_time])
        });
    }

    /// A ring may still hold a reference to a file that the process has mapped. If that outlived the
    /// process, an unmount right after its exit would fail. The worker has been woken for each such
    /// reference, so there is seldom anything to wait for.
    fn before_unmapping(&self, pid: u32) {
        if self.follows(pid) {
            wait_until(Delta::from_secs(1), || !self.shared.worker.is_busy());
        }
    }
}
