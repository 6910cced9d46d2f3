// SPDX-License-Identifier: GPL-2.0

//! The numbered directories of oprofilefs, through which user space programs hardware counters.
//!
//! Each directory stands for one counter. A source that has counters adds the directories with
//! [`create`], and learns from [`enabled`] what they ask for. `Documentation/ABI/counters.rst`
//! describes their files.

use super::{ControlFiles, Setting};
use crate::abi::event;
use crate::channel::Event;
use kernel::prelude::*;

/// The most directories that a machine can have.
pub(crate) const MAX: usize = event::TIMER as usize;

const NAMES: [&str; MAX] = [
    "counter0", "counter1", "counter2", "counter3", "counter4", "counter5", "counter6", "counter7",
];

/// The files of a directory. All but `enabled` become the field of a [`Counter`] with that name.
const FILES: [&str; 8] = [
    "enabled",
    "generic",
    "event",
    "unit_mask",
    "extra",
    "count",
    "user",
    "kernel",
];

/// Classic clients write zeros to unused counters, so values are checked only when they are used.
static SETTINGS: [[Setting; FILES.len()]; MAX] =
    [const { [const { Setting::new(0, 0..=u64::MAX) }; FILES.len()] }; MAX];

/// What an enabled directory asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counter {
    pub(crate) number: u8,
    /// Whether `event` is a `PERF_COUNT_HW_*` number rather than the processor's own code.
    pub(crate) generic: bool,
    pub(crate) event: u64,
    pub(crate) unit_mask: u64,
    pub(crate) extra: u64,
    pub(crate) count: u64,
    pub(crate) user: bool,
    pub(crate) kernel: bool,
}

impl Counter {
    /// The event that this counter samples. `nmi` says whether its overflows can arrive as NMIs.
    pub(crate) fn describe(&self, nmi: bool) -> Event {
        Event {
            number: self.number,
            name: NAMES[usize::from(self.number)],
            period: self.count,
            nmi,
            in_guests: false,
        }
    }
}

/// Adds the first `count` directories.
pub(crate) fn create(root: &mut dyn ControlFiles, count: usize) -> Result {
    for (number, settings) in SETTINGS.iter().enumerate().take(count) {
        root.directory(fmt!("{number}"), &|files| {
            let mut named = FILES.iter().zip(settings);
            named.try_for_each(|(name, setting)| files.setting(name, setting))
        })?;
    }
    Ok(())
}

/// The directories that are enabled now.
pub(crate) fn enabled() -> impl Iterator<Item = Counter> {
    SETTINGS.iter().zip(0..).filter_map(|(settings, number)| {
        let [enabled, generic, event, unit_mask, extra, count, user, kernel] =
            settings.each_ref().map(Setting::get);
        (enabled != 0).then_some(Counter {
            number,
            generic: generic != 0,
            event,
            unit_mask,
            extra,
            count,
            user: user != 0,
            kernel: kernel != 0,
        })
    })
}
