// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof info`.

use crate::input::{self, Format, Input};
use anyhow::Result;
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

#[derive(Default)]
struct Tally {
    by_event: Vec<u64>,
    by_end: BTreeMap<StackEnd, u64>,
}

impl Sink for Tally {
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
    let input = Input::open(&args.input.path)?;
    let (format, bytes) = (input.format, input.size);
    let mut tally = Tally::default();
    let profile = input.read(None, &mut tally)?;
    let facts = facts(&profile, &tally, format, bytes);
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{facts}")?;
        return Ok(ExitCode::SUCCESS);
    }
    for (label, text) in lines(&profile, &facts) {
        if !text.is_empty() {
            writeln!(out, "{label:<11} {}", printable(text.as_bytes()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn facts(profile: &Profile, tally: &Tally, format: Format, bytes: u64) -> Value {
    let (about, counts) = (&profile.about, &profile.counts);
    let causes = counts.lost.iter().map(|(cause, &n)| (cause.name(), n));
    let causes = causes.chain([("elsewhere", counts.lost_elsewhere)]);
    let ends = tally.by_end.iter().map(|(end, &count)| (end.name(), count));
    let events = profile.events.iter().map(|(id, event)| {
        json!({
            "name": event.name,
            "unit": event.unit.name(),
            "period": event.period,
            "samples": tally.by_event.get(id.index()).unwrap_or(&0),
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
            Origin::Arcs => "arcs",
            Origin::Trace => "trace",
        },
        "call_graph": match about.call_graph {
            CallGraph::None => "none",
            CallGraph::FramePointers => "fp",
            CallGraph::Table => "table",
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
        "lost_by_cause": causes.filter(|&(_, count)| count > 0).collect::<BTreeMap<_, _>>(),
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
        "warnings": profile.warnings,
    })
}

/// The facts for a person to read, each with its label. An empty one is not known.
fn lines(profile: &Profile, facts: &Value) -> Vec<(&'static str, String)> {
    let (about, counts) = (&profile.about, &profile.counts);
    let text = |key: &str| facts[key].as_str().unwrap_or_default().to_owned();
    let listed = |keys: &[&str]| {
        let present = keys.iter().filter(|&key| facts[key] != 0);
        let items: Vec<_> = present.map(|key| format!("{key} {}", facts[key])).collect();
        items.join(", ")
    };
    let words: Vec<_> = about.command.iter().map(ToString::to_string).collect();
    let started = (about.wall_start > 0).then(|| {
        let time = UNIX_EPOCH + Duration::from_nanos(about.wall_start);
        humantime::format_rfc3339_seconds(time).to_string()
    });
    let cpus = (about.cpus > 0).then(|| about.cpus.to_string());
    let cut = if counts.cut { ", cut short" } else { "" };
    let seconds = about.end.saturating_sub(about.start) as f64 / 1e9;
    let mut lines = vec![
        (
            "file",
            format!("{}, {} bytes{cut}", text("format"), facts["bytes"]),
        ),
        ("command", words.join(" ")),
        ("host", text("host")),
        ("kernel", text("kernel")),
        ("processor", text("processor")),
        ("cpus", cpus.unwrap_or_default()),
        ("started", started.unwrap_or_default()),
        ("duration", format!("{seconds:.3} s")),
    ];
    for (id, event) in profile.events.iter() {
        let period = match (event.period, event.unit) {
            (0, _) => String::new(),
            (period, Unit::Nanoseconds) => format!(", one every {period} ns"),
            (period, Unit::Count) => format!(", one every {period} events"),
        };
        let samples = &facts["events"][id.index()]["samples"];
        lines.push((
            "event",
            format!("{}: {samples} samples{period}", event.name),
        ));
    }
    let (taken, recorded, lost) = (counts.taken(), counts.recorded, counts.lost());
    lines.push((
        "samples",
        format!("{taken} taken = {recorded} recorded + {lost} lost"),
    ));
    let losses = oxprof_views::losses(profile).into_iter();
    lines.extend(losses.map(|note| ("note", note.to_string())));
    let ends = facts["stack_ends"].as_object().into_iter().flatten();
    let ends: Vec<_> = ends.map(|(end, count)| format!("{end} {count}")).collect();
    lines.extend([
        ("not taken", listed(&["idle", "unrelated", "overruns"])),
        ("call graph", text("call_graph")),
        ("stacks", ends.join(", ")),
        (
            "holds",
            listed(&["processes", "threads", "files", "functions", "arcs"]),
        ),
    ]);
    lines
}
