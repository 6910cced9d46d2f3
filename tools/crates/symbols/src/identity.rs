// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides whether a file that a search has found is the binary that ran, or its debug file.
//!
//! A build ID is only a claim. A linker can be told to write any, and GNU ld leaves the symbols out
//! of the one that it computes. So whatever else is known of the file must agree too.

use crate::{Elf, FileOffset, stamp};
use anyhow::Result;
use oxprof_profile::File;

/// The result of checking a candidate. An error says why it is not the file that is wanted.
pub(crate) type Check = Result<(), &'static str>;

/// The checksum of the code covers pieces of this size.
const PIECE: u64 = 4096;
/// How many pieces are read from all the segments of code together. Every sampled file is read for
/// this while the recording runs, so the cost must not grow with the file.
const MAX_PIECES: u64 = 64;
/// Stripping rewrites the ELF header, which may lie in a segment of code.
const HEADER: u64 = 64;

/// The CRC-32 of where the code of `elf` lies and of its bytes, or of evenly spread pieces of them.
/// It is stored in recordings, so the method must never change.
pub(crate) fn code_sum(elf: &Elf) -> Result<u32> {
    let code = || elf.segments().iter().filter(|segment| segment.executable);
    let pieces = (MAX_PIECES / code().count().max(1) as u64).max(1);
    let mut sum = crc32fast::Hasher::new();
    for segment in code().take(MAX_PIECES as usize) {
        for number in [segment.offset.0, segment.address.0, segment.size] {
            sum.update(&number.to_le_bytes());
        }
        let start = segment.offset.0.max(HEADER);
        let end = segment.offset.0.saturating_add(segment.size);
        let size = end.saturating_sub(start);
        if size <= pieces * PIECE {
            sum.update(&elf.read(FileOffset(start), size)?);
            continue;
        }
        for offset in (start..end).step_by(size.div_ceil(pieces) as usize) {
            sum.update(&elf.read(FileOffset(offset), PIECE.min(end - offset))?);
        }
    }
    Ok(sum.finalize())
}

/// Whether `elf` has the size and the modification time that were recorded for `file`.
pub(crate) fn has_stamp(file: &File, elf: &Elf) -> bool {
    let metadata = elf.file().and_then(|file| file.metadata().ok());
    file.stamp.is_some() && metadata.as_ref().map(stamp) == file.stamp
}

/// Checks that `elf` is the build that `file` describes. A file with no recorded identity passes.
pub(crate) fn check_binary(file: &File, elf: &Elf) -> Check {
    if !file.build_id.is_empty() && !elf.is_build(&file.build_id) {
        return Err("is not the build that was profiled");
    }
    if file.build_id.is_empty() && file.stamp.is_some() && !has_stamp(file, elf) {
        return Err("has changed since it was profiled");
    }
    check_code(file, elf)
}

/// Checks that the code in `elf`, if it holds any, is that of `file`.
pub(crate) fn check_code(file: &File, elf: &Elf) -> Check {
    let differs = |sum| elf.has_code() && code_sum(elf).ok() != Some(sum);
    if file.code_sum.is_some_and(differs) {
        return Err("has other code than the file that was profiled");
    }
    Ok(())
}

/// Checks that `debug` is a debug file of `file`, or a copy of it that has not been stripped.
///
/// `binary` is that file, if it has been found. A debug file may have been compressed since the
/// binary's debug link was made. So if it `is_filed` under the build ID, where only its keeper can
/// have put it, the checksum in the link is not needed.
pub(crate) fn check_debug(file: &File, binary: Option<&Elf>, debug: &Elf, is_filed: bool) -> Check {
    let build_id = binary.map_or(&file.build_id[..], Elf::build_id);
    let has_ids = !build_id.is_empty() && !debug.build_id().is_empty();
    if has_ids && !debug.is_build(build_id) {
        return Err("its build ID differs");
    }
    let is_copy = debug.has_code();
    match binary.and_then(Elf::debug_link) {
        // With DWARF, a computed build ID also covers the names.
        Some(_) if has_ids && (is_copy || is_filed && debug.has_dwarf()) => {}
        Some((_, expected)) if whole_sum(debug).ok() != Some(expected) => {
            return Err("its checksum differs from the debug link's");
        }
        None if !has_ids => return Err("it has no build ID"),
        _ => {}
    }
    let layout = |elf: &Elf| {
        let code = elf.sections().iter().filter(|it| it.is_code());
        Vec::from_iter(code.map(|section| section.range()))
    };
    let is_same = match binary {
        Some(binary) if is_copy => code_sum(binary).ok() == code_sum(debug).ok(),
        Some(binary) => binary.sections().is_empty() || layout(binary) == layout(debug),
        None => check_code(file, debug).is_ok(),
    };
    is_same.then_some(()).ok_or("it describes other code")
}

/// The CRC-32 of the whole file, as a debug link gives it.
fn whole_sum(elf: &Elf) -> Result<u32> {
    const CHUNK: u64 = 1 << 20;
    let mut sum = crc32fast::Hasher::new();
    for offset in (0..elf.size()).step_by(CHUNK as usize) {
        sum.update(&elf.read(FileOffset(offset), CHUNK.min(elf.size() - offset))?);
    }
    Ok(sum.finalize())
}
