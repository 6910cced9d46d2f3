// SPDX-License-Identifier: MIT OR Apache-2.0

//! The source lines and inlined calls of a profile's locations.

use crate::dwarf::Dwarf;
use crate::{ElfAddress, FileOffset, GoTable, Search, Segments};
use anyhow::Result;
use oxprof_profile::{File, FileId, FileKind, LocationId, Profile, SourceFrame};
use rustc_hash::FxHashMap;

/// Looks up the source lines and inlined calls of one profile's locations.
///
/// A location that carries its own lines, as JIT code does, is answered from the profile. For any
/// other, the file's DWARF is found and opened at the first question and then kept. Failures give
/// empty answers, and [`Sources::take_warnings`] says why.
pub struct Sources {
    search: Search,
    files: FxHashMap<FileId, Option<(Segments, Lines)>>,
    warnings: Vec<String>,
}

/// Where one file's lines come from.
enum Lines {
    Dwarf(Dwarf),
    /// The table of a Go program that has no DWARF.
    Go(GoTable),
}

impl Lines {
    fn missing(&self) -> Option<String> {
        match self {
            Self::Dwarf(dwarf) => dwarf.missing(),
            Self::Go(_) => None,
        }
    }

    fn frames(&self, address: ElfAddress) -> Result<Vec<SourceFrame>> {
        match self {
            Self::Dwarf(dwarf) => dwarf.frames(address),
            Self::Go(table) => Ok(Vec::from_iter(table.line(address))),
        }
    }

    fn line(&self, address: ElfAddress) -> Result<Option<SourceFrame>> {
        match self {
            Self::Dwarf(dwarf) => dwarf.line(address),
            Self::Go(table) => Ok(table.line(address)),
        }
    }
}

impl Sources {
    /// Prepares to find files with `search`. Nothing is opened yet.
    pub fn new(search: &Search) -> Self {
        Self {
            search: search.clone(),
            files: FxHashMap::default(),
            warnings: Vec::new(),
        }
    }

    /// The line of `location` and the calls that were inlined there, innermost first. The last
    /// frame is in the location's own function. Empty if nothing is known.
    pub fn frames(&mut self, profile: &Profile, location: LocationId) -> Vec<SourceFrame> {
        let location = &profile.locations[location];
        if !location.source.is_empty() {
            return location.source.to_vec();
        }
        self.frames_at(profile, location.file, location.offset)
    }

    /// Like [`Self::frames`], but for any offset in a file, whether or not it was sampled.
    pub fn frames_at(&mut self, profile: &Profile, file: FileId, offset: u64) -> Vec<SourceFrame> {
        self.ask(profile, file, FileOffset(offset), Lines::frames)
    }

    /// The path and line of the first of [`Self::frames`], at a fraction of the cost.
    pub fn line(&mut self, profile: &Profile, location: LocationId) -> Option<SourceFrame> {
        let location = &profile.locations[location];
        let own = location.source.first().cloned();
        let offset = FileOffset(location.offset);
        own.or_else(|| self.ask(profile, location.file, offset, Lines::line))
    }

    /// What the user should know about the files opened since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        crate::naming::first_few(std::mem::take(&mut self.warnings))
    }

    /// Converts `offset` in the file `id` to an address, and puts `question` to that file's DWARF.
    fn ask<T: Default>(
        &mut self,
        profile: &Profile,
        id: FileId,
        offset: FileOffset,
        question: impl FnOnce(&Lines, ElfAddress) -> Result<T>,
    ) -> T {
        let file = &profile.files[id];
        let opened = self.files.entry(id);
        let opened = opened.or_insert_with(|| open(profile, id, &self.search, &mut self.warnings));
        let Some((segments, dwarf)) = opened else {
            return T::default();
        };
        let Some(address) = segments.address(offset) else {
            return T::default();
        };
        let answer = question(dwarf, address);
        let missing = dwarf.missing().map(|why| {
            let path = &file.path;
            format!("some inlined calls of {path} are missing or unnamed, as {why}")
        });
        let damage = answer.as_ref().err().map(|error| damaged(file, error));
        if let Some(warning) = missing.or(damage).filter(|it| !self.warnings.contains(it)) {
            self.warnings.push(warning);
        }
        answer.unwrap_or_default()
    }
}

fn open(
    profile: &Profile,
    id: FileId,
    search: &Search,
    warnings: &mut Vec<String>,
) -> Option<(Segments, Lines)> {
    let (file, mut found) = (&profile.files[id], search.find_in(profile, id)?);
    warnings.append(&mut found.warnings);
    let Some(segments) = found.segments(profile, id) else {
        if file.kind == FileKind::Elf {
            warnings.push(format!("no source lines: {}", found.missing(file)));
        }
        return None;
    };
    let Some((place, elf)) = found.dwarf() else {
        return Some((segments, Lines::Go(GoTable::read(&found.binary?.1)?)));
    };
    let dwarf = Dwarf::load(place, elf, crate::search::path(&file.path), search);
    let dwarf = dwarf.map_err(|error| warnings.push(damaged(file, &error)));
    Some((segments, Lines::Dwarf(dwarf.ok()?)))
}

fn damaged(file: &File, error: &anyhow::Error) -> String {
    let path = &file.path;
    format!("some lines of {path} are missing, as its debug information is damaged: {error}")
}
