// SPDX-License-Identifier: MIT OR Apache-2.0

//! The default report: one screen of processes, files and functions.

use super::{rows, summary};
use crate::flat::{self, Row};
use crate::text::{Screen, Style, number};
use crate::{Data, Grouping, Key, Order, View};
use std::io::{self, Write};

/// The height that is assumed in a pipe, and the most that is used of a terminal.
const HEIGHT: usize = 48;

/// Functions are shown even if the screen has no room for them.
const LEAST_FUNCTIONS: usize = 5;

/// A table's heading and the blank line before it.
const FRAME: usize = 2;

pub(super) fn write(data: &Data<'_>, screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
    let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count();
    let (mut head, mut foot) = (Vec::new(), Vec::new());
    summary::write_run(data.profile, screen, &mut head)?;
    let hint = match data.profile.arcs[..] {
        [] if data.views().any(|view| super::memory::applies(&view)) => {
            "More: --memory, --by function|process|line"
        }
        [] => "More: --by function|process|line, --tree, --bottom-up, --callers FUNCTION",
        _ => "More: --by function, --sort count, --callers FUNCTION",
    };
    screen.paragraph(&mut foot, Style::Dim, hint)?;
    // One line is left for the shell's prompt.
    let height = screen
        .height
        .map_or(HEIGHT, |height| HEIGHT.min(height - 1));
    let room = height.saturating_sub(lines(&head) + lines(&foot)) / data.views().count();
    out.write_all(&head)?;
    for (index, view) in data.views().enumerate() {
        let mut intro = if index > 0 {
            b"\n".to_vec()
        } else {
            Vec::new()
        };
        summary::write_event(&view, screen, &mut intro)?;
        out.write_all(&intro)?;
        write_tables(&view, room.saturating_sub(lines(&intro)), screen, out)?;
    }
    out.write_all(&foot)
}

fn write_tables(
    view: &View<'_>,
    room: usize,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    let rows_by = |key| flat::rows(view, Grouping::new(&[key]), Order::Own);
    let mut show = |key, rows: &[Row]| {
        writeln!(out)?;
        let width = screen.width.or(Some(120));
        rows::table(view, Grouping::new(&[key]), rows, width).write(out, screen)
    };
    let (processes, functions) = (rows_by(Key::Process), rows_by(Key::Function));
    let mut files = rows_by(Key::File);
    files.retain(|row| view.share(row.own) >= 0.1);
    let most = (room / 8).max(2);
    let programs = if processes.len() > most {
        rows_by(Key::Program)
    } else {
        Vec::new()
    };
    // The other tables get what is left when functions have a third, in the order of their worth.
    let mut spare =
        room.saturating_sub(FRAME + 1 + LEAST_FUNCTIONS.max(room / 3).min(functions.len()));
    let mut used = FRAME;
    let mut allot = |rows: &[Row]| {
        let count = rows.len().min(most);
        let shown = count > 1 && FRAME + count <= spare;
        let lines = if shown { FRAME + count } else { 0 };
        (spare, used) = (spare - lines, used + lines);
        lines.saturating_sub(FRAME)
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
    let share = crate::text::percent(view.share(rest.iter().map(|row| row.own).sum()));
    let text = format!("{share:>5} in {} more functions", number(rest.len() as u64));
    writeln!(out, "{}", screen.paint(Style::Dim, &text))
}
