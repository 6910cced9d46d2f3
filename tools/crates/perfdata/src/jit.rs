// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names JIT code from perf maps, the `perf-PID.map` files that runtimes leave in `/tmp`.
//!
//! A perf map has no times, so an address that it gives to two functions is reported as ambiguous.

use crate::provenance::Provenance;
use oxprof_jit::{AMBIGUOUS, check_owner, map_line, without_tier};
use oxprof_profile::{ByteSlice, File, FileKind, Function, LocationId, Profile};
use oxprof_symbols::{Search, open_regular};
use rustc_hash::FxHashMap;
use std::io::Read;
use std::{fs, path::Path};

/// At most this many bytes of a perf map are read.
const MAX_MAP: u64 = 1 << 30;

/// Names `wanted`, the sorted addresses in the anonymous memory of the process `pid`. `born` is the
/// time of the process's fork, if that happened during the recording.
///
/// A map in a `--symbol-dir` comes first, and is believed because the user has pointed to it.
pub(crate) fn name(
    profile: &mut Profile,
    origin: &Provenance,
    (pid, born): (u32, Option<u64>),
    wanted: &[(u64, LocationId)],
    search: &Search,
) {
    let name = format!("perf-{pid}.map");
    let mut given = search.symbol_dirs.iter();
    let given = given.find_map(|directory| open_regular(&directory.join(&name)).ok());
    let mut text = Vec::new();
    let path = Path::new("/tmp").join(&name);
    let map = given.or_else(|| open_in_tmp(&path, origin, (pid, born), profile));
    if map.is_none_or(|map| map.take(MAX_MAP).read_to_end(&mut text).is_err()) {
        return;
    }

    let mut names: Vec<Option<&[u8]>> = vec![None; wanted.len()];
    for (start, size, name) in text.lines().filter_map(map_line) {
        let from = wanted.partition_point(|wanted| wanted.0 < start);
        let count = wanted[from..].partition_point(|wanted| wanted.0 - start < size);
        for known in &mut names[from..from + count] {
            let agrees = known.is_none_or(|known| without_tier(known) == without_tier(name));
            *known = Some(if agrees { name } else { AMBIGUOUS.as_bytes() });
        }
    }
    let mut jit = None;
    let mut functions = FxHashMap::default();
    for (&(_, location), name) in wanted.iter().zip(names) {
        let Some(name) = name.map(without_tier) else {
            continue;
        };
        let file = *jit.get_or_insert_with(|| {
            // No other file is added while perf maps are read, so this search ends at once.
            let known = profile.files.iter().rfind(|it| it.1.kind == FileKind::Jit);
            let known = known.map(|(id, _)| id);
            known.unwrap_or_else(|| profile.files.push(File::new(FileKind::Jit, "[jit]")))
        });
        let entry = functions.entry(name);
        let function = *entry
            .or_insert_with_key(|name| profile.functions.push(Function::compiled(file, name)));
        let location = &mut profile.locations[location];
        (location.file, location.function) = (file, Some(function));
    }
}

/// Opens the perf map at `path`, if the recorded process can have written it.
fn open_in_tmp(
    path: &Path,
    origin: &Provenance,
    (pid, born): (u32, Option<u64>),
    profile: &mut Profile,
) -> Option<fs::File> {
    let map = open_regular(path).ok().filter(|_| origin.same_host)?;
    let metadata = map.metadata().ok()?;
    // A map that was last written before the process began was left by an earlier process.
    let modified = metadata.modified().ok()?;
    if born.is_some_and(|born| origin.is_before(modified, born)) {
        return None;
    }
    // Anybody can create a file in /tmp, or a link to somebody else's map, so both are checked.
    let users = origin.users(pid);
    let checked = check_owner(&path.symlink_metadata().ok()?, &users);
    if let Err(why) = checked.and_then(|()| check_owner(&metadata, &users)) {
        let path = path.display();
        profile.warn(format!(
            "{path} {why}; if it is genuine, give --symbol-dir /tmp"
        ));
        return None;
    }
    Some(map)
}

#[cfg(test)]
mod tests {
    use super::*;
    use oxprof_profile::BString;
    use oxprof_profile::Location;
    use std::os::unix::fs::{MetadataExt, chown};

    /// The name that process `pid` gets at 0x1000 from a perf.data of `owner`, and the warnings.
    fn name_for(pid: u32, owner: u32, search: &Search) -> (Option<BString>, Vec<String>) {
        let mut profile = Profile::default();
        let file = profile.files.push(File::default());
        let id = profile.locations.push(Location::new(file, 0x1000));
        let origin = Provenance::of_owner(owner);
        name(&mut profile, &origin, (pid, None), &[(0x1000, id)], search);
        let function = profile.locations[id].function;
        (
            function.map(|id| profile.functions[id].name.clone()),
            profile.warnings,
        )
    }

    /// Writes the perf map of `pid` in /tmp, which is removed when the result is dropped.
    fn map_of(pid: u32) -> tempfile::NamedTempFile {
        let (name, mut builder) = (format!("perf-{pid}.map"), tempfile::Builder::new());
        let map = builder
            .prefix(&name)
            .rand_bytes(0)
            .tempfile_in("/tmp")
            .unwrap();
        fs::write(&map, "1000 100 hot\n").unwrap();
        map
    }

    #[test]
    fn a_perf_map_of_another_user_names_nothing() {
        // No process can have so great an ID.
        let pid = (1 << 30) + std::process::id();
        let map = map_of(pid);
        let owner = || map.as_file().metadata().unwrap().uid();
        let (named, search) = ((Some("hot".into()), vec![]), Search::default());
        if owner() == 0 {
            assert_eq!(name_for(pid, 4242, &search), named);
            chown(&map, Some(4242), None).unwrap();
        }
        assert_eq!(name_for(pid, owner(), &search), named);
        for other in [0, owner() + 1] {
            let (name, warnings) = name_for(pid, other, &search);
            assert_eq!(name, None);
            assert!(warnings[0].contains(&format!("belongs to user {}", owner())));
        }
        let mut search = search;
        search.symbol_dirs.push("/tmp".into());
        assert_eq!(name_for(pid, 0, &search), named);
    }
}
