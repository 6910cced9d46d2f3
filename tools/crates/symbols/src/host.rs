// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads what this machine has of the profiled code: files, and the kernel's build IDs.

use object::NativeEndian;
use object::elf::FileHeader64;
use oxprof_profile::FileStamp;
use rustix::fs::{Mode, OFlags, SeekFrom, seek};
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Opens `path` for reading if it is a regular file.
///
/// Paths come from profiles, so they may lead anywhere. Opening a FIFO could block, and opening a
/// device could have side effects.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let check = |metadata: Metadata| {
        let refusal = || io::Error::other("not a regular file");
        metadata.is_file().then_some(()).ok_or_else(refusal)
    };
    check(fs::metadata(path)?)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    check(file.metadata()?)?;
    Ok(file)
}

/// Whether less than half of the bytes in `range` are stored. This moves the file's position.
pub(crate) fn is_mostly_holes(file: &File, range: Range<u64>) -> bool {
    let (mut at, mut stored) = (range.start, 0);
    while at < range.end {
        let start = match seek(file, SeekFrom::Data(at)) {
            Ok(start) => start.min(range.end),
            Err(rustix::io::Errno::NXIO) => break,
            Err(_) => return false,
        };
        at = seek(file, SeekFrom::Hole(start)).map_or(range.end, |end| end.max(start + 1));
        stored += at.min(range.end) - start;
    }
    stored < (range.end - range.start) / 2
}

/// A file's size and modification time, by which a file without a build ID is recognised.
pub fn stamp(metadata: &Metadata) -> FileStamp {
    FileStamp {
        size: metadata.len(),
        seconds: metadata.mtime(),
        nanoseconds: metadata.mtime_nsec() as u32,
    }
}

/// The generation of the inode at `path`, if its file system keeps one. The generation tells a file
/// from earlier files that had the same inode number.
pub fn inode_generation(path: &Path) -> Option<u32> {
    let (file, mut generation) = (open_regular(path).ok()?, 0 as libc::c_long);
    // SAFETY: The descriptor is open, and this request writes at most a `long` to its argument.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0).then_some(generation as u32)
}

/// The build ID of the running kernel, or of one of its modules.
pub fn loaded_build_id(module: Option<&str>) -> Option<Vec<u8>> {
    let path = module.map(|name| format!("/sys/module/{name}/notes/.note.gnu.build-id"));
    let notes = fs::read(path.as_deref().unwrap_or("/sys/kernel/notes")).ok()?;
    crate::elf::build_id_in::<FileHeader64<_>>(&notes, NativeEndian, 4)
}
