// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gathers a profile's binaries and debug files in a directory for `--symbol-dir`.

use crate::search::path;
use crate::{Elf, FileOffset, Search, Sources, beneath, by_build_id, dwz, open_regular, store};
use anyhow::{Context, Result};
use oxprof_profile::{File, FileKind, Profile};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

/// The directory within a bundle that holds source files, each under its whole path.
pub const BUNDLED_SOURCES: &str = "source";

/// A directory that is being filled with what another machine needs in order to annotate a profile.
///
/// `oxprof bundle` calls [`Bundle::add_binary`] for each of the profile's files. The directory has
/// the layout that a [`Search`] expects of `--symbol-dir`.
#[derive(Debug)]
pub struct Bundle<'a> {
    root: &'a Path,
    search: &'a Search,
    /// How many files have been added.
    pub files: usize,
    /// Their size in bytes.
    pub size: u64,
    /// What could not be added, and why.
    pub warnings: Vec<String>,
}

impl<'a> Bundle<'a> {
    /// Fills `root` with what `search` finds.
    pub fn new(root: &'a Path, search: &'a Search) -> Self {
        Self {
            root,
            search,
            files: 0,
            size: 0,
            warnings: Vec::new(),
        }
    }

    /// Adds the recording at `from` as `name`. One of perf's can be a directory.
    pub fn add_input(&mut self, from: &Path, name: &Path) -> Result<()> {
        if !from.is_dir() {
            return self.add_file(from, name);
        }
        for entry in walkdir::WalkDir::new(from) {
            let entry = entry?;
            if entry.file_type().is_file() {
                self.add_file(entry.path(), &name.join(entry.path().strip_prefix(from)?))?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, from: &Path, name: &Path) -> Result<()> {
        let file = open_regular(from).with_context(|| from.display().to_string())?;
        self.copy(&file, beneath(self.root, name))
    }

    /// Adds the binary of `file` and its debug files. For the kernel, whose files are too large,
    /// this adds only the list of symbols that perf has saved.
    pub fn add_binary(&mut self, file: &File, release: &str) -> Result<()> {
        let by_id = |root: &Path, id: &[u8], suffix| by_build_id(root, id, &[suffix]).pop();
        if file.kind == FileKind::Kernel {
            let list = |root: &Path| by_id(root, &file.build_id, "/kallsyms");
            let saved = (self.search.stores()).find_map(|root| open_regular(&list(&root)?).ok());
            if let Some((saved, place)) = saved.zip(list(self.root)) {
                self.copy(&saved, place)?;
            }
        }
        if file.kind == FileKind::Module && !file.build_id.is_empty() {
            let found = self.search.find_module(file, release);
            // The files are stored as they are, because their contents in memory have been linked.
            for (path, _) in found.binary.iter().chain(&found.debug) {
                let folder =
                    self.root
                        .join(if found.debug.as_ref().is_some_and(|it| it.0 == *path) {
                            "debug"
                        } else {
                            "modules"
                        });
                let (name, packing) = (
                    file.path.to_string(),
                    path.extension()
                        .filter(|it| ["xz", "zst", "gz"].iter().any(|known| it == known)),
                );
                let mut place = beneath(
                    &folder,
                    format!("{}.ko", name.trim_matches(['[', ']'])).as_ref(),
                );
                packing.inspect(|it| {
                    place = oxprof_host::path::with_suffix(
                        &place,
                        &format!(".{}", it.to_string_lossy()),
                    )
                });
                self.copy(&open_regular(path)?, place)?;
            }
        }
        if !matches!(file.kind, FileKind::Elf | FileKind::Vdso) {
            return Ok(());
        }
        let mut found = self.search.find(file);
        self.warnings.append(&mut found.warnings);
        let binary = found.binary.as_ref().map(|(_, elf)| elf);
        if let Some(binary) = binary {
            // Of several files with one build ID, the later ones are stored by their stamps.
            let by_stamp = |stamp| store::by_stamp(self.root, &file.path, &file.build_id, stamp);
            let place = match (by_id(self.root, &file.build_id, ""), file.stamp) {
                (Some(place), stamp) if stamp.is_none() || !place.exists() => Some(place),
                (_, stamp) => stamp.map(by_stamp),
            };
            let by_path = || beneath(self.root, path(&file.path));
            self.add_elf(binary, Some(place.unwrap_or_else(by_path)))?;
        } else if file.kind == FileKind::Elf {
            self.warnings.push(found.missing(file));
        }
        if let Some((_, debug)) = &found.debug {
            let linked = || Some(beneath(self.root, path(&binary?.debug_link()?.0)));
            let build_id = binary.map_or(&file.build_id[..], Elf::build_id);
            self.add_elf(debug, by_id(self.root, build_id, ".debug").or_else(linked))?;
        }
        let shared = found
            .dwarf()
            .map(|it| dwz::shared_file(&it.0, &it.1, self.search));
        match shared.transpose().map(Option::flatten) {
            Ok(Some((shared, id))) => self.add_elf(&shared, by_id(self.root, &id, ".debug"))?,
            Ok(None) => {}
            Err(error) => self.warnings.push(format!("{}: {error}", file.path)),
        }
        Ok(())
    }

    /// Adds each source file that has a sampled line, unless it is newer than its binary.
    pub fn add_sources(&mut self, profile: &Profile) -> Result<()> {
        let mut sources = Sources::new(self.search);
        let mut paths = BTreeMap::<_, BTreeSet<_>>::new();
        for (id, location) in profile.locations.iter() {
            let used = sources.frames(profile, id).into_iter().map(|it| it.path);
            paths.entry(location.file).or_default().extend(used);
        }
        for (file, paths) in paths.iter().filter(|(_, paths)| !paths.is_empty()) {
            let found = self.search.find_in(profile, *file).unwrap_or_default();
            for source in paths.iter().map(|source| path(source)) {
                let Ok(text) = open_regular(source) else {
                    continue;
                };
                if found.is_older_than(&profile.files[*file], &text) {
                    let source = source.display();
                    let warning = format!("{source} is newer than its binary, and was left out");
                    self.warnings.push(warning);
                } else {
                    self.copy(&text, beneath(&self.root.join(BUNDLED_SOURCES), source))?;
                }
            }
        }
        Ok(())
    }

    fn add_elf(&mut self, elf: &Elf, place: Option<PathBuf>) -> Result<()> {
        let Some(place) = place else {
            return Ok(());
        };
        if let Some(file) = elf.file() {
            return self.copy(file, place);
        }
        let mut file = tempfile::tempfile_in(self.root)?;
        file.write_all(&elf.read(FileOffset(0), elf.size())?)?;
        self.copy(&file, place)
    }

    fn copy(&mut self, file: &std::fs::File, place: PathBuf) -> Result<()> {
        if !place.exists() {
            self.size += store::copy(file, &place)?;
            self.files += 1;
        }
        Ok(())
    }
}
