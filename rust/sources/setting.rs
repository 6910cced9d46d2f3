// SPDX-License-Identifier: GPL-2.0

//! Numbers that user space sets through control files, and the means for a source to add such
//! files.

use crate::sys::shared::Word;
use core::ops::RangeInclusive;
use kernel::fmt::Arguments;
use kernel::prelude::*;

/// A directory of oprofilefs, while the module is being loaded and fills it.
pub(crate) trait ControlFiles {
    /// Adds a file through which `setting` is read and written.
    fn setting(&mut self, name: &str, setting: &'static Setting) -> Result;

    /// Adds a directory, with the files that `fill` puts into it.
    fn directory(
        &mut self,
        name: Arguments<'_>,
        fill: &dyn Fn(&mut dyn ControlFiles) -> Result,
    ) -> Result;
}

/// The value of one control file: a number with a default and a range.
///
/// A setting is a `static`, which its owner reads when a stream is opened or a run starts. User
/// space changes it only under the driver's lock, and not during a run.
pub(crate) struct Setting {
    value: Word,
    default: u64,
    range: RangeInclusive<u64>,
    /// Whether the default comes back when oprofilefs is mounted after having had no mounts.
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

    /// A switch that is off by default, and that any number but 0 turns on.
    pub(crate) const fn flag() -> Self {
        Self::new(0, 0..=u64::MAX)
    }

    /// Makes the setting return to its default whenever oprofilefs gets a new superblock.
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

    /// Fails with `EINVAL` if `value` is out of range.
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

    /// oprofilefs has got a new superblock.
    pub(crate) fn mounted(&self) {
        if self.transient {
            self.reset();
        }
    }
}
