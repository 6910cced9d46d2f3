// SPDX-License-Identifier: MIT OR Apache-2.0

//! The flat profile, which gives the own cost and the total cost of each group of samples.

use crate::code::Frame;
use crate::group::{Grouping, Task};
use crate::{View, Weight};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The order of the rows of a flat profile. Figures are sorted with the greatest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// By the cost in the code itself.
    #[default]
    Own,
    /// By the cost in the code and in all that it calls.
    Total,
    /// By the number of samples or calls.
    Count,
    /// By name, alphabetically.
    Name,
}

/// The cost that one task had in one place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub task: Task,
    /// The number of a [`Place`](crate::group::Place).
    pub place: u32,
    /// The samples that were taken in the place itself.
    pub own: Weight,
    /// The samples that have the place anywhere on their stacks. A sample counts once, even if
    /// recursion puts the place on its stack many times.
    pub total: Weight,
}

/// Returns the flat profile of `view`. Rows with equal figures are sorted by name.
pub(crate) fn rows(view: &View<'_>, grouping: Grouping, order: Order) -> Vec<Row> {
    let mut rows = unsorted_rows(view, grouping, |frame| grouping.place_of(view, frame));
    let name = |row: &Row| {
        let place = grouping.place(view, row.place);
        let routine = place.and_then(|place| place.routine).map(|it| &it.name);
        let program = row.task.process(view).map(|process| &process.name);
        let file = place.map(|place| view.code.file_name(place.file));
        (routine, file, place.map(|it| it.line), program, row.task)
    };
    let figure = |row: &Row| match order {
        Order::Own => Reverse((0, row.own, row.total)),
        Order::Total => Reverse((0, row.total, row.own)),
        Order::Count => Reverse((row.own.count, row.own, row.total)),
        Order::Name => Reverse(Default::default()),
    };
    rows.sort_unstable_by(|a, b| (figure(a).cmp(&figure(b))).then_with(|| name(a).cmp(&name(b))));
    rows
}

/// Sums `view` by the tasks of `grouping` and by the places that `place_of` gives to frames.
///
/// Places must be small numbers, because they index an array. If `grouping` has no key for places,
/// callers are not visited, and each row's total equals its own cost.
pub(crate) fn unsorted_rows(
    view: &View<'_>,
    grouping: Grouping,
    place_of: impl Fn(Frame) -> u32,
) -> Vec<Row> {
    let new_row = |task, place| Row {
        task,
        place,
        ..Row::default()
    };
    let (task_of, mut arc_rows) = (grouping.tasks(view), FxHashMap::default());
    for arc in view.arcs {
        let task = task_of(arc.thread, None);
        let place = place_of(view.code.all_frames(arc.callee)[0]);
        let row = (arc_rows.entry((task, place))).or_insert(new_row(task, place));
        row.own += Weight::own(arc);
        if view.knows_totals(grouping) {
            row.total += Weight::total(arc);
        } else {
            row.total = row.own;
        }
    }
    let mut rows: Vec<Row> = arc_rows.into_values().collect();

    // Samples have far more frames than there are arcs, so they avoid the hash table. The entries
    // are visited one task at a time, and an array finds that task's row for each place.
    let tasks = grouping.context_tasks(view);
    let task_of = |index: &u32| tasks[view.entries[*index as usize].context as usize];
    let mut order: Vec<u32> = (0..view.entries.len() as u32).collect();
    if grouping.has_tasks() {
        order.sort_by_key(task_of);
    }
    // For each place, the index of its newest row and of the last entry that was added to the row.
    let mut latest: Vec<Option<(usize, u32)>> = Vec::new();
    let depth = grouping.what.map_or(1, |_| usize::MAX);
    for run in order.chunk_by(|a, b| task_of(a) == task_of(b)) {
        let (task, first_row) = (task_of(&run[0]), rows.len());
        for &index in run {
            let entry = &view.entries[index as usize];
            let mut own = entry.weight;
            view.frames(entry.stack).take(depth).for_each(|frame| {
                let place = place_of(frame);
                if latest.len() <= place as usize {
                    latest.resize(place as usize + 1, None);
                }
                let row = match latest[place as usize] {
                    Some((_, counted)) if counted == index => return,
                    Some((row, _)) if row >= first_row => row,
                    _ => {
                        rows.push(new_row(task, place));
                        rows.len() - 1
                    }
                };
                latest[place as usize] = Some((row, index));
                // Only the innermost frame, which comes first, gets the own cost.
                rows[row].own += std::mem::take(&mut own);
                rows[row].total += entry.weight;
            });
        }
    }
    rows
}
