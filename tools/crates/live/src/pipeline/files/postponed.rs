// SPDX-License-Identifier: MIT OR Apache-2.0

//! Puts off the reading of the system's own files while that would take a CPU from the workload.
//!
//! Most files must be read at once, because they may be rewritten or unmounted. The files that a
//! package manager has installed are only ever replaced, and the producer keeps a replaced file within
//! reach. Reading those, and their debug files, is most of what a short run costs.
//!
//! The work waits here rather than in a helper of low priority. On a busy machine such a helper would
//! miss its deadline, and it could not be hurried when the run ends.

use super::reader::FileRequest;
use oxprof_host::machine;
use oxprof_profile::Cookie;
use oxprof_stream::CookieRecord;
use oxprof_symbols::{Image, Installed, is_packaged};
use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// The longest that a file waits. By then, reading it is a small part of the run.
const MAX_DELAY: Duration = Duration::from_secs(5);
/// The most files that wait. A run that is interrupted has less than a second to read them all.
const MAX_FILES: usize = 16;

/// A step in the reading of a file.
pub enum Work {
    Read(FileRequest),
    /// The search for the debug file of this stripped image.
    Search(Arc<FileRequest>, Arc<Image>),
}

impl Work {
    fn cookie(&self) -> Cookie {
        match self {
            Self::Read(request) => request.cookie,
            Self::Search(request, _) => request.cookie,
        }
    }
}

/// Recognises the files that are certain to stay as they are for a while.
#[derive(Default)]
pub struct System {
    /// The device of `/usr`, which nobody unmounts.
    device: Option<u64>,
    /// The device and the inode of the recorder's own program, which cannot be written while it runs.
    own: Option<(u64, u64)>,
    /// When the run began, in seconds since 1970.
    began: i64,
}

impl System {
    pub fn of_this_machine() -> Self {
        let own = std::fs::metadata("/proc/self/exe").ok();
        let now = SystemTime::UNIX_EPOCH.elapsed();
        Self {
            device: machine::system_device(),
            own: own.map(|it| (it.dev(), it.ino())),
            began: now.map_or(0, |it| it.as_secs() as i64),
        }
    }

    /// Whether the file of `record` is the recorder's own program.
    pub fn is_own(&self, record: &CookieRecord<'_>) -> bool {
        self.own == Some((record.device, record.inode))
    }

    /// The file of `record`, if a package manager has installed it or it is the recorder's own program.
    /// Such a file will still be there, unchanged, in a few seconds.
    pub fn installed(&self, record: &CookieRecord<'_>) -> Option<Installed> {
        let is_roots = self.device == Some(record.device) && record.owner.uid == 0;
        let is_own = self.is_own(record);
        (record.flags == 0 && (is_own || is_roots && is_packaged(record.path))).then(|| Installed {
            path: record.path.to_vec(),
            inode: record.inode,
            stamp: record.stamp,
            since: self.began,
        })
    }
}

/// The work that has been put off.
#[derive(Default)]
pub struct Postponed {
    /// The work, with when it began to wait, from the oldest on.
    waiting: VecDeque<(Instant, Work)>,
}

impl Postponed {
    pub fn push(&mut self, work: Work) {
        self.waiting.push_back((Instant::now(), work));
    }

    /// The cookies whose work waits.
    pub fn cookies(&self) -> impl Iterator<Item = Cookie> {
        self.waiting.iter().map(|it| it.1.cookie())
    }

    /// Takes the work that has waited long enough, or all of it if a CPU has nothing else to do.
    pub fn take_due(&mut self, has_spare_cpu: impl FnOnce() -> bool) -> Vec<Work> {
        let old = (self.waiting).partition_point(|it| it.0.elapsed() >= MAX_DELAY);
        let mut due = old.max(self.waiting.len().saturating_sub(MAX_FILES));
        if due < self.waiting.len() && has_spare_cpu() {
            due = self.waiting.len();
        }
        self.waiting.drain(..due).map(|it| it.1).collect()
    }

    /// Takes the work on the first cookie that `is_wanted`.
    pub fn take(&mut self, is_wanted: impl Fn(Cookie) -> bool) -> Option<Work> {
        let index = self.cookies().position(is_wanted)?;
        self.waiting.remove(index).map(|it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use oxprof_abi::{User, cookie};

    fn record(path: &str) -> CookieRecord<'_> {
        let root = User { uid: 0, gid: 0 };
        CookieRecord {
            cookie: Cookie(16),
            flags: 0,
            device: 7,
            inode: 1,
            stamp: Default::default(),
            path: path.into(),
            opener: root,
            owner: root,
        }
    }

    #[test]
    fn only_the_settled_files_of_roots_packages_may_wait() {
        let system = System {
            device: Some(7),
            ..System::default()
        };
        let libc = record("/usr/lib/libc.so.6");
        assert!(system.installed(&libc).is_some());
        let (owner, flags) = (User { uid: 1000, gid: 0 }, cookie::FRESH);
        for other in [
            record("/root/a.out"),
            record("/usr/local/bin/app"),
            CookieRecord { device: 8, ..libc },
            CookieRecord { owner, ..libc },
            CookieRecord { flags, ..libc },
        ] {
            assert!(system.installed(&other).is_none(), "{other:?}");
        }
    }

    #[test]
    fn work_is_due_when_it_is_old_or_too_much_or_a_cpu_is_free() {
        let mut postponed = Postponed::default();
        for _ in 0..MAX_FILES + 2 {
            postponed.push(Work::Read(FileRequest::new(&record("/usr/bin/app"))));
        }
        assert_eq!(postponed.take_due(|| false).len(), 2);
        assert_eq!(postponed.take_due(|| false).len(), 0);
        postponed.waiting[0].0 -= MAX_DELAY;
        assert_eq!(postponed.take_due(|| false).len(), 1);
        assert_eq!(postponed.take_due(|| true).len(), MAX_FILES - 1);
    }
}
