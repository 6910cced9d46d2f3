// SPDX-License-Identifier: MIT OR Apache-2.0

//! The default report, which fits the costliest processes, files and functions on one screen.

use super::{rows, summary};
use crate::activity::Course;
use crate::flat::{self, Row};
use crate::text::{Cell, Column, Printer, Style, TextTable, duration, number, percent};
use crate::waits::{self, Idlers};
use crate::{Analysis, Grouping, Key, Order, View, waiting_note};
use oxprof_profile::ThreadState;
use std::io;

/// The most lines that the overview takes. It is also the height that is assumed for a pipe.
const HEIGHT: usize = 48;

/// This many functions are shown even if the screen has no room for them.
const LEAST_FUNCTIONS: usize = 5;

/// The lines that a table takes besides its rows: its heading, and a blank line before that.
const TABLE_OVERHEAD: usize = 2;

/// Writes the overview, and shares the screen's lines equally among the events.
pub(super) fn write(analysis: &Analysis<'_>, printer: &mut Printer) -> io::Result<()> {
    summary::write_run(analysis.profile, printer)?;
    let hint = if analysis.views().any(|view| view.counts_calls()) {
        "More: --by function, --sort count, --callers FUNCTION"
    } else if analysis.views().any(|view| view.measures_waiting()) {
        "More: --wakers FUNCTION, --by state|thread|time, --state STATE, --tree"
    } else if analysis.views().any(|view| super::memory::applies(&view)) {
        "More: --memory, --by function|process|line"
    } else {
        "More: --by function|process|line, --tree, --bottom-up, --callers FUNCTION"
    };
    // One line of the screen is left for the shell's prompt.
    let height = (printer.screen.height).map_or(HEIGHT, |it| HEIGHT.min(it.saturating_sub(1)));
    let taken = printer.lines + printer.screen.wrap(hint).len();
    let room = height.saturating_sub(taken) / analysis.views().count();
    for (index, view) in analysis.views().enumerate() {
        let end = printer.lines + room;
        printer.section(index)?;
        summary::write_event(&view, printer)?;
        let totals = [(view.event, view.unfiltered.cost)];
        summary::write_notes(waiting_note(view.profile, totals).as_slice(), printer)?;
        if let Some(course) = Course::of(&view) {
            let (strip, hint) = (course.strip(), course.hint());
            (strip.iter()).try_for_each(|it| printer.paragraph(Style::Plain, it))?;
            (hint.iter()).try_for_each(|it| printer.paragraph(Style::Warm, &format!("! {it}")))?;
        }
        if !view.measures_waiting() {
            write_tables(&view, end.saturating_sub(printer.lines), printer)?;
            continue;
        }
        write_idlers(&view, &analysis.idlers, printer)?;
        let entries = &view.entries_in(ThreadState::Running);
        let parts = if entries.is_empty() { 1 } else { 2 };
        write_waits(&view, end.saturating_sub(printer.lines) / parts, printer)?;
        if !entries.is_empty() {
            printer.line("")?;
            printer.paragraph(Style::Bold, "While running")?;
            write_tables(
                &View { entries, ..view },
                end.saturating_sub(printer.lines),
                printer,
            )?;
        }
    }
    printer.paragraph(Style::Dim, hint)
}

/// Says which threads have been left out of `view` for doing nothing.
fn write_idlers(view: &View<'_>, idlers: &Idlers, printer: &mut Printer) -> io::Result<()> {
    let Some(site) = idlers.site.filter(|_| view.event.is_wall()) else {
        return Ok(());
    };
    let (time, site) = (duration(idlers.weight.cost), site.name(view.code));
    let which = match idlers.threads {
        1 => format!("1 thread that only slept ({time}), in {site}"),
        all => format!(
            "{} threads that only slept ({time}), most in {site}",
            number(all as u64)
        ),
    };
    printer.paragraph(
        Style::Dim,
        &format!("Left out: {which}. --by thread shows all."),
    )
}

/// Writes the costliest waits of `view` in at most `room` lines.
fn write_waits(view: &View<'_>, room: usize, printer: &mut Printer) -> io::Result<()> {
    let heading = match view.tally.filter.wakers[..] {
        [] => "Waiting in",
        _ => "Woken by",
    };
    let [time, _] = rows::amount_columns(view);
    let columns = vec![
        Column::Figure("Share"),
        time,
        Column::Text("State"),
        Column::Text(heading),
    ];
    let waits = waits::by_site(view).into_iter();
    let waits = waits.take(room.saturating_sub(TABLE_OVERHEAD).max(LEAST_FUNCTIONS));
    let rows = Vec::from_iter(waits.map(|(weight, state, site)| {
        let site = site.map_or("the queue for a CPU".into(), |it| it.name(view.code));
        let (share, time) = (Cell::share(view.share(weight)), view.cost(weight.cost));
        vec![share, time.into(), state.name().into(), site.into()]
    }));
    if rows.is_empty() {
        return Ok(());
    }
    printer.line("")?;
    printer.table(&TextTable { columns, rows })
}

/// Writes as many tables and rows of `view` as fit in `room` lines.
fn write_tables(view: &View<'_>, room: usize, printer: &mut Printer) -> io::Result<()> {
    let rows_by = |key| {
        let grouping = Grouping::new(&[key]);
        let mut rows = flat::sums(view, grouping);
        flat::sort(view, grouping, Order::Own, &mut rows, HEIGHT);
        rows
    };
    let mut show = |key, rows: &[Row]| {
        printer.line("")?;
        let width = printer.screen.width.or(Some(120));
        printer.table(&rows::table(view, Grouping::new(&[key]), rows, width))
    };
    let (processes, functions) = (rows_by(Key::Process), rows_by(Key::Function));
    let mut files = rows_by(Key::File);
    files.retain(|row| view.share(row.own) >= 0.1);
    let most = (room / 8).max(2);
    // Programs are worth a table only if the processes are too many to list.
    let programs = (processes.len() > most).then(|| rows_by(Key::Program));
    let programs = programs.unwrap_or_default();
    // A third of the room is kept for functions. The rest goes to processes first, then to files
    // and then to programs. A table with one row would say nothing, so it is left out.
    let kept = TABLE_OVERHEAD + 1 + LEAST_FUNCTIONS.max(room / 3).min(functions.len());
    let (mut spare, mut used) = (room.saturating_sub(kept), TABLE_OVERHEAD);
    let mut allot = |rows: &[Row]| {
        let count = rows.len().min(most);
        let shown = count > 1 && TABLE_OVERHEAD + count <= spare;
        let lines = if shown { TABLE_OVERHEAD + count } else { 0 };
        (spare, used) = (spare - lines, used + lines);
        lines.saturating_sub(TABLE_OVERHEAD)
    };
    let [process_rows, file_rows, program_rows] =
        [&processes, &files, &programs].map(|it| allot(it));
    for (key, rows) in [
        (Key::Program, &programs[..program_rows]),
        (Key::Process, &processes[..process_rows]),
        (Key::File, &files[..file_rows]),
    ] {
        if !rows.is_empty() {
            show(key, rows)?;
        }
    }
    let room = room.saturating_sub(used);
    if functions.len() <= room.max(LEAST_FUNCTIONS) {
        return show(Key::Function, &functions);
    }
    let (shown, rest) = functions.split_at(room.saturating_sub(1).max(LEAST_FUNCTIONS));
    show(Key::Function, shown)?;
    let share = percent(view.share(rest.iter().map(|row| row.own).sum()));
    let text = format!("{share:>5} in {} more functions", number(rest.len() as u64));
    printer.line(&printer.screen.paint(Style::Dim, &text))
}
