// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for viewers that know a function by its name alone, and so would merge functions of the
//! same name in different files.

use crate::code::Frame;
use crate::group::name;
use crate::tally::Entry;
use crate::tree::Tree;
use crate::{Grouping, Key, Order, View, flat};
use oxprof_profile::{FileId, FileKind, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;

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
        let mut owners = FxHashMap::default();
        let mut qualified = FxHashSet::default();
        for row in flat::rows(view, Grouping::new(keys), Order::Total) {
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

/// What a node of a [`named_tree`] shows.
pub(super) struct Label<'a> {
    pub name: Cow<'a, str>,
    /// The file that holds the function, or `None` if the node is a program.
    pub file: Option<FileId>,
}

/// Builds the call tree of `view`, with one root for each program and with frames merged by name.
/// The label of each node is an index into the list that is returned with the tree.
pub(super) fn named_tree<'a>(view: &View<'a>) -> (Tree, Vec<Label<'a>>) {
    let labels = Labels::by_program(view);
    let tasks = Grouping::new(&[Key::Program]).context_tasks(view);
    // The list begins with the processes, so that a process's ID is also its label.
    let mut frames: Vec<Label<'a>> = (view.profile.processes.rows().iter())
        .map(|process| Label {
            name: name(&process.name).into(),
            file: None,
        })
        .collect();
    let mut by_name = FxHashMap::default();
    // Caches, for each routine, the program for which it was last labelled, and that label.
    let mut latest = vec![None; view.code.routines.len()];
    let label = |root: Option<u32>, frame: Frame| match latest[frame.routine as usize] {
        Some((program, label)) if program == root => label,
        _ => {
            let name = labels.of(root.map(ProcessId), frame.routine);
            let label = *by_name.entry((root, name.clone())).or_insert_with(|| {
                let file = Some(view.code.routine(frame.routine).file);
                frames.push(Label { name, file });
                frames.len() as u32 - 1
            });
            latest[frame.routine as usize] = Some((root, label));
            label
        }
    };
    let root = |entry: &Entry| tasks[entry.context as usize].process.map(|id| id.0);
    let mut tree = Tree::default();
    tree.add(view, root, label, false);
    (tree, frames)
}
