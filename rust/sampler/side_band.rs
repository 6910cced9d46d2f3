// SPDX-License-Identifier: GPL-2.0

//! Writes the side-band records of processes: forks, execs and exits.
//!
//! They give the reader each process's parent and command line. No function name depends on them,
//! so one that is lost costs only detail.

use super::config::MIN_RING_WORDS;
use super::Sampler;
use crate::abi::{kind, limit::MAX_ARGUMENT_BYTES, pair};
use crate::channel::record::{text_words, Writer};
use crate::channel::Sender;
use crate::sys::cgroup::Cgroup;
use crate::sys::hooks::ProcessWatcher;
use crate::sys::interrupt::Interrupt;
use crate::sys::task::Process;
use crate::sys::thread::Thread;
use crate::sys::uaccess::UserMemory;
use crate::sys::work::wait_until;
use kernel::prelude::*;
use kernel::sync::rcu;
use kernel::time::Delta;

/// The length of the longest side-band record, which is that of an exec.
const RECORD_WORDS: usize = 5 + text_words(MAX_ARGUMENT_BYTES);

/// A longer path of a cgroup is left for the reader to find.
const MAX_CGROUP_PATH: usize = 512;

static_assert!(RECORD_WORDS <= MIN_RING_WORDS / 2);

impl Sampler {
    /// Writes a record about the current process: the time, and then what `body` adds. This may sleep.
    fn side_band(&self, kind: u8, body: impl Fn(&Interrupt, Process, &mut Writer<'_>)) {
        if !self.shared.config.content.side_band || !self.follows(current_pid()) {
            return;
        }
        let write = |irq: &Interrupt, ring: &mut Sender| {
            if !self.shared.config.scope.has_owner(irq.task()) {
                return;
            }
            let wake = ring.reserve(RECORD_WORDS).and_then(|mut entry| {
                let mut out = Writer::new(entry.words());
                out.record(kind, 0, |out| {
                    out.word(irq.now());
                    body(irq, irq.task().identity().process, out);
                });
                let len = out.len();
                entry.commit(len, None)
            });
            match wake {
                Some(wake) => self.shared.wake(irq, wake),
                None => self.stats().of(irq).lost_side_band.count(1),
            }
        };
        let own = Interrupt::masked(|irq| self.contexts.with(irq, |it| write(irq, &mut it.ring)));
        if own.is_none() {
            if let Some(spare) = &mut *self.spare.lock() {
                Interrupt::masked(|irq| write(irq, spare));
            }
        }
    }

    /// Gives the path of the current task's cgroup, unless the latest such record has. A cgroup may be gone
    /// by the time that the reader looks for it.
    fn name_cgroup(&self) {
        let mut buffer = [0; MAX_CGROUP_PATH];
        let reading = rcu::read_lock();
        let new = Cgroup::current(&reading).filter(|it| it.id() != self.named_cgroup.load());
        let Some((id, path)) = new.and_then(|it| Some((it.id(), it.path(&mut buffer)?))) else {
            return;
        };
        drop(reading);
        self.side_band(kind::CGROUP, |_, _, out| {
            out.word(id);
            out.text(path);
            self.named_cgroup.store(id);
        });
    }
}

fn current_pid() -> u32 {
    Thread::with_current(Thread::pid)
}

impl ProcessWatcher for Sampler {
    fn forked(&self, child: Process) {
        if let Some(filter) = &self.filter {
            filter.forked(current_pid(), child.pid);
        }
        self.side_band(kind::FORK, |_, parent, out| {
            out.words(&[
                pair(child.pid, parent.pid),
                child.start_time,
                parent.start_time,
                child.exec_count,
            ]);
        });
    }

    fn executed(&self) {
        if let Some(filter) = &self.filter {
            filter.executed(current_pid());
        }
        self.name_cgroup();
        self.side_band(kind::EXEC, |irq, process, out| {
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

    fn exited(&self) {
        self.side_band(kind::EXIT, |_, process, out| {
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
