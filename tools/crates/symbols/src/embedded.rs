// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unpacks `.gnu_debugdata`, also known as MiniDebugInfo.
//!
//! The section is a small ELF file, packed with xz. Fedora and related distributions use it for the
//! names of the functions that a stripped file does not export.

use crate::Elf;
use std::io::Read;

/// The greatest size of the unpacked file.
const MAX_SIZE: u64 = 256 << 20;
/// The most memory that unpacking may take, in KiB. `xz -9` needs half of this.
const MAX_MEMORY: u32 = 128 << 10;

/// The file that is embedded in `elf`, if there is one and it is not damaged.
pub(crate) fn unpack(elf: &Elf) -> Option<Elf> {
    let packed = elf.blob(elf.section(".gnu_debugdata")?).ok()?.bytes;
    let mut unpacked = Vec::new();
    let reader = lzma_rust2::XzReader::new_mem_limit(&packed[..], true, MAX_MEMORY);
    reader.take(MAX_SIZE).read_to_end(&mut unpacked).ok()?;
    Elf::from_bytes(unpacked).ok()
}
