// SPDX-License-Identifier: MIT OR Apache-2.0

//! Pages for browsing a profile interactively, as `oxprof top` does.
//!
//! A [`Page`] is a table whose rows link to other pages: a process leads to its functions, and a
//! function to its callers and callees. The caller handles the keys and the drawing. It remembers
//! the [`Topic`] that the user is looking at, and makes the page again whenever the samples change.

use crate::activity::Course;
use crate::flat::{self, Row};
use crate::quality::{Quality, run_notes};
use crate::report::{calls, rows, summary};
use crate::text::{Cell, Column, Style, TextTable};
use crate::{Grouping, Key, Order, Task, View, graph};
use oxprof_profile::{BString, FileId, Holder, Sweep};

/// The most notes that a page shows. More would crowd out the rows, and a report has them all.
const MOST_NOTES: usize = 2;

/// What a page is about. A topic stays valid when a live profile grows and is analysed again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topic {
    /// All processes, threads, files or functions.
    List(Key),
    /// The functions of one process or thread.
    Task(Key, Task),
    /// The functions of one file.
    File(FileId),
    /// The callers and callees of the function that has this file, symbol and start.
    Function(FileId, BString, u64),
}

impl Holder for Topic {
    fn mark(&self, sweep: &mut Sweep) {
        match *self {
            Self::List(_) => {}
            Self::Task(_, task) => {
                task.process.inspect(|&id| sweep.processes.keep(id));
                task.thread.inspect(|&id| sweep.threads.keep(id));
            }
            Self::File(file) | Self::Function(file, ..) => sweep.files.keep(file),
        }
    }

    fn renumber(&mut self, sweep: &Sweep) {
        match self {
            Self::List(_) => {}
            Self::Task(_, task) => {
                task.process = task.process.and_then(|id| sweep.processes.new_id(id));
                task.thread = task.thread.and_then(|id| sweep.threads.new_id(id));
            }
            Self::File(file) | Self::Function(file, ..) => _ = sweep.files.update(file),
        }
    }
}

/// The contents of one screen. A page owns its text, so it outlives the view that it was made from.
#[derive(Debug, Default)]
pub struct Page {
    /// The lines above the heading: the event's total, and notes on losses and other problems.
    pub summary: Vec<Cell>,
    /// Says what the table shows.
    pub heading: String,
    /// All rows, whether or not they fit on the screen.
    pub table: TextTable,
    /// For each row, the topic that it leads to, if any.
    pub links: Vec<Option<Topic>>,
}

impl Page {
    /// Makes the page about `topic`. `width` is that of the screen, and decides how far command
    /// lines are shortened.
    pub fn new(view: &View<'_>, topic: &Topic, order: Order, width: Option<usize>) -> Self {
        let all = |keys: &[Key]| flat::rows(view, Grouping::new(keys), order).into_iter();
        let (heading, key, rows): (_, _, Vec<Row>) = match *topic {
            Topic::List(key) => {
                let heading = match key {
                    Key::Process => "Processes",
                    Key::Thread => "Threads",
                    Key::File => "Files",
                    Key::State => "States",
                    _ => "Functions",
                };
                (heading.to_owned(), key, all(&[key]).collect())
            }
            Topic::Task(key, task) => {
                let name = Grouping::new(&[key]).task_name(view, task);
                let mut rows = Vec::from_iter(all(&[key, Key::Function]));
                rows.retain_mut(|row| std::mem::take(&mut row.task) == task);
                (format!("Functions of {name}"), Key::Function, rows)
            }
            Topic::File(file) => {
                let name = view.code.file_name(file);
                let in_file = |row: &Row| view.code.routine(row.place).file == file;
                let rows = all(&[Key::Function]).filter(in_file).collect();
                (format!("Functions in {name}"), Key::Function, rows)
            }
            Topic::Function(..) => return Self::neighbours(view, topic),
        };
        let link = |row: &Row| match key {
            Key::Function => function(view, row.place),
            Key::File => Topic::File(FileId(row.place)),
            _ => Topic::Task(key, row.task),
        };
        let order = match order {
            Order::Own => "self",
            Order::Total => "total",
            Order::Count => view.counted.name(),
            Order::Name => "name",
        };
        Self {
            summary: summary_lines(view),
            heading: format!("{heading} by {order}"),
            table: rows::table(view, Grouping::new(&[key]), &rows, width),
            links: rows.iter().map(link).map(Some).collect(),
        }
    }

    /// Makes the page with the callers and callees of the function that `topic` names.
    fn neighbours(view: &View<'_>, topic: &Topic) -> Self {
        let routines = 0..view.code.routines.len() as u32;
        let marked: Vec<bool> = routines.map(|it| function(view, it) == *topic).collect();
        let mut found = graph::neighbours(view, &marked);
        found.truncate(1);
        // The rows of the function's total and of its own cost lead nowhere.
        let links = found.iter().flat_map(|it| {
            let callers = it.callers.iter().map(|edge| edge.caller);
            let callees = it.callees.iter().map(|edge| Some(edge.callee));
            std::iter::once(None)
                .chain(callers)
                .chain([None])
                .chain(callees)
        });
        let heading = if view.has_callers() {
            "Callers and callees"
        } else {
            "No callers were recorded: use -g"
        };
        Self {
            summary: summary_lines(view),
            heading: heading.to_owned(),
            table: calls::neighbours(view, &found),
            links: links.map(|it| Some(function(view, it?))).collect(),
        }
    }

    /// Keeps only the rows that have `text` in a name, a PID or a TID. Case is ignored.
    pub fn search(&mut self, text: &str) {
        let (text, TextTable { columns, rows }) = (text.to_lowercase(), &mut self.table);
        let has_text = |(cell, column): (&Cell, &Column)| {
            matches!(column, Column::Text(_) | Column::Figure("PID" | "TID"))
                && cell.text.to_lowercase().contains(&text)
        };
        let all = std::mem::take(rows).into_iter().zip(self.links.drain(..));
        let found = all.filter(|(cells, _)| cells.iter().zip(&*columns).any(has_text));
        (*rows, self.links) = found.unzip();
    }
}

/// Returns the topic that shows the callers and callees of `routine`.
fn function(view: &View<'_>, routine: u32) -> Topic {
    let routine = view.code.routine(routine);
    Topic::Function(routine.file, routine.symbol.clone(), routine.start)
}

fn summary_lines(view: &View<'_>) -> Vec<Cell> {
    let mut notes = run_notes(view.profile);
    notes.extend(Quality::of(view).notes(view));
    let notes = (notes.iter()).map(|note| Cell::styled(format!("! {note}"), Style::Warm));
    let total = std::iter::once(summary::total(view).into());
    let course = Course::of(view);
    let strip = course.as_ref().and_then(Course::strip).map(Cell::from);
    let hint = course.and_then(|it| it.hint());
    let hint = hint.map(|hint| Cell::styled(format!("! {hint}"), Style::Warm));
    let notes = hint.into_iter().chain(notes).take(MOST_NOTES);
    total.chain(strip).chain(notes).collect()
}
