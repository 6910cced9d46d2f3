// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes the table of a flat profile, and the columns that other tables share with it.

use crate::flat::Row;
use crate::group::name;
use crate::text::{Cell, Column, Commands, Style, TextTable, number, percent};
use crate::view::Counted;
use crate::{Grouping, Key, View, Weight};
use oxprof_profile::Unit;

/// Returns the columns for a cost and a count, which [`amounts`] fills.
pub(crate) fn amount_columns(view: &View<'_>) -> [Column; 2] {
    let cost = match view.event.unit {
        Unit::Nanoseconds => "Time",
        Unit::Count => "Events",
    };
    let count = match view.counted {
        Counted::Samples => "Samples",
        Counted::Executions => "Executed",
        Counted::Calls => "Calls",
    };
    [cost, count].map(Column::Figure)
}

pub(crate) fn amounts(view: &View<'_>, weight: Weight) -> [Cell; 2] {
    [view.cost(weight.cost).into(), number(weight.count).into()]
}

/// Returns the columns that name a place, which [`place_cells`] fills.
pub(crate) fn place_columns(grouping: Grouping) -> Vec<Column> {
    let headings: &[_] = match grouping.what {
        None => &[],
        Some(Key::File) => &["File"],
        Some(Key::Line) => &["Function", "Line"],
        Some(_) => &["File", "Function"],
    };
    headings.iter().copied().map(Column::Text).collect()
}

/// Returns the cells that name the place with the number `place`.
pub(crate) fn place_cells(view: &View<'_>, grouping: Grouping, place: u32) -> Vec<Cell> {
    let Some(place) = grouping.place(view, place) else {
        return Vec::new();
    };
    let in_kernel = view.profile.files[place.file].kind.is_kernel();
    let style = in_kernel.then_some(Style::Kernel);
    let styled = |text: &str| Cell::styled(text, style.unwrap_or_default());
    let file = view.code.file_name(place.file);
    let Some(function) = place.routine.map(|routine| match place.holder {
        Some(holder) => styled(&format!("{} in {}", routine.name, holder.name)),
        None => styled(&routine.name),
    }) else {
        return vec![styled(file)];
    };
    if grouping.what != Some(Key::Line) {
        return vec![Cell::styled(file, Style::Dim), function];
    }
    let line = match place.line {
        Some((source, number)) => styled(&format!("{}:{number}", short_path(source))),
        None => Cell::styled(format!("(no line in {file})"), Style::Dim),
    };
    vec![function, line]
}

/// Returns the last two components of `path`. One would not do, because many source files are
/// called `mod.rs` or `main.c`.
fn short_path(path: &str) -> &str {
    let slash = path.rmatch_indices('/').nth(1);
    slash.map_or(path, |(at, _)| &path[at + 1..])
}

/// Makes the table of `rows`. `width` is that of the screen, and is used only to decide how far to
/// shorten command lines.
pub(crate) fn table(
    view: &View<'_>,
    grouping: Grouping,
    rows: &[Row],
    width: Option<usize>,
) -> TextTable {
    // The total is worth a column only if it can differ from the own cost.
    let totals = grouping.what.is_some() && view.knows_totals(grouping) && view.has_callers();
    // For call arcs the total is also given as a cost, since that is what a call takes.
    let total_costs = totals && view.counts_calls();
    let mut columns = vec![Column::Figure("Self")];
    let [cost, count] = amount_columns(view);
    if total_costs {
        columns.extend([cost, Column::Figure("Total"), cost, count]);
    } else {
        columns.extend([cost, count]);
        columns.extend(totals.then_some(Column::Figure("Total")));
    }
    columns.extend(grouping.time.then_some(Column::Figure("Seconds")));
    columns.extend(grouping.state.then_some(Column::Text("State")));
    columns.extend(grouping.cpu.then_some(Column::Figure("CPU")));
    columns.extend(grouping.host.then_some(Column::Text("Host")));
    columns.extend(grouping.cgroup.then_some(Column::Text("Cgroup")));
    // Several cgroups can belong to one unit or container.
    let paths = grouping.cgroup && grouping.who.is_none() && grouping.what.is_none();
    columns.extend(paths.then_some(Column::Text("Path")));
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
        if total_costs {
            cells.extend([cost, total, view.cost(row.total.cost).into(), count]);
        } else {
            cells.extend([cost, count]);
            cells.extend(totals.then_some(total));
        }
        cells.extend(
            row.task
                .times(view)
                .map(|it| crate::time::spell(&it).into()),
        );
        cells.extend(row.task.state.map(|state| state.name().into()));
        if grouping.cpu {
            let cpu = row.task.cpu.map_or("?".to_owned(), |cpu| cpu.to_string());
            cells.push(cpu.into());
        }
        cells.extend(row.task.host(view).map(Cell::from));
        if let Some((name, path)) = row.task.cgroup(view) {
            cells.push(name.into());
            cells.extend(paths.then(|| Cell::styled(path, Style::Dim)));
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
    TextTable { columns, rows }
}
