// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reaches the code on this machine: files at paths that a profile gives, and the vDSO.

use anyhow::{Context, Result};
use oxprof_profile::{ByteSlice, FileStamp};
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File, Metadata};
use std::io;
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
