// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reaches the code on this machine: files at paths that a profile gives, the kernel and the vDSO.

use anyhow::{Context, Result};
use object::NativeEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use oxprof_profile::{ByteSlice, FileStamp};
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// Opens `path` if it is a regular file. To open a FIFO could block, and a device could act on it.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let check = |metadata: Metadata| match metadata.is_file() {
        true => Ok(()),
        false => Err(io::Error::other("not a regular file")),
    };
    check(fs::metadata(path)?)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    check(file.metadata()?)?;
    Ok(file)
}

/// What recognises a file that has no build ID.
pub fn stamp(metadata: &Metadata) -> FileStamp {
    FileStamp {
        size: metadata.len(),
        seconds: metadata.mtime(),
        nanoseconds: metadata.mtime_nsec() as u32,
    }
}

/// What tells the file at `path` from earlier ones with its inode number, if its file system says.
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
    let notes = NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian, 4, &notes).ok()?;
    let mut notes = notes.map_while(Result::ok);
    let note = notes
        .find(|note| note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID);
    Some(note?.desc().to_vec())
}

/// The vDSO of this process, which is that of every process of its word size on this kernel.
pub fn own_vdso() -> Result<Vec<u8>> {
    let maps = fs::read("/proc/self/maps")?;
    let range = maps.lines().find_map(|line| {
        let mut fields = line.fields_with(char::is_whitespace);
        let (start, end) = fields.next()?.to_str().ok()?.split_once('-')?;
        let number = |text| u64::from_str_radix(text, 16).ok();
        (fields.nth(4)? == b"[vdso]").then_some(number(start)?..number(end)?)
    });
    let range = range.context("this process has no vDSO")?;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}
