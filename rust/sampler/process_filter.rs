// SPDX-License-Identifier: GPL-2.0

//! Limits sampling to some processes and their descendants.
//!
//! Samples of other processes are dropped in the interrupt, so they cost almost nothing and never
//! reach user space.

use crate::sys::shared::{words, Word, Words};
use crate::sys::task::PID_LIMIT;
use kernel::prelude::*;

/// A bit for each process ID, which is set if that process is profiled.
///
/// Every fork copies the parent's bit to the child, so a reused ID inherits nothing from the
/// process that had it before.
///
/// The bits need no ordering of their own: the child is woken after its bit has been written.
pub(super) struct ProcessFilter {
    bits: Words,
    /// The ID of the process whose bit is to be set at its next exec, or 0.
    awaited: Word,
    /// Whether a child gets its parent's bit.
    is_inherited: bool,
}

impl ProcessFilter {
    /// A filter that lets `processes` through at once, and the process `awaited` from its next exec on.
    pub(super) fn of(processes: &[u32], awaited: Option<u32>, is_inherited: bool) -> Result<Self> {
        let this = Self {
            bits: words(PID_LIMIT.div_ceil(64))?,
            awaited: Word::new(awaited.unwrap_or(0).into()),
            is_inherited,
        };
        (processes.iter()).for_each(|&pid| this.set(pid, Some(pid) != awaited));
        Ok(this)
    }

    /// `parent` has created the process `child`, which has not run yet.
    pub(super) fn forked(&self, parent: u32, child: u32) {
        // If the awaited process has exited without an exec, its ID may be given to another.
        self.stop_awaiting(child);
        self.set(child, self.is_inherited && self.contains(parent));
    }

    /// The current process, `pid`, has loaded a new program.
    pub(super) fn executed(&self, pid: u32) {
        if self.stop_awaiting(pid) {
            self.set(pid, true);
        }
    }

    /// Returns whether `pid` was awaited. It is not awaited afterwards.
    fn stop_awaiting(&self, pid: u32) -> bool {
        let was_awaited = self.awaits(pid);
        if was_awaited {
            self.awaited.store(0);
        }
        was_awaited
    }

    pub(super) fn awaits(&self, pid: u32) -> bool {
        self.awaited.load() == u64::from(pid)
    }

    #[inline]
    pub(super) fn contains(&self, pid: u32) -> bool {
        let word = self.bits.get(pid as usize / 64);
        word.is_some_and(|word| (word.load() >> (pid % 64)) & 1 != 0)
    }

    /// Sets or clears the bit of `pid`. Only that process, or the fork that creates it, may call it.
    fn set(&self, pid: u32, member: bool) {
        let word = self.bits.get(pid as usize / 64);
        if let Some(word) = word.filter(|_| self.contains(pid) != member) {
            word.update(|bits| bits ^ (1 << (pid % 64)));
        }
    }
}
