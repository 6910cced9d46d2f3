// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for viewers that know a function by its name alone, and would merge namesakes.

use crate::group::name;
use crate::tree::Tree;
use crate::{Grouping, Key, Order, View, flat};
use oxprof_profile::{FileId, FileKind, Id, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;

/// Where several files have a function of one name, the costliest keeps it and the others are
/// followed by their file, as in `read [libc.so.6]`.
pub(super) struct Labels<'a> {
    view: View<'a>,
    qualified: FxHashSet<(Option<ProcessId>, u32)>,
}

impl<'a> Labels<'a> {
    /// Names that are distinct in the whole profile.
    pub fn global(view: &View<'a>) -> Self {
        Self::new(view, &[Key::Function])
    }

    /// Names that are distinct among the processes of one name.
    pub fn by_program(view: &View<'a>) -> Self {
        Self::new(view, &[Key::Program, Key::Function])
    }

    fn new(view: &View<'a>, keys: &[Key]) -> Self {
        let mut owners = FxHashMap::default();
        let mut qualified = FxHashSet::default();
        for row in flat::rows(view, Grouping::new(keys), Order::Total) {
            let routine = view.code.routine(row.place);
            // Each process of a program compiles the same methods for itself.
            let is_jit = view.profile.files[routine.file].kind == FileKind::Jit;
            let file = Some(routine.file).filter(|_| !(is_jit && row.task.process.is_some()));
            if *owners
                .entry((row.task.process, &routine.name))
                .or_insert(file)
                != file
            {
                qualified.insert((row.task.process, row.place));
            }
        }
        Self {
            view: *view,
            qualified,
        }
    }

    /// `program` is that of a task grouped by program, or `None` for global names.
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

/// A frame of a [`named_tree`].
pub(super) struct Frame<'a> {
    pub name: Cow<'a, str>,
    /// `None` for a program.
    pub file: Option<FileId>,
}

/// The stacks of `view` under their programs, and the frames that the tree's labels index.
pub(super) fn named_tree<'a>(view: &View<'a>) -> (Tree, Vec<Frame<'a>>) {
    let labels = Labels::by_program(view);
    let tasks = Grouping::new(&[Key::Program]).context_tasks(view);
    let mut frames: Vec<Frame<'a>> = (view.profile.processes.rows().iter())
        .map(|process| Frame {
            name: name(&process.name).into(),
            file: None,
        })
        .collect();
    let mut by_name = FxHashMap::default();
    // For each routine, the program that it was last labelled for, and that label.
    let mut latest = vec![None; view.code.routines.len()];
    let label = |root: Option<u32>, site: crate::code::Site| match latest[site.routine as usize] {
        Some((program, label)) if program == root => label,
        _ => {
            let name = labels.of(root.map(ProcessId), site.routine);
            let label = *by_name.entry((root, name.clone())).or_insert_with(|| {
                let file = Some(view.code.routine(site.routine).file);
                frames.push(Frame { name, file });
                frames.len() as u32 - 1
            });
            latest[site.routine as usize] = Some((root, label));
            label
        }
    };
    let root = |entry: &crate::tally::Entry| tasks[entry.context as usize].process;
    let mut tree = Tree::default();
    tree.add(
        view,
        |entry| root(entry).map(|id| id.index() as u32),
        label,
        false,
    );
    (tree, frames)
}
