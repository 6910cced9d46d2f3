// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof info`, which describes an input without naming its code.
//!
//! The facts are gathered in one JSON object. `--json` prints that object, and otherwise it is
//! worded as labelled lines.

use crate::input::{self, Format, Input};
use anyhow::Result;
use humantime::format_rfc3339_seconds;
use oxprof_profile::text::printable;
use oxprof_profile::{CallGraph, Id, Origin, Profile, Sample, Sink, StackEnd, Unit};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

/// Say what a recording holds, and what became of the samples that were taken
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Counts the samples of the input while it is read.
#[derive(Default)]
struct SampleCounts {
    /// The number of samples, indexed by event.
    by_event: Vec<u64>,
    /// The number of samples, by the way in which the walk of their stacks ended.
    by_end: BTreeMap<StackEnd, u64>,
}

impl Sink for SampleCounts {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> Result<()> {
        self.by_event.resize(profile.events.len(), 0);
        let event = &mut self.by_event[sample.event.index()];
        for total in [event, self.by_end.entry(sample.end).or_default()] {
            *total = total.saturating_add(sample.count);
        }
        Ok(())
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mut inputs, mut samples) = (args.input.files()?, SampleCounts::default());
    let (format, bytes, profile) = match inputs.single().map(Input::open).transpose()? {
        Some(input) => (input.format, input.size, input.read(None, &mut samples)?),
        None => {
            let bytes = inputs
                .paths()
                .iter()
                .flat_map(|it| it.metadata())
                .map(|it| it.len())
                .sum();
            (Format::Recording, bytes, inputs.read(None, &mut samples)?)
        }
    };
    let facts = facts(&profile, &samples, format, bytes);
    crate::output::print(|out| {
        if args.json {
            oxprof_views::text::write_json(out, &facts)?;
            return Ok(writeln!(out)?);
        }
        Ok(write_text(&profile, &facts, out)?)
    })
}

/// Gathers the facts about an input of `bytes` bytes in a JSON object.
fn facts(profile: &Profile, samples: &SampleCounts, format: Format, bytes: u64) -> Value {
    let (about, counts) = (&profile.about, &profile.counts);
    let ends = samples.by_end.iter().map(|(end, &n)| (end.name(), n));
    let events = profile.events.iter().map(|(id, event)| {
        json!({
            "name": event.name,
            "unit": event.unit.name(),
            "period": event.period,
            "samples": samples.by_event.get(id.index()).unwrap_or(&0),
            "enabled_ns": event.enabled,
            "running_ns": event.running,
        })
    });
    json!({
        "format": match format {
            Format::Recording => "recording",
            Format::Stream => "stream",
            Format::Perf => "perf.data",
            Format::Arcs => "arc table",
        },
        "origin": match about.origin {
            Origin::Driver => "driver",
            Origin::Perf => "perf",
            Origin::PerfEvents => "perf_events",
            Origin::Arcs => "arcs",
            Origin::Trace => "trace",
        },
        "call_graph": match about.call_graph {
            CallGraph::None => "none",
            CallGraph::FramePointers => "fp",
            CallGraph::Table => "table",
            CallGraph::Branches => "lbr",
        },
        "bytes": bytes,
        "command": about.command.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "host": about.host.to_string(),
        "kernel": about.kernel.to_string(),
        "machine": about.machine,
        "processor": about.processor,
        "cpus": about.cpus,
        "start_ns": about.start,
        "wall_start_ns": about.wall_start,
        "duration_ns": about.end.saturating_sub(about.start),
        "taken": counts.taken(),
        "recorded": counts.recorded,
        "lost": counts.lost(),
        "lost_by_cause": counts.lost_by_cause(),
        "idle": counts.idle,
        "unrelated": counts.unrelated,
        "overruns": counts.overruns,
        "cut": counts.cut,
        "events": events.collect::<Vec<_>>(),
        "stack_ends": ends.collect::<BTreeMap<_, _>>(),
        "processes": profile.processes.len(),
        "threads": profile.threads.len(),
        "files": profile.files.len(),
        "functions": profile.functions.len(),
        "arcs": profile.arcs.len(),
        "notes": Vec::from_iter(oxprof_views::losses(profile).iter().map(ToString::to_string)),
        "warnings": profile.warnings,
    })
}

/// Writes the facts as labelled lines. A fact that is not known gets no line.
fn write_text(profile: &Profile, facts: &Value, out: &mut dyn Write) -> io::Result<()> {
    let (about, counts) = (&profile.about, &profile.counts);
    let mut line = |label: &str, text: String| match &*printable(text.as_bytes()) {
        "" => Ok(()),
        text => writeln!(out, "{label:<11} {text}"),
    };
    let text = |key: &str| facts[key].as_str().unwrap_or_default().to_owned();
    // Lists those of `keys` whose values are not 0, as in `idle 7, overruns 2`.
    let listed = |keys: &[&str]| {
        let present = keys.iter().filter(|&key| facts[key] != 0);
        Vec::from_iter(present.map(|key| format!("{key} {}", facts[key]))).join(", ")
    };
    let (format, bytes) = (text("format"), &facts["bytes"]);
    let cut = if counts.cut { ", cut short" } else { "" };
    line("file", format!("{format}, {bytes} bytes{cut}"))?;
    let words: Vec<_> = about.command.iter().map(ToString::to_string).collect();
    line("command", words.join(" "))?;
    for key in ["host", "kernel", "processor"] {
        line(key, text(key))?;
    }
    if about.cpus > 0 {
        line("cpus", about.cpus.to_string())?;
    }
    if about.wall_start > 0 {
        let time = UNIX_EPOCH + Duration::from_nanos(about.wall_start);
        line("started", format_rfc3339_seconds(time).to_string())?;
    }
    let seconds = about.end.saturating_sub(about.start) as f64 / 1e9;
    line("duration", format!("{seconds:.3} s"))?;
    for (id, event) in profile.events.iter() {
        let period = match (event.period, event.unit) {
            (0, _) => String::new(),
            (period, Unit::Nanoseconds) => format!(", one every {period} ns"),
            (period, Unit::Count) => format!(", one every {period} events"),
        };
        let (name, samples) = (&event.name, &facts["events"][id.index()]["samples"]);
        line("event", format!("{name}: {samples} samples{period}"))?;
    }
    let (taken, recorded, lost) = (counts.taken(), counts.recorded, counts.lost());
    let balance = format!("{taken} taken = {recorded} recorded + {lost} lost");
    line("samples", balance)?;
    for note in oxprof_views::losses(profile) {
        line("note", note.to_string())?;
    }
    line("not taken", listed(&["idle", "unrelated", "overruns"]))?;
    line("call graph", text("call_graph"))?;
    let ends = facts["stack_ends"].as_object().into_iter().flatten();
    let ends: Vec<_> = ends.map(|(end, count)| format!("{end} {count}")).collect();
    line("stacks", ends.join(", "))?;
    let tables = ["processes", "threads", "files", "functions", "arcs"];
    line("holds", listed(&tables))
}
