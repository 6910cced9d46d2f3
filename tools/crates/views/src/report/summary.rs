// SPDX-License-Identifier: MIT OR Apache-2.0

//! The lines at the head of every report, which say what ran, for how long, and how far the figures
//! can be trusted.

use crate::View;
use crate::quality::{Note, Quality, run_notes};
use crate::text::{
    Printer, Style, command_line, duration, magnitude, number, percent, shorten, width,
};
use crate::view::Counted;
use oxprof_profile::text::printable;
use oxprof_profile::{Origin, Profile, Unit};
use std::io;

/// Returns how long the run took, in nanoseconds, if that is known.
pub(crate) fn wall_time(profile: &Profile) -> Option<u64> {
    let about = &profile.about;
    about.end.checked_sub(about.start).filter(|&time| time > 0)
}

/// Returns a title for `profile`: the command that was profiled, or else the name of its only
/// process, or else the number of its processes.
pub fn subject(profile: &Profile) -> String {
    if !profile.about.command.is_empty() {
        return command_line(&profile.about.command);
    }
    match profile.processes.rows() {
        [only] => crate::group::name(&only.name),
        all => format!("{} processes", number(all.len() as u64)),
    }
}

/// Writes the lines that apply to all events: the subject, the number of samples and the losses.
pub(crate) fn write_run(profile: &Profile, printer: &mut Printer) -> io::Result<()> {
    let [recorded, lost] = [profile.counts.recorded, profile.counts.lost()].map(number);
    let counts = match profile.about.origin {
        Origin::Arcs => ": exact call arcs".to_owned(),
        Origin::Trace => ": exact counts from a trace".to_owned(),
        _ => format!(": {recorded} samples, {lost} lost"),
    };
    let columns = printer.screen.width.unwrap_or(160);
    let room = columns.saturating_sub(width(&counts)).max(8);
    let line = shorten(&subject(profile), room).into_owned() + &counts;
    printer.paragraph(Style::Bold, &line)?;
    write_notes(&run_notes(profile), printer)
}

/// Describes the sum of `view`, as in `timer: 60.0 ms CPU from 60 of 100 samples`. The second count
/// is there only if the filter removed some samples.
pub(crate) fn total(view: &View<'_>) -> String {
    let name = printable(view.event.name.as_bytes());
    let cost = match view.event.unit {
        _ if view.is_cpu_time() => format!("{} CPU", duration(view.whole.cost)),
        Unit::Nanoseconds => duration(view.whole.cost),
        Unit::Count => format!("{} events", magnitude(view.whole.cost)),
    };
    let mut count = number(view.whole.count);
    if view.whole != view.unfiltered {
        count += &format!(" of {}", number(view.unfiltered.count));
    }
    format!("{name}: {cost} from {count} {}", view.counted.name())
}

/// Writes the lines about one event: its total beside the wall time, the shares that are in the
/// kernel, unnamed or broken, and the notes on those.
pub(crate) fn write_event(view: &View<'_>, printer: &mut Printer) -> io::Result<()> {
    let mut line = total(view);
    match wall_time(view.profile) {
        Some(wall) if view.whole == view.unfiltered => {
            line += &format!(" in {} wall", duration(wall));
            if view.is_cpu_time() {
                line += &format!(" ({:.2} CPUs busy)", view.whole.cost as f64 / wall as f64);
            }
        }
        Some(wall) => line += &format!("; the run took {} wall", duration(wall)),
        None => {}
    }
    printer.paragraph(Style::Plain, &line)?;
    if !view.tally.filter.wakers.is_empty() {
        let text = "Each wait is charged to the thread and the stack that ended it.";
        printer.paragraph(Style::Plain, text)?;
    } else if view.measures_waiting() {
        let states = crate::waits::by_state(view).into_iter();
        let states = states.map(|(it, sum)| format!("{} {}", percent(view.share(sum)), it.name()));
        printer.paragraph(Style::Plain, &Vec::from_iter(states).join(", "))?;
    }
    let quality = Quality::of(view);
    let [kernel, unnamed, broken] =
        [quality.kernel, quality.unnamed, quality.broken].map(|it| percent(view.share(it)));
    let line = match view.counted {
        Counted::Calls => format!("{unnamed} unnamed code"),
        Counted::Executions => format!("{kernel} kernel, {unnamed} unnamed code"),
        Counted::Samples if quality.walked || view.has_callers() => {
            format!("{kernel} kernel, {unnamed} unnamed code, {broken} broken stacks")
        }
        _ => format!("{kernel} kernel, {unnamed} unnamed code, no callers (record with -g)"),
    };
    printer.paragraph(Style::Plain, &line)?;
    write_notes(&quality.notes(view), printer)
}

pub(crate) fn write_notes(notes: &[Note], printer: &mut Printer) -> io::Result<()> {
    (notes.iter()).try_for_each(|note| printer.paragraph(Style::Warm, &format!("! {note}")))
}
