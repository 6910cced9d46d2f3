// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the binary that was profiled and its debug file, and refuses those of another build.

use crate::debuginfod::{self, Item};
use crate::identity::{Check, check_binary, check_code, check_debug, has_stamp};
use crate::{
    Elf, ElfAddress, Image, Segments, by_build_id, cache, hex, members, own_vdso, stamp, store,
    vdso_32,
};
use anyhow::Result;
use oxprof_profile::{BString, File, FileId, FileKind, FileStamp, Profile};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Where distributions install debug files.
pub(crate) const SYSTEM_DEBUG: &str = "/usr/lib/debug";

/// Says where binaries and debug files are looked for, and does the looking.
///
/// A binary is looked for at its recorded path and among the copies of that very file, then by
/// build ID in the [stores](Self::stores), then by name in `symbol_dirs`, and last on debuginfod
/// servers. Every candidate is checked against all that was recorded of the file. The default
/// search never uses the network.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// More directories to look in: by build ID, by path and by name. One may also be a vmlinux.
    pub symbol_dirs: Vec<PathBuf>,
    /// Whether to ask the servers in `DEBUGINFOD_URLS` for missing files.
    pub debuginfod: bool,
}

/// The result of a [`Search`] for one of a profile's files.
#[derive(Debug, Default)]
pub struct Found {
    /// The path and contents of the file that ran, or of a stripped or unstripped copy of the same
    /// build.
    pub binary: Option<(PathBuf, Elf)>,
    /// The separate debug file, if the binary is missing or lacks what was asked for.
    pub debug: Option<(PathBuf, Elf)>,
    /// Debug files that were refused, and servers that failed.
    pub warnings: Vec<String>,
    /// For a module, each place in its code that the loader fills in, with the name of the symbol, sorted.
    pub references: Vec<(ElfAddress, BString)>,
    /// Why the first candidate for the binary was refused.
    refusal: Option<String>,
}

impl Found {
    /// The binary's image, with the debug file's symbols. `None` without the binary.
    pub fn image(&self) -> Option<Result<Image>> {
        let (_, binary) = self.binary.as_ref()?;
        Some(Image::of(binary).and_then(|mut image| {
            if let Some((_, debug)) = &self.debug {
                image.add_debug_file(debug)?;
            }
            image.add_embedded(binary);
            Ok(image)
        }))
    }

    /// Like [`Self::image`], but with all that unwinding needs.
    pub fn image_with_rules(&self) -> Option<Result<Image>> {
        let (_, binary) = self.binary.as_ref()?;
        Some(Image::with_extras(binary).and_then(|mut image| {
            if let Some((_, debug)) = &self.debug {
                image.add_debug_file(debug)?;
            }
            Ok(image)
        }))
    }

    /// The segments that convert the offsets of `file` to addresses. `file` is the file that was
    /// searched for.
    pub fn segments(&self, profile: &Profile, file: FileId) -> Option<Segments> {
        match &self.binary {
            Some((_, elf)) if !profile.files[file].kind.is_kernel() => Some(elf.segments().clone()),
            binary => {
                let (_, elf) = self.debug.as_ref().or(binary.as_ref())?;
                match profile.files[file].kind {
                    FileKind::Module => crate::modules::place_functions(profile, file, elf),
                    _ => crate::placement::infer(profile, file, elf),
                }
            }
        }
    }

    /// The debug file or the binary, whichever has DWARF.
    pub fn dwarf(&self) -> Option<&(PathBuf, Elf)> {
        let mut files = self.debug.iter().chain(&self.binary);
        files.find(|(_, elf)| elf.has_dwarf())
    }

    /// Whether `file`, which was searched for, was built before `source` was last written.
    pub fn is_older_than(&self, file: &File, source: &std::fs::File) -> bool {
        let of = |file: &std::fs::File| file.metadata().ok().as_ref().map(stamp);
        let built = file.stamp.or_else(|| of(self.binary.as_ref()?.1.file()?));
        let time = |stamp: FileStamp| (stamp.seconds, stamp.nanoseconds);
        built.is_some() && of(source).map(time) > built.map(time)
    }

    /// Says why there is no binary for `file`, and what to do.
    pub fn missing(&self, file: &File) -> String {
        let name = match file.kind {
            FileKind::Kernel => "the kernel's vmlinux".into(),
            _ => file.path.to_string(),
        };
        let cause = self.refusal.clone();
        let cause = cause.unwrap_or_else(|| format!("{name} was not found"));
        if is_lost(file) {
            return format!("{cause}; record again, and leave it in place meanwhile");
        }
        let build = match &file.build_id[..] {
            [] => "the file that was profiled".into(),
            id => format!("the file with build ID {}", hex(id)),
        };
        format!("{cause}; give --symbol-dir a directory that holds {build}")
    }

    /// Takes the file at `place` as the binary if it passes `check` and holds code. Returns whether
    /// it was taken.
    pub(crate) fn try_binary(&mut self, place: &Path, check: impl Fn(&Elf) -> Check) -> bool {
        let opened = match place.metadata() {
            Ok(metadata) if !metadata.is_dir() => Some(Elf::open(place)),
            _ => members::open(place).map(Ok),
        };
        let Some(opened) = opened else {
            return false;
        };
        let refusal = match opened {
            Ok(elf) => match check(&elf) {
                Ok(()) if elf.has_code() => {
                    self.binary = Some((place.to_owned(), elf));
                    return true;
                }
                Ok(()) => return false,
                Err(why) => format!("{} {why}", place.display()),
            },
            Err(error) => format!("{} cannot be read: {error}", place.display()),
        };
        self.refuse(refusal);
        false
    }

    /// Notes why a candidate for the binary was not taken.
    pub(crate) fn refuse(&mut self, why: String) {
        self.refusal.get_or_insert(why);
    }
}

impl Search {
    /// Finds `file`, and a debug file if it has no DWARF of its own.
    pub fn find(&self, file: &File) -> Found {
        self.find_with(file, Elf::has_dwarf)
    }

    /// Finds `file`, and a debug file if it is stripped of its symbols.
    pub fn find_symbols(&self, file: &File) -> Found {
        self.find_with(file, Elf::has_symbols)
    }

    /// Like [`Self::find`], but also finds the kernel and its modules. `None` for code that no ELF file holds.
    pub fn find_in(&self, profile: &Profile, file: FileId) -> Option<Found> {
        let file = &profile.files[file];
        match file.kind {
            FileKind::Elf | FileKind::Vdso => Some(self.find(file)),
            FileKind::Kernel if !file.build_id.is_empty() => {
                Some(self.find_kernel(file, &profile.about.kernel.to_string()))
            }
            FileKind::Module if !file.build_id.is_empty() => {
                Some(self.find_module(file, &profile.about.kernel.to_string()))
            }
            _ => None,
        }
    }

    /// Fetches a source file of the binary with `build_id`, if debuginfod is in use and has it.
    pub fn fetch_source(
        &self,
        build_id: &[u8],
        path: &[u8],
        warnings: &mut Vec<String>,
    ) -> Option<PathBuf> {
        let absolute = [b"/", path.strip_prefix(b"/").unwrap_or(path)].concat();
        self.fetch(build_id, Item::Source(&absolute), warnings)
    }

    /// Fetches `item` from the debuginfod servers, unless the user has forbidden that.
    pub(crate) fn fetch(
        &self,
        build_id: &[u8],
        item: Item<'_>,
        warnings: &mut Vec<String>,
    ) -> Option<PathBuf> {
        self.debuginfod
            .then(|| debuginfod::fetch(build_id, item, warnings))?
    }

    /// The directories that may hold files by build ID: `symbol_dirs` and perf's cache.
    ///
    /// oxprof's cache is not among them. It holds whatever any user ran, so a build ID there proves
    /// nothing.
    pub fn stores(&self) -> impl Iterator<Item = PathBuf> {
        let perf = cache::variable("HOME").map(|home| home.join(".debug"));
        let given = self.symbol_dirs.iter().cloned();
        given.chain(perf)
    }

    /// Where `symbol_dirs` and oxprof's cache would have a copy that was made from `file` itself.
    fn copies(&self, file: &File) -> Vec<PathBuf> {
        let roots = self.symbol_dirs.iter().cloned().chain(cache::directory());
        let place = |root: PathBuf| {
            Some(store::by_stamp(
                &root,
                &file.path,
                &file.build_id,
                file.stamp?,
            ))
        };
        roots
            .filter_map(place)
            .chain(cache::old_copy(file))
            .collect()
    }

    /// Finds the binary of `file`, and also a debug file unless the binary `suffices`.
    fn find_with(&self, file: &File, suffices: fn(&Elf) -> bool) -> Found {
        let mut found = Found::default();
        self.find_binary(file, &mut found);
        if !found.binary.as_ref().is_some_and(|(_, elf)| suffices(elf)) {
            self.find_debug(file, &mut found, suffices);
        }
        found
    }

    fn find_binary(&self, file: &File, found: &mut Found) {
        let recorded = path(&file.path);
        if is_lost(file) {
            let path = &file.path;
            found.refusal = Some(format!("{path} has been replaced since it was profiled"));
            return;
        }
        if file.kind == FileKind::Elf && found.try_binary(recorded, |elf| check_binary(file, elf)) {
            // Another file at the path may be the same build and still have other symbols, so a copy
            // of the very file is better.
            let is_original = |(_, elf): &(_, Elf)| file.stamp.is_none() || has_stamp(file, elf);
            if found.binary.as_ref().is_some_and(is_original) {
                return;
            }
        }
        let by_id = |root: PathBuf| by_build_id(&root, &file.build_id, &["/elf", "/vdso", ""]);
        // The modification time is part of a copy's name, where copying cannot lose it. So only the
        // size is left to check.
        let check = |elf: &Elf| match file.stamp {
            Some(stamp) if file.build_id.is_empty() && stamp.size == elf.size() => {
                check_code(file, elf)
            }
            _ => check_binary(file, elf),
        };
        let copies = self.copies(file);
        if copies.iter().any(|it| found.try_binary(it, check)) || found.binary.is_some() {
            return;
        }
        let mut filed = self.stores().flat_map(by_id);
        if filed.any(|place| found.try_binary(&place, check)) {
            return;
        }
        let mut named = self.symbol_dirs.iter().flat_map(|it| by_name(it, recorded));
        if named.any(|place| found.try_binary(&place, |elf| check_binary(file, elf))) {
            return;
        }
        if file.kind == FileKind::Vdso {
            let own = [own_vdso, vdso_32].into_iter();
            let mut own = own.filter_map(|read| read().and_then(Elf::from_bytes).ok());
            let own = own.find(|elf| elf.is_build(&file.build_id));
            found.binary = own.map(|elf| (recorded.to_owned(), elf));
        } else if let Some(place) =
            self.fetch(&file.build_id, Item::Executable, &mut found.warnings)
        {
            found.try_binary(&place, |elf| check_binary(file, elf));
        }
    }

    /// The directories under which debug files are installed.
    pub(crate) fn debug_roots(&self) -> impl Iterator<Item = &Path> {
        let given = self.symbol_dirs.iter().map(PathBuf::as_path);
        given.chain([Path::new(SYSTEM_DEBUG)])
    }

    /// Finds a debug file for `file` that is of the same build and `suffices`.
    fn find_debug(&self, file: &File, found: &mut Found, suffices: fn(&Elf) -> bool) {
        let binary = found.binary.as_ref();
        let build_id = binary.map_or(&file.build_id[..], |(_, elf)| elf.build_id());
        let link = binary.and_then(|(_, elf)| elf.debug_link());
        let recorded = path(&file.path);

        // Each candidate comes with whether its name says that it is the debug file. If such a file
        // is of another build, that is worth a warning.
        let mut places = Vec::new();
        for root in self.stores().chain([SYSTEM_DEBUG.into()]) {
            let by_id = by_build_id(&root, build_id, &[".debug", "/debug", "", "/elf"]);
            places.extend(by_id.into_iter().map(|place| (place, true)));
        }
        let filed = places.len();
        if let Some((name, _)) = &link {
            let homes = binary.iter().map(|(place, _)| place.as_path());
            let mut directories: Vec<_> = self.debug_roots().map(Path::to_owned).collect();
            for home in homes.chain([recorded]).filter_map(Path::parent) {
                directories.extend([home.to_owned(), home.join(".debug")]);
                directories.extend(self.debug_roots().map(|root| beneath(root, home)));
            }
            places.extend(directories.iter().map(|it| (it.join(path(name)), true)));
        }
        if !build_id.is_empty() {
            let unlinked = [&file.path[..], b".debug"].concat();
            places.push((path(&unlinked).to_owned(), true));
            for root in &self.symbol_dirs {
                places.extend(by_name(root, path(&unlinked)).map(|place| (place, true)));
                places.extend(by_name(root, recorded).map(|twin| (twin, false)));
            }
        }

        let mut refusal = None;
        let check =
            |debug: &Elf, is_filed| check_debug(file, binary.map(|it| &it.1), debug, is_filed);
        for (index, (place, claims)) in places.into_iter().enumerate() {
            if binary.is_some_and(|(own, _)| *own == place) || !place.is_file() {
                continue;
            }
            let opened = Elf::open(&place).map_err(|error| error.to_string());
            let checked = opened.and_then(|elf| {
                if index >= filed && !self.debug_roots().any(|root| place.starts_with(root)) {
                    check_owner(binary.map(|it| &it.1), &elf)?;
                }
                check(&elf, index < filed)?;
                Ok(elf)
            });
            match checked {
                Ok(elf) if suffices(&elf) => {
                    found.debug = Some((place, elf));
                    return;
                }
                Err(why) if claims && refusal.is_none() => {
                    refusal = Some(format!(
                        "refused {} as the debug file of {}: {why}; \
                         give --symbol-dir a directory that holds the right one",
                        place.display(),
                        file.path
                    ));
                }
                _ => {}
            }
        }
        let fetched = self.fetch(build_id, Item::DebugInfo, &mut found.warnings);
        let fetched = fetched.and_then(|place| Some((Elf::open(&place).ok()?, place)));
        match fetched.filter(|(elf, _)| suffices(elf) && check(elf, true).is_ok()) {
            Some((elf, place)) => found.debug = Some((place, elf)),
            None => found.warnings.extend(refusal),
        }
    }
}

/// Whether `file` was deleted and has neither a build ID nor a stamp, so that no candidate can be
/// checked.
pub(crate) fn is_lost(file: &File) -> bool {
    file.deleted && file.build_id.is_empty() && file.stamp.is_none()
}

/// Checks the owner of a debug file that was found beside the binary. Anyone may be able to put a
/// file there, as in `/tmp`, and can give it any build ID and checksum.
fn check_owner(binary: Option<&Elf>, debug: &Elf) -> Check {
    let owner = |elf: &Elf| Some(elf.file()?.metadata().ok()?.uid());
    let trusted = [
        Some(0),
        Some(rustix::process::geteuid().as_raw()),
        oxprof_host::sudo::caller().map(|(user, _)| user.as_raw()),
        binary.and_then(owner),
    ];
    let is_trusted = owner(debug).is_some_and(|owner| trusted.contains(&Some(owner)));
    is_trusted.then_some(()).ok_or("it belongs to another user")
}

pub(crate) fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// `path` as it would be if `root` were the root directory. No `..` in `path` leads out of `root`.
pub fn beneath(root: &Path, path: &Path) -> PathBuf {
    let mut inner = PathBuf::new();
    for component in path.components() {
        match component {
            std::path::Component::Normal(name) => inner.push(name),
            std::path::Component::ParentDir => drop(inner.pop()),
            _ => {}
        }
    }
    root.join(inner)
}

/// Where `root` would have the file at `path`: as a copy of its whole tree, or by its name alone.
pub(crate) fn by_name(root: &Path, path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let name = path.file_name().map(|name| root.join(name));
    [beneath(root, path)].into_iter().chain(name)
}
