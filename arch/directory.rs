// SPDX-License-Identifier: GPL-2.0

//! The numbered counter directories. `Documentation/ABI/counters.rst` describes their files.

use crate::abi::event;
use crate::files::Files;
use crate::ops::Event;
use crate::settings::Setting;
use kernel::prelude::*;

/// The most directories that a machine can have.
pub(super) const MAX: usize = event::TIMER as usize;

const NAMES: [&str; MAX] = [
    "counter0", "counter1", "counter2", "counter3", "counter4", "counter5", "counter6", "counter7",
];

/// `enabled`, and then the fields of a [`Counter`] from `generic` on.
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
pub(super) struct Counter {
    pub(super) number: u8,
    /// Whether `event` is a `PERF_COUNT_HW_*` number rather than the processor's own code.
    pub(super) generic: bool,
    pub(super) event: u64,
    pub(super) unit_mask: u64,
    pub(super) extra: u64,
    pub(super) count: u64,
    pub(super) user: bool,
    pub(super) kernel: bool,
}

impl Counter {
    /// How the stream describes it.
    pub(super) fn describe(&self, nmi: bool) -> Event {
        Event {
            number: self.number,
            name: NAMES[usize::from(self.number)],
            period: self.count,
            nmi,
        }
    }
}

/// Adds the first `count` directories.
pub(super) fn create(root: &mut Files<'_>, count: usize) -> Result {
    for (number, settings) in SETTINGS.iter().enumerate().take(count) {
        root.directory(fmt!("{number}"), |files| {
            let mut named = FILES.iter().zip(settings);
            named.try_for_each(|(name, setting)| files.setting(name, setting))
        })?;
    }
    Ok(())
}

/// The directories that are enabled now.
pub(super) fn enabled() -> impl Iterator<Item = Counter> {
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
