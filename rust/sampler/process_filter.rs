// SPDX-License-Identifier: GPL-2.0

//! Limits sampling to one process and its descendants.
//!
//! Samples of other processes are dropped in the interrupt, so they cost almost nothing and never
//! reach user space.

use crate::sys::shared::{words, Words};
use crate::sys::task::PID_LIMIT;
use kernel::prelude::*;

/// A bit for each process ID, which is set if that process is profiled.
///
/// Every fork copies the parent's bit to the child, so a reused ID inherits nothing from the
/// process that had it before.
///
/// The bits need no ordering of their own: the child is woken after its bit has been written.
pub(super) struct ProcessFilter(Words);

impl ProcessFilter {
    /// A filter that lets only `ancestor` through at first.
    pub(super) fn of(ancestor: u32) -> Result<Self> {
        let this = Self(words(PID_LIMIT.div_ceil(64))?);
        this.set(ancestor, true);
        Ok(this)
    }

    #[inline]
    pub(super) fn contains(&self, pid: u32) -> bool {
        let word = self.0.get(pid as usize / 64);
        word.is_some_and(|word| (word.load() >> (pid % 64)) & 1 != 0)
    }

    /// Sets or clears the bit of `pid`. Only the fork that creates that process may call it.
    pub(super) fn set(&self, pid: u32, member: bool) {
        if let Some(word) = self
            .0
            .get(pid as usize / 64)
            .filter(|_| self.contains(pid) != member)
        {
            word.update(|bits| bits ^ (1 << (pid % 64)));
        }
    }
}
