// SPDX-License-Identifier: MIT OR Apache-2.0

//! Prints every sample in the order of time, in the text form of `perf script`.

use crate::group::name;
use crate::tally::Timed;
use crate::{Analysis, Filter, Tally, View};
use anyhow::Result;
use oxprof_profile::text::printable;
use oxprof_profile::{CallGraph, FileKind, Id, LocationId};
use std::io::{self, Write};

/// Which parts of a sample are printed. The names are those of `perf script --fields`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is perf's field of that name")]
pub enum Field {
    Comm,
    Pid,
    Tid,
    Cpu,
    Time,
    Period,
    Event,
    Ip,
    Sym,
    Symoff,
    Dso,
}

impl Field {
    /// Every field with its name. All but the process's ID are printed by default.
    pub const ALL: [(&str, Self); 11] = [
        ("comm", Self::Comm),
        ("pid", Self::Pid),
        ("tid", Self::Tid),
        ("cpu", Self::Cpu),
        ("time", Self::Time),
        ("period", Self::Period),
        ("event", Self::Event),
        ("ip", Self::Ip),
        ("sym", Self::Sym),
        ("symoff", Self::Symoff),
        ("dso", Self::Dso),
    ];
}

/// Makes the tally that keeps each sample that passes `filter`.
pub fn tally(filter: Filter) -> Tally {
    let mut tally = Tally::new(filter);
    (tally.keep_times, tally.keep_cpus) = (true, true);
    tally
}

/// Writes the samples of all events in `analysis`. One that stands for several periods is repeated.
pub fn write(analysis: &Analysis<'_>, fields: &[Field], out: &mut dyn Write) -> Result<()> {
    let view = analysis.first_view()?;
    view.need_stacks("a list of samples")?;
    let events = Vec::from_iter(analysis.views().map(|it| it.event_id));
    let context = |timed: &Timed| view.tally.contexts[timed.sum.context as usize];
    let wanted = view
        .tally
        .timeline
        .iter()
        .filter(|it| events.contains(&context(it).event));
    // The next period of each sample, and how many of its periods have been printed.
    let mut queue = Vec::from_iter(
        wanted
            .zip(0usize..)
            .map(|(timed, index)| (timed.time, index, 0, timed)),
    );
    queue.sort_unstable_by_key(|it| std::cmp::Reverse((it.0, it.1)));
    let mut waits = std::collections::BTreeMap::new();
    let printer = Printer { view, fields };
    let mut frames = vec![None; view.profile.locations.len()];
    loop {
        let is_wait = waits
            .first_key_value()
            .is_some_and(|(key, _)| queue.last().is_none_or(|it| *key < (it.0, it.1)));
        let wait = is_wait.then(|| waits.pop_first()).flatten();
        let wait = wait.map(|((time, index), (done, timed))| (time, index, done, timed));
        let Some((time, index, done, timed)) = wait.or_else(|| queue.pop()) else {
            return Ok(());
        };
        let weight = timed.sum.weight;
        let is_repeated = view.profile.events[context(timed).event].is_wall();
        let period = weight.cost / if is_repeated { weight.count.max(1) } else { 1 };
        if is_repeated && done + 1 < weight.count {
            waits.insert((time.saturating_add(period), index), (done + 1, timed));
        }
        if weight.count > 0 {
            printer.sample(timed, time, period, &mut frames, out)?;
        }
    }
}

struct Printer<'a> {
    view: View<'a>,
    fields: &'a [Field],
}

impl Printer<'_> {
    fn has(&self, field: Field) -> bool {
        self.fields.contains(&field)
    }

    /// Writes one sample. `frames` keeps the text of each location that has been written.
    fn sample(
        &self,
        timed: &Timed,
        time: u64,
        period: u64,
        frames: &mut [Option<String>],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (profile, context) = (
            self.view.profile,
            self.view.tally.contexts[timed.sum.context as usize],
        );
        let thread = &profile.threads[context.thread];
        let has_stacks = profile.about.call_graph != CallGraph::None;
        if self.has(Field::Comm) {
            // A line that began with a blank or a hash would be taken for a frame or a comment.
            let comm = name(&thread.name);
            let mark = if comm.starts_with([' ', '#']) {
                "_"
            } else {
                ""
            };
            write!(out, "{mark}{comm:>0$} ", if has_stacks { 0 } else { 16 })?;
        }
        let pid = profile.processes[thread.process].pid;
        match (self.has(Field::Pid), self.has(Field::Tid)) {
            (true, true) => write!(out, "{pid:7}/{:<7} ", thread.tid)?,
            (true, false) => write!(out, "{pid:7} ")?,
            (false, true) => write!(out, "{:7} ", thread.tid)?,
            (false, false) => {}
        }
        if let Some(cpu) = context.cpu.filter(|_| self.has(Field::Cpu)) {
            write!(out, "[{cpu:03}] ")?;
        }
        if self.has(Field::Time) {
            let microseconds = profile.about.start.saturating_add(time) / 1000;
            write!(
                out,
                "{:5}.{:06}: ",
                microseconds / 1_000_000,
                microseconds % 1_000_000
            )?;
        }
        if self.has(Field::Period) {
            write!(out, "{period:10} ")?;
        }
        if self.has(Field::Event) {
            // Readers of this text know the timer by perf's name.
            let event = profile.events[context.event].name.as_str();
            let modes = event
                .strip_prefix("timer")
                .filter(|it| ["", ":u", ":k"].contains(it));
            let event = modes.map_or(event.into(), |modes| format!("cpu-clock{modes}"));
            write!(out, "{}: ", printable(event.as_bytes()))?;
        }
        if self.has(Field::Ip) {
            let stack = profile.stacks.frames(timed.sum.stack);
            for location in stack.take(if has_stacks { usize::MAX } else { 1 }) {
                let text = frames[location.index()]
                    .get_or_insert_with(|| self.frames(location, has_stacks));
                out.write_all(text.as_bytes())?;
            }
            out.write_all(if has_stacks { b"\n" } else { b"" })?;
        }
        writeln!(out)
    }

    /// The text of the frames at a location, each on a new line if the profile `has_stacks`.
    fn frames(&self, id: LocationId, has_stacks: bool) -> String {
        let (profile, code) = (self.view.profile, self.view.code);
        let (location, mut text) = (&profile.locations[id], String::new());
        let file = &profile.files[location.file];
        let start = location
            .function
            .filter(|_| file.kind != FileKind::Jit)
            .map(|it| profile.functions[it].start);
        for frame in code
            .frames(id)
            .iter()
            .rev()
            .take(if has_stacks { usize::MAX } else { 1 })
        {
            let routine = code.routine(frame.routine);
            text += &format!(
                "{}{:16x}",
                if has_stacks { "\n\t" } else { " " },
                location.offset
            );
            if self.has(Field::Sym) {
                text = text
                    + " "
                    + routine
                        .name
                        .strip_suffix(" (inlined)")
                        .unwrap_or(&routine.name);
            }
            if self.has(Field::Sym) && self.has(Field::Symoff) && routine.name != "[unknown]" {
                text += &format!(
                    "+{:#x}",
                    start.map_or(0, |it| location.offset.wrapping_sub(it))
                );
            }
            if self.has(Field::Dso) {
                text += &match &*printable(&file.path) {
                    _ if routine.inlined => " (inlined)".into(),
                    "[kernel]" => " ([kernel.kallsyms])".into(),
                    // Readers split the line at its last blank.
                    path => format!(" ({})", path.replace(' ', "_")),
                };
            }
        }
        text
    }
}
