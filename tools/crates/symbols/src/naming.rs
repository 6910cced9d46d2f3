// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives a profile's locations their functions.

use crate::search::{is_lost, path};
use crate::{Elf, FileOffset, Image, Search, members, open_regular, stamp};
use oxprof_profile::{File, FileId, FileKind, Function, FunctionId, Id, LocationId, Profile};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Gives the locations of one profile their functions, a batch at a time.
///
/// The recorder calls [`Namer::name`] whenever it has new locations in a file. The namer remembers
/// the profile's functions, so that a function that turns up in several batches is added only once.
#[derive(Debug, Default)]
pub struct Namer {
    /// The profile's functions, by file, start and size.
    functions: FxHashMap<(FileId, FileOffset, u64), FunctionId>,
    /// How many of the profile's functions are in `functions`. Others may add more between batches.
    entered: usize,
}

impl Namer {
    /// Sets the function of each of `locations`, which are all in the file that `image` shows.
    ///
    /// A stripped function that is in the profile already gets its name if `image` has one. A
    /// location in one of the image's [members](Image::members) moves to a file for that member.
    pub fn name(&mut self, profile: &mut Profile, image: &Image, locations: &[LocationId]) {
        if image.members().is_empty() {
            return self.name_own(profile, image, locations);
        }
        let mut by_member = BTreeMap::<_, Vec<_>>::new();
        for &id in locations {
            let offset = profile.locations[id].offset;
            let member = image.members().iter().rposition(|(start, member)| {
                let inner = offset.checked_sub(*start).map(FileOffset);
                inner.is_some_and(|inner| member.segments().is_code(inner))
            });
            by_member.entry(member).or_default().push(id);
        }
        for (member, locations) in by_member {
            let Some((start, member)) = member.map(|index| &image.members()[index]) else {
                self.name_own(profile, image, &locations);
                continue;
            };
            let container = &profile.files[profile.locations[locations[0]].file];
            let mut file = File::new(FileKind::Elf, members::path_of(&container.path, *start));
            member.identify(&mut file);
            let file = profile.files.find_or_push(file, |a, b| a == b);
            for &id in &locations {
                let location = &mut profile.locations[id];
                (location.file, location.offset) = (file, location.offset - start);
            }
            self.name_own(profile, member, &locations);
        }
    }

    fn name_own(&mut self, profile: &mut Profile, image: &Image, locations: &[LocationId]) {
        let Some(&first) = locations.first() else {
            return;
        };
        let file = profile.locations[first].file;
        for (id, function) in profile.functions.iter().skip(self.entered) {
            let key = (function.file, FileOffset(function.start), function.size);
            self.functions.insert(key, id);
        }
        let offsets = locations.iter().map(|&id| profile.locations[id].offset);
        let (symbols, indices) = image.lookup(&offsets.map(FileOffset).collect::<Vec<_>>());
        let mut ids = Vec::with_capacity(symbols.len());
        for symbol in symbols {
            let (start, size) = (symbol.start.0, symbol.size);
            let entry = self.functions.entry((file, symbol.start, size));
            let id = *entry.or_insert_with(|| {
                profile.functions.push(Function {
                    file,
                    name: Default::default(),
                    start,
                    size,
                })
            });
            if profile.functions[id].name.is_empty() {
                profile.functions[id].name = symbol.name;
            }
            ids.push(id);
        }
        self.entered = profile.functions.len();
        for (&location, index) in locations.iter().zip(indices) {
            if let Some(index) = index {
                profile.locations[location].function = Some(ids[index]);
            }
        }
    }
}

/// Names whatever has no name yet in the profile's ELF files and vDSO, from the binaries and debug
/// files that `search` finds. A file of another build gives a warning and no names.
pub fn name_profile(profile: &mut Profile, search: &Search) {
    let mut namer = Namer::default();
    name_members(profile, &mut namer);
    let mut unnamed = vec![Vec::new(); profile.files.len()];
    let mut has_functions = vec![false; profile.files.len()];
    for (id, location) in profile.locations.iter() {
        let function = location.function.map(|id| &profile.functions[id]);
        has_functions[location.file.index()] |= function.is_some();
        if function.is_none_or(|function| function.name.is_empty()) {
            unnamed[location.file.index()].push(id);
        }
    }
    let mut warnings = Vec::new();
    let mut unnamed: Vec<_> = unnamed.iter().enumerate().collect();
    unnamed.sort_by_key(|(_, locations)| std::cmp::Reverse(locations.len()));
    for (index, locations) in unnamed {
        let id = FileId::from_index(index);
        let file = &profile.files[id];
        if locations.is_empty() || !matches!(file.kind, FileKind::Elf | FileKind::Vdso) {
            continue;
        }
        let mut found = search.find_symbols(file);
        let from_debug_file = || {
            let ((_, debug), segments) = (found.debug.as_ref()?, found.segments(profile, id)?);
            Some(Image::of_debug_file(debug, segments))
        };
        match found.image().or_else(from_debug_file) {
            Some(Ok(image)) => namer.name(profile, &image, locations),
            Some(Err(error)) => found.warnings.push(format!("{}: {error:#}", file.path)),
            // A recording already holds the names that the binary had, so its absence is no loss.
            None if has_functions[index] => {}
            None => found.warnings.push(found.missing(file)),
        }
        warnings.append(&mut found.warnings);
    }
    for warning in first_few(warnings) {
        profile.warn(warning);
    }
}

/// Names the locations that are in no code of their own file, but in an ELF file stored inside it.
/// The container has no build ID that would cover its members, so only the very file will do.
fn name_members(profile: &mut Profile, namer: &mut Namer) {
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    let unnamed = profile.locations.iter();
    for (id, location) in unnamed.filter(|(_, it)| it.function.is_none()) {
        by_file.entry(location.file).or_default().push(id);
    }
    for (id, mut locations) in by_file {
        let file = &profile.files[id];
        let opened = (file.kind == FileKind::Elf && !is_lost(file)).then(|| {
            let opened = open_regular(path(&file.path)).ok()?;
            let found = stamp(&opened.metadata().ok()?);
            let is_same = file
                .stamp
                .map_or(file.build_id.is_empty(), |it| it == found);
            is_same.then_some(opened)
        });
        let Some(container) = opened.flatten() else {
            continue;
        };
        let offset = |id: &LocationId| profile.locations[*id].offset;
        if let Some(elf) = container.try_clone().ok().and_then(|it| Elf::new(it).ok()) {
            locations.retain(|id| !elf.segments().is_code(FileOffset(offset(id))));
        }
        if let Some(last) = locations.iter().map(offset).max() {
            let mut image = Image::default();
            image.add_members(&container, 0..last);
            namer.name(profile, &image, &locations);
        }
    }
}

/// Cuts a long list of warnings short. A profile from another machine may lack hundreds of files,
/// all for the same reason.
pub(crate) fn first_few(mut warnings: Vec<String>) -> Vec<String> {
    const SHOWN: usize = 10;
    let mut seen = rustc_hash::FxHashSet::default();
    warnings.retain(|warning| seen.insert(warning.clone()));
    if let Some(more @ 2..) = warnings.len().checked_sub(SHOWN) {
        warnings.truncate(SHOWN);
        warnings.push(format!(
            "there are {more} more warnings about binaries and debug files"
        ));
    }
    warnings
}
