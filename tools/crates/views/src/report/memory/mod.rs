// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report --memory`: what IBS samples say about loads, stores, branches and fetches.

mod tables;

use super::{Options, json, rows, summary};
use crate::text::{Cell, Column, Screen, Style, Table, number};
use crate::{Data, Grouping, Key, View};
use anyhow::{Result, ensure};
use oxprof_ibs::Sums;
use oxprof_profile::LocationId;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::cmp::Reverse;
use std::io::{self, Write};

/// The rows of a table, unless `-n` says otherwise.
const ROWS: usize = 10;

/// What a row stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Subject {
    /// A number that the grouping gives.
    place: u32,
    /// The instruction, if rows are that fine.
    instruction: Option<LocationId>,
}

/// The sums of one event, at one fineness.
struct Listing {
    grouping: Grouping,
    by_instruction: bool,
    rows: Vec<(Subject, Sums)>,
}

impl Listing {
    fn new(view: &View<'_>, grouping: Grouping, by_instruction: bool) -> Self {
        let mut rows = FxHashMap::<_, Sums>::default();
        let mut instructions = FxHashMap::default();
        for (location, sums) in sums(view) {
            let site = *view
                .code
                .sites(location)
                .last()
                .expect("a location has a frame");
            let place = grouping.place_of(view, site);
            // Each process may have its own location for one instruction of one file.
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

    fn name(&self) -> &'static str {
        match self.grouping.what {
            _ if self.by_instruction => "instruction",
            Some(Key::File) => "file",
            Some(Key::Line) => "line",
            _ => "function",
        }
    }

    fn table(&self, view: &View<'_>, topic: &tables::Topic, whole: &Sums, limit: usize) -> Table {
        let mut table = Table::new(topic.columns.to_vec());
        table
            .columns
            .extend(self.by_instruction.then_some(Column::Figure("Offset")));
        table.columns.extend(rows::place_columns(self.grouping));
        let mut rows = Vec::from_iter(
            self.rows
                .iter()
                .filter(|row| (topic.rank)(&row.1) != [0, 0]),
        );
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

/// The sums of the samples that passed the filter, each with the instruction that was sampled.
fn sums<'a>(view: &View<'a>) -> impl Iterator<Item = (LocationId, &'a Sums)> + use<'a> {
    let (ibs, stacks) = (view.ibs, &view.profile.stacks);
    view.entries.iter().filter_map(move |entry| {
        let sums = ibs.get(&(entry.context, entry.stack))?;
        Some((stacks.location(entry.stack), sums))
    })
}

/// Whether `view` has anything for this report.
pub(super) fn applies(view: &View<'_>) -> bool {
    sums(view).next().is_some()
}

fn whole(view: &View<'_>) -> Sums {
    let mut whole = Sums::default();
    sums(view).for_each(|(_, sums)| whole += sums);
    whole
}

/// From the start of the file, if no function is known.
fn offset_in_function(view: &View<'_>, location: LocationId) -> u64 {
    let location = &view.profile.locations[location];
    let start = location.function.map(|it| view.profile.functions[it].start);
    location.offset.wrapping_sub(start.unwrap_or(0))
}

fn add_sums(value: &mut Value, sums: &Sums) {
    value["accesses"] = sums.accesses.into();
    value["sources"] = sums
        .sources()
        .map(|(source, served)| (source.name(), served))
        .collect();
    value["branches"] = sums.branches.into();
    value["fetches"] = sums.fetches.into();
}

/// By `--by`, or else by function and by instruction.
fn listings(view: &View<'_>, options: &Options) -> Vec<Listing> {
    let list = |by_instruction| Listing::new(view, options.grouping(), by_instruction);
    match options.by[..] {
        [] => vec![list(false), list(true)],
        _ => vec![list(false)],
    }
}

pub(super) fn write(
    data: &Data<'_>,
    options: &Options,
    screen: &Screen,
    out: &mut dyn Write,
) -> Result<()> {
    ensure!(
        !options.grouping().has_tasks(),
        "--memory groups by file, function or line; choose tasks with the filters, such as --process"
    );
    let views = Vec::from_iter(data.views().filter(applies));
    ensure!(
        !views.is_empty(),
        "--memory needs the registers of AMD IBS; record with `-e ibs_op,ibs_fetch`, or with \
         `perf record -R -e ibs_op//`"
    );
    if options.json {
        let events = views.iter().map(|view| event_json(view, options));
        return Ok(json::write_run(data.profile, events.collect(), out)?);
    }
    summary::write_run(data.profile, screen, out)?;
    for (index, view) in views.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        write_event(view, options, screen, out)?;
    }
    Ok(())
}

fn event_json(view: &View<'_>, options: &Options) -> Value {
    let (mut event, whole) = (view.to_json(), whole(view));
    event["unplaced"] = whole.unplaced.into();
    add_sums(&mut event, &whole);
    for listing in listings(view, options) {
        event[format!("{}s", listing.name())] =
            listing.to_json(view, options.limit.unwrap_or(usize::MAX));
    }
    event
}

fn write_event(
    view: &View<'_>,
    options: &Options,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    let whole = whole(view);
    summary::write_event(view, screen, out)?;
    screen.paragraph(out, Style::Plain, &tables::totals(&whole))?;
    if whole.unplaced > 0 {
        let count = number(whole.unplaced);
        let text = format!(
            "{count} samples are left out, as the hardware did not capture their instruction."
        );
        screen.paragraph(out, Style::Warm, &text)?;
    }
    let mut show = |title: &str, table: Table| {
        if table.rows.is_empty() {
            return Ok(());
        }
        writeln!(out)?;
        screen.paragraph(out, Style::Bold, title)?;
        table.write(out, screen)
    };
    show("Where loads were served", tables::sources(&whole))?;
    let listings = listings(view, options);
    for topic in &tables::TOPICS {
        for listing in &listings {
            let table = listing.table(view, topic, &whole, options.limit.unwrap_or(ROWS));
            show(&format!("{}, by {}", topic.title, listing.name()), table)?;
        }
    }
    let text = "Wait is a share of all cycles waited, and Cycles the mean of one wait.";
    screen.paragraph(out, Style::Dim, text)
}
