// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds what is the same code in two profiles, though it was rebuilt, moved or renamed.

use crate::View;
use crate::code::Routine;
use crate::health::ENTRIES;
use crate::pattern::base_name;
use oxprof_profile::{File, FileId, FileKind, Id};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::Hash;

/// Something of the old profile and its like in the new one. Either may be missing.
type Pair<T> = [Option<T>; 2];

/// A file or a function of either profile or both.
#[derive(Clone, Debug)]
pub(super) struct Item {
    pub file: String,
    /// Empty for a file.
    pub name: String,
}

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
    pub fn new(views: &[View<'_>; 2]) -> Self {
        let mut matching = Self {
            file_of: views.map(|view| vec![0; view.profile.files.len()]),
            function_of: views.map(|view| vec![0; view.code.routines.len()]),
            ..Self::default()
        };
        // All JIT code begins in file 0: no process of one run is a process of the other.
        matching.files.push(Item {
            file: "[jit]".to_owned(),
            name: String::new(),
        });
        let mut same_build = vec![false];
        for pair in pair_files(views) {
            let name = |side: usize| pair[side].map(|id| views[side].code.file_name(id));
            let file = |side: usize| pair[side].map(|id| &views[side].profile.files[id]);
            for (side, id) in pair.iter().enumerate() {
                id.inspect(|id| matching.file_of[side][id.index()] = matching.files.len() as u32);
            }
            same_build.push(
                file(0)
                    .zip(file(1))
                    .is_none_or(|(old, new)| is_same_build(old, new)),
            );
            let file = name(1).or(name(0)).unwrap_or_default().to_owned();
            matching.files.push(Item {
                file,
                name: String::new(),
            });
        }
        let mut namesakes = BTreeMap::<_, [Vec<u32>; 2]>::new();
        for (side, view) in views.iter().enumerate() {
            for (index, routine) in view.code.routines.iter().enumerate() {
                let file = matching.file_of[side][routine.file.index()] as usize;
                let name = (!routine.symbol.is_empty()).then(|| routine.plain_name());
                namesakes.entry((file, name)).or_default()[side].push(index as u32);
            }
        }
        for ((file, name), left) in namesakes {
            let routine = |side: usize, index: u32| views[side].code.routine(index);
            // Offsets are all that unnamed code has, and they do not outlast a build.
            if file == 0 || (name.is_none() && !same_build[file]) {
                let unnamed = format!("[unnamed in {}]", matching.files[file].file);
                matching.add(file, name.unwrap_or(&unnamed), left);
                continue;
            }
            let pairs = match same_build[file] {
                true => pair_unchanged(left, routine),
                false => pair_rebuilt(left, routine),
            };
            let apart = pairs.len() > 1 && name.is_some();
            for pair in pairs {
                let side = usize::from(pair[1].is_some());
                let Some(it) = pair[side].map(|index| routine(side, index)) else {
                    continue;
                };
                let name = match apart && it.name == it.plain_name() && !it.inlined {
                    true => &format!("{}@{:#x}", it.name, it.start),
                    false => &it.name,
                };
                matching.add(file, name, pair.map(Vec::from_iter));
            }
        }
        matching
    }

    fn add(&mut self, file: usize, name: &str, routines: [Vec<u32>; 2]) {
        for (function_of, routines) in self.function_of.iter_mut().zip(routines) {
            for routine in routines {
                function_of[routine as usize] = self.functions.len() as u32;
            }
        }
        let (file, name) = (self.files[file].file.clone(), name.to_owned());
        self.functions.push(Item { file, name });
    }
}

/// Whether offsets in the two mean the same code. A kernel's addresses change at each boot.
fn is_same_build(old: &File, new: &File) -> bool {
    let same_id = !old.build_id.is_empty() && old.build_id == new.build_id;
    let same_stamp =
        old.stamp.is_some() && (&old.build_id, old.stamp) == (&new.build_id, new.stamp);
    matches!(old.kind, FileKind::Elf | FileKind::Vdso) && (same_id || same_stamp)
}

/// Pairs functions of one name, or of none, in one build of a file.
fn pair_unchanged<'a>(
    mut left: [Vec<u32>; 2],
    routine: impl Fn(usize, u32) -> &'a Routine,
) -> Vec<Pair<u32>> {
    let mut pairs = pair_by(&mut left, |side, it| Some(routine(side, it).start));
    // Inlined functions have no start.
    pairs.extend(pair_by(&mut left, |side, it| {
        Some(routine(side, it))
            .filter(|it| it.inlined)
            .map(|it| &it.name)
    }));
    pairs.extend(unpaired(left));
    pairs
}

/// Pairs functions of one name in two builds of a file.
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
    // A linker keeps its inputs in their order.
    for (side, routines) in left.iter_mut().enumerate() {
        routines.sort_by_key(|&it| routine(side, it).start);
    }
    pairs.extend(
        left[0]
            .iter()
            .zip(&left[1])
            .map(|(&old, &new)| [Some(old), Some(new)]),
    );
    pairs
}

fn pair_files(views: &[View<'_>; 2]) -> Vec<Pair<FileId>> {
    let file = |side: usize, id: FileId| &views[side].profile.files[id];
    let names = views.each_ref().map(|view| {
        let mut names = BTreeMap::<FileId, FxHashSet<&str>>::new();
        let routines = view.code.routines.iter();
        for routine in routines.filter(|it| view.profile.files[it.file].kind != FileKind::Jit) {
            let named = (!routine.symbol.is_empty()).then(|| routine.plain_name());
            names.entry(routine.file).or_default().extend(named);
        }
        // Every program has these, so they tell something only if nothing else does.
        for all in names.values_mut() {
            if all.iter().any(|name| !ENTRIES.contains(name)) {
                all.retain(|name| !ENTRIES.contains(name));
            }
        }
        names
    });
    let mut left = names
        .each_ref()
        .map(|names| names.keys().copied().collect::<Vec<_>>());
    let mut pairs = pair_by(&mut left, |side, id| {
        Some(&file(side, id).build_id).filter(|id| !id.is_empty())
    });
    pairs.extend(pair_by(&mut left, |side, id| Some(&file(side, id).path)));
    pairs.extend(pair_by(&mut left, |side, id| {
        Some(base_name(views[side].code.file_name(id)))
    }));
    // A renamed file has at least half of its sampled functions in common with its former self.
    let mut likenesses = Vec::new();
    for &old in left[0]
        .iter()
        .filter(|&&id| file(0, id).kind == FileKind::Elf)
    {
        for &new in left[1]
            .iter()
            .filter(|&&id| file(1, id).kind == FileKind::Elf)
        {
            let (before, after) = (&names[0][&old], &names[1][&new]);
            let shared = before.intersection(after).count();
            if shared > 0 && 2 * shared >= before.len().max(after.len()) {
                likenesses.push((std::cmp::Reverse(shared), old, new));
            }
        }
    }
    likenesses.sort_unstable();
    for (_, old, new) in likenesses {
        if left[0].contains(&old) && left[1].contains(&new) {
            left[0].retain(|&id| id != old);
            left[1].retain(|&id| id != new);
            pairs.push([Some(old), Some(new)]);
        }
    }
    pairs.extend(unpaired(left));
    pairs
}

/// Takes out of `left` the items whose `key` is on each side exactly once.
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
    let sole = groups
        .into_values()
        .filter(|[old, new]| old.len() == 1 && new.len() == 1);
    let mut pairs: Vec<Pair<T>> = sole
        .map(|[old, new]| [Some(old[0]), Some(new[0])])
        .collect();
    pairs.sort_unstable();
    for (side, items) in left.iter_mut().enumerate() {
        let taken: FxHashSet<T> = pairs.iter().filter_map(|pair| pair[side]).collect();
        items.retain(|item| !taken.contains(item));
    }
    pairs
}

fn unpaired<T>([old, new]: [Vec<T>; 2]) -> Vec<Pair<T>> {
    let gone = old.into_iter().map(|item| [Some(item), None]);
    gone.chain(new.into_iter().map(|item| [None, Some(item)]))
        .collect()
}
