// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares the times of files with those of samples.
//!
//! perf.data has no time of day unless perf was given `-k`. But the file was last written soon
//! after its last sample, which places every sample to within that delay.

use crate::PerfFile;
use oxprof_profile::About;
use std::time::{Duration, SystemTime};

/// How long perf may take after the last sample, to gather build IDs and write its features.
const MAX_DELAY: Duration = Duration::from_secs(30);

pub(crate) struct Clock {
    /// Whether this is the machine that was recorded, as far as the file says.
    pub same_host: bool,
    written: SystemTime,
    start: u64,
    end: u64,
}

impl Clock {
    pub fn new(perf: &PerfFile, about: &About) -> Self {
        let host = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let written = perf.file().metadata().and_then(|file| file.modified());
        Self {
            same_host: about.host.is_empty() || about.host == host.trim_ascii_end(),
            written: written.unwrap_or_else(|_| SystemTime::now()),
            start: about.start,
            end: about.end,
        }
    }

    /// How long before the file was written `time` was, at least. 0 stands for the start.
    fn age(&self, time: u64) -> Duration {
        let time = if time == 0 { self.start } else { time };
        Duration::from_nanos(self.end.saturating_sub(time))
    }

    pub fn is_after_recording(&self, moment: SystemTime) -> bool {
        moment > self.written
    }

    /// Whether `moment` is surely after the sample time `time`.
    pub fn is_after(&self, moment: SystemTime, time: u64) -> bool {
        self.written.duration_since(moment).unwrap_or_default() < self.age(time)
    }

    /// Whether `moment` is surely before it.
    pub fn is_before(&self, moment: SystemTime, time: u64) -> bool {
        self.written.duration_since(moment).unwrap_or_default() > self.age(time) + MAX_DELAY
    }
}
