// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the binary that was profiled and its debug file, and refuses those of another build.

use crate::{Elf, FileOffset, Image, own_vdso, stamp};
use anyhow::Result;
use oxprof_profile::{File, FileKind};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where distributions install debug files.
const SYSTEM_DEBUG: &str = "/usr/lib/debug";

/// Where binaries and debug files are looked for. The default never uses the network.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Search {
    /// Also look here for binaries and debug files: by build ID, by path and by name
    #[arg(long = "symbol-dir", value_name = "DIR", value_parser = directory)]
    pub symbol_dirs: Vec<PathBuf>,
    /// Do not ask the servers in DEBUGINFOD_URLS for missing files
    #[arg(long = "no-debuginfod", action = clap::ArgAction::SetFalse)]
    pub debuginfod: bool,
}

fn directory(text: &str) -> Result<PathBuf, String> {
    match std::fs::metadata(text) {
        Ok(metadata) if metadata.is_dir() => Ok(text.into()),
        Ok(_) => Err("not a directory; name the one that holds the file, or unpack it".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// What was found of one build of one file.
#[derive(Debug, Default)]
pub struct Found {
    /// The file that ran, or a stripped or unstripped twin of it, and where it is.
    pub binary: Option<(PathBuf, Elf)>,
    /// Its separate debug file, if the binary lacks what was asked for.
    pub debug: Option<(PathBuf, Elf)>,
    /// Debug files that were refused, and servers that failed.
    pub warnings: Vec<String>,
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
            Ok(image)
        }))
    }

    /// The file that has the DWARF.
    pub fn dwarf(&self) -> Option<&(PathBuf, Elf)> {
        let mut files = self.debug.iter().chain(&self.binary);
        files.find(|(_, elf)| elf.has_dwarf())
    }

    /// Says why there is no binary for `file`, and what to do.
    pub fn missing(&self, file: &File) -> String {
        let cause = match &self.refusal {
            Some(refusal) => refusal.clone(),
            None => format!("{} was not found", file.path),
        };
        let build = match file.build_id.is_empty() {
            true => "the file that was profiled".into(),
            false => format!("the file with build ID {}", hex(&file.build_id)),
        };
        format!("{cause}; give --symbol-dir a directory that holds {build}")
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
        let mut candidates = Vec::new();
        if file.kind == FileKind::Elf {
            candidates.push(recorded.to_owned());
        }
        for directory in &self.symbol_dirs {
            candidates.extend(by_build_id(
                directory,
                &file.build_id,
                &["", "/elf", "/vdso"],
            ));
            candidates.push(beneath(directory, recorded));
            candidates.extend(recorded.file_name().map(|name| directory.join(name)));
        }
        if let Some(home) = std::env::var_os("HOME").map(PathBuf::from) {
            let perf = home.join(".debug");
            candidates.extend(by_build_id(&perf, &file.build_id, &["/elf", "/vdso"]));
        }
        for candidate in candidates.into_iter().filter(|path| path.exists()) {
            let checked = Elf::open(&candidate).map_err(|error| format!("cannot be read: {error}"));
            match checked.and_then(|elf| check_binary(file, elf)) {
                Ok(elf) => return found.binary = Some((candidate, elf)),
                Err(why) => {
                    let refusal = format!("{} {why}", candidate.display());
                    found.refusal.get_or_insert(refusal);
                }
            }
        }
        if file.kind == FileKind::Vdso {
            let own = own_vdso().and_then(Elf::from_bytes).ok();
            let own = own.filter(|elf| same_build(&file.build_id, elf.build_id()));
            found.binary = own.map(|elf| (recorded.to_owned(), elf));
        }
    }

    fn find_debug(&self, file: &File, found: &mut Found, suffices: fn(&Elf) -> bool) {
        let binary = found.binary.as_ref();
        let build_id = binary.map_or(&file.build_id[..], |(_, elf)| elf.build_id());
        let link = binary.and_then(|(_, elf)| elf.debug_link());
        let recorded = path(&file.path);

        let roots = self.symbol_dirs.iter().map(PathBuf::as_path);
        let roots: Vec<_> = roots.chain([Path::new(SYSTEM_DEBUG)]).collect();
        let mut candidates = Vec::new();
        for root in &roots {
            candidates.extend(by_build_id(root, build_id, &[".debug", "/debug", ""]));
        }
        if let Some((name, _)) = &link {
            let places = binary.iter().map(|(path, _)| path.as_path());
            for directory in places.chain([recorded]).filter_map(Path::parent) {
                candidates.push(directory.join(path(name)));
                candidates.push(directory.join(".debug").join(path(name)));
                let mirrors = roots.iter().map(|root| beneath(root, directory));
                candidates.extend(mirrors.map(|mirror| mirror.join(path(name))));
            }
            candidates.extend(roots.iter().map(|root| root.join(path(name))));
        }
        // An unstripped twin, or a debug file that no link names.
        if let Some(name) = recorded.file_name().filter(|_| !build_id.is_empty()) {
            for directory in &self.symbol_dirs {
                candidates.push(beneath(directory, recorded));
                candidates.push(directory.join(name));
                candidates.push(directory.join(path(&[name.as_bytes(), b".debug"].concat())));
            }
        }

        let mut refusal = None;
        for candidate in candidates {
            if binary.is_some_and(|(path, _)| *path == candidate) || !candidate.exists() {
                continue;
            }
            let checked = Elf::open(&candidate).map_err(|error| error.to_string());
            match checked.and_then(|elf| check_debug(build_id, link.as_ref(), elf)) {
                Ok(elf) if suffices(&elf) => return found.debug = Some((candidate, elf)),
                Ok(_) => {}
                Err(why) => {
                    refusal.get_or_insert(format!(
                        "refused {} as the debug file of {}: {why}; \
                         give --symbol-dir a directory that holds the right one",
                        candidate.display(),
                        file.path
                    ));
                }
            }
        }
        found.warnings.extend(refusal);
    }
}

fn check_binary(file: &File, elf: Elf) -> Result<Elf, String> {
    if !file.build_id.is_empty() {
        if !same_build(&file.build_id, elf.build_id()) {
            return Err("is not the build that was profiled".into());
        }
    } else if let Some(recorded) = file.stamp {
        let metadata = elf.file().and_then(|file| file.metadata().ok());
        if metadata.map(|metadata| stamp(&metadata)) != Some(recorded) {
            return Err("has changed since it was profiled".into());
        }
    } else if file.deleted || file.kind != FileKind::Elf {
        return Err("cannot be shown to be the file that was profiled".into());
    }
    match elf.has_code() {
        true => Ok(elf),
        false => Err("holds no code".into()),
    }
}

fn check_debug(build_id: &[u8], link: Option<&(Vec<u8>, u32)>, elf: Elf) -> Result<Elf, String> {
    if !build_id.is_empty() && !elf.build_id().is_empty() {
        return match same_build(build_id, elf.build_id()) {
            true => Ok(elf),
            false => Err("its build ID differs".into()),
        };
    }
    let (_, expected) = link.ok_or("it has no build ID")?;
    const CHUNK: u64 = 1 << 20;
    let mut crc = crc32fast::Hasher::new();
    for offset in (0..elf.size()).step_by(CHUNK as usize) {
        let bytes = elf.read(FileOffset(offset), CHUNK.min(elf.size() - offset));
        crc.update(&bytes.map_err(|error| error.to_string())?);
    }
    match crc.finalize() == *expected {
        true => Ok(elf),
        false => Err("its checksum differs from the debug link's".into()),
    }
}

/// perf keeps 20 bytes of a build ID: it cuts a longer one, and once padded a shorter one.
fn same_build(recorded: &[u8], actual: &[u8]) -> bool {
    let fitted = actual.iter().copied().chain(std::iter::repeat(0)).take(20);
    !actual.is_empty() && (recorded == actual || recorded.iter().copied().eq(fitted))
}

/// `bytes` in hexadecimal, as build IDs are written.
pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

pub(crate) fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn beneath(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// `root/.build-id/ab/cdef` with each of `suffixes`.
pub fn by_build_id(root: &Path, build_id: &[u8], suffixes: &[&str]) -> Vec<PathBuf> {
    let Some((first, rest)) = build_id.split_first() else {
        return Vec::new();
    };
    let name = |suffix| root.join(format!(".build-id/{first:02x}/{}{suffix}", hex(rest)));
    suffixes.iter().map(name).collect()
}
