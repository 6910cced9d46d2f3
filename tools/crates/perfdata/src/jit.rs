// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names JIT code from the `perf-PID.map` files that runtimes leave in /tmp.
//!
//! A map has no times, so an address that it gives to two functions is called ambiguous.

use crate::clock::Clock;
use oxprof_jit::{AMBIGUOUS, map_line};
use oxprof_profile::{BString, ByteSlice, File, FileKind, Function, LocationId, Profile};
use oxprof_symbols::{Search, open_regular};
use rustc_hash::FxHashMap;
use std::io::Read;
use std::path::Path;

/// The greatest map that is read, in bytes.
const MAX_MAP: u64 = 1 << 30;

/// Names `wanted`, the sorted addresses in the anonymous memory of process `pid`, which was
/// `born` during the recording or else before it.
pub(crate) fn name(
    profile: &mut Profile,
    clock: &Clock,
    (pid, born): (u32, Option<u64>),
    wanted: &[(u64, LocationId)],
    search: &Search,
) {
    let name = format!("perf-{pid}.map");
    let mut given = search.symbol_dirs.iter();
    let given = given.find_map(|directory| open_regular(&directory.join(&name)).ok());
    // A map that was last written before its process began is that of an earlier process.
    let left = || {
        let map = open_regular(&Path::new("/tmp").join(&name)).ok()?;
        let modified = map.metadata().ok()?.modified().ok()?;
        let is_stale = born.is_some_and(|born| clock.is_before(modified, born));
        (clock.same_host && !is_stale).then_some(map)
    };
    let mut text = Vec::new();
    let map = given.or_else(left);
    if map.is_none_or(|map| map.take(MAX_MAP).read_to_end(&mut text).is_err()) {
        return;
    }

    let mut names: Vec<Option<&[u8]>> = vec![None; wanted.len()];
    for (start, size, name) in text.lines().filter_map(map_line) {
        let from = wanted.partition_point(|wanted| wanted.0 < start);
        let count = wanted[from..].partition_point(|wanted| wanted.0 - start < size);
        for known in &mut names[from..from + count] {
            let agrees = known.is_none_or(|known| known == name);
            *known = Some(if agrees { name } else { AMBIGUOUS.as_bytes() });
        }
    }
    let known = profile.files.iter().find(|it| it.1.kind == FileKind::Jit);
    let mut jit = known.map(|(id, _)| id);
    let mut functions = FxHashMap::default();
    for (&(_, location), name) in wanted.iter().zip(names) {
        let Some(name) = name else {
            continue;
        };
        let file = *jit.get_or_insert_with(|| {
            profile.files.push(File {
                kind: FileKind::Jit,
                path: "[jit]".into(),
                ..File::default()
            })
        });
        let function = *functions.entry(name).or_insert_with(|| {
            profile.functions.push(Function {
                file,
                name: BString::from(name),
                start: 0,
                size: u64::MAX,
            })
        });
        let location = &mut profile.locations[location];
        (location.file, location.function) = (file, Some(function));
    }
}
