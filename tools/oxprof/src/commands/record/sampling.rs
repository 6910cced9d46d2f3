// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options that say what to sample and how, which `oxprof record` and `oxprof top` share.

use super::events::Events;
use crate::options::one_of;
use clap::builder::{PossibleValue, TypedValueParser};
use oxprof_abi::limit;
use oxprof_host::{cpus::CpuList, machine::SampleLimit};
use oxprof_live::UnwindRoute::{self, Auto, Both, Copy};
use oxprof_live::driver::{MAX_HERTZ, parse_ring_bytes};
use oxprof_live::{Backend, SamplingConfig};
use oxprof_profile::{CallGraph, Event};
use std::ffi::OsStr;

/// The values of `--call-graph`, with their help.
const METHODS: [(&str, CallGraph, &str); 4] = [
    (
        "table",
        CallGraph::Table,
        "By the best method for each frame",
    ),
    ("dwarf", CallGraph::Table, "The same, as perf spells it"),
    ("fp", CallGraph::FramePointers, "By frame pointers alone"),
    ("none", CallGraph::None, "Record no callers"),
];

/// The values of `--unwind-route`, with their help.
const ROUTES: [(&str, UnwindRoute, &str); 3] = [
    (
        "auto",
        Auto,
        "The driver, once it has the tables, and until then the recorder",
    ),
    ("copy", Copy, "The recorder, from a copy of each stack"),
    (
        "both",
        Both,
        "Both, to count the stacks on which they differ",
    ),
];

/// The values of `--backend`, with their help.
const BACKENDS: [(&str, Backend, &str); 3] = [
    (
        "auto",
        Backend::Auto,
        "The driver if it is usable and free, and else perf events",
    ),
    ("driver", Backend::Driver, "oprofile.ko, which needs root"),
    (
        "perf",
        Backend::Perf,
        "The perf events of any Linux from 5.10 on",
    ),
];

/// What to sample and how.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Sampling {
    #[command(flatten)]
    events: Events,
    /// Also sample the time for which threads wait: the same as -e wall
    #[arg(long)]
    off_cpu: bool,

    /// Take this many samples a second on a busy CPU [default: 1999; 499 of each thread for wall]
    #[arg(short = 'F', long, alias = "freq", value_name = "HZ", conflicts_with = "period", value_parser = hertz)]
    frequency: Option<u64>,
    /// Take a sample every PERIOD events; for the timer, nanoseconds [default: 1 for a probe]
    #[arg(short = 'c', long, alias = "count", value_parser = clap::value_parser!(u64).range(1..))]
    period: Option<u64>,
    /// Record callers, which is the default
    #[arg(short = 'g')]
    callers: bool,
    /// How to find callers [default: table]
    #[arg(long, value_name = "METHOD", value_parser = CallGraphParser)]
    call_graph: Option<CallGraph>,
    /// Who unwinds stacks
    #[arg(long, value_name = "ROUTE", default_value = "auto", value_parser = one_of(ROUTES),
          hide_short_help = true)]
    unwind_route: UnwindRoute,
    /// Record at most this many callers of a sample [default: 256]
    #[arg(long, value_name = "FRAMES",
          value_parser = clap::value_parser!(u64).range(1..=limit::MAX_DEPTH))]
    depth: Option<u64>,
    /// Sample only these CPUs, such as 0,2 or 4-7; without -p, all that runs there is sampled
    #[arg(short = 'C', long = "cpu", value_name = "LIST")]
    pub cpus: Option<CpuList>,
    /// What takes the samples
    #[arg(long, default_value = "auto", value_parser = one_of(BACKENDS))]
    backend: Backend,
    /// Also record the samples of idle CPUs, which are otherwise only counted
    #[arg(long)]
    idle: bool,
    /// The size of each CPU's buffer, such as 4M [default: up to 2M, or 512K without tables]
    #[arg(long, value_name = "SIZE", value_parser = parse_ring_bytes)]
    buffer_size: Option<u64>,
    /// perf's word for --buffer-size, in pages unless it has a unit
    #[arg(short, long, value_parser = pages, conflicts_with = "buffer_size", hide = true)]
    mmap_pages: Option<u64>,
    /// Leave out the arguments of commands, which can be secret
    #[arg(long)]
    no_arguments: bool,
    /// Keep no copies of your own binaries, which let `annotate` outlive a rebuild
    #[arg(long, short_alias = 'N', alias = "no-buildid-cache")]
    no_cache: bool,
}

/// Parses the value of `-F`. As in perf, `max` is the kernel's limit for counters.
fn hertz(text: &str) -> Result<u64, String> {
    let most = || Some(SampleLimit::now().hertz.min(MAX_HERTZ));
    let hertz = if text == "max" {
        most()
    } else {
        text.parse().ok()
    };
    (hertz.filter(|it| (1..=MAX_HERTZ).contains(it)))
        .ok_or(format!("give a number in 1..={MAX_HERTZ}, or max"))
}

/// Parses the value of `-m`.
fn pages(text: &str) -> Result<u64, String> {
    let bytes = |pages: u64| {
        pages
            .saturating_mul(rustix::param::page_size() as u64)
            .to_string()
    };
    parse_ring_bytes(&text.parse().map_or(text.into(), bytes))
}

/// Parses the value of `--call-graph`. perf's `dwarf,SIZE` is taken too, without heeding the size.
#[derive(Clone)]
struct CallGraphParser;

impl TypedValueParser for CallGraphParser {
    type Value = CallGraph;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<CallGraph, clap::Error> {
        let size = value.to_str().and_then(|it| it.strip_prefix("dwarf,"));
        if size.is_some_and(|size| size.parse::<u32>().is_ok()) {
            return Ok(CallGraph::Table);
        }
        one_of(METHODS).parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let values = METHODS.into_iter();
        Some(Box::new(
            values.map(|it| PossibleValue::new(it.0).help(it.2)),
        ))
    }
}

impl Sampling {
    /// The settings that the options ask for.
    pub fn into_config(self) -> anyhow::Result<SamplingConfig> {
        let mut events = self.events.expand()?;
        let wall = Event::WALL.parse().into_iter();
        let missing = wall.filter(|wall| self.off_cpu && !events.contains(wall));
        events.extend(Vec::from_iter(missing));
        Ok(SamplingConfig {
            backend: self.backend,
            events,
            frequency: self.frequency,
            period: self.period,
            call_graph: self.call_graph.unwrap_or(CallGraph::Table),
            unwind_route: self.unwind_route,
            depth: self.depth,
            idle: self.idle,
            cpus: self.cpus,
            ring_bytes: self.buffer_size.or(self.mmap_pages),
            arguments: !self.no_arguments,
            cache: !self.no_cache,
            ..SamplingConfig::default()
        })
    }
}
