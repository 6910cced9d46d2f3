// SPDX-License-Identifier: GPL-2.0

//! A process and those that descend from it.

use crate::sys::shared::{words, Words};
use crate::sys::task::PID_LIMIT;
use kernel::prelude::*;

/// A bit for each process ID. Every fork writes its child's bit, so a reused ID inherits nothing.
///
/// The bits need no ordering of their own: the child is woken after its bit has been written.
pub(super) struct Family(Words);

impl Family {
    pub(super) fn of(founder: u32) -> Result<Self> {
        let this = Self(words(PID_LIMIT.div_ceil(64))?);
        this.set(founder, true);
        Ok(this)
    }

    #[inline]
    pub(super) fn contains(&self, pid: u32) -> bool {
        let word = self.0.get(pid as usize / 64);
        word.is_some_and(|word| (word.load() >> (pid % 64)) & 1 != 0)
    }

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
