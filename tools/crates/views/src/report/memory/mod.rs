// SPDX-License-Identifier: MIT OR Apache-2.0

//! The memory report, which shows what AMD IBS samples say about loads, stores, branches and
//! instruction fetches.
//!
//! The tally sums the IBS registers for each stack. This module adds those sums up by function and
//! by instruction, and [`tables`] defines the columns in which they are shown.

mod tables;

use super::{Settings, json, rows, summary};
use crate::text::{Cell, Column, Printer, Style, TextTable, number};
use crate::{Analysis, Grouping, Key, View};
use anyhow::{Result, ensure};
use oxprof_ibs::Sums;
use oxprof_profile::LocationId;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::cmp::Reverse;
use std::io;

/// The number of rows in each table, unless the settings give a limit.
const ROWS: usize = 10;

/// The code that a row stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Subject {
    /// The number of a [`Place`](crate::group::Place).
    place: u32,
    /// The instruction within the place, if the breakdown is by instruction.
    instruction: Option<LocationId>,
}

/// The IBS sums of one event, broken down by place or by instruction.
struct Breakdown {
    grouping: Grouping,
    by_instruction: bool,
    rows: Vec<(Subject, Sums)>,
}

impl Breakdown {
    fn new(view: &View<'_>, grouping: Grouping, by_instruction: bool) -> Self {
        let mut rows = FxHashMap::<_, Sums>::default();
        let mut instructions = FxHashMap::default();
        for (location, sums) in sums(view) {
            let frames = view.code.frames(location);
            let place = grouping.place_of(view, frames[frames.len() - 1]);
            // Different processes may have different locations for the same instruction. The first
            // of those stands for them all.
            let offset = view.profile.locations[location].offset;
            let instruction =
                by_instruction.then(|| *instructions.entry((place, offset)).or_insert(location));
            *rows.entry(Subject { place, instruction }).or_default() += sums;
        }
        let mut rows = Vec::from_iter(rows);
        rows.sort_unstable_by_key(|row| row.0);
        Self {
            grouping,
            by_instruction,
            rows,
        }
    }

    /// Returns the word for what one row stands for.
    fn name(&self) -> &'static str {
        match self.grouping.what {
            _ if self.by_instruction => "instruction",
            Some(Key::File) => "file",
            Some(Key::Line) => "line",
            _ => "function",
        }
    }

    /// Makes the table of the first `limit` rows for `topic`. `whole` holds the event's sums.
    fn table(
        &self,
        view: &View<'_>,
        topic: &tables::Topic,
        whole: &Sums,
        limit: usize,
    ) -> TextTable {
        let mut columns = topic.columns.to_vec();
        columns.extend(self.by_instruction.then_some(Column::Figure("Offset")));
        columns.extend(rows::place_columns(self.grouping));
        let mut table = TextTable::new(columns);
        let mut rows = Vec::from_iter(&self.rows);
        rows.retain(|row| (topic.rank)(&row.1) != [0, 0]);
        rows.sort_by_key(|row| Reverse((topic.rank)(&row.1)));
        for (subject, sums) in rows.into_iter().take(limit) {
            let mut cells = (topic.cells)(sums, whole);
            let offset = subject.instruction.map(|it| offset_in_function(view, it));
            cells.extend(offset.map(|offset| Cell::from(format!("+{offset:#x}"))));
            cells.extend(rows::place_cells(view, self.grouping, subject.place));
            table.rows.push(cells);
        }
        table
    }

    fn to_json(&self, view: &View<'_>, limit: usize) -> Value {
        let mut rows = Vec::from_iter(&self.rows);
        rows.sort_by_key(|row| Reverse(tables::TOPICS.each_ref().map(|it| (it.rank)(&row.1))));
        let row = |(subject, sums): &(Subject, Sums)| {
            let mut value = json::place(view, self.grouping, subject.place);
            if let Some(location) = subject.instruction {
                value["offset"] = format!("{:#x}", offset_in_function(view, location)).into();
            }
            add_sums(&mut value, sums);
            value
        };
        rows.into_iter().take(limit).map(row).collect()
    }
}

/// Returns the IBS sums of the view's entries, each with the instruction that was sampled.
fn sums<'a>(view: &View<'a>) -> impl Iterator<Item = (LocationId, &'a Sums)> + use<'a> {
    let (ibs, stacks) = (&view.tally.ibs, &view.profile.stacks);
    view.entries.iter().filter_map(move |entry| {
        let sums = ibs.get(&(entry.context, entry.stack))?;
        Some((stacks.location(entry.stack), sums))
    })
}

/// Returns whether any sample of `view` has IBS registers.
pub(super) fn applies(view: &View<'_>) -> bool {
    sums(view).next().is_some()
}

/// Returns the IBS sums of the whole view.
fn whole(view: &View<'_>) -> Sums {
    let mut whole = Sums::default();
    sums(view).for_each(|(_, sums)| whole += sums);
    whole
}

/// Returns the offset of `location` from the start of its function, or from the start of its file
/// if no function is known.
fn offset_in_function(view: &View<'_>, location: LocationId) -> u64 {
    let location = &view.profile.locations[location];
    let start = location.function.map(|it| view.profile.functions[it].start);
    location.offset.wrapping_sub(start.unwrap_or(0))
}

/// Adds the keys for `sums` to the JSON object `value`.
fn add_sums(value: &mut Value, sums: &Sums) {
    value["accesses"] = sums.accesses.into();
    let sources = sums.sources().map(|(it, served)| (it.name(), served));
    value["sources"] = sources.collect();
    value["branches"] = sums.branches.into();
    value["fetches"] = sums.fetches.into();
}

/// Returns the breakdown by the settings' keys. If they have none, returns one by function and one
/// by instruction.
fn breakdowns(view: &View<'_>, settings: &Settings) -> Vec<Breakdown> {
    let make = |by_instruction| Breakdown::new(view, settings.grouping(), by_instruction);
    match settings.by[..] {
        [] => vec![make(false), make(true)],
        _ => vec![make(false)],
    }
}

/// Writes the memory report of each event that has IBS samples.
pub(super) fn write(analysis: &Analysis, settings: &Settings, printer: &mut Printer) -> Result<()> {
    ensure!(
        !settings.grouping().has_tasks(),
        "--memory groups by file, function or line; choose tasks with the filters, such as --process"
    );
    let views = Vec::from_iter(analysis.views().filter(applies));
    ensure!(
        !views.is_empty(),
        "--memory needs the registers of AMD IBS; record with `-e ibs_op,ibs_fetch`, or with \
         `perf record -R -e ibs_op//`"
    );
    if settings.json {
        let events = views.iter().map(|view| event_json(view, settings));
        return Ok(json::write(analysis.profile, events.collect(), printer)?);
    }
    summary::write_run(analysis.profile, printer)?;
    for (index, view) in views.iter().enumerate() {
        printer.section(index)?;
        write_event(view, settings, printer)?;
    }
    Ok(())
}

fn event_json(view: &View<'_>, settings: &Settings) -> Value {
    let (mut event, whole) = (view.to_json(), whole(view));
    event["unplaced"] = whole.unplaced.into();
    add_sums(&mut event, &whole);
    let limit = settings.limit.unwrap_or(usize::MAX);
    for breakdown in breakdowns(view, settings) {
        event[format!("{}s", breakdown.name())] = breakdown.to_json(view, limit);
    }
    event
}

fn write_event(view: &View<'_>, settings: &Settings, printer: &mut Printer) -> io::Result<()> {
    let whole = whole(view);
    summary::write_event(view, printer)?;
    printer.paragraph(Style::Plain, &tables::totals(&whole))?;
    if whole.unplaced > 0 {
        let count = number(whole.unplaced);
        let text = format!(
            "{count} samples are left out, as the hardware did not capture their instruction."
        );
        printer.paragraph(Style::Warm, &text)?;
    }
    let mut show = |title: &str, table: TextTable| {
        if table.rows.is_empty() {
            return Ok(());
        }
        printer.line("")?;
        printer.paragraph(Style::Bold, title)?;
        printer.table(&table)
    };
    show("Where loads were served", tables::sources(&whole))?;
    let breakdowns = breakdowns(view, settings);
    for topic in &tables::TOPICS {
        for breakdown in &breakdowns {
            let table = breakdown.table(view, topic, &whole, settings.limit.unwrap_or(ROWS));
            show(&format!("{}, by {}", topic.title, breakdown.name()), table)?;
        }
    }
    let text = "Wait is a share of all cycles waited, and Cycles the mean of one wait.";
    printer.paragraph(Style::Dim, text)
}
