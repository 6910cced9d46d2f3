// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options that say what to sample and how, which `oxprof record` and `oxprof top` share.

use crate::options::one_of;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use oxprof_abi::limit;
use oxprof_live::UnwindRoute::{self, Auto, Both, Copy};
use oxprof_live::driver::{MAX_HERTZ, parse_ring_bytes};
use oxprof_live::{EventSpec, SamplingConfig};
use oxprof_profile::CallGraph;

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

/// What to sample and how.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Sampling {
    /// Sample these events, which `oxprof list` names [default: cycles, or else timer]
    #[arg(short, long = "event", value_name = "EVENT", value_delimiter = ',')]
    events: Vec<EventSpec>,
    /// Take this many samples a second on a busy CPU [default: 1999]
    #[arg(short = 'F', long, value_name = "HZ", conflicts_with = "period",
          value_parser = clap::value_parser!(u64).range(1..=MAX_HERTZ))]
    frequency: Option<u64>,
    /// Take a sample every PERIOD events; for the timer, nanoseconds
    #[arg(short = 'c', long, value_parser = clap::value_parser!(u64).range(1..))]
    period: Option<u64>,
    /// Record callers by frame pointers: the same as `--call-graph fp`
    #[arg(short = 'g')]
    callers: bool,
    /// How to find callers: not at all, by frame pointers, or by unwind tables
    #[arg(long, value_name = "METHOD", value_parser = call_graph())]
    call_graph: Option<CallGraph>,
    /// Who unwinds stacks with `--call-graph table`
    #[arg(long, value_name = "ROUTE", default_value = "auto", value_parser = one_of(ROUTES),
          hide_short_help = true)]
    unwind_route: UnwindRoute,
    /// Record at most this many callers of a sample [default: 256]
    #[arg(long, value_name = "FRAMES",
          value_parser = clap::value_parser!(u64).range(1..=limit::MAX_DEPTH))]
    depth: Option<u64>,
    /// Also record the samples of idle CPUs, which are otherwise only counted
    #[arg(long)]
    idle: bool,
    /// The size of each CPU's buffer, such as 4M [default: 512K, or 2M with tables]
    #[arg(long, value_name = "SIZE", value_parser = parse_ring_bytes)]
    buffer_size: Option<u64>,
    /// Leave out the arguments of commands, which can be secret
    #[arg(long)]
    no_arguments: bool,
    /// Keep no copies of your own binaries, which let `annotate` outlive a rebuild
    #[arg(long)]
    no_cache: bool,
}

fn call_graph() -> impl TypedValueParser<Value = CallGraph> {
    PossibleValuesParser::new(["none", "fp", "table"]).map(|name| match &name[..] {
        "fp" => CallGraph::FramePointers,
        "table" => CallGraph::Table,
        _ => CallGraph::None,
    })
}

impl Sampling {
    /// The settings that the options ask for. `call_graph` is used if no option asks for callers.
    pub fn into_config(self, mut call_graph: CallGraph) -> SamplingConfig {
        if self.callers || self.depth.is_some() {
            call_graph = CallGraph::FramePointers;
        }
        SamplingConfig {
            from_exec: false,
            events: self.events,
            frequency: self.frequency,
            period: self.period,
            call_graph: self.call_graph.unwrap_or(call_graph),
            unwind_route: self.unwind_route,
            depth: self.depth,
            idle: self.idle,
            ring_bytes: self.buffer_size,
            arguments: !self.no_arguments,
            cache: !self.no_cache,
        }
    }
}
