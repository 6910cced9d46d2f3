// SPDX-License-Identifier: MIT OR Apache-2.0

//! `.gnu_debugdata`: a small ELF file, packed with xz, in which Fedora and its kin keep the names
//! of the functions that a stripped file does not export.

use crate::Elf;
use std::io::Read;

/// The greatest size that it may unpack to.
const MAX_SIZE: u64 = 256 << 20;
/// That of `xz -6`, the default.
const DICTIONARY: u32 = 8 << 20;

/// The file in `elf`, if there is a sound one.
pub(crate) fn unpack(elf: &Elf) -> Option<Elf> {
    let packed = elf.blob(elf.section(".gnu_debugdata")?).ok()?.bytes;
    let mut unpacked = Vec::new();
    // The stream has one block, of LZMA2 alone. The library's reader for all of xz needs SHA-2.
    let block = packed.strip_prefix(b"\xfd7zXZ\0")?.get(6..)?;
    let data = block.get(4 * (usize::from(*block.first()?) + 1)..)?;
    let reader = lzma_rust2::Lzma2Reader::new(data, DICTIONARY, None);
    reader.take(MAX_SIZE).read_to_end(&mut unpacked).ok()?;
    Elf::from_bytes(unpacked).ok()
}
