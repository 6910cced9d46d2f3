// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives a profile's locations their functions.

use crate::{FileOffset, Image, Search};
use oxprof_profile::{FileId, FileKind, Function, FunctionId, Id, LocationId, Profile};
use rustc_hash::FxHashMap;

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
    /// A stripped function that is in the profile already gets its name if `image` has one.
    pub fn name(&mut self, profile: &mut Profile, image: &Image, locations: &[LocationId]) {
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
    let mut unnamed = vec![Vec::new(); profile.files.len()];
    let mut has_functions = vec![false; profile.files.len()];
    for (id, location) in profile.locations.iter() {
        let function = location.function.map(|id| &profile.functions[id]);
        has_functions[location.file.index()] |= function.is_some();
        if function.is_none_or(|function| function.name.is_empty()) {
            unnamed[location.file.index()].push(id);
        }
    }
    let (mut namer, mut warnings) = (Namer::default(), Vec::new());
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
