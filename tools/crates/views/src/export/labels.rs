// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names for viewers that know a function by its name alone, and so would merge functions of the
//! same name in different files.

use crate::code::Frame;
use crate::tree::{Branch, Forest};
use crate::{Grouping, Key, Order, View, Weight, flat, walk};
use oxprof_profile::{FileKind, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::io;

/// Gives each routine a name that no routine of another file has.
///
/// If several files have a function of the same name, the costliest function keeps that name. The
/// others get their file's name appended, as in `read [libc.so.6]`.
pub(super) struct Labels<'a> {
    view: View<'a>,
    /// For each routine, whether another has the same name.
    shared: Vec<bool>,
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
        // Other roots can hold several programs.
        match view.tally.shape.roots[..] {
            [] | [Key::Program] => Self::new(view, &[Key::Program, Key::Function]),
            _ => Self::global(view),
        }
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
        let (place, kept) = (
            |it| place(it).unwrap_or(other),
            |row: &flat::Row| row.place != other,
        );
        let mut rows = flat::unsorted_rows(view, grouping, place, kept);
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
            shared,
            qualified,
        }
    }

    /// Returns whether another routine has the same name as the one with `index`.
    fn is_shared(&self, index: u32) -> bool {
        self.shared[index as usize]
    }

    /// Returns the name of the routine with `index`. For names made by [`Self::by_program`],
    /// `program` is the process of a task that is grouped by program. For global names it is
    /// `None`.
    pub fn of(&self, program: Option<ProcessId>, index: u32) -> Cow<'a, str> {
        let routine = self.view.code.routine(index);
        if !self.is_shared(index) || !self.qualified.contains(&(program, index)) {
            return routine.name.as_str().into();
        }
        match self.view.code.file_name(routine.file) {
            file if file.starts_with('[') => format!("{} {file}", routine.name).into(),
            file => format!("{} [{file}]", routine.name).into(),
        }
    }
}

/// Names in one piece of memory, each with the routine that it was made for.
#[derive(Default)]
struct Names {
    text: String,
    /// Where each name ends in `text`.
    ends: Vec<usize>,
    routines: Vec<u32>,
}

impl Names {
    fn push(&mut self, name: &str, routine: u32) -> u32 {
        self.text += name;
        self.ends.push(self.text.len());
        self.routines.push(routine);
        self.ends.len() as u32 - 1
    }

    fn get(&self, index: u32) -> &str {
        let start = index.checked_sub(1).map_or(0, |it| self.ends[it as usize]);
        &self.text[start..self.ends[index as usize]]
    }
}

/// Lists the call tree of `view`, in the shape that its tally has, with frames merged by name, and
/// with siblings in alphabetical order. `labels` are [by program](Labels::by_program), and
/// `spell` adapts a name to the format. A branch is left out
/// unless `kept` is true of its total.
///
/// `visit` is given each branch and its name. The label of a branch is a routine of that name,
/// unless the branch is a root.
pub(super) fn named_tree(
    view: &View<'_>,
    labels: &Labels<'_>,
    spell: fn(&str) -> Cow<'_, str>,
    kept: impl Fn(Weight) -> bool,
    mut visit: impl FnMut(Branch, &str) -> io::Result<()>,
) -> io::Result<()> {
    let shape = &view.tally.shape;
    let grouping = Grouping::new(if shape.roots.is_empty() {
        &[Key::Program]
    } else {
        &shape.roots
    });
    // Rows of the profile that are written alike, as those of one process before and after it has moved, get one root.
    let (mut tasks, mut first) = (grouping.context_tasks(view), FxHashMap::default());
    let mut roots = FxHashMap::default();
    for task in &mut tasks {
        *task = *roots.entry(*task).or_insert_with(|| {
            *first
                .entry(grouping.task_name(view, *task))
                .or_insert(*task)
        });
    }
    let parts = walk::split(view, &tasks).into_iter();
    let mut parts = Vec::from_iter(parts.map(|(task, entries)| {
        (
            spell(&grouping.task_name(view, task)).into_owned(),
            task,
            entries,
        )
    }));
    parts.sort_by(|a, b| a.0.cmp(&b.0));
    // The names begin with those of the routines. A routine that has a namesake gets a further name
    // in each program.
    let mut names = Names::default();
    for (index, routine) in (0..).zip(&view.code.routines) {
        names.push(&spell(&routine.name), index);
    }
    for (program, task, entries) in parts {
        let total = entries.iter().map(|entry| entry.weight).sum();
        if !kept(total) {
            continue;
        }
        let root = Branch {
            total,
            ..Branch::default()
        };
        visit(root, &program)?;
        let (mut by_routine, mut by_name) = (FxHashMap::default(), FxHashMap::default());
        let mut forest = Forest::default();
        forest.add(view, &entries, |Frame { routine, .. }| {
            if !labels.is_shared(routine) {
                return routine;
            }
            *by_routine.entry(routine).or_insert_with(|| {
                let entry = by_name.entry(
                    labels.of(
                        task.process
                            .filter(|_| matches!(shape.roots[..], [] | [Key::Program])),
                        routine,
                    ),
                );
                *entry.or_insert_with_key(|name| names.push(&spell(name), routine))
            })
        });
        if shape.bottom_up || shape.folds_recursion {
            forest = forest.rearranged(shape.bottom_up, shape.folds_recursion);
        }
        // Loading all the names at once is quicker than waiting for each when its turn comes.
        let bytes = forest.labels().map(|label| names.get(label).bytes().next());
        std::hint::black_box(bytes.max());
        let order = |label: u32, _| names.get(label);
        forest.top_down(&kept, order, |mut branch, _| {
            let name = names.get(branch.label);
            branch.depth += 1;
            branch.label = names.routines[branch.label as usize];
            visit(branch, name)
        })?;
    }
    Ok(())
}
