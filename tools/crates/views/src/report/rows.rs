// SPDX-License-Identifier: MIT OR Apache-2.0

//! A flat profile as a table.

use crate::flat::{self, Row};
use crate::group::{Place, name};
use crate::text::{Cell, Column, Commands, Style, Table, number, percent};
use crate::{Grouping, Key, View, Weight};

/// The columns that [`amounts`] fills.
pub(crate) fn amount_columns(view: &View<'_>) -> [Column; 2] {
    let counted = match view.counted() {
        "calls" => "Calls",
        "executions" => "Executed",
        _ => "Samples",
    };
    [Column::Figure(view.cost_heading()), Column::Figure(counted)]
}

pub(crate) fn amounts(view: &View<'_>, weight: Weight) -> [Cell; 2] {
    [view.cost(weight.cost).into(), number(weight.count).into()]
}

/// The columns that [`place_cells`] fills.
pub(crate) fn place_columns(grouping: Grouping) -> Vec<Column> {
    let headings: &[_] = match grouping.what {
        None => &[],
        Some(Key::File) => &["File"],
        Some(Key::Line) => &["Function", "Line"],
        Some(_) => &["File", "Function"],
    };
    headings.iter().copied().map(Column::Text).collect()
}

pub(crate) fn place_cells(view: &View<'_>, grouping: Grouping, place: u32) -> Vec<Cell> {
    let Some(Place {
        file,
        routine,
        line,
    }) = grouping.place(view, place)
    else {
        return Vec::new();
    };
    let is_kernel = view.profile.files[file].kind.is_kernel();
    let styled = |text: &str| {
        Cell::styled(
            text,
            if is_kernel {
                Style::Kernel
            } else {
                Style::Plain
            },
        )
    };
    let file = view.code.file_name(file);
    match (routine, line) {
        (None, _) => vec![styled(file)],
        (Some(routine), Some((source, number))) => {
            vec![
                styled(&routine.name),
                styled(&format!("{}:{number}", short_path(source))),
            ]
        }
        (Some(routine), None) if grouping.what == Some(Key::Line) => {
            vec![
                styled(&routine.name),
                Cell::styled(format!("(no line in {file})"), Style::Dim),
            ]
        }
        (Some(routine), None) => vec![Cell::styled(file, Style::Dim), styled(&routine.name)],
    }
}

/// The last two components of `path`, since many sources are called `mod.rs` or `main.c`.
fn short_path(path: &str) -> &str {
    path.rmatch_indices('/')
        .nth(1)
        .map_or(path, |(at, _)| &path[at + 1..])
}

/// `width` only guides how command lines are shortened.
pub(crate) fn table(
    view: &View<'_>,
    grouping: Grouping,
    rows: &[Row],
    width: Option<usize>,
) -> Table {
    let totals = flat::has_totals(view, grouping);
    // With calls, a caller's whole cost is the figure that is asked for as often as its own.
    let total_costs = totals && view.has_arcs();
    let mut columns = vec![Column::Figure("Self")];
    let [cost, count] = amount_columns(view);
    match (totals, total_costs) {
        (_, true) => columns.extend([cost, Column::Figure("Total"), cost, count]),
        (true, _) => columns.extend([cost, count, Column::Figure("Total")]),
        _ => columns.extend([cost, count]),
    }
    columns.extend(grouping.cpu.then_some(Column::Figure("CPU")));
    columns.extend_from_slice(match grouping.who {
        None => &[],
        Some(Key::Process) => &[Column::Figure("PID"), Column::Text("Process")],
        Some(Key::Thread) => &[
            Column::Figure("PID"),
            Column::Figure("TID"),
            Column::Text("Thread"),
        ],
        Some(_) => &[Column::Text("Program")],
    });
    columns.extend(place_columns(grouping));
    let commands = (grouping.who == Some(Key::Process)).then(|| Commands::new(view.profile));
    let room = match grouping.what {
        None => width.map_or(usize::MAX, |width| width.saturating_sub(36)),
        Some(_) => width.map_or(48, |width| width / 5),
    };
    let cells = |row: &Row| {
        let mut cells = vec![Cell::share(view.share(row.own))];
        let [cost, count] = amounts(view, row.own);
        let total = Cell::from(percent(view.share(row.total)));
        match (totals, total_costs) {
            (_, true) => cells.extend([cost, total, view.cost(row.total.cost).into(), count]),
            (true, _) => cells.extend([cost, count, total]),
            _ => cells.extend([cost, count]),
        }
        if grouping.cpu {
            cells.push(
                row.task
                    .cpu
                    .map_or("?".to_owned(), |cpu| cpu.to_string())
                    .into(),
            );
        }
        if let Some(process) = row.task.process(view) {
            let texts = match (row.task.thread(view), &commands) {
                (Some(it), _) => vec![process.pid.to_string(), it.tid.to_string(), name(&it.name)],
                (_, Some(it)) => vec![process.pid.to_string(), it.describe(process, room)],
                _ => vec![name(&process.name)],
            };
            cells.extend(texts.into_iter().map(Cell::from));
        }
        cells.extend(place_cells(view, grouping, row.place));
        cells
    };
    let rows = rows.iter().map(cells).collect();
    Table { columns, rows }
}
