// SPDX-License-Identifier: MIT OR Apache-2.0

//! What `top` shows at one time. A page owns its text, so it outlives the samples it was made from.

use crate::flat::{self, Row};
use crate::group::Task;
use crate::report::{calls, rows};
use crate::text::{Screen, Table};
use crate::{Grouping, Key, Order, View, graph};
use oxprof_profile::{BString, FileId};

/// What a page is about, and what a row leads to. It stays the same from one refresh to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    List(Key),
    /// The functions of a process or thread.
    Task(Key, Task),
    /// The functions of a file.
    File(FileId),
    /// The callers and callees of the routine with this file, symbol and start.
    Function(FileId, BString, u64),
}

#[derive(Debug, Default)]
pub(super) struct Page {
    pub heading: String,
    pub table: Table,
    /// Where each row leads.
    pub links: Vec<Option<Topic>>,
}

fn function(view: &View<'_>, routine: u32) -> Topic {
    let routine = view.code.routine(routine);
    Topic::Function(routine.file, routine.symbol.clone(), routine.start)
}

impl Page {
    pub fn new(view: &View<'_>, topic: &Topic, order: Order) -> Self {
        let all = |keys: &[Key]| flat::rows(view, Grouping::new(keys), order).into_iter();
        let (heading, key, rows): (_, _, Vec<Row>) = match *topic {
            Topic::List(key) => {
                let heading = match key {
                    Key::Process => "Processes",
                    Key::Thread => "Threads",
                    Key::File => "Files",
                    _ => "Functions",
                };
                (heading.to_owned(), key, all(&[key]).collect())
            }
            Topic::Task(key, task) => {
                let name = Grouping::new(&[key]).task_name(view, task);
                let rows = all(&[key, Key::Function]).filter(|row| row.task == task);
                let rows = rows.map(|row| Row {
                    task: Task::default(),
                    ..row
                });
                (
                    format!("Functions of {name}"),
                    Key::Function,
                    rows.collect(),
                )
            }
            Topic::File(file) => {
                let rows =
                    all(&[Key::Function]).filter(|row| view.code.routine(row.place).file == file);
                (
                    format!("Functions in {}", view.code.file_name(file)),
                    Key::Function,
                    rows.collect(),
                )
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
            Order::Count => view.counted(),
            Order::Name => "name",
        };
        Self {
            heading: format!("{heading} by {order}"),
            table: rows::table(
                view,
                Grouping::new(&[key]),
                &rows,
                Screen::of_stdout().width,
            ),
            links: rows.iter().map(link).map(Some).collect(),
        }
    }

    fn neighbours(view: &View<'_>, topic: &Topic) -> Self {
        let routines = 0..view.code.routines.len() as u32;
        let marked: Vec<bool> = routines.map(|it| function(view, it) == *topic).collect();
        let mut found = graph::neighbours(view, &marked);
        found.truncate(1);
        let links = found.iter().flat_map(|it| {
            let callers = it.callers.iter().map(|edge| edge.caller);
            let callees = it.callees.iter().map(|edge| Some(edge.callee));
            [None]
                .into_iter()
                .chain(callers)
                .chain([None])
                .chain(callees)
        });
        let heading = match view.has_callers() {
            true => "Callers and callees",
            false => "No callers were recorded: use -g",
        };
        Self {
            heading: heading.to_owned(),
            table: calls::neighbours(view, &found),
            links: links
                .map(|routine| routine.map(|it| function(view, it)))
                .collect(),
        }
    }
}
