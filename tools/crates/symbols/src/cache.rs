// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps copies of the user's own binaries, so that a recording can be annotated after a rebuild.
//!
//! A hard link would cost less than a copy, but `cp` and mold write a new build into the old inode.

use crate::{Image, by_build_id, search, stamp, store};
use oxprof_host::sudo;
use oxprof_profile::FileStamp;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::process::geteuid;
use std::fs::{self, File, FileTimes, Metadata};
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
    /// The path by which the profiled process knew the file.
    path: PathBuf,
    stamp: FileStamp,
    place: PathBuf,
}

/// Fills the cache of binaries while a recording is made.
///
/// The recorder calls [`Cache::keep`] for each file that it has sampled. A thread, which starts
/// with the first such file, makes the copies, and dropping the cache waits for that thread. A
/// [`Search`](crate::Search) finds the copies later.
///
/// The cache belongs to the user who ran `sudo`, or else to the current user. It takes only files
/// that this owner can read, although the recorder can read all files.
///
/// The cache is only a convenience. If anything goes wrong, the file is left out without a message.
pub struct Cache {
    root: Option<PathBuf>,
    worker: Option<(SyncSender<Job>, JoinHandle<()>)>,
}

impl Default for Cache {
    /// The cache in which a [`Search`](crate::Search) looks.
    fn default() -> Self {
        Self {
            root: directory(),
            worker: None,
        }
    }
}

impl Cache {
    /// A cache in `root`.
    pub fn at(root: &Path) -> Self {
        Self {
            root: Some(root.to_owned()),
            worker: None,
        }
    }

    /// Queues a copy of `file`, which the profiled process knew as `path` and from which `image`
    /// was read. This never blocks. The copying may move the position of `file`.
    pub fn keep(&mut self, path: &[u8], file: &File, image: &Image) {
        let (Some(root), Some(stamp), Ok(file)) = (&self.root, image.stamp(), file.try_clone())
        else {
            return;
        };
        if is_packaged(path) || stamp.size > MAX_FILE {
            return;
        }
        let place = store::by_stamp(root, path, image.build_id(), stamp);
        let path = search::path(path).to_owned();
        if self.worker.is_none() {
            self.worker = start(root.clone()).ok();
        }
        if let Some((jobs, _)) = &self.worker {
            let _ = jobs.try_send(Job {
                file,
                path,
                stamp,
                place,
            });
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

/// Whether `path` is in one of the [`PACKAGED`] directories.
fn is_packaged(path: &[u8]) -> bool {
    let under = |root: &&str| search::path(path).starts_with(root);
    PACKAGED.iter().any(under) && !["/usr/local", "/usr/src"].iter().any(under)
}

/// The copy of `file` that version 0.1.0 has left in the cache, if there is one.
///
/// That version stored a copy under its build ID alone, so only the copy's own size and
/// modification time show which file it was made from.
pub(crate) fn old_copy(file: &oxprof_profile::File) -> Option<PathBuf> {
    let place = by_build_id(&directory()?, &file.build_id, &[""]).pop()?;
    let same = stamp(&place.metadata().ok()?) == file.stamp?;
    (same && !is_packaged(&file.path)).then_some(place)
}

fn start(root: PathBuf) -> io::Result<(SyncSender<Job>, JoinHandle<()>)> {
    let (jobs, waiting) = mpsc::sync_channel(MAX_WAITING);
    let thread = thread::Builder::new().spawn(move || {
        let mut private = fs::DirBuilder::new();
        private.recursive(true).mode(0o700);
        if become_sudo_caller().is_err() || private.create(&root).is_err() {
            return;
        }
        let mut added = 0;
        for job in waiting {
            added += add(&job, MAX_ADDED.saturating_sub(added)).unwrap_or(0);
        }
        if added > 0 {
            trim(&root, MAX_CACHE);
        }
    })?;
    Ok((jobs, thread))
}

/// Makes one copy unless the cache has it or it exceeds `room`, and returns the bytes added.
///
/// The access time of a copy records when a recording last needed it, for [`trim`].
fn add(job: &Job, room: u64) -> io::Result<u64> {
    if let Ok(known) = crate::open_regular(&job.place) {
        known.set_times(FileTimes::new().set_accessed(SystemTime::now()))?;
        return Ok(0);
    }
    let sampled = job.file.metadata()?;
    if job.stamp.size > room || stamp(&sampled) != job.stamp || !may_copy(&job.path, &sampled)? {
        return Ok(0);
    }
    store::copy(&job.file, &job.place)
}

/// Whether the calling thread, which acts as the cache's owner, can read the `sampled` file by
/// opening `path`.
///
/// Opening lets the kernel judge the directories on the way, access lists and security modules. It
/// also shows that the path is true: in a mount namespace, a user can give a file any path.
fn may_copy(path: &Path, sampled: &Metadata) -> io::Result<bool> {
    // Root's own files need neither proof, so root can keep those of a container too.
    if geteuid().is_root() && sampled.uid() == 0 {
        return Ok(true);
    }
    let is_sampled = |it: Metadata| (it.dev(), it.ino()) == (sampled.dev(), sampled.ino());
    // Opening anything else, such as a device, could have side effects.
    if !is_sampled(path.metadata()?) {
        return Ok(false);
    }
    // A link to `/proc/self/fd` would reach the recorder's descriptor past all directories.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?;
    Ok(is_sampled(File::from(opened).metadata()?))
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
        let caller = || Some(sudo::caller_home()?.join(".cache"));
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

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::process::Uid;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::time::Duration;

    #[test]
    fn only_what_the_owner_can_open_is_copied() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        let chmod = |name, mode| fs::set_permissions(at(name), PermissionsExt::from_mode(mode));
        fs::create_dir(at("closed")).unwrap();
        let [public, private, hidden] = ["public", "private", "closed/hidden"].map(|name| {
            fs::write(at(name), "code").unwrap();
            chmod(name, 0o755).unwrap();
            File::open(at(name)).unwrap()
        });
        symlink(format!("/proc/self/fd/{}", hidden.as_raw_fd()), at("link")).unwrap();
        for (name, mode) in [("", 0o777), ("private", 0o111), ("closed", 0)] {
            chmod(name, mode).unwrap();
        }
        let is_copied = |(file, name): (&File, &str)| {
            let job = Job {
                file: file.try_clone().unwrap(),
                path: at(name),
                stamp: stamp(&file.metadata().unwrap()),
                place: at("copy"),
            };
            let _ = add(&job, MAX_ADDED);
            fs::remove_file(job.place).is_ok()
        };
        let as_user = || {
            if geteuid().is_root() {
                rustix::thread::set_thread_res_uid(None, Uid::from_raw(4001), None).unwrap();
            }
            let files = [
                (&public, "public"),
                (&private, "private"),
                (&hidden, "closed/hidden"),
                (&hidden, "public"),
                (&hidden, "link"),
            ];
            files.map(is_copied)
        };
        let copied = thread::scope(|scope| scope.spawn(as_user).join().unwrap());
        chmod("closed", 0o700).unwrap();
        assert_eq!(copied, [true, false, false, false, false]);
    }

    #[test]
    fn trimming_keeps_what_was_needed_last() {
        let root = tempfile::tempdir().unwrap();
        let places = [3, 1, 2].map(|day: u8| {
            let place = by_build_id(root.path(), &[day, 0], &[""]).remove(0);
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
