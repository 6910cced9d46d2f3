// SPDX-License-Identifier: MIT OR Apache-2.0

//! Encodes and decodes the sections that describe the run as a whole: its origin, events, counts
//! and warnings.
//!
//! Each of these sections holds a complete value. The writer repeats the section as the value
//! changes, and the reader keeps the last one. Each `put_` function is followed by the `get_`
//! function that reads its output.

use crate::wire::{Column, Cursor, code};
use anyhow::{Result, ensure};
use oxprof_profile::{
    About, Allowance, CallGraph, Counts, Event, EventId, Id, Loss, Origin, Profile, Unit,
};

/// The most events of a recording.
const MAX_EVENTS: usize = 1 << 16;

const ORIGINS: &[Origin] = &[
    Origin::Driver,
    Origin::Perf,
    Origin::Arcs,
    Origin::Trace,
    Origin::PerfEvents,
];
const CALL_GRAPHS: &[CallGraph] = &[
    CallGraph::None,
    CallGraph::FramePointers,
    CallGraph::Table,
    CallGraph::Branches,
];
const UNITS: &[Unit] = &[Unit::Nanoseconds, Unit::Count];

/// Encodes all of `about` except the end time. That changes at every flush, and so is stored with
/// the counts.
pub fn put_about(about: &About) -> Column {
    let mut out = Column::default();
    out.number(code(ORIGINS, about.origin));
    out.number(code(CALL_GRAPHS, about.call_graph));
    out.texts(&about.command);
    out.text(&about.host);
    out.text(&about.kernel);
    out.number(about.machine);
    out.text(&about.processor);
    out.number(about.cpus);
    out.number(about.start);
    out.number(about.wall_start);
    out
}

pub fn get_about(section: Cursor<'_>, profile: &mut Profile, mut left: Allowance) -> Result<()> {
    let [mut input] = section.columns()?;
    profile.about = About {
        origin: input.choice(ORIGINS)?,
        call_graph: input.choice(CALL_GRAPHS)?,
        command: input.list(&mut left, Cursor::text)?,
        host: input.text()?,
        kernel: input.text()?,
        machine: input.small()?,
        processor: input.string()?,
        cpus: input.small()?,
        start: input.number()?,
        wall_start: input.number()?,
        end: profile.about.end,
        runs: 0,
    };
    Ok(())
}

pub fn put_events(events: &[Event]) -> Column {
    let mut out = Column::default();
    for event in events {
        out.text(&event.name);
        out.number(code(UNITS, event.unit));
        out.number(event.period);
        out.number(event.enabled);
        out.number(event.running);
    }
    out
}

pub fn get_events(section: Cursor<'_>, profile: &mut Profile) -> Result<()> {
    let [mut input] = section.columns()?;
    let mut index = 0;
    while !input.is_empty() {
        if index == profile.events.len() {
            ensure!(
                index < MAX_EVENTS,
                "there are more than {MAX_EVENTS} events"
            );
            profile.events.push(Event::default());
        }
        profile.events[EventId::from_index(index)] = Event {
            name: input.string()?,
            unit: input.choice(UNITS)?,
            period: input.number()?,
            enabled: input.number()?,
            running: input.number()?,
        };
        index += 1;
    }
    Ok(())
}

pub fn put_counts(profile: &Profile) -> Column {
    let counts = &profile.counts;
    let mut out = Column::default();
    out.number(profile.about.end);
    out.number(counts.recorded);
    out.number(counts.lost_elsewhere);
    out.number(counts.idle);
    out.number(counts.unrelated);
    out.number(counts.overruns);
    out.number(counts.cut);
    for (&cause, &count) in &counts.lost {
        out.number(cause as u8);
        out.number(count);
    }
    out
}

/// Decodes the counts. Losses with a cause that this release does not know count as lost elsewhere.
pub fn get_counts(section: Cursor<'_>, profile: &mut Profile) -> Result<()> {
    let [mut input] = section.columns()?;
    let counts = &mut profile.counts;
    profile.about.end = input.number()?;
    counts.recorded = input.number()?;
    counts.lost_elsewhere = input.number()?;
    counts.idle = input.number()?;
    counts.unrelated = input.number()?;
    counts.overruns = input.number()?;
    counts.cut = input.number()? != 0;
    counts.lost.clear();
    while !input.is_empty() {
        let (cause, count) = (input.small()?, input.number()?);
        match Loss::from_code(cause) {
            Some(cause) => drop(counts.lost.insert(cause, count)),
            None => counts.lost_elsewhere = counts.lost_elsewhere.saturating_add(count),
        }
    }
    Ok(())
}

/// Encodes the producer's own count of samples. Returns `None` if that count is not known.
pub fn put_taken(counts: &Counts) -> Option<Column> {
    let mut out = Column::default();
    out.number(counts.taken_by_producer?);
    out.number(counts.unaccounted);
    Some(out)
}

pub fn get_taken(section: Cursor<'_>, counts: &mut Counts) -> Result<()> {
    let [mut input] = section.columns()?;
    (counts.taken_by_producer, counts.unaccounted) = (Some(input.number()?), input.number()?);
    Ok(())
}

pub fn put_warnings(warnings: &[String]) -> Column {
    let mut out = Column::default();
    out.texts(warnings);
    out
}

pub fn get_warnings(section: Cursor<'_>, profile: &mut Profile, mut left: Allowance) -> Result<()> {
    let [mut input] = section.columns()?;
    profile.warnings = input.list(&mut left, Cursor::string)?;
    Ok(())
}
