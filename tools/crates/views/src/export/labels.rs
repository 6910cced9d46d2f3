// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for viewers that know a function by its name alone, and so would merge functions of the
//! same name in different files.

use crate::code::Frame;
use crate::group::name;
use crate::tree::{Branch, Forest};
use crate::{Grouping, Key, Order, View, Weight, flat, walk};
use oxprof_profile::{FileId, FileKind, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::io;

/// Gives each routine a name that no routine of another file has.
///
/// If several files have a function of the same name, the costliest function keeps that name. The
/// others get their file's name appended, as in `read [libc.so.6]`.
pub(super) struct Labels<'a> {
    view: View<'a>,
    /// The routines whose file is appended, each with the program in which that is needed.
    qualified: FxHashSet<(Option<ProcessId>, u32)>,
}

impl<'a> Labels<'a> {
    /// Makes names that are distinct in the whole profile.
    pub fn global(view: &View<'a>) -> Self {
        Self::new(view, &[Key::Function])
    }

    /// Makes names that are distinct within each program, that is, among the processes of one name.
    pub fn by_program(view: &View<'a>) -> Self {
        Self::new(view, &[Key::Program, Key::Function])
    }

    fn new(view: &View<'a>, keys: &[Key]) -> Self {
        // Few routines have a namesake, and only those need rows. The others share one place.
        let routines = &view.code.routines;
        let (mut first, mut shared) = (FxHashMap::default(), vec![false; routines.len()]);
        first.reserve(routines.len());
        for (index, routine) in routines.iter().enumerate() {
            let first = *first.entry(&routine.name).or_insert(index as u32) as usize;
            if first != index {
                (shared[first], shared[index]) = (true, true);
            }
        }
        drop(first);
        let (grouping, other) = (Grouping::new(keys), routines.len() as u32);
        let place = |frame: Frame| Some(frame.routine).filter(|&it| shared[it as usize]);
        let mut rows = flat::unsorted_rows(view, grouping, |it| place(it).unwrap_or(other));
        rows.retain(|row| row.place != other);
        flat::sort(view, grouping, Order::Total, &mut rows, usize::MAX);

        let mut owners = FxHashMap::default();
        let mut qualified = FxHashSet::default();
        for row in rows {
            let routine = view.code.routine(row.place);
            // Each process of a program compiles the same methods into a JIT file of its own.
            // Within the program, those files count as one.
            let is_jit = view.profile.files[routine.file].kind == FileKind::Jit;
            let program = row.task.process;
            let file = Some(routine.file).filter(|_| !(is_jit && program.is_some()));
            if *owners.entry((program, &routine.name)).or_insert(file) != file {
                qualified.insert((program, row.place));
            }
        }
        Self {
            view: *view,
            qualified,
        }
    }

    /// Returns the name of the routine with `index`. For names made by [`Self::by_program`],
    /// `program` is the process of a task that is grouped by program. For global names it is
    /// `None`.
    pub fn of(&self, program: Option<ProcessId>, index: u32) -> Cow<'a, str> {
        let routine = self.view.code.routine(index);
        if !self.qualified.contains(&(program, index)) {
            return routine.name.as_str().into();
        }
        match self.view.code.file_name(routine.file) {
            file if file.starts_with('[') => format!("{} {file}", routine.name).into(),
            file => format!("{} [{file}]", routine.name).into(),
        }
    }
}

/// What a branch of [`named_tree`] shows.
#[derive(Clone)]
pub(super) struct Label<'a> {
    pub name: Cow<'a, str>,
    /// The file that holds the function, or `None` if the branch is a program.
    pub file: Option<FileId>,
}

/// Lists the call tree of `view`, with one root for each program, with frames merged by name, and
/// with siblings in alphabetical order. `spell` adapts a name to the format. A branch is left out
/// unless `kept` is true of its total.
pub(super) fn named_tree<'a>(
    view: &View<'a>,
    spell: impl Fn(Cow<'a, str>) -> Cow<'a, str>,
    kept: impl Fn(Weight) -> bool,
    mut visit: impl FnMut(Branch, &Label<'a>) -> io::Result<()>,
) -> io::Result<()> {
    let names = Labels::by_program(view);
    let tasks = Grouping::new(&[Key::Program]).context_tasks(view);
    let parts = walk::split(view, |entry| tasks[entry.context as usize]).into_iter();
    let mut parts = Vec::from_iter(parts.map(|(task, entries)| {
        let program = task.process(view).map(|process| name(&process.name));
        (spell(program.unwrap_or_default().into()), task, entries)
    }));
    parts.sort_by(|a, b| a.0.cmp(&b.0));
    // Caches, for each routine, the program for which it was last labelled, and that label.
    let mut latest = vec![(None, 0); view.code.routines.len()];
    for (name, task, entries) in parts {
        let total = entries.iter().map(|entry| entry.weight).sum();
        if !kept(total) {
            continue;
        }
        let root = Branch {
            total,
            ..Branch::default()
        };
        visit(root, &Label { name, file: None })?;
        let (mut forest, mut labels) = (Forest::default(), Vec::new());
        let mut by_name = FxHashMap::default();
        forest.add(view, entries, |Frame { routine, .. }| {
            let (program, label) = &mut latest[routine as usize];
            if std::mem::replace(program, task.process) != task.process {
                let name = names.of(task.process, routine);
                *label = *by_name.entry(name.clone()).or_insert_with(|| {
                    let (name, file) = (spell(name), Some(view.code.routine(routine).file));
                    labels.push(Label { name, file });
                    labels.len() as u32 - 1
                });
            }
            *label
        });
        let order = |label: u32, _| &labels[label as usize].name;
        forest.top_down(&kept, order, |branch, _| {
            let depth = branch.depth + 1;
            visit(Branch { depth, ..branch }, &labels[branch.label as usize])
        })?;
    }
    Ok(())
}
