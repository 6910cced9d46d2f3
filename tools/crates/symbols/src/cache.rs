// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps copies of the user's own binaries, so that a recording can be annotated after a rebuild.
//!
//! A hard link would cost less than a copy, but `cp` and mold write a new build into the old inode.

use crate::{Image, stamp, store};
use oxprof_host::sudo;
use oxprof_profile::FileStamp;
use rustix::process::Uid;
use std::ffi::CStr;
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

/// The largest file that is copied, in bytes.
const MAX_FILE: u64 = 512 << 20;
/// How many bytes one recording may add to the cache.
const MAX_ADDED: u64 = 1 << 30;
/// How many bytes the whole cache may hold.
const MAX_CACHE: u64 = 2 << 30;
/// How many open files may wait to be copied.
const MAX_WAITING: usize = 64;

/// Files in these directories are not copied, because a package manager can provide them again.
const PACKAGED: [&str; 7] = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/nix", "/snap"];

/// A file that waits to be copied to `place`, provided that it still has this `stamp`.
struct Job {
    file: File,
    stamp: FileStamp,
    place: PathBuf,
}

/// Fills the cache of binaries while a recording is made.
///
/// The recorder calls [`Cache::keep`] for each file that it has sampled. A thread, which starts
/// with the first such file, makes the copies, and dropping the cache waits for that thread. A
/// [`Search`](crate::Search) finds the copies later.
///
/// The cache is only a convenience. If anything goes wrong, the file is left out without a message.
pub struct Cache {
    root: Option<PathBuf>,
    added: u64,
    worker: Option<(SyncSender<Job>, JoinHandle<()>)>,
}

impl Default for Cache {
    /// The cache in which a [`Search`](crate::Search) looks.
    fn default() -> Self {
        Self {
            root: directory(),
            added: 0,
            worker: None,
        }
    }
}

impl Cache {
    /// A cache in `root`.
    pub fn at(root: &Path) -> Self {
        Self {
            root: Some(root.to_owned()),
            added: 0,
            worker: None,
        }
    }

    /// Queues a copy of `file`, which the profiled process knew as `path` and from which `image`
    /// was read. This never blocks. The copying may move the position of `file`.
    pub fn keep(&mut self, path: &[u8], file: &File, image: &Image) {
        let path = crate::search::path(path);
        let packaged = PACKAGED.iter().any(|root| path.starts_with(root));
        let packaged = packaged && !path.starts_with("/usr/local") && !path.starts_with("/usr/src");
        let (Some(root), Some(stamp), false) = (&self.root, image.stamp(), packaged) else {
            return;
        };
        let place = store::place(root, path, image.build_id(), Some(stamp));
        let (Some(place), Ok(file)) = (place, file.try_clone()) else {
            return;
        };
        let added = self.added + if place.exists() { 0 } else { stamp.size };
        if stamp.size > MAX_FILE || added > MAX_ADDED {
            return;
        }
        self.added = added;
        if self.worker.is_none() {
            self.worker = start(root.clone()).ok();
        }
        if let Some((jobs, _)) = &self.worker {
            let _ = jobs.try_send(Job { file, stamp, place });
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn start(root: PathBuf) -> io::Result<(SyncSender<Job>, JoinHandle<()>)> {
    let (jobs, waiting) = mpsc::sync_channel(MAX_WAITING);
    let thread = thread::Builder::new().spawn(move || {
        let mut private = fs::DirBuilder::new();
        private.recursive(true).mode(0o700);
        if become_sudo_caller().is_err() || private.create(&root).is_err() {
            return;
        }
        let added = waiting.iter().filter_map(|job| add(&job).ok());
        if added.sum::<u64>() > 0 {
            trim(&root, MAX_CACHE);
        }
    })?;
    Ok((jobs, thread))
}

/// Makes one copy unless the cache has it, and returns the bytes added.
///
/// The access time of a copy records when a recording last needed it, for [`trim`].
fn add(job: &Job) -> io::Result<u64> {
    // Of two files with one build ID, the smaller has been stripped.
    if let Ok(known) = crate::open_regular(&job.place) {
        if known.metadata()?.len() >= job.stamp.size {
            known.set_times(FileTimes::new().set_accessed(SystemTime::now()))?;
            return Ok(0);
        }
    }
    if stamp(&job.file.metadata()?) != job.stamp {
        return Ok(0);
    }
    store::copy(&job.file, &job.place)
}

/// Removes the copies that were needed longest ago, until the rest fit in `limit`.
fn trim(root: &Path, limit: u64) {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let groups = [".build-id", ".stamp"].map(|kind| list(root.join(kind)));
    let files = groups.into_iter().flatten().flat_map(|it| list(it.path()));
    let mut files: Vec<_> = files
        .filter_map(|file| Some((file.metadata().ok()?, file.path())))
        .collect();
    files.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.accessed().ok()));
    let mut kept = 0;
    for (metadata, path) in files {
        kept += metadata.len().next_multiple_of(metadata.blksize().max(1));
        if kept > limit && fs::remove_file(&path).is_ok() {
            let _ = path.parent().map(fs::remove_dir);
        }
    }
}

/// The directory of the cache. Under `sudo` it is in the home of the user who ran `sudo`, because
/// that user will run `annotate`.
pub(crate) fn directory() -> Option<PathBuf> {
    static DIRECTORY: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let caller = || Some(home_of(sudo::caller()?.0)?.join(".cache"));
        let base = variable("XDG_CACHE_HOME").or_else(caller);
        Some(base.or_else(user_caches)?.join("oxprof/binaries"))
    });
    DIRECTORY.clone()
}

/// The directory in which programs keep this user's caches.
pub(crate) fn user_caches() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))
}

/// The path in an environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

/// Under `sudo`, makes the calling thread act as the user who ran `sudo`.
///
/// The cache is in that user's directory, where root must not follow the user's links.
fn become_sudo_caller() -> io::Result<()> {
    if let Some((user, group)) = sudo::caller() {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(None, group, None)?;
        rustix::thread::set_thread_res_uid(None, user, None)?;
    }
    Ok(())
}

/// The home directory of `user`, from the user database.
fn home_of(user: Uid) -> Option<PathBuf> {
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let (mut strings, mut found) = (vec![0; 16 << 10], std::ptr::null_mut());
    let (room, size) = (strings.as_mut_ptr(), strings.len());
    // SAFETY: Each pointer is to memory of the stated size that outlives the call.
    unsafe { libc::getpwuid_r(user.as_raw(), entry.as_mut_ptr(), room, size, &mut found) };
    // SAFETY: `found` is null, or points to `entry`, which the call has filled in.
    let home = unsafe { found.as_ref() }?.pw_dir;
    // SAFETY: A field that is not null points to a C string in `strings`.
    let home = (!home.is_null()).then(|| unsafe { CStr::from_ptr(home) })?;
    Some(crate::search::path(home.to_bytes()).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn trimming_keeps_what_was_needed_last() {
        let root = tempfile::tempdir().unwrap();
        let places = [3, 1, 2].map(|day: u8| {
            let place = store::place(root.path(), Path::new("/program"), &[day, 0], None).unwrap();
            fs::create_dir_all(place.parent().unwrap()).unwrap();
            let file = File::create(&place).unwrap();
            file.set_len(1 << 20).unwrap();
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * u64::from(day));
            file.set_times(FileTimes::new().set_accessed(time)).unwrap();
            place
        });
        trim(root.path(), 2 << 20);
        assert_eq!(places.map(|place| place.exists()), [true, false, true]);
    }
}
