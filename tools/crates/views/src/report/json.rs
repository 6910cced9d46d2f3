// SPDX-License-Identifier: MIT OR Apache-2.0

//! A report as JSON. `Documentation/reports.rst` lists the keys.

use super::{Body, summary};
use crate::flat::{self, Row};
use crate::group::{Task, name};
use crate::health::{Health, run_notes};
use crate::{Grouping, Key, View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, Profile};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::io::{self, Write};

/// Rises when a key is removed or changes its meaning.
pub(crate) const VERSION: u32 = 1;

/// One event. Its rows are made as they are written, since a tree can have millions.
#[derive(Serialize)]
struct Event<'a> {
    #[serde(flatten)]
    facts: Value,
    rows: Rows<'a>,
}

struct Rows<'a> {
    view: &'a View<'a>,
    body: &'a Body,
    grouping: Grouping,
}

#[derive(Serialize)]
struct Report<E> {
    #[serde(flatten)]
    run: Value,
    events: Vec<E>,
}

pub(super) fn write<'a>(
    profile: &Profile,
    bodies: impl Iterator<Item = (&'a View<'a>, &'a Body)>,
    grouping: Grouping,
    out: &mut dyn Write,
) -> io::Result<()> {
    let events = bodies.map(|(view, body)| Event {
        facts: facts(view),
        rows: Rows {
            view,
            body,
            grouping,
        },
    });
    write_run(profile, events.collect(), out)
}

/// Writes what holds for the whole run, and `events`.
pub(super) fn write_run(
    profile: &Profile,
    events: Vec<impl Serialize>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let counts = &profile.counts;
    let mut causes: Value = counts
        .lost
        .iter()
        .map(|(loss, &count)| (loss.name(), count))
        .collect();
    if counts.lost_elsewhere > 0 {
        causes["elsewhere"] = counts.lost_elsewhere.into();
    }
    let run = json!({
        "version": VERSION,
        "command": words(&profile.about.command),
        "wall_ns": summary::wall_time(profile),
        "taken": counts.taken(),
        "recorded": counts.recorded,
        "lost": counts.lost(),
        "lost_by_cause": causes,
        "cut": counts.cut,
        "notes": notes(run_notes(profile)),
    });
    serde_json::to_writer(&mut *out, &Report { run, events })?;
    writeln!(out)
}

fn words(words: &[BString]) -> Value {
    words.iter().map(|word| printable(word)).collect()
}

fn notes(notes: Vec<crate::health::Note>) -> Value {
    notes.iter().map(ToString::to_string).collect()
}

impl From<Weight> for Value {
    fn from(weight: Weight) -> Self {
        json!({"count": weight.count, "cost": weight.cost})
    }
}

impl View<'_> {
    /// The event's name and unit, and its sum.
    pub(crate) fn to_json(self) -> Value {
        json!({
            "name": self.event.name,
            "unit": self.event.unit.name(),
            "counted": self.counted(),
            "total": Value::from(self.whole),
        })
    }
}

fn facts(view: &View<'_>) -> Value {
    let health = Health::of(view);
    let causes = health.broken_by_cause.iter();
    let mut event = view.to_json();
    event["unfiltered"] = view.offered.into();
    event["kernel"] = health.kernel.into();
    event["unnamed"] = health.unnamed.into();
    event["broken"] = health.broken.into();
    event["broken_by_cause"] = causes.map(|(end, &weight)| (end.name(), weight)).collect();
    event["notes"] = notes(health.notes(view));
    event
}

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            view,
            body,
            grouping,
        } = *self;
        let has_totals = !view.has_arcs() || flat::has_totals(view, grouping);
        let flat = |row: &Row| {
            let mut value = place(view, grouping, row.place);
            add_task(&mut value, view, grouping, row.task);
            value["self"] = row.own.into();
            value["total"] = has_totals.then_some(row.total).into();
            value
        };
        match body {
            Body::Flat(rows) => serializer.collect_seq(rows.iter().map(flat)),
            Body::Tree(listing) => serializer.collect_seq(listing.branches.iter().map(|branch| {
                let mut value = json!({});
                match listing.task(branch) {
                    Some(task) => add_task(&mut value, view, grouping, task),
                    None => value = place(view, grouping, branch.label),
                }
                value["depth"] = branch.depth.into();
                value["self"] = branch.own.into();
                value["total"] = branch.total.into();
                value
            })),
            Body::Neighbours(found) => serializer.collect_seq(found.iter().map(|it| {
                let other = |routine: Option<u32>, weight: Weight| {
                    let named = routine.map(|routine| place(view, grouping, routine));
                    let mut value = named.unwrap_or_else(|| json!({"function": null}));
                    value["total"] = weight.into();
                    value
                };
                let mut value = flat(&it.row);
                value["callers"] = it
                    .callers
                    .iter()
                    .map(|it| other(it.caller, it.weight))
                    .collect();
                value["callees"] = it
                    .callees
                    .iter()
                    .map(|it| other(Some(it.callee), it.weight))
                    .collect();
                value
            })),
        }
    }
}

pub(super) fn place(view: &View<'_>, grouping: Grouping, place: u32) -> Value {
    let mut value = json!({});
    let Some(place) = grouping.place(view, place) else {
        return value;
    };
    value["file"] = view.code.file_name(place.file).into();
    value["path"] = printable(&view.profile.files[place.file].path).into();
    if let Some(routine) = place.routine {
        value["function"] = routine.name.as_str().into();
        value["symbol"] = (!routine.symbol.is_empty())
            .then(|| printable(&routine.symbol))
            .into();
        value["inlined"] = routine.inlined.into();
    }
    if grouping.what == Some(Key::Line) {
        value["source"] = place.line.map(|(source, _)| source).into();
        value["line"] = place.line.map(|(_, number)| number).into();
    }
    value
}

fn add_task(value: &mut Value, view: &View<'_>, grouping: Grouping, task: Task) {
    if grouping.cpu {
        value["cpu"] = task.cpu.into();
    }
    if let Some(process) = task.process(view) {
        value["program"] = name(&process.name).into();
        if grouping.who != Some(Key::Program) {
            value["pid"] = process.pid.into();
            value["parent"] = process.parent.into();
            value["command"] = words(&process.arguments);
        }
    }
    if let Some(thread) = task.thread(view) {
        value["tid"] = thread.tid.into();
        value["thread"] = name(&thread.name).into();
    }
}
