// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the file into which `dwz` moved what several debug files have in common.

use crate::debuginfod::Item;
use crate::search::{SYSTEM_DEBUG, by_name, path};
use crate::{Elf, Search, beneath, by_build_id};
use anyhow::{Context, Result};
use gimli::Reader;
use oxprof_profile::ByteSlice;
use std::path::Path;

/// The shared file to which the DWARF of `elf` refers, and the ID that it is filed under. `elf` is
/// at `place`.
///
/// The result is `None` if `elf` refers to no shared file, and an error if that file is missing.
pub(crate) fn shared_file(
    place: &Path,
    elf: &Elf,
    search: &Search,
) -> Result<Option<(Elf, Vec<u8>)>> {
    let Some((name, id)) = gnu_link(elf).or_else(|| standard_link(elf)) else {
        return Ok(None);
    };
    let place = place.canonicalize()?;
    let mut candidates = vec![place.parent().unwrap_or(&place).join(path(&name))];
    for directory in &search.symbol_dirs {
        // The link holds a path under /usr/lib/debug, or one that is relative to the debug file.
        let installed = path(&name).strip_prefix(SYSTEM_DEBUG).ok();
        candidates.extend(installed.map(|inner| beneath(directory, inner)));
        candidates.extend(by_name(directory, path(&name)));
    }
    for directory in search.debug_roots() {
        candidates.extend(by_build_id(directory, &id, &[".debug"]));
    }
    // DWARF 5's shared file has no build ID, but a link with the same checksum.
    let matches = |elf: &Elf| elf.is_build(&id) || standard_link(elf).is_some_and(|it| it.1 == id);
    let open = |path: &Path| Elf::open(path).ok().filter(matches);
    let local = candidates.iter().find_map(|path| open(path));
    let shared = local.or_else(|| open(&search.fetch(&id, Item::DebugInfo, &mut Vec::new())?));
    let shared = shared.with_context(|| {
        let name = name.as_bstr();
        format!("it needs {name}, from dwz; give --symbol-dir a directory that holds that file")
    })?;
    Ok(Some((shared, id)))
}

/// The shared file's name and build ID, from GNU's `.gnu_debugaltlink`.
fn gnu_link(elf: &Elf) -> Option<(Vec<u8>, Vec<u8>)> {
    let link = elf.blob(elf.section(".gnu_debugaltlink")?).ok()?.bytes;
    let (name, build_id) = link.split_once_str(b"\0")?;
    Some((name.into(), build_id.into()))
}

/// The shared file's name and checksum, from DWARF 5's `.debug_sup`. They follow a version and a
/// flag, which take three bytes.
fn standard_link(elf: &Elf) -> Option<(Vec<u8>, Vec<u8>)> {
    let link = elf.blob(elf.section(".debug_sup")?).ok()?.bytes;
    let mut link = gimli::EndianSlice::new(link.get(3..)?, elf.format.dwarf_endian());
    let name = link.read_null_terminated_slice().ok()?;
    let size = link.read_uleb128().ok()?.try_into().ok()?;
    Some((name.to_vec(), link.get(..size)?.into()))
}
