// SPDX-License-Identifier: MIT OR Apache-2.0

//! The flat profile, which gives the own cost and the total cost of each group of samples.

use crate::code::Frame;
use crate::group::{Grouping, Task};
use crate::walk::{self, Nesting, Step, walk};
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

/// Returns the flat profile of `view`.
pub(crate) fn rows(view: &View<'_>, grouping: Grouping, order: Order) -> Vec<Row> {
    let mut rows = sums(view, grouping);
    sort(view, grouping, order, &mut rows, usize::MAX);
    rows
}

/// Returns the flat profile of `view` in no particular order.
pub(crate) fn sums(view: &View<'_>, grouping: Grouping) -> Vec<Row> {
    sums_where(view, grouping, |_| true)
}

/// Returns the rows of the flat profile for which `kept` is true, in no particular order.
pub(crate) fn sums_where(
    view: &View,
    grouping: Grouping,
    kept: impl FnMut(&Row) -> bool,
) -> Vec<Row> {
    unsorted_rows(view, grouping, |frame| grouping.place_of(view, frame), kept)
}

/// Puts the first `count` of `rows` in their places, and leaves the rest unsorted. Slices of time
/// stay in their order, and rows with equal figures are sorted by name.
pub(crate) fn sort(view: &View, grouping: Grouping, order: Order, rows: &mut [Row], count: usize) {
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
    let key = |row: &Row| (row.task.slice, figure(row));
    let compare = |a: &Row, b: &Row| (key(a).cmp(&key(b))).then_with(|| name(a).cmp(&name(b)));
    if count < rows.len() {
        rows.select_nth_unstable_by(count, compare);
    }
    let count = count.min(rows.len());
    rows[..count].sort_unstable_by(compare);
}

/// Sums `view` by the tasks of `grouping` and by the places that `place_of` gives to frames.
///
/// Places must be small numbers, because they index an array. If `grouping` has no key for places,
/// callers are not visited, and each row's total equals its own cost. `kept` is called once for
/// each row, and says whether to return it.
pub(crate) fn unsorted_rows(
    view: &View<'_>,
    grouping: Grouping,
    place_of: impl Fn(Frame) -> u32,
    mut kept: impl FnMut(&Row) -> bool,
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
    let mut rows: Vec<Row> = arc_rows.into_values().filter(&mut kept).collect();

    // Samples have far more frames than there are arcs, so they avoid the hash table. The entries
    // are visited one task at a time, and an array finds that task's row for each place.
    let tasks = grouping.context_tasks(view);
    // For each place, one more than the index of its row in `own_rows`, or 0.
    let (mut indexes, mut own_rows) = (Vec::<u32>::new(), Vec::new());
    let mut nesting = Nesting::default();
    for (task, entries) in walk::split(view, &tasks) {
        let mut add = |place: u32, own, total| {
            if indexes.len() <= place as usize {
                indexes.resize(place as usize + 1, 0);
            }
            let index = &mut indexes[place as usize];
            if *index == 0 {
                own_rows.push(new_row(task, place));
                *index = own_rows.len() as u32;
            }
            let row = &mut own_rows[*index as usize - 1];
            row.own += own;
            row.total += total;
        };
        if grouping.what.is_some() {
            walk(view, &entries, |step, call| {
                let place = place_of(call.frame);
                if nesting.ends_outermost(step, place as usize) {
                    add(place, call.own, call.total);
                } else if step == Step::Leave {
                    add(place, call.own, Weight::default());
                }
            });
        } else {
            for entry in entries.iter() {
                let place = place_of(view.layout.leaf(entry).frame);
                add(place, entry.weight, entry.weight);
            }
        }
        own_rows
            .iter()
            .for_each(|row| indexes[row.place as usize] = 0);
        rows.extend(own_rows.drain(..).filter(&mut kept));
    }
    rows
}
