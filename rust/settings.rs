// SPDX-License-Identifier: GPL-2.0

//! The numbers that user space sets. `Documentation/ABI/oprofilefs.rst` describes each.

use crate::abi::{limit, user_unwind};
use crate::sys::shared::Word;
use core::ops::RangeInclusive;
use kernel::prelude::*;

/// A number with limits. It changes only under the driver's lock, and not while sampling runs.
pub(crate) struct Setting {
    value: Word,
    default: u64,
    range: RangeInclusive<u64>,
    /// Whether a new superblock restores the default.
    transient: bool,
}

impl Setting {
    pub(crate) const fn new(default: u64, range: RangeInclusive<u64>) -> Self {
        Self {
            value: Word::new(default),
            default,
            range,
            transient: false,
        }
    }

    /// Off by default; any number but 0 turns it on.
    pub(crate) const fn flag() -> Self {
        Self::new(0, 0..=u64::MAX)
    }

    /// Makes each new superblock restore the default.
    pub(crate) const fn transient(mut self) -> Self {
        self.transient = true;
        self
    }

    pub(crate) fn get(&self) -> u64 {
        self.value.load()
    }

    pub(crate) fn is_set(&self) -> bool {
        self.get() != 0
    }

    pub(crate) fn set(&self, value: u64) -> Result {
        if !self.range.contains(&value) {
            return Err(EINVAL);
        }
        self.value.store(value);
        Ok(())
    }

    pub(crate) fn reset(&self) {
        self.value.store(self.default);
    }

    pub(crate) fn mounted(&self) {
        if self.transient {
            self.reset();
        }
    }
}

const MAX_COOKIES: u64 = 1 << 16;

pub(crate) static BUFFER_SIZE: Setting =
    Setting::new(131_072, limit::MIN_BUFFER_WORDS..=limit::MAX_BUFFER_WORDS).transient();
pub(crate) static BUFFER_WATERSHED: Setting =
    Setting::new(32_768, 0..=limit::MAX_BUFFER_WORDS).transient();
pub(crate) static CPU_BUFFER_SIZE: Setting =
    Setting::new(8192, limit::MIN_RING_UNITS..=limit::MAX_RING_UNITS).transient();
pub(crate) static COOKIE_LIMIT: Setting = Setting::new(MAX_COOKIES, 1..=MAX_COOKIES).transient();
pub(crate) static BACKTRACE_DEPTH: Setting = Setting::new(0, 0..=limit::MAX_DEPTH);
pub(crate) static USER_UNWIND: Setting =
    Setting::new(user_unwind::FRAME_POINTERS, 0..=user_unwind::BOTH).transient();
pub(crate) static SYNC_INTERVAL: Setting = Setting::new(250, 1..=10_000);
pub(crate) static KEEP_IDLE: Setting = Setting::flag();
pub(crate) static ARGUMENTS: Setting = Setting::flag();
/// Holds an ID of the initial PID namespace.
pub(crate) static TARGET_PID: Setting = Setting::new(0, 0..=u32::MAX as u64).transient();
