// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the vmlinux and the modules that were profiled. Only a file with the recorded build ID is taken.

use crate::debuginfod::Item;
use crate::identity::check_binary;
use crate::modules::{Module, files_named};
use crate::{Found, Search, by_build_id};
use oxprof_profile::File;
use std::path::{Path, PathBuf};

impl Search {
    /// Finds the vmlinux of the kernel `release`. No server is asked, because the file is too large
    /// to fetch without the user's wish.
    pub(crate) fn find_kernel(&self, file: &File, release: &str) -> Found {
        let mut places = Vec::new();
        for root in self.debug_roots() {
            places.extend(by_build_id(root, &file.build_id, &["", ".debug"]));
            places.extend([root.to_owned(), root.join("vmlinux")]);
            for folder in ["", "boot"] {
                places.push(root.join(folder).join(format!("vmlinux-{release}")));
            }
            places.push(root.join(format!("lib/modules/{release}/vmlinux")));
            places.push(root.join(format!("usr/lib/debug/boot/vmlinux-{release}")));
        }
        places.push(format!("/lib/modules/{release}/build/vmlinux").into());
        places.push("vmlinux".into());
        let mut found = Found::default();
        let mut places = places.iter();
        places.any(|place| found.try_binary(place, |elf| check_binary(file, elf)));
        found
    }

    /// Finds a module of the kernel `release`. The search ends at the first copy with debug information.
    pub(crate) fn find_module(&self, file: &File, release: &str) -> Found {
        let name = file.path.to_string();
        let name = name.trim_matches(['[', ']']);
        let installed = format!("lib/modules/{release}");
        // Each folder comes with how deep it is searched.
        let mut folders = Vec::<(PathBuf, usize)>::new();
        for given in &self.symbol_dirs {
            let folder = given.parent().filter(|_| given.is_file()).unwrap_or(given);
            // Debian keeps `boot/vmlinux-RELEASE` beside `lib/modules/RELEASE`.
            let folder = Path::new(".").join(folder);
            folders.extend([folder.join("..").join(&installed), folder].map(|it| (it, usize::MAX)));
        }
        for root in [crate::search::SYSTEM_DEBUG, "/"] {
            folders.push((Path::new(root).join(&installed), usize::MAX));
        }
        folders.push((format!("/{installed}/build/").into(), usize::MAX));
        // The current folder may be a kernel's build tree, or that of one module.
        let is_tree = Path::new("vmlinux").exists();
        folders.push((".".into(), if is_tree { usize::MAX } else { 1 }));

        let by_id = self
            .debug_roots()
            .flat_map(|it| by_build_id(it, &file.build_id, &[".debug", ""]));
        let by_name = folders
            .iter()
            .flat_map(|(it, depth)| files_named(it, *depth, name));
        let mut found = Found::default();
        if !by_id
            .filter(|it| it.is_file())
            .chain(by_name)
            .any(|it| found.try_module(it, file))
        {
            let fetched = self.fetch(&file.build_id, Item::DebugInfo, &mut found.warnings);
            fetched.map(|place| found.try_module(place, file));
        }
        found
    }
}

impl Found {
    /// Takes the module at `place` for what it has that is still missing. Returns whether both the code and the
    /// debug information have been found.
    fn try_module(&mut self, place: PathBuf, file: &File) -> bool {
        match Module::open(&place) {
            Ok(module) if !module.elf.is_build(&file.build_id) => {
                self.refuse(format!("{} is of another build", place.display()));
            }
            Ok(Module { elf, references }) if elf.has_code() && self.binary.is_none() => {
                (self.binary, self.references) = (Some((place, elf)), references);
            }
            Ok(Module { elf, .. }) if elf.has_dwarf() => self.debug = Some((place, elf)),
            Ok(_) => {}
            Err(error) => self.refuse(format!("{} cannot be read: {error}", place.display())),
        }
        self.binary.is_some() && self.dwarf().is_some()
    }
}
