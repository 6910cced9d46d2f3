// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the ELF files that are stored whole inside another file.
//!
//! A loader can map a library straight from an uncompressed archive, as Android's does from an APK,
//! or from data that was appended to a program. Such a *member* begins on a page boundary of its
//! *container*, or it could not be mapped. So it is found by its magic number, whatever the
//! container's format is.
//!
//! In a profile, a member is a file of its own whose path is `CONTAINER@0xSTART`.

use crate::search::path;
use crate::{Elf, open_regular};
use oxprof_profile::{BString, ByteSlice};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PAGE: u64 = 4096;
/// How many bytes of a container are searched.
const MAX_SEARCHED: u64 = 4 << 30;
/// The most members that are found in one container.
const MAX_MEMBERS: usize = 1024;

/// The members with code that begin within `range` of `container`, each with its start.
pub(crate) fn find(container: &File, range: Range<u64>) -> impl Iterator<Item = (u64, Elf)> {
    let first = range.start.max(1).next_multiple_of(PAGE);
    let starts = (first..range.end.min(MAX_SEARCHED)).step_by(PAGE as usize);
    let members = starts.filter_map(|start| {
        let mut magic = [0; 4];
        container.read_exact_at(&mut magic, start).ok()?;
        let elf = (magic == object::elf::ELFMAG).then(|| Elf::inside(container, start))?;
        Some((start, elf.ok().filter(Elf::has_code)?))
    });
    members.take(MAX_MEMBERS)
}

/// The path that stands for the member at `start` in the file at `container`.
pub(crate) fn path_of(container: &[u8], start: u64) -> BString {
    [container, format!("@{start:#x}").as_bytes()]
        .concat()
        .into()
}

/// Opens a member by the result of [`path_of`]. `None` if `member` is any other path.
pub(crate) fn open(member: &std::path::Path) -> Option<Elf> {
    let member = member.as_os_str().as_encoded_bytes();
    let (container, start) = member.rsplit_once_str("@0x")?;
    let start = u64::from_str_radix(start.to_str().ok()?, 16).ok()?;
    Elf::inside(&open_regular(path(container)).ok()?, start).ok()
}
