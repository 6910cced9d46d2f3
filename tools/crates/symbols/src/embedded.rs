// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unpacks `.gnu_debugdata`, also known as MiniDebugInfo.
//!
//! The section is a small ELF file, packed with xz. Fedora and related distributions use it for the
//! names of the functions that a stripped file does not export.

use crate::Elf;
use std::io::Read;

/// The greatest size of the unpacked file.
const MAX_SIZE: u64 = 256 << 20;
/// The dictionary size of `xz -6`, which is xz's default.
const DICTIONARY: u32 = 8 << 20;

/// The file that is embedded in `elf`, if there is one and it is not damaged.
pub(crate) fn unpack(elf: &Elf) -> Option<Elf> {
    let packed = elf.blob(elf.section(".gnu_debugdata")?).ok()?.bytes;
    let mut unpacked = Vec::new();
    // The library's reader of whole xz streams needs SHA-2. This stream has a single block of
    // LZMA2, so the stream header and the block header are skipped by hand.
    let block = packed.strip_prefix(b"\xfd7zXZ\0")?.get(6..)?;
    let data = block.get(4 * (usize::from(*block.first()?) + 1)..)?;
    let reader = lzma_rust2::Lzma2Reader::new(data, DICTIONARY, None);
    reader.take(MAX_SIZE).read_to_end(&mut unpacked).ok()?;
    Elf::from_bytes(unpacked).ok()
}
