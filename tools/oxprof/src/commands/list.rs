// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof list`: prints or searches the events that `oxprof record -e` can sample on this machine.

use crate::{output, tell};
use anyhow::{Result, ensure};
use oxprof_counter::{HARDWARE, SOFTWARE};
use oxprof_live::driver::Control;
use oxprof_live::probes::{self, Tracefs};
use oxprof_live::{offered_events, perf};
use oxprof_profile::text::printable;
use oxprof_views::matches;
use std::process::ExitCode;

/// List the events that this machine can sample
#[derive(clap::Args)]
pub struct Args {
    /// Show only the events with this text, in which * matches anything. kprobe:TEXT searches the kernel's
    /// functions, and uprobe:FILE:TEXT those of a file
    #[arg(value_name = "TEXT")]
    search: Option<String>,
}

/// An event's name, and what is said of it.
type Row = (String, String);

/// Whether `name` has `text` in it, or matches it as a pattern.
fn has(text: &str, name: &str) -> bool {
    if text.contains('*') {
        matches(text, name)
    } else {
        name.contains(text)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let text = args.search.as_deref().unwrap_or_default();
    let mut rows: Vec<Row> = match text.split_once(':') {
        Some(("kprobe", text)) => {
            let found = probes::kernel_functions(|name| has(text, name)).into_iter();
            found
                .map(|(name, module)| (format!("kprobe:{name}"), module))
                .collect()
        }
        Some(("uprobe", place)) => {
            let (file, text) = place.split_once(':').unwrap_or((place, ""));
            let found = probes::user_functions(file.as_ref())?
                .into_iter()
                .filter(|it| has(text, it));
            found
                .map(|name| (format!("uprobe:{file}:{name}"), String::new()))
                .collect()
        }
        _ => return print(text, &events(text)?),
    };
    rows.sort_unstable();
    rows.dedup();
    print(text, &rows)
}

/// The named events and the tracepoints that have `text`. perf's words for kinds of event choose that kind.
fn events(text: &str) -> Result<Vec<Row>> {
    let control = Control::mount().ok();
    if control.is_none() {
        perf::Access::probe()?;
    }
    let is_counter =
        |name: &str| name == "rNNN" || HARDWARE.iter().any(|event| event.names[0] == name);
    let mut named = offered_events(control.as_ref());
    if text.is_empty() {
        tell(match named.iter().any(|it| is_counter(it.0)) {
            true => "add :u to an event for user space alone, or :k for the kernel alone",
            false => "no hardware counter can be sampled here, as in most virtual machines",
        });
        named.push(("kprobe:NAME", "each call of a kernel function"));
        named.push((
            "uprobe:FILE:NAME",
            "each call of a function in a program or library",
        ));
    }
    named.retain(|(name, _)| match text {
        "hw" | "hardware" => is_counter(name),
        "sw" | "software" => SOFTWARE.iter().any(|it| it.0[0] == *name),
        _ => has(text, name),
    });
    let mut rows = Vec::from_iter(
        named
            .into_iter()
            .map(|(name, about)| (name.into(), about.into())),
    );
    let tracefs = Tracefs::open().inspect_err(|error| tell(error));
    if let Some(tracefs) = tracefs
        .ok()
        .filter(|_| !["hw", "hardware", "sw", "software"].contains(&text))
    {
        let is_all = text.is_empty() || text == "tracepoint";
        for name in tracefs
            .tracepoints()
            .into_iter()
            .filter(|it| is_all || has(text, it))
        {
            // Reading the fields of all thousands would take a second.
            let fields = if is_all {
                Vec::new()
            } else {
                tracefs.fields(&name)
            };
            let colon = if fields.is_empty() { "" } else { ": " };
            rows.push((name, format!("tracepoint{colon}{}", fields.join(", "))));
        }
    }
    Ok(rows)
}

fn print(text: &str, rows: &[Row]) -> Result<ExitCode> {
    ensure!(
        !rows.is_empty(),
        "this machine has no event with `{text}`; `oxprof list` shows all"
    );
    output::print(|out| {
        for (name, about) in rows {
            let line = format!("{name:<24} {about}");
            writeln!(out, "{}", printable(line.trim_end().as_bytes()))?;
        }
        Ok(())
    })
}
