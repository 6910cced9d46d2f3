// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names kernel code, using only symbols that are provably those of the recorded kernel.
//!
//! The symbols come from `/proc/kallsyms`, or from a copy that perf saved. A list belongs to the
//! recorded kernel if the build IDs agree. KASLR moves the kernel as a whole, so the recorded
//! address of one symbol, the anchor, gives the distance between the list and the recording.
//! Modules move one by one, so a module is named only while it is still loaded at its recorded
//! address.

use crate::objects::{Object, Objects};
use oxprof_profile::{BString, ByteSlice, FileKind, Function, LocationId, Profile};
use oxprof_symbols::{Elf, Search, by_build_id, hex, loaded_build_id, open_regular, own_vdso};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

const LIVE: &str = "/proc/kallsyms";

/// Names the kernel's locations in `profile`. `sampled` has the sorted addresses for each object:
/// the kernel itself, a module or a BPF program. `anchor` is a symbol's name and its recorded
/// address.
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
            let (file, start) = (profile.locations[wanted[0].1].file, object.identity.start.0);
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

/// The build ID of the recorded vDSO, which perf may leave out. The vDSO is part of the kernel, so
/// if the recorded kernel is running, it still gives out the vDSO that is called `label`.
pub(crate) fn vdso_build_id(objects: &Objects, label: &[u8]) -> Option<Vec<u8>> {
    let read = match label {
        b"[vdso32]" => oxprof_symbols::vdso_32,
        _ => own_vdso,
    };
    let own = is_running(objects).then(|| read().and_then(Elf::from_bytes))?;
    Some(own.ok()?.build_id().to_vec())
}

/// The warning that says why the kernel has no names, and what the user can do.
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

/// Whether `module` is loaded at its recorded address, and has the recorded build ID if there is
/// one.
fn is_still_loaded(module: &Object) -> bool {
    let name = module.file.path.to_str_lossy();
    let name = name.trim_matches(['[', ']']);
    oxprof_host::machine::module_address(name) == Some(module.identity.start)
        && (module.file.build_id.is_empty()
            || loaded_build_id(Some(name)).as_ref() == Some(&module.file.build_id))
}

/// A line of kallsyms.
pub struct KernelSymbol<'a> {
    /// The symbol's address, or 0 if that is hidden from the reader.
    pub address: u64,
    /// Whether the symbol names a function.
    pub is_code: bool,
    /// The symbol's name.
    pub name: &'a [u8],
    /// The module's name in brackets, or nothing for a symbol of the kernel itself.
    pub module: &'a [u8],
}

/// Calls `visit` with each symbol in the file `list`, until `visit` returns false. Returns `None`
/// if the file cannot be read or parsed.
pub fn each_kernel_symbol(
    list: &Path,
    mut visit: impl FnMut(KernelSymbol<'_>) -> bool,
) -> Option<()> {
    let mut list = BufReader::with_capacity(64 << 10, open_regular(list).ok()?);
    let mut line = Vec::new();
    while list.read_until(b'\n', &mut line).ok()? > 0 {
        let (digits, rest) = line.trim_ascii_end().split_once_str(" ")?;
        let digit = |sum: u64, &digit| Some(sum << 4 | u64::from(char::from(digit).to_digit(16)?));
        let (kind, rest) = rest.split_at_checked(2)?;
        let (name, module) = rest.split_once_str("\t").unwrap_or((rest, b""));
        let symbol = KernelSymbol {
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

/// A summary of the symbols that lie after one sampled address, up to and including the next.
///
/// The last symbol of a gap holds the sampled address that ends the gap, and the first symbol of a
/// later gap ends that function. Keeping only these spares storing and sorting the whole list.
#[derive(Clone, Default)]
struct Gap {
    first: Option<u64>,
    last: Option<u64>,
    /// The name of the last symbol, or nothing if that symbol is not code.
    name: Vec<u8>,
    module: Vec<u8>,
}

/// Names the addresses in `wanted` from the file `list`. They are in the kernel itself if `core` is
/// set, and in modules otherwise. Returns false if the list cannot be read, hides its addresses, or
/// is asked for the modules of another boot.
fn name_from(
    list: &Path,
    anchor: &(BString, u64),
    core: bool,
    wanted: &mut [(u64, LocationId)],
    profile: &mut Profile,
) -> bool {
    let mut listed = 0;
    each_kernel_symbol(list, |symbol| {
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
    let read = each_kernel_symbol(list, |symbol| {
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
        // The kernel's own symbols are sorted, so reading can stop after the last sampled address.
        // That saves time, as the kernel is slow to produce the list.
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
