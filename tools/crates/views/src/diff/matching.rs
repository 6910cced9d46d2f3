// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out which files and functions of two profiles are the same code, even if the code was
//! rebuilt, moved or renamed between the runs.

use super::renamed;
use crate::View;
use crate::code::Routine;
use crate::pattern::base_name;
use crate::quality::ENTRIES;
use oxprof_profile::{File, FileId, FileKind, Id};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

/// An item of the old profile and its counterpart in the new one. Either may be missing.
type Pair<T> = [Option<T>; 2];

/// The names of a row of the comparison, which is in one of the profiles or in both.
#[derive(Clone, Debug)]
pub(super) struct Item {
    /// The name of the file. It is empty if the item is a program.
    pub file: String,
    /// The name of the function or program. It is empty if the item is a file.
    pub name: String,
}

impl Item {
    pub fn new(file: &str, name: &str) -> Self {
        let (file, name) = (file.to_owned(), name.to_owned());
        Self { file, name }
    }
}

/// One list of files and one of functions that cover both profiles, and the tables that lead from
/// each profile into those lists. Code that is in both profiles is listed once.
#[derive(Debug, Default)]
pub(super) struct Matching {
    pub files: Vec<Item>,
    pub functions: Vec<Item>,
    /// For each side, the index in `files` of each file that holds a routine.
    pub file_of: [Vec<u32>; 2],
    /// For each side, the index in `functions` of each routine.
    pub function_of: [Vec<u32>; 2],
}

impl Matching {
    /// Matches the files of the two views first, and then the functions within each pair of files.
    pub fn new(views: &[View<'_>; 2]) -> Self {
        let mut matching = Self {
            file_of: views.map(|view| vec![0; view.profile.files.len()]),
            function_of: views.map(|view| vec![0; view.code.routines.len()]),
            ..Self::default()
        };
        // Each process has a JIT file of its own, and processes cannot be matched between runs. All
        // JIT files therefore keep the index 0, which stands for one common file.
        matching.files.push(Item::new("[jit]", ""));
        // For each of `matching.files`, whether an offset means the same code on both sides.
        let mut same_build = vec![false];
        for pair in pair_files(views) {
            let name = |side: usize| pair[side].map(|id| views[side].code.file_name(id));
            let file = |side: usize| pair[side].map(|id| &views[side].profile.files[id]);
            for (side, id) in pair.iter().enumerate() {
                id.inspect(|id| matching.file_of[side][id.index()] = matching.files.len() as u32);
            }
            let both = file(0).zip(file(1));
            same_build.push(both.is_none_or(|(old, new)| is_same_build(old, new)));
            let name = name(1).or(name(0)).unwrap_or_default();
            matching.files.push(Item::new(name, ""));
        }
        // Only routines that have the same name in the same file can be paired.
        let mut all = Vec::new();
        for (side, view) in views.iter().enumerate() {
            for (index, routine) in (0u32..).zip(&view.code.routines) {
                let file = matching.file_of[side][routine.file.index()];
                let name = (!routine.symbol.is_empty()).then(|| routine.plain_name());
                // The hash spares nearly every comparison of the sort a look at the names.
                all.push(((file, FxBuildHasher.hash_one(name), name), side, index));
            }
        }
        all.sort_unstable();
        let mut groups = Vec::from_iter(all.chunk_by(|a, b| a.0 == b.0));
        groups.sort_by_cached_key(|group| (group[0].1, group[0].2));
        for namesakes in groups {
            let ((file, _, name), mut left) = (namesakes[0].0, [Vec::new(), Vec::new()]);
            let file = file as usize;
            namesakes
                .iter()
                .for_each(|&(_, side, index)| left[side].push(index));
            let routine = |side: usize, index: u32| views[side].code.routine(index);
            // Unnamed code is known only by its offsets, which a rebuild changes, so all of it
            // becomes one item. So do all JIT methods of one name.
            if file == 0 || (name.is_none() && !same_build[file]) {
                let unnamed = format!("[unnamed in {}]", matching.files[file].file);
                matching.add(file, name.unwrap_or(&unnamed), left);
                continue;
            }
            let pairs = if same_build[file] {
                pair_unchanged(left, routine)
            } else {
                pair_rebuilt(left, routine)
            };
            // If one name yields several items, each needs its start to tell it from the others.
            let apart = pairs.len() > 1 && name.is_some();
            for pair in pairs {
                let side = usize::from(pair[1].is_some());
                let Some(it) = pair[side].map(|index| routine(side, index)) else {
                    continue;
                };
                let mut name = it.name.clone();
                if apart && name == it.plain_name() && !it.inlined {
                    name += &format!("@{:#x}", it.start);
                }
                matching.add(file, &name, pair.map(Vec::from_iter));
            }
        }
        matching
    }

    /// Adds one function that stands for all of `routines`, which are given for each side.
    fn add(&mut self, file: usize, name: &str, routines: [Vec<u32>; 2]) {
        for (function_of, routines) in self.function_of.iter_mut().zip(routines) {
            for routine in routines {
                function_of[routine as usize] = self.functions.len() as u32;
            }
        }
        self.functions.push(Item::new(&self.files[file].file, name));
    }
}

/// Returns whether an offset means the same code in both files. That is never so for a kernel,
/// whose addresses change at each boot.
fn is_same_build(old: &File, new: &File) -> bool {
    let same_id = !old.build_id.is_empty() && old.build_id == new.build_id;
    let same_stamp =
        old.stamp.is_some() && (&old.build_id, old.stamp) == (&new.build_id, new.stamp);
    matches!(old.kind, FileKind::Elf | FileKind::Vdso) && (same_id || same_stamp)
}

/// Pairs routines that have the same name, or no name, in two runs of the same build of a file.
/// `left` holds the indexes of each side's routines.
fn pair_unchanged<'a>(
    mut left: [Vec<u32>; 2],
    routine: impl Fn(usize, u32) -> &'a Routine,
) -> Vec<Pair<u32>> {
    // Nearly every name has one routine on each side, which needs no table.
    if let [&[old], &[new]] = [&left[0][..], &left[1][..]] {
        if routine(0, old).start == routine(1, new).start {
            return vec![[Some(old), Some(new)]];
        }
    }
    let mut pairs = pair_by(&mut left, |side, it| Some(routine(side, it).start));
    // Inlined functions have no start, so they are paired by their numbered names.
    let inlined_name = |it: &'a Routine| it.inlined.then_some(&it.name);
    pairs.extend(pair_by(&mut left, |side, it| {
        inlined_name(routine(side, it))
    }));
    pairs.extend(unpaired(left));
    pairs
}

/// Pairs routines that have the same name in two different builds of a file: by symbol, then by
/// size if the sides have unequal numbers left, and then by their order in the file.
fn pair_rebuilt<'a>(
    mut left: [Vec<u32>; 2],
    routine: impl Fn(usize, u32) -> &'a Routine,
) -> Vec<Pair<u32>> {
    let mut pairs = pair_by(&mut left, |side, it| Some(&routine(side, it).symbol));
    if left[0].len() != left[1].len() {
        pairs.extend(pair_by(&mut left, |side, it| Some(routine(side, it).size)));
    }
    if left[0].len() != left[1].len() {
        pairs.extend(unpaired(left));
        return pairs;
    }
    // A linker keeps its inputs in order, so the first routine left on one side is taken to be the
    // first on the other, and so on.
    for (side, routines) in left.iter_mut().enumerate() {
        routines.sort_by_key(|&it| routine(side, it).start);
    }
    let in_order = left[0].iter().zip(&left[1]);
    pairs.extend(in_order.map(|(&old, &new)| [Some(old), Some(new)]));
    pairs
}

/// Pairs the files that hold routines, other than JIT files: by build ID, then by path, then by
/// base name, and then by the functions that they have in common.
fn pair_files(views: &[View<'_>; 2]) -> Vec<Pair<FileId>> {
    let file = |side: usize, id: FileId| &views[side].profile.files[id];
    let names = views.each_ref().map(|view| {
        let mut names = BTreeMap::<FileId, FxHashSet<&str>>::new();
        let routines = view.code.routines.iter();
        for routine in routines.filter(|it| view.profile.files[it.file].kind != FileKind::Jit) {
            let named = (!routine.symbol.is_empty()).then(|| routine.plain_name());
            names.entry(routine.file).or_default().extend(named);
        }
        // Every program has `main` and the other entry points, so those are compared only for a
        // file that has no other names.
        for all in names.values_mut() {
            if all.iter().any(|name| !ENTRIES.contains(name)) {
                all.retain(|name| !ENTRIES.contains(name));
            }
        }
        names
    });
    let mut left = [0, 1].map(|side| Vec::from_iter(names[side].keys().copied()));
    let mut pairs = pair_by(&mut left, |side, id| {
        Some(&file(side, id).build_id).filter(|id| !id.is_empty())
    });
    pairs.extend(pair_by(&mut left, |side, id| Some(&file(side, id).path)));
    pairs.extend(pair_by(&mut left, |side, id| {
        Some(base_name(views[side].code.file_name(id)))
    }));
    let sides = [0, 1].map(|side| {
        let programs = (left[side].iter()).filter(|&&id| file(side, id).kind == FileKind::Elf);
        Vec::from_iter(programs.map(|&id| (id, &names[side][&id])))
    });
    let renamed = renamed::pairs(&sides);
    for (side, files) in left.iter_mut().enumerate() {
        let taken = FxHashSet::from_iter(renamed.iter().map(|pair| pair[side]));
        files.retain(|id| !taken.contains(id));
    }
    pairs.extend(renamed.into_iter().map(|pair| pair.map(Some)));
    pairs.extend(unpaired(left));
    pairs
}

/// Pairs the items whose `key` occurs exactly once on each side, and removes them from `left`.
fn pair_by<T: Copy + Ord + Hash, K: Eq + Hash>(
    left: &mut [Vec<T>; 2],
    key: impl Fn(usize, T) -> Option<K>,
) -> Vec<Pair<T>> {
    let mut groups = FxHashMap::<K, [Vec<T>; 2]>::default();
    for (side, items) in left.iter().enumerate() {
        for &item in items {
            if let Some(key) = key(side, item) {
                groups.entry(key).or_default()[side].push(item);
            }
        }
    }
    groups.retain(|_, [old, new]| old.len() == 1 && new.len() == 1);
    let pair = |group: [Vec<T>; 2]| group.map(|items| Some(items[0]));
    let mut pairs: Vec<Pair<T>> = groups.into_values().map(pair).collect();
    pairs.sort_unstable();
    for (side, items) in left.iter_mut().enumerate() {
        let taken: FxHashSet<T> = pairs.iter().filter_map(|pair| pair[side]).collect();
        items.retain(|item| !taken.contains(item));
    }
    pairs
}

/// Makes a pair with one side missing for each item that has found no counterpart.
fn unpaired<T>([old, new]: [Vec<T>; 2]) -> impl Iterator<Item = Pair<T>> {
    let gone = old.into_iter().map(|item| [Some(item), None]);
    gone.chain(new.into_iter().map(|item| [None, Some(item)]))
}
