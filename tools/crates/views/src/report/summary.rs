// SPDX-License-Identifier: MIT OR Apache-2.0

//! The lines that head every report: what ran, for how long, and how far to trust it.

use crate::View;
use crate::health::{Health, Note, run_notes};
use crate::text::{
    Screen, Style, command_line, duration, magnitude, number, percent, shorten, width,
};
use oxprof_profile::text::printable;
use oxprof_profile::{Origin, Profile, Unit};
use std::io::{self, Write};

/// How long the run took, in nanoseconds, if that is known.
pub(crate) fn wall_time(profile: &Profile) -> Option<u64> {
    let about = &profile.about;
    about.end.checked_sub(about.start).filter(|&time| time > 0)
}

/// The command that was profiled, or else the programs that ran.
pub(crate) fn subject(profile: &Profile) -> String {
    if !profile.about.command.is_empty() {
        return command_line(&profile.about.command);
    }
    match profile.processes.rows() {
        [only] => crate::group::name(&only.name),
        all => format!("{} processes", number(all.len() as u64)),
    }
}

/// What holds for all events: the subject, the counts and the losses.
pub(crate) fn write_run(profile: &Profile, screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
    let counts = match profile.about.origin {
        Origin::Arcs => ": exact call arcs".to_owned(),
        Origin::Trace => ": exact counts from a trace".to_owned(),
        _ => format!(
            ": {} samples, {} lost",
            number(profile.counts.recorded),
            number(profile.counts.lost())
        ),
    };
    let room = screen
        .width
        .unwrap_or(160)
        .saturating_sub(width(&counts))
        .max(8);
    let line = shorten(&subject(profile), room).into_owned() + &counts;
    screen.paragraph(out, Style::Bold, &line)?;
    write_notes(&run_notes(profile), screen, out)
}

/// An event's total, and how much of the profile's it is.
pub(crate) fn total(view: &View<'_>) -> String {
    let name = printable(view.event.name.as_bytes());
    let cost = match view.event.unit {
        Unit::Nanoseconds if view.has_arcs() => duration(view.whole.cost),
        Unit::Nanoseconds => format!("{} CPU", duration(view.whole.cost)),
        Unit::Count => format!("{} events", magnitude(view.whole.cost)),
    };
    let mut count = number(view.whole.count);
    if view.whole != view.offered {
        count += &format!(" of {}", number(view.offered.count));
    }
    format!("{name}: {cost} from {count} {}", view.counted())
}

/// One event's total beside the wall time, its doubtful shares, and their remedies.
pub(crate) fn write_event(view: &View<'_>, screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
    let mut line = total(view);
    let whole_run = view.whole == view.offered;
    match wall_time(view.profile) {
        Some(wall) if whole_run => {
            line += &format!(" in {} wall", duration(wall));
            if view.event.unit == Unit::Nanoseconds && !view.has_arcs() {
                line += &format!(" ({:.2} CPUs busy)", view.whole.cost as f64 / wall as f64);
            }
        }
        Some(wall) => line += &format!("; the run took {} wall", duration(wall)),
        None => {}
    }
    screen.paragraph(out, Style::Plain, &line)?;
    let health = Health::of(view);
    let share = |weight| percent(view.share(weight));
    let unnamed = format!("{} unnamed code", share(health.unnamed));
    let line = match view {
        _ if view.has_arcs() => unnamed,
        _ if view.is_exact() => format!("{} kernel, {unnamed}", share(health.kernel)),
        _ if health.walked || view.has_callers() => {
            let broken = share(health.broken);
            format!(
                "{} kernel, {unnamed}, {broken} broken stacks",
                share(health.kernel)
            )
        }
        _ => format!(
            "{} kernel, {unnamed}, no callers (record with -g)",
            share(health.kernel)
        ),
    };
    screen.paragraph(out, Style::Plain, &line)?;
    write_notes(&health.notes(view), screen, out)
}

pub(crate) fn write_notes(notes: &[Note], screen: &Screen, out: &mut dyn Write) -> io::Result<()> {
    for note in notes {
        screen.paragraph(out, Style::Warm, &format!("! {note}"))?;
    }
    Ok(())
}
