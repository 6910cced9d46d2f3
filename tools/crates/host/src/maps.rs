// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses `/proc/PID/maps`, the list of a process's mappings.

use bstr::ByteSlice;
use oxprof_abi::RuntimeAddress;
use std::ops::Range;

/// One line of the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    /// The addresses that the mapping covers.
    pub range: Range<RuntimeAddress>,
    /// Whether the memory can hold code.
    pub is_executable: bool,
    /// Whether writes to the memory reach its file and other processes.
    pub is_shared: bool,
    /// Where in the file the mapping begins.
    pub offset: u64,
    /// The device of the file's file system.
    pub device: u64,
    /// The inode number of the mapped file, or 0 if there is no file.
    pub inode: u64,
    /// The file's path, or a label such as `[vdso]`. It is empty for most anonymous memory.
    pub path: &'a [u8],
    /// Whether the file has been deleted. The kernel's mark for that is not part of `path`.
    pub is_deleted: bool,
}

/// The text of this process's own list, for [`parse`]. It is empty if `/proc` is not mounted.
pub fn own() -> Vec<u8> {
    std::fs::read("/proc/self/maps").unwrap_or_default()
}

/// The mappings that `text` lists.
pub fn parse(text: &[u8]) -> impl Iterator<Item = Mapping<'_>> {
    text.lines().filter_map(|line| {
        let unmarked = line.strip_suffix(b" (deleted)");
        // The fields are the range, the permissions, the offset, the device, the inode and the
        // path.
        let mut fields = unmarked.unwrap_or(line).splitn_str(6, " ");
        let (start, end) = fields.next()?.to_str().ok()?.split_once('-')?;
        let address = |digits| u64::from_str_radix(digits, 16).ok().map(RuntimeAddress);
        let (permissions, offset) = (fields.next()?, fields.next()?.to_str().ok()?);
        let (major, minor) = fields.next()?.to_str().ok()?.split_once(':')?;
        let number = |digits| u32::from_str_radix(digits, 16).ok();
        Some(Mapping {
            range: address(start)?..address(end)?,
            is_executable: permissions.contains(&b'x'),
            is_shared: permissions.contains(&b's'),
            offset: address(offset)?.0,
            device: rustix::fs::makedev(number(major)?, number(minor)?),
            inode: fields.next()?.to_str().ok()?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
            is_deleted: unmarked.is_some(),
        })
    })
}
