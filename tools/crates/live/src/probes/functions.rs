// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the function that a kprobe or a uprobe names. A name that could mean two is refused, because the
//! hits of one would pass for those of both.

use super::Place;
use anyhow::{Context, Result, bail, ensure};
use oxprof_perfdata::each_kernel_symbol;
use oxprof_profile::{ByteSlice, File};
use oxprof_symbols::{EntryPoint, Search, demangle, open_regular};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The kernel's functions whose names are `wanted`, each with its module, which is empty for the kernel's own.
pub fn kernel_functions(wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let mut found = Vec::new();
    each_kernel_symbol("/proc/kallsyms".as_ref(), |symbol| {
        let name = symbol.name.to_str_lossy();
        // The padding in front of each function has a symbol too.
        if symbol.is_code && !name.starts_with("__pfx_") && wanted(&name) {
            let module = symbol.module.trim_with(|c| c == '[' || c == ']');
            found.push((name.into(), module.to_str_lossy().into()));
        }
        true
    });
    found
}

/// The place of `NAME` or `MODULE:NAME`.
pub(super) fn in_kernel(text: &str) -> Result<Place> {
    let (module, name) = text
        .split_once(':')
        .map_or((None, text), |it| (Some(it.0), it.1));
    // A compiler's special copy of a function has a suffix, as in `f.isra.0`.
    let is_alike = |other: &str| {
        other
            .strip_prefix(name)
            .is_some_and(|it| it.is_empty() || it.starts_with('.'))
    };
    let mut alike = kernel_functions(is_alike);
    alike.retain(|it| module.is_none_or(|module| it.1 == module));
    let same = Vec::from_iter(alike.iter().filter(|it| it.0 == name));
    match (&same[..], alike.first()) {
        ([_], _) => Ok(Place::Kernel(text.into())),
        ([], Some((copy, _))) => bail!("the compiler has renamed {name}; use kprobe:{copy}"),
        ([], None) => bail!(
            "the kernel has no function {text}: it may be inlined, or in a module that is not \
             loaded; `oxprof list kprobe:WORD` searches"
        ),
        _ => bail!(
            "the kernel has {} functions called {name}; use kprobe:MODULE:{name} for one in a \
             module, or probe a caller",
            same.len()
        ),
    }
}

/// The path of a program or library. A bare name is also looked for in `PATH` and among our own libraries,
/// where the C library is.
fn locate(file: &Path) -> PathBuf {
    let programs = std::env::var_os("PATH").unwrap_or_default();
    let maps = oxprof_host::maps::own();
    let mapped =
        oxprof_host::maps::parse(&maps).map(|it| Path::new(std::ffi::OsStr::from_bytes(it.path)));
    let libraries = mapped.filter_map(Path::parent).map(Path::to_owned);
    let folders = std::env::split_paths(&programs).chain(libraries);
    let mut places = folders.map(|folder| folder.join(file));
    let is_bare = file.components().count() == 1 && !file.exists();
    (places.find(|it| is_bare && it.is_file())).unwrap_or_else(|| file.to_owned())
}

fn entry_points(file: &Path) -> Result<(std::fs::File, Vec<EntryPoint>)> {
    let path = locate(file);
    let cannot = || {
        format!(
            "cannot read {}; give the path of a program or a library",
            path.display()
        )
    };
    let opened = open_regular(&path).with_context(cannot)?;
    // The symbols must be those of the very file that is probed.
    let mut identity = File::new(Default::default(), path.as_os_str().as_bytes());
    let own = oxprof_symbols::Image::read(&opened).with_context(cannot)?;
    own.identify(&mut identity);
    let image = Search::default()
        .find_symbols(&identity)
        .image()
        .and_then(Result::ok);
    Ok((opened, image.unwrap_or(own).entry_points()))
}

/// The demangled names of the functions in `file`.
pub fn user_functions(file: &Path) -> Result<Vec<String>> {
    let names = entry_points(file)?.1.into_iter();
    Ok(names
        .map(|it| demangle(&it.name).to_str_lossy().into())
        .collect())
}

/// The place of `NAME` or `NAME@0xOFFSET`. The name may be demangled, with or without its parameters.
pub(super) fn in_file(file: &Path, text: &str) -> Result<Place> {
    let (opened, mut found) = entry_points(file)?;
    let spelling = |it: &EntryPoint, name: &[u8]| format!("{}@{:#x}", name.as_bstr(), it.offset.0);
    found.retain(|it| {
        let shown = demangle(&it.name);
        let bare = shown.split_str("(").next().unwrap_or_default();
        let names = [&it.name[..], &shown, bare];
        names.iter().any(|&name| {
            name == text.as_bytes() || (text.contains('@') && spelling(it, name) == text)
        })
    });
    // Programs are linked against the default version of a name.
    if found.iter().any(|it| !it.is_obsolete) {
        found.retain(|it| !it.is_obsolete);
    }
    found.sort_by_key(|it| it.offset.0);
    found.dedup_by_key(|it| it.offset);
    let file = file.display();
    match &found[..] {
        [] => bail!(
            "{file} has no function {text}: it may be inlined or stripped; `oxprof list \
             uprobe:{file}:` names them"
        ),
        [one] => {
            ensure!(
                !one.is_resolver,
                "{text} only chooses among versions for each processor, and runs once; probe the \
                 version that `oxprof report` shows"
            );
            Ok(Place::User(opened, one.offset))
        }
        several => {
            let names = several.iter().take(8).map(|it| spelling(it, &it.name));
            bail!(
                "{file} has several functions {text}; name one of {}",
                Vec::from_iter(names).join(", ")
            )
        }
    }
}
