// SPDX-License-Identifier: MIT OR Apache-2.0

//! The flat profile: own and total cost for each group.

use crate::data::{own_weight, total_weight};
use crate::group::{Grouping, Task};
use crate::{View, Weight};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// What rows are sorted by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Order {
    /// The cost in the code itself
    #[default]
    #[value(name = "self")]
    Own,
    /// The cost in the code and in what it calls
    Total,
    /// The number of samples or calls
    Count,
    /// The name
    Name,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub task: Task,
    pub place: u32,
    pub own: Weight,
    /// Each sample counts once, however often its stack passes through the place.
    pub total: Weight,
}

pub(crate) fn rows(view: &View<'_>, grouping: Grouping, order: Order) -> Vec<Row> {
    let mut rows = match view.has_arcs() {
        true => from_arcs(view, grouping),
        false => from_samples(view, grouping),
    };
    let name = |row: &Row| {
        let place = grouping.place(view, row.place);
        let routine = place.and_then(|place| place.routine).map(|it| &it.name);
        let program = row.task.process(view).map(|process| &process.name);
        let file = place.map(|place| view.code.file_name(place.file));
        (routine, file, place.map(|it| it.line), program, row.task)
    };
    let measure = |row: &Row| match order {
        Order::Own => Reverse((0, row.own, row.total)),
        Order::Total => Reverse((0, row.total, row.own)),
        Order::Count => Reverse((row.own.count, row.own, row.total)),
        Order::Name => Reverse(Default::default()),
    };
    rows.sort_unstable_by(|a, b| {
        measure(a)
            .cmp(&measure(b))
            .then_with(|| name(a).cmp(&name(b)))
    });
    rows
}

/// Whether rows have a total that says more than their own cost.
pub(crate) fn has_totals(view: &View<'_>, grouping: Grouping) -> bool {
    // Arcs do not tell whether a call into a file was made from within another call into it.
    let least = if view.has_arcs() {
        crate::Key::Function
    } else {
        crate::Key::File
    };
    grouping.what >= Some(least) && view.has_callers()
}

fn from_samples(view: &View<'_>, grouping: Grouping) -> Vec<Row> {
    let tasks = grouping.context_tasks(view);
    let task_of = |index: &u32| tasks[view.entries[*index as usize].context as usize];
    let mut order: Vec<u32> = (0..view.entries.len() as u32).collect();
    if grouping.has_tasks() {
        order.sort_by_key(task_of);
    }
    let mut rows: Vec<Row> = Vec::new();
    // For each place, its latest row and the latest entry that was added to that.
    let mut latest: Vec<Option<(usize, u32)>> = vec![None; grouping.places(view)];
    let depth = if grouping.what.is_some() {
        usize::MAX
    } else {
        1
    };
    for run in order.chunk_by(|a, b| task_of(a) == task_of(b)) {
        let (task, first_row) = (task_of(&run[0]), rows.len());
        for &index in run {
            let entry = &view.entries[index as usize];
            let mut own = entry.weight;
            view.frames(entry.stack).take(depth).for_each(|site| {
                let place = grouping.place_of(view, site);
                let row = match latest[place as usize] {
                    Some((_, counted)) if counted == index => return,
                    Some((row, _)) if row >= first_row => row,
                    _ => {
                        rows.push(Row {
                            task,
                            place,
                            ..Row::default()
                        });
                        rows.len() - 1
                    }
                };
                latest[place as usize] = Some((row, index));
                rows[row].own += std::mem::take(&mut own);
                rows[row].total += entry.weight;
            });
        }
    }
    rows
}

fn from_arcs(view: &View<'_>, grouping: Grouping) -> Vec<Row> {
    let task_of = grouping.tasks(view);
    let total = if has_totals(view, grouping) {
        total_weight
    } else {
        own_weight
    };
    let mut rows = FxHashMap::<_, Row>::default();
    for arc in view.arcs {
        let task = task_of(arc.thread, None);
        let place = grouping.place_of(view, view.code.all_sites(arc.callee)[0]);
        let row = rows.entry((task, place)).or_insert(Row {
            task,
            place,
            ..Row::default()
        });
        row.own += own_weight(arc);
        row.total += total(arc);
    }
    rows.into_values().collect()
}
