// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names kernel code, with symbols that are provably those of the kernel that was recorded.
//!
//! A list of symbols is that kernel's if the build IDs agree. KASLR moves the kernel as a whole,
//! so one recorded symbol gives the distance. Modules move one by one: they are named only while
//! they are still loaded where they were.

use crate::objects::{Object, Objects};
use oxprof_profile::{BString, ByteSlice, FileKind, Function, LocationId, Profile};
use oxprof_symbols::{Elf, Search, by_build_id, hex, loaded_build_id, open_regular, own_vdso};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

const LIVE: &str = "/proc/kallsyms";

/// Names the addresses that were `sampled` in each part of the kernel.
pub(crate) fn name(
    profile: &mut Profile,
    objects: &Objects,
    sampled: Vec<(&Object, Vec<(u64, LocationId)>)>,
    anchor: &(BString, u64),
    search: &Search,
) {
    let running = is_running(objects);
    let mut modules = Vec::new();
    for (object, mut wanted) in sampled {
        if let Some((name, size)) = object.identity.function.clone() {
            let (file, start) = (profile.locations[wanted[0].1].file, object.identity.start);
            let function = profile.functions.push(Function {
                file,
                name,
                start,
                size,
            });
            for (_, id) in wanted {
                profile.locations[id].function = Some(function);
            }
        } else if object.file.kind == FileKind::Kernel {
            let mut lists = saved_lists(&object.file.build_id, search);
            lists.extend(running.then(|| LIVE.into()));
            let mut lists = lists.iter();
            if !lists.any(|list| name_from(list, anchor, true, &mut wanted, profile)) {
                profile.warn(unnamed_kernel(object, running));
            }
        } else if running && is_still_loaded(object) {
            modules.append(&mut wanted);
        } else {
            profile.warn(format!(
                "the module {} has no names: it is not loaded where it was; \
                 report on the recorded machine before it restarts",
                object.file.path
            ));
        }
    }
    if !modules.is_empty() && !name_from(LIVE.as_ref(), anchor, false, &mut modules, profile) {
        profile.warn("modules have no names: /proc/kallsyms is hidden or of another boot");
    }
}

/// Whether the kernel that was recorded is the build that is running.
pub(crate) fn is_running(objects: &Objects) -> bool {
    let running = loaded_build_id(None);
    let mut files = objects.all.iter().map(|object| &object.file);
    files.any(|file| file.kind == FileKind::Kernel && running.as_ref() == Some(&file.build_id))
}

/// The build ID of the vDSO, which perf may leave out but the kernel's own decides.
pub(crate) fn vdso_build_id(objects: &Objects) -> Option<Vec<u8>> {
    let own = is_running(objects).then(|| own_vdso().and_then(Elf::from_bytes))?;
    Some(own.ok()?.build_id().to_vec())
}

fn unnamed_kernel(kernel: &Object, running: bool) -> String {
    let build_id = hex(&kernel.file.build_id);
    let reason = match build_id.split_at_checked(2) {
        _ if running => "its addresses are hidden; record and report as root".into(),
        Some((first, rest)) => format!(
            "it is not the one running; give --symbol-dir a directory that has its \
             /proc/kallsyms as .build-id/{first}/{rest}/kallsyms, as `oxprof bundle` packs it"
        ),
        None => "the file lacks its build ID; record with --buildid-mmap".into(),
    };
    format!("the kernel has no names: {reason}")
}

/// The copies of /proc/kallsyms that perf keeps by build ID.
fn saved_lists(build_id: &[u8], search: &Search) -> Vec<PathBuf> {
    let lists = search
        .stores()
        .flat_map(|root| by_build_id(&root, build_id, &["/kallsyms"]));
    lists.collect()
}

fn is_still_loaded(module: &Object) -> bool {
    let name = module.file.path.to_str_lossy();
    let name = name.trim_matches(['[', ']']);
    let loaded = fs::read_to_string("/proc/modules").unwrap_or_default();
    let mut loaded = loaded.lines().map(|line| line.split(' '));
    let start = format!("{:#018x}", module.identity.start);
    loaded.any(|mut fields| fields.next() == Some(name) && fields.nth(4) == Some(&start))
        && (module.file.build_id.is_empty()
            || loaded_build_id(Some(name)).as_ref() == Some(&module.file.build_id))
}

/// A line of the list.
struct Symbol<'a> {
    address: u64,
    is_code: bool,
    name: &'a [u8],
    /// With its brackets; empty in the kernel itself.
    module: &'a [u8],
}

/// Visits the symbols in `list` for as long as `visit` says so.
fn each_symbol(list: &Path, mut visit: impl FnMut(Symbol<'_>) -> bool) -> Option<()> {
    let mut list = BufReader::with_capacity(64 << 10, open_regular(list).ok()?);
    let mut line = Vec::new();
    while list.read_until(b'\n', &mut line).ok()? > 0 {
        let (digits, rest) = line.trim_ascii_end().split_once_str(" ")?;
        let digit = |sum: u64, &digit| Some(sum << 4 | u64::from(char::from(digit).to_digit(16)?));
        let (kind, rest) = rest.split_at_checked(2)?;
        let (name, module) = rest.split_once_str("\t").unwrap_or((rest, b""));
        let symbol = Symbol {
            address: digits.iter().try_fold(0, digit)?,
            is_code: b"tTwW".contains(&kind[0]) && !name.starts_with(b"$"),
            name,
            module,
        };
        if !visit(symbol) {
            break;
        }
        line.clear();
    }
    Some(())
}

/// The symbols between one wanted address and the one before it.
#[derive(Clone, Default)]
struct Gap {
    first: Option<u64>,
    last: Option<u64>,
    /// Of the last; empty if it is not code.
    name: Vec<u8>,
    module: Vec<u8>,
}

/// Names `wanted`, which is in the kernel itself if `core` and else in modules. Returns false if
/// `list` is unreadable or cannot be placed.
fn name_from(
    list: &Path,
    anchor: &(BString, u64),
    core: bool,
    wanted: &mut [(u64, LocationId)],
    profile: &mut Profile,
) -> bool {
    let mut listed = 0;
    each_symbol(list, |symbol| {
        if symbol.name == anchor.0 {
            listed = symbol.address;
        }
        listed == 0
    });
    let distance = anchor.1.wrapping_sub(listed);
    if listed == 0 || anchor.1 == 0 || (!core && distance != 0) {
        return false;
    }

    wanted.sort_unstable();
    let mut gaps = vec![Gap::default(); wanted.len() + 1];
    let read = each_symbol(list, |symbol| {
        if symbol.module.is_empty() != core {
            return true;
        }
        let start = symbol.address.wrapping_add(distance);
        let index = wanted.partition_point(|wanted| wanted.0 < start);
        let gap = &mut gaps[index];
        gap.first = Some(gap.first.map_or(start, |first| first.min(start)));
        // Of several names for one address, perf takes the last.
        if gap.last < Some(start) || gap.last == Some(start) && symbol.is_code {
            gap.last = Some(start);
            let name = if symbol.is_code { symbol.name } else { b"" };
            name.clone_into(&mut gap.name);
            symbol.module.clone_into(&mut gap.module);
        }
        // The kernel's own symbols are sorted, and the live list is slow to make.
        !core || index < wanted.len()
    });
    if read.is_none() {
        return false;
    }

    let mut function = None;
    for (index, &(_, location)) in wanted.iter().enumerate() {
        let (gap, file) = (&gaps[index], profile.locations[location].file);
        if let Some(start) = gap.last {
            let end = gaps[index + 1..].iter().find_map(|gap| gap.first);
            let end = end.filter(|_| core || gap.module == profile.files[file].path);
            function = end.filter(|_| !gap.name.is_empty()).map(|end| {
                profile.functions.push(Function {
                    file,
                    name: gap.name.clone().into(),
                    start,
                    size: end - start,
                })
            });
        }
        let own = function.filter(|&function| profile.functions[function].file == file);
        profile.locations[location].function = own;
    }
    true
}
