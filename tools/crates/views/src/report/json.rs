// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a report as JSON. `Documentation/reports.rst` lists the keys.

use super::{Body, summary};
use crate::flat::Row;
use crate::graph::Edge;
use crate::group::{Task, name};
use crate::quality::{Note, Quality, run_notes};
use crate::text::Printer;
use crate::{Grouping, Key, View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, Profile};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::io;

/// The version of the JSON format. Raise it when a key is removed or changes its meaning.
pub(crate) const VERSION: u32 = 1;

/// The JSON object of one event.
#[derive(Serialize)]
pub(super) struct Event<'a> {
    #[serde(flatten)]
    facts: Value,
    rows: Rows<'a>,
}

/// The rows of one event. They are converted one at a time while they are written, because a tree
/// can have millions of them.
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

/// Makes the JSON object of `view`, whose rows are `body`.
pub(super) fn event<'a>(view: &'a View<'a>, body: &'a Body, grouping: Grouping) -> Event<'a> {
    let quality = Quality::of(view);
    let causes = quality.broken_by_cause.iter();
    let mut facts = view.to_json();
    facts["unfiltered"] = view.unfiltered.into();
    facts["kernel"] = quality.kernel.into();
    facts["unnamed"] = quality.unnamed.into();
    facts["broken"] = quality.broken.into();
    facts["broken_by_cause"] = causes.map(|(end, &weight)| (end.name(), weight)).collect();
    facts["notes"] = notes(quality.notes(view));
    let rows = Rows {
        view,
        body,
        grouping,
    };
    Event { facts, rows }
}

/// Writes one line with the facts of the whole run and the objects of its `events`.
pub(super) fn write(
    profile: &Profile,
    events: Vec<impl Serialize>,
    printer: &mut Printer,
) -> io::Result<()> {
    let counts = &profile.counts;
    let run = json!({
        "version": VERSION,
        "command": words(&profile.about.command),
        "wall_ns": summary::wall_time(profile),
        "taken": counts.taken(),
        "recorded": counts.recorded,
        "lost": counts.lost(),
        "lost_by_cause": counts.lost_by_cause(),
        "cut": counts.cut,
    });
    let run = with_caveats(run, profile);
    printer.json(&Report { run, events })
}

/// Adds to `object` the keys that say how far the whole of `profile` can be trusted.
pub(crate) fn with_caveats(mut object: Value, profile: &Profile) -> Value {
    object["overruns"] = profile.counts.overruns.into();
    object["notes"] = notes(run_notes(profile));
    object["warnings"] = profile.warnings.as_slice().into();
    object
}

fn words(words: &[BString]) -> Value {
    words.iter().map(|word| printable(word)).collect()
}

fn notes(notes: Vec<Note>) -> Value {
    notes.iter().map(ToString::to_string).collect()
}

impl From<Weight> for Value {
    fn from(weight: Weight) -> Self {
        json!({"count": weight.count, "cost": weight.cost})
    }
}

impl View<'_> {
    /// Returns a JSON object with the event's name and unit, and the sum of the view.
    pub(crate) fn to_json(self) -> Value {
        json!({
            "name": self.event.name,
            "unit": self.event.unit.name(),
            "counted": self.counted.name(),
            "total": Value::from(self.whole),
        })
    }
}

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            view,
            body,
            grouping,
        } = *self;
        let flat = |row: &Row| {
            let mut value = place(view, grouping, row.place);
            add_task(&mut value, view, grouping, row.task);
            value["self"] = row.own.into();
            value["total"] = view.knows_totals(grouping).then_some(row.total).into();
            value
        };
        match body {
            Body::Flat(rows) => serializer.collect_seq(rows.iter().map(flat)),
            Body::Tree(tree) => serializer.collect_seq(tree.branches.iter().map(|branch| {
                let mut value = json!({});
                match tree.task(branch) {
                    Some(task) => add_task(&mut value, view, grouping, task),
                    None => value = place(view, grouping, branch.label),
                }
                value["depth"] = branch.depth.into();
                value["self"] = branch.own.into();
                value["total"] = branch.total.into();
                value
            })),
            Body::Neighbours(found) => serializer.collect_seq(found.iter().map(|it| {
                let other = |routine: Option<u32>, edge: &Edge| {
                    let named = routine.map(|routine| place(view, grouping, routine));
                    let mut value = named.unwrap_or_else(|| json!({"function": null}));
                    value["total"] = edge.weight.into();
                    value
                };
                let mut value = flat(&it.row);
                let callers = it.callers.iter().map(|edge| other(edge.caller, edge));
                let callees = it.callees.iter().map(|edge| other(Some(edge.callee), edge));
                value["callers"] = callers.collect();
                value["callees"] = callees.collect();
                value
            })),
        }
    }
}

/// Returns an object with the keys that describe the place with the number `place`.
pub(super) fn place(view: &View<'_>, grouping: Grouping, place: u32) -> Value {
    let mut value = json!({});
    let Some(place) = grouping.place(view, place) else {
        return value;
    };
    value["file"] = view.code.file_name(place.file).into();
    value["path"] = printable(&view.profile.files[place.file].path).into();
    if let Some(routine) = place.routine {
        value["function"] = routine.name.as_str().into();
        let symbol = (!routine.symbol.is_empty()).then(|| printable(&routine.symbol));
        value["symbol"] = symbol.into();
        value["inlined"] = routine.inlined.into();
    }
    if grouping.what == Some(Key::Line) {
        value["holder"] = place.holder.map(|it| it.name.as_str()).into();
        value["source"] = place.line.map(|(source, _)| source).into();
        value["line"] = place.line.map(|(_, number)| number).into();
    }
    value
}

/// Adds the keys that describe `task` to the object `value`.
fn add_task(value: &mut Value, view: &View<'_>, grouping: Grouping, task: Task) {
    if let Some(times) = task.times(view) {
        (value["from_ns"], value["to_ns"]) = (times.start.into(), times.end.into());
    }
    if let Some(state) = task.state {
        value["state"] = state.name().into();
    }
    if grouping.cpu {
        value["cpu"] = task.cpu.into();
    }
    if let Some(host) = task.host(view) {
        value["host"] = host.into();
    }
    if let Some((name, path)) = task.cgroup(view) {
        (value["cgroup"], value["cgroup_name"]) =
            (Some(path).filter(|it| !it.is_empty()).into(), name.into());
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
