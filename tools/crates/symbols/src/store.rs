// SPDX-License-Identifier: MIT OR Apache-2.0

//! The layout of a directory of binaries, which the cache, bundles and `--symbol-dir` share.
//!
//! ```text
//! .build-id/ab/cdef        the binary with that build ID, as gdb has it
//! .build-id/ab/cdef.debug  its debug file
//! .stamp/SIZE/TIME-SUM     one file: its size, its time, and the CRC-32 of its path and build ID
//! ```

use oxprof_profile::FileStamp;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

/// `bytes` in hexadecimal, as build IDs are written.
pub fn hex(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).concat()
}

/// `root/.build-id/ab/cdef` with each of `suffixes`; nothing for an empty build ID.
pub fn by_build_id(root: &Path, build_id: &[u8], suffixes: &[&str]) -> Vec<PathBuf> {
    let Some((first, rest)) = build_id.split_first() else {
        return Vec::new();
    };
    let name = |suffix| root.join(format!(".build-id/{first:02x}/{}{suffix}", hex(rest)));
    suffixes.iter().map(name).collect()
}

/// Where `root` keeps the copy of one particular file, which was at `path`.
///
/// A build ID does not identify a file. Stripping keeps it, GNU ld leaves the symbols out of it,
/// and anyone can give a file the build ID of another.
pub(crate) fn by_stamp(root: &Path, path: &[u8], build_id: &[u8], stamp: FileStamp) -> PathBuf {
    let time = format!("{}.{:09}", stamp.seconds, stamp.nanoseconds);
    // Time and size are not enough: reproducible builds give all their files one time, and small
    // programs often have the same size.
    let sum = crc32fast::hash(&[path, build_id].concat());
    root.join(format!(".stamp/{}/{time}-{sum:08x}", stamp.size))
}

/// Copies `from` to `to` with its modification time, and returns the size.
///
/// The copy appears whole or not at all. Where the file system can, the two files share their
/// blocks.
pub(crate) fn copy(mut from: &File, to: &Path) -> io::Result<u64> {
    let directory = to.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(directory)?;
    let mut copy = tempfile::NamedTempFile::new_in(directory)?;
    let before = from.metadata()?;
    from.rewind()?;
    let size = io::copy(&mut from, copy.as_file_mut())?;
    if crate::stamp(&from.metadata()?) != crate::stamp(&before) {
        return Err(io::Error::other("it changed while it was copied"));
    }
    copy.as_file().set_modified(before.modified()?)?;
    copy.persist(to)?;
    Ok(size)
}
