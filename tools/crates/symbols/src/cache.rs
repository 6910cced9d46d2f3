// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps copies of the user's own binaries, so that a recording can be annotated after a rebuild.
//!
//! A hard link would cost less than a copy, but `cp` and mold write a new build into the old inode.

mod tables;

pub use tables::Installed;

use crate::{Image, by_build_id, search, stamp, store};
use oxprof_host::path::{identity, path_of};
use oxprof_host::sudo;
use oxprof_profile::FileStamp;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

/// The largest file that is copied, in bytes.
const MAX_FILE: u64 = 512 << 20;
/// How many bytes one recording may add to the cache.
const MAX_ADDED: u64 = 1 << 30;
/// How many bytes the whole cache may hold.
const MAX_CACHE: u64 = 2 << 30;

/// Files in these directories are not copied, because a package manager can provide them again.
const PACKAGED: [&str; 7] = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/nix", "/snap"];

/// A sampled file that is worth a copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Original {
    /// The path by which the profiled process knew the file.
    path: Vec<u8>,
    build_id: Vec<u8>,
    stamp: FileStamp,
    /// Whether the cache may follow the path. That keeps each mount on the way busy for a moment.
    pub may_follow_path: bool,
}

impl Original {
    /// Describes the file at `path` from which `image` was read, unless the cache does not want it.
    pub fn of(path: &[u8], image: &Image) -> Option<Self> {
        let stamp = image.stamp().filter(|it| it.size <= MAX_FILE)?;
        (!is_packaged(path)).then(|| Self {
            path: path.into(),
            build_id: image.build_id().into(),
            stamp,
            may_follow_path: true,
        })
    }
}

/// Fills the cache of binaries while a recording is made. A [`Search`](crate::Search) finds the
/// copies later.
///
/// The cache belongs to the user who ran `sudo`, or else to the current user. It must be used by a
/// process that runs as this owner, and then takes only the files that the owner can read. Dropping
/// it removes old copies if the cache has become too large.
pub struct Cache {
    root: PathBuf,
    /// How many bytes have been copied.
    added: u64,
}

impl Cache {
    /// The directory of the cache in which a [`Search`](crate::Search) looks.
    pub fn directory() -> Option<PathBuf> {
        directory()
    }

    /// A cache in `root`.
    pub fn at(root: &Path) -> Self {
        let root = root.to_owned();
        Self { root, added: 0 }
    }

    /// Copies `file`, which need only be located, unless the cache has a copy or may not have one.
    pub fn keep(&mut self, original: &Original, file: &File) -> io::Result<()> {
        let Original { path, build_id, .. } = original;
        let place = store::by_stamp(&self.root, path, build_id, original.stamp);
        // The access time of a copy records when a recording last needed it, for `trim`.
        if let Ok(known) = crate::open_regular(&place) {
            return known.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        }
        let is_unchanged = stamp(&file.metadata()?) == original.stamp;
        if is_unchanged
            && self.added + original.stamp.size <= MAX_ADDED
            && can_reach(original, file)?
        {
            let file = File::open(path_of(file))?;
            let mut private = fs::DirBuilder::new();
            private.recursive(true).mode(0o700).create(&self.root)?;
            self.added += store::copy(&file, &place)?;
        }
        Ok(())
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if self.added > 0 {
            trim(&self.root, MAX_CACHE);
        }
    }
}

/// Whether `path` is in one of the directories that belong to the package manager.
pub fn is_packaged(path: &[u8]) -> bool {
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

/// Whether this process, which is the cache's owner, reaches `file` by the path of `original`.
///
/// Following the path lets the kernel judge the directories on the way. It also shows that the path
/// is true: in a mount namespace, a user can give a file any path.
fn can_reach(original: &Original, file: &File) -> io::Result<bool> {
    // Root's own files need neither proof, so root can keep those of a container too.
    if geteuid().is_root() && file.metadata()?.uid() == 0 {
        return Ok(true);
    }
    if !original.may_follow_path {
        return Ok(false);
    }
    // A link to `/proc/self/fd` would reach our own descriptor past all directories.
    let (path, flags) = (search::path(&original.path), OFlags::PATH | OFlags::CLOEXEC);
    let reached = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?;
    Ok(identity(&reached.into()).is_some_and(|it| Some(it) == identity(file)))
}

/// Removes the copies that were needed longest ago, until the rest fit in `limit`.
fn trim(root: &Path, limit: u64) {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let groups = [".build-id", ".stamp", ".tables"].map(|kind| list(root.join(kind)));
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

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::process::Uid;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::thread;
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
            let original = Original {
                path: at(name).as_os_str().as_encoded_bytes().into(),
                build_id: Vec::new(),
                stamp: stamp(&file.metadata().unwrap()),
                may_follow_path: true,
            };
            let _ = Cache::at(&at("cache")).keep(&original, file);
            fs::remove_dir_all(at("cache/.stamp")).is_ok()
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
