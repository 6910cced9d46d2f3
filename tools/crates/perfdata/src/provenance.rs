// SPDX-License-Identifier: MIT OR Apache-2.0

//! When, where and by whom a perf.data file was written.
//!
//! These facts decide whether a file on this machine can be the one that the recording refers to.
//! Samples have no time of day unless perf was given `-k`. But perf.data was last written soon
//! after its last sample, so its modification time dates every sample to within that delay.

use crate::PerfFile;
use oxprof_host::process::ProcDir;
use oxprof_host::{clock, machine};
use oxprof_profile::About;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

/// How long perf may take after the last sample, to gather build IDs and write its features.
const MAX_DELAY: Duration = Duration::from_secs(30);

/// Relates the clock and the machine of a recording to the files that are on this machine.
pub(crate) struct Provenance {
    /// Whether this is the machine that was recorded, as far as the file says.
    pub same_host: bool,
    /// The user who owns the perf.data file.
    owner: Option<u32>,
    /// When the perf.data file was last modified.
    written: SystemTime,
    /// The times of the first and the last sample, on perf's clock.
    start: u64,
    end: u64,
}

impl Provenance {
    pub fn new(perf: &PerfFile, about: &About) -> Self {
        let file = perf.file.metadata();
        Self {
            same_host: about.host.is_empty() || about.host == machine::host_name(),
            owner: file.as_ref().ok().map(MetadataExt::uid),
            written: file
                .and_then(|it| it.modified())
                .unwrap_or_else(|_| SystemTime::now()),
            start: about.start,
            end: about.end,
        }
    }

    /// The users that the recorded process `pid` may have run as.
    ///
    /// perf.data holds no user IDs. Its owner is the best guess, since most people profile their
    /// own programs. If the process is still running, its own IDs count too. A process that began
    /// after the file was written has merely been given the same `pid`.
    pub fn users(&self, pid: u32) -> Vec<u32> {
        let running = ProcDir::open(pid).ok().and_then(|process| {
            let file_age = self.written.elapsed().unwrap_or_default();
            let age = clock::since_boot().saturating_sub(process.stat()?.start);
            (Duration::from_nanos(age) >= file_age).then(|| process.status())?
        });
        let running = running.into_iter().flat_map(|status| status.uids);
        running.chain(self.owner).collect()
    }

    /// The least time that can have passed between the sample time `time` and the writing of the
    /// file. A `time` of 0 stands for the start of the recording.
    fn age(&self, time: u64) -> Duration {
        let time = if time == 0 { self.start } else { time };
        Duration::from_nanos(self.end.saturating_sub(time))
    }

    /// Whether `moment` is after perf.data was written.
    pub fn is_after_recording(&self, moment: SystemTime) -> bool {
        moment > self.written
    }

    /// Whether `moment` is surely after the sample time `time`.
    pub fn is_after(&self, moment: SystemTime, time: u64) -> bool {
        self.written.duration_since(moment).unwrap_or_default() < self.age(time)
    }

    /// Whether `moment` is surely before the sample time `time`.
    pub fn is_before(&self, moment: SystemTime, time: u64) -> bool {
        self.written.duration_since(moment).unwrap_or_default() > self.age(time) + MAX_DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Provenance {
        /// Describes a perf.data file that `owner` has just written on this machine.
        pub fn of_owner(owner: u32) -> Self {
            Self {
                same_host: true,
                owner: Some(owner),
                written: SystemTime::now(),
                start: 0,
                end: 0,
            }
        }
    }

    #[test]
    fn a_running_process_tells_its_user_unless_it_began_after_the_recording() {
        let (pid, mut origin) = (std::process::id(), Provenance::of_owner(4242));
        let own = tempfile::tempfile().unwrap().metadata().unwrap().uid();
        assert_eq!(origin.users(pid), [own, own, own, own, 4242]);
        origin.written = SystemTime::UNIX_EPOCH;
        assert_eq!(origin.users(pid), [4242]);
    }
}
