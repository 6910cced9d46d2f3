// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works with paths, and above all follows those that an untrusted process controls.
//!
//! The recorder runs as root, and a profiled process can put a link, a FIFO or a device wherever
//! the recorder expects a file. So a file is first *located*, which gives an `O_PATH` descriptor
//! and has no effect on the file. The caller examines the descriptor, and only then opens the very
//! same file through [`path_of`].

use rustix::fs::{Mode, OFlags, ResolveFlags, openat, openat2};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file's device and inode numbers, which no other file has at the same time.
pub type Identity = (u64, u64);

/// The identity of an open or located file.
pub fn identity(file: &File) -> Option<Identity> {
    let stat = file.metadata().ok()?;
    Some((stat.dev(), stat.ino()))
}

/// Locates `path`, which may be relative to `directory`. Links are followed.
pub fn locate(directory: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(openat(directory, path.as_ref(), flags, Mode::empty())?.into())
}

/// Locates `path` as a process whose root directory is `root` would. No link leads out of `root`,
/// and a link at the end of the path is not followed at all.
pub fn locate_inside(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    resolve_inside(root, path.as_ref(), ResolveFlags::empty())
}

/// Like [`locate_inside`], but fails rather than ask a file system, which might not answer. A local
/// file that some process has open is always found.
pub fn locate_cached(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    resolve_inside(root, path.as_ref(), ResolveFlags::CACHED)
}

fn resolve_inside(root: impl AsFd, path: &Path, more: ResolveFlags) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | more;
    Ok(openat2(root, path, flags, Mode::empty(), resolve)?.into())
}

/// Locates `file` again on a mount of its own, so that holding it does not make `umount` fail. This
/// takes root, and works only within our own mount namespace.
pub fn on_private_mount(file: &File) -> io::Result<File> {
    use rustix::mount::{OpenTreeFlags as Flags, open_tree};
    let flags = Flags::OPEN_TREE_CLONE | Flags::OPEN_TREE_CLOEXEC | Flags::AT_EMPTY_PATH;
    Ok(open_tree(file, "", flags)?.into())
}

/// A path that leads to `file` and to nothing else, whatever is renamed meanwhile.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// `path` with `suffix` added to the end of its last component, as in `oxprof.data.old`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.to_owned();
    path.as_mut_os_string().push(suffix);
    path
}
