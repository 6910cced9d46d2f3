// SPDX-License-Identifier: MIT OR Apache-2.0

//! Pages for browsing a profile interactively, as `oxprof top` does.
//!
//! A [`Page`] is a table whose rows link to other pages: a process leads to its functions, and a
//! function to its callers and callees. The caller handles the keys and the drawing. It remembers
//! the [`Topic`] that the user is looking at, and makes the page again whenever the samples change.

use crate::activity::Course;
use crate::flat::{self, Row};
use crate::quality::{Quality, run_notes};
use crate::report::{self, calls, rows, summary};
use crate::text::{Cell, Column, Style, TextTable};
use crate::{Grouping, Key, Order, Task, View, annotate, graph};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, FileId, Holder, Sweep};
use oxprof_symbols::Search;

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
    /// The lines and instructions of such a function.
    Listing(FileId, BString, u64),
    /// The call tree, which is bottom-up if this is set.
    Tree(bool),
}

impl Topic {
    /// The topic that annotates the function that this one is about, if it is about one.
    pub fn listing(&self) -> Option<Self> {
        let Self::Function(file, symbol, start) = self.clone() else {
            return None;
        };
        Some(Self::Listing(file, symbol, start))
    }
}

impl Holder for Topic {
    fn mark(&self, sweep: &mut Sweep) {
        match *self {
            Self::List(_) | Self::Tree(_) => {}
            Self::Task(_, task) => {
                task.process.inspect(|&id| sweep.processes.keep(id));
                task.thread.inspect(|&id| sweep.threads.keep(id));
            }
            Self::File(file) | Self::Function(file, ..) | Self::Listing(file, ..) => {
                sweep.files.keep(file)
            }
        }
    }

    fn renumber(&mut self, sweep: &Sweep) {
        match self {
            Self::List(_) | Self::Tree(_) => {}
            Self::Task(_, task) => {
                task.process = task.process.and_then(|id| sweep.processes.new_id(id));
                task.thread = task.thread.and_then(|id| sweep.threads.new_id(id));
            }
            Self::File(file) | Self::Function(file, ..) | Self::Listing(file, ..) => {
                _ = sweep.files.update(file)
            }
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
    /// The row at which the user should begin to read.
    pub first: usize,
}

impl Page {
    /// Makes the page about `topic`. `width` is that of the screen, and decides how far command
    /// lines are shortened. `search` finds the files for a listing.
    pub fn new(
        view: &View<'_>,
        topic: &Topic,
        order: Order,
        width: Option<usize>,
        search: &Search,
    ) -> Self {
        let all = |keys: &[Key]| flat::rows(view, Grouping::new(keys), order).into_iter();
        let (heading, key, rows): (_, _, Vec<Row>) = match *topic {
            Topic::List(key) => {
                let heading = match key {
                    Key::Process => "Processes",
                    Key::Thread => "Threads",
                    Key::File => "Files",
                    Key::State => "States",
                    Key::Cgroup => "Cgroups",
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
            Topic::Listing(..) => return Self::listing(view, topic, search),
            Topic::Tree(bottom_up) => return Self::tree(view, bottom_up),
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
            first: 0,
        }
    }

    fn tree(view: &View<'_>, bottom_up: bool) -> Self {
        let (table, routines) = report::browsable_tree(view, bottom_up);
        Self {
            summary: summary_lines(view),
            heading: format!(
                "Call tree, each {} below its function",
                if bottom_up { "caller" } else { "callee" }
            ),
            table,
            links: routines
                .into_iter()
                .map(|it| Some(function(view, it?)))
                .collect(),
            first: 0,
        }
    }

    /// Makes the page that annotates the function that `topic` names. It opens at the costliest line.
    fn listing(view: &View<'_>, topic: &Topic, search: &Search) -> Self {
        let settings = annotate::Settings {
            search,
            source_dirs: &[],
            intel: false,
        };
        let mut routines = 0..view.code.routines.len() as u32;
        let routine = routines.find(|&it| function(view, it).listing().as_ref() == Some(topic));
        let lines = routine.map_or(Ok(Vec::new()), |it| annotate::lines_of(*view, it, settings));
        let lines = lines
            .unwrap_or_else(|error| vec![format!("! {}", printable(error.to_string().as_bytes()))]);
        let share = |line: &str| {
            line.trim_start()
                .split_once('%')
                .and_then(|it| it.0.parse::<f64>().ok())
        };
        let costliest = (0..lines.len())
            .rev()
            .max_by_key(|&at| share(&lines[at]).map(|it| (it * 10.0) as u64));
        let mut table = TextTable::new(vec![Column::Text("")]);
        table
            .rows
            .extend(lines.iter().map(|line| vec![Cell::from(line.as_str())]));
        Self {
            summary: Vec::new(),
            heading: "Lines and instructions".into(),
            table,
            links: vec![None; lines.len()],
            first: costliest.unwrap_or(0),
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
            first: 0,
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
