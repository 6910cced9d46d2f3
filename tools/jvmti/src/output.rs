// SPDX-License-Identifier: MIT OR Apache-2.0

//! The files that the agent writes. Nothing is buffered, so a reader is never behind the JVM.

use crate::options::Options;
use crate::records::Records;
use crate::{format, now, tell};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::ptr;

/// Creates a file that only this user can read. An existing file or link at `path` is removed and
/// never opened, because another user may have put it there.
fn create(path: &Path) -> io::Result<File> {
    // An earlier process with this ID may have left a file. If it cannot be removed, the open
    // fails.
    let _ = fs::remove_file(path);
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    options.open(path).map_err(|error| {
        let path = path.display();
        io::Error::other(format!("cannot create {path}: {error}"))
    })
}

/// A mapping of the jitdump file, by which profilers find it.
///
/// # Invariants
///
/// The address is that of a mapping of one page, which nothing reads.
struct Marker(usize);

impl Marker {
    fn new(file: &File) -> io::Result<Self> {
        // SAFETY: The kernel picks the address, so nothing is replaced.
        let map = |access| unsafe { mmap(ptr::null_mut(), 1, access, MapFlags::PRIVATE, file, 0) };
        // perf sees only executable mappings. A `noexec` mount refuses those, but oxprof finds a
        // readable mapping too.
        let address = map(ProtFlags::READ | ProtFlags::EXEC).or_else(|_| map(ProtFlags::READ))?;
        Ok(Self(address.expose_provenance()))
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: By the invariant this is a mapping of one page to which nothing refers.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.0), 1) };
    }
}

/// The jitdump file, and the perf map if the user asked for one.
pub struct Output {
    dump: File,
    /// The offset in `dump` at which the last write began.
    last: u64,
    /// The length of `dump`.
    length: u64,
    map: Option<File>,
    _marker: Marker,
}

impl Output {
    pub fn create(options: &Options) -> io::Result<Self> {
        let pid = std::process::id();
        let dump = create(&options.directory.join(format!("jit-{pid}.dump")))?;
        dump.write_all_at(&Records::default().header(now()).0, 0)?;
        let map = options.perf_map.then(|| {
            let map = create(Path::new(&format!("/tmp/perf-{pid}.map")));
            map.inspect_err(|error| tell(error)).ok()
        });
        Ok(Self {
            _marker: Marker::new(&dump)?,
            dump,
            last: format::HEADER_BYTES as u64,
            length: format::HEADER_BYTES as u64,
            map: map.flatten(),
        })
    }

    /// Whether the jitdump file still exists. Deleting the file is how the agent is told to stop.
    pub fn is_wanted(&self) -> bool {
        self.dump.metadata().is_ok_and(|file| file.nlink() > 0)
    }

    /// Appends to the jitdump file, and returns whether the agent should go on writing.
    pub fn write(&mut self, records: &Records) -> bool {
        if !self.is_wanted() {
            self.close(self.length);
            return false;
        }
        if let Err(error) = self.dump.write_all_at(&records.0, self.length) {
            tell(format_args!(
                "cannot write the jitdump file: {error}; reporting no more code; free some space, \
                 or choose another place with dir=PATH"
            ));
            // The close record replaces the last write, whose space is allocated even on a full
            // disk.
            self.close(self.last);
            return false;
        }
        self.last = self.length;
        self.length += records.0.len() as u64;
        true
    }

    /// Ends the file with a close record at `offset`. That tells readers not to trust its names for
    /// later samples.
    fn close(&self, offset: u64) {
        let close = std::mem::take(Records::default().close(now())).0;
        let _ = self.dump.write_all_at(&close, offset);
        let _ = self.dump.set_len(offset + close.len() as u64);
    }

    /// Adds a line to the perf map, if there is one.
    pub fn write_map(&mut self, address: u64, size: usize, name: &str) {
        let Some(map) = &mut self.map else { return };
        let line = format!("{address:x} {size:x} {}\n", name.replace(['\n', '\r'], " "));
        if let Err(error) = map.write_all(line.as_bytes()) {
            tell(format_args!("cannot write the perf map: {error}"));
            self.map = None;
        }
    }
}
