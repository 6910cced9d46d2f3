// SPDX-License-Identifier: MIT OR Apache-2.0

//! What to sample and how, and the control files' values for that.

use crate::Route;
use crate::control::Control;
use crate::events::{EventSpec, Source};
use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use oxprof_abi::{event, limit, user_unwind};
use oxprof_host::machine::{self, Processor};
use oxprof_profile::CallGraph;

/// Not a multiple of any usual tick, so that sampling does not fall into step with one.
const DEFAULT_HERTZ: u64 = 1999;
const MAX_HERTZ: u64 = 1_000_000_000 / limit::MIN_TIMER_PERIOD;
const DEFAULT_DEPTH: u64 = 256;
const DEFAULT_RING_BYTES: u64 = 512 << 10;
/// Stacks are copied until their tables are in the driver.
const TABLE_RING_BYTES: u64 = 2 << 20;
/// The most that the driver allows.
const MAX_COOKIES: u64 = 1 << 16;
/// The longest time that a sample waits in a ring, in milliseconds.
const SYNC_INTERVAL: u64 = 250;

/// What to sample and how.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Sampling {
    /// Sample these events, which `oxprof list` names [default: cycles, or else timer]
    #[arg(short, long = "event", value_name = "EVENT", value_delimiter = ',')]
    pub events: Vec<EventSpec>,
    /// Take this many samples a second on a busy CPU [default: 1999]
    #[arg(short = 'F', long, value_name = "HZ", conflicts_with = "period",
          value_parser = clap::value_parser!(u64).range(1..=MAX_HERTZ))]
    pub frequency: Option<u64>,
    /// Take a sample every PERIOD events; for the timer, nanoseconds
    #[arg(short = 'c', long, value_parser = clap::value_parser!(u64).range(1..))]
    pub period: Option<u64>,
    /// Record callers by frame pointers: the same as `--call-graph fp`
    #[arg(short = 'g')]
    pub callers: bool,
    /// How to find callers: not at all, by frame pointers, or by unwind tables
    #[arg(long, value_name = "METHOD", value_parser = call_graph())]
    pub call_graph: Option<CallGraph>,
    /// Who unwinds stacks with `--call-graph table`
    #[arg(
        long,
        value_name = "ROUTE",
        value_enum,
        default_value_t,
        hide_short_help = true
    )]
    pub unwind_route: Route,
    /// Record at most this many callers of a sample [default: 256]
    #[arg(long, value_name = "FRAMES",
          value_parser = clap::value_parser!(u64).range(1..=limit::MAX_DEPTH))]
    pub depth: Option<u64>,
    /// Also record the samples of idle CPUs, which are otherwise only counted
    #[arg(long)]
    pub idle: bool,
    /// The size of each CPU's buffer, such as 4M [default: 512K, or 2M with tables]
    #[arg(long, value_name = "SIZE", value_parser = ring_bytes)]
    pub buffer_size: Option<u64>,
    /// Leave out the arguments of commands, which can be secret
    #[arg(long)]
    pub no_arguments: bool,
    /// Keep no copies of your own binaries, which let `annotate` outlive a rebuild
    #[arg(long)]
    pub no_cache: bool,
}

fn call_graph() -> impl TypedValueParser<Value = CallGraph> {
    PossibleValuesParser::new(["none", "fp", "table"]).map(|name| match &name[..] {
        "fp" => CallGraph::FramePointers,
        "table" => CallGraph::Table,
        _ => CallGraph::None,
    })
}

fn ring_bytes(text: &str) -> Result<u64, String> {
    let least = limit::MIN_RING_UNITS * limit::RING_UNIT_BYTES;
    let most = limit::MAX_RING_UNITS * limit::RING_UNIT_BYTES;
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    let bytes = bytes.ok().filter(|bytes| (least..=most).contains(bytes));
    bytes.ok_or_else(|| format!("give a size from {}K to {}M", least >> 10, most >> 20))
}

/// The values for the control files, and the names of the events that they select.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    pub files: Vec<(String, u64)>,
    /// By the driver's event numbers.
    pub names: Vec<(u8, String)>,
}

impl Settings {
    fn set<const N: usize>(&mut self, directory: &str, values: [(&str, u64); N]) {
        let path = |(name, value)| (format!("{directory}{name}"), value);
        self.files.extend(values.map(path));
    }
}

impl Sampling {
    /// How callers are to be found. A depth asks for callers too.
    pub fn method(&self) -> CallGraph {
        let implied = match self.callers || self.depth.is_some() {
            true => CallGraph::FramePointers,
            false => CallGraph::None,
        };
        self.call_graph.unwrap_or(implied)
    }

    /// Every setting that a run depends on, as the files keep their values between runs.
    pub(crate) fn settings(&self, control: &Control, events: &[EventSpec]) -> Result<Settings> {
        let mut settings = Settings::default();
        let (ring_bytes, unwind) = match (self.method(), self.unwind_route) {
            (CallGraph::Table, Route::Both) => (TABLE_RING_BYTES, user_unwind::BOTH),
            (CallGraph::Table, _) => (TABLE_RING_BYTES, user_unwind::TABLES),
            (_, Route::Auto) => (DEFAULT_RING_BYTES, user_unwind::FRAME_POINTERS),
            _ => bail!("--unwind-route is about unwind tables; give --call-graph table too"),
        };
        let ring_bytes = self.buffer_size.unwrap_or(ring_bytes);
        // Room for every ring twice over.
        let words = (2 * ring_bytes / 8).saturating_mul(machine::cpus());
        let words = words.clamp(limit::MIN_BUFFER_WORDS, limit::MAX_BUFFER_WORDS);
        let depth = match self.method() {
            CallGraph::None => 0,
            _ => self.depth.unwrap_or(DEFAULT_DEPTH),
        };
        let common = [
            ("cpu_buffer_size", ring_bytes / limit::RING_UNIT_BYTES),
            ("buffer_size", words),
            // The reader needs no timer if it is woken whenever the rings have been drained.
            ("buffer_watershed", words - 1),
            ("sync_interval", SYNC_INTERVAL),
            ("cookie_limit", MAX_COOKIES),
            ("backtrace_depth", depth),
            ("user_unwind", unwind),
            ("keep_idle", self.idle.into()),
            ("arguments", (!self.no_arguments).into()),
        ];
        settings.set("", common);
        self.select(control, events, &mut settings)?;
        Ok(settings)
    }

    fn select(&self, control: &Control, events: &[EventSpec], all: &mut Settings) -> Result<()> {
        let counters = control.counters();
        let mut free = 0..counters;
        for spec in events {
            let (name, period) = (&spec.name, self.period_of(spec));
            let number = match spec.source {
                Source::Timer => {
                    let (least, most) = (limit::MIN_TIMER_PERIOD, limit::MAX_TIMER_PERIOD);
                    ensure!(
                        (least..=most).contains(&period),
                        "the timer's period is in nanoseconds; give -c from {least} to {most}"
                    );
                    all.set("", [("timer_period", period)]);
                    event::TIMER
                }
                Source::Generic(_) | Source::Raw(_) => {
                    ensure!(counters > 0, lacks(name));
                    let number = free.next().with_context(|| {
                        format!("there are only {counters} counters; give -e fewer events")
                    })?;
                    set_counter(all, number, spec, period)?;
                    number
                }
                Source::IbsOp => {
                    set_ibs(all, control, "ibs_op", period)?;
                    event::IBS_OP
                }
                Source::IbsFetch => {
                    set_ibs(all, control, "ibs_fetch", period)?;
                    event::IBS_FETCH
                }
            };
            let is_other = |(other, spelling): &(u8, String)| *other != number && spelling != name;
            let is_new = all.names.iter().all(is_other);
            ensure!(is_new, "the event {name} is given twice; give it once");
            all.names.push((number, name.clone()));
        }

        let has = |source| events.iter().any(|spec| spec.source == source);
        all.set("", [("timer_enable", has(Source::Timer).into())]);
        for number in free {
            all.set(&format!("{number}/"), [("enabled", 0)]);
        }
        for (directory, source) in [("ibs_op/", Source::IbsOp), ("ibs_fetch/", Source::IbsFetch)] {
            if control.has(directory) {
                all.set(directory, [("enable", has(source).into())]);
            }
        }
        Ok(())
    }

    fn period_of(&self, spec: &EventSpec) -> u64 {
        self.period.unwrap_or_else(|| {
            let rate = spec.rate(|| Processor::first().hertz());
            let period = rate / self.frequency.unwrap_or(DEFAULT_HERTZ).max(1);
            match spec.source {
                Source::Timer => period,
                // An odd period does not keep hitting one instruction of a loop.
                _ => period | 1,
            }
        })
    }
}

pub(crate) fn lacks(events: &str) -> String {
    format!("this machine cannot sample {events}; `oxprof list` says what it can, such as timer")
}

fn set_counter(all: &mut Settings, number: u8, spec: &EventSpec, period: u64) -> Result<()> {
    let (generic, [event, unit_mask, extra]) = match spec.source {
        Source::Raw(code) => (0, split_code(code, cfg!(target_arch = "x86_64"))?),
        Source::Generic(index) => (1, [index.into(), 0, 0]),
        _ => unreachable!("only counters are set here"),
    };
    let values = [
        ("generic", generic),
        ("event", event),
        ("unit_mask", unit_mask),
        ("extra", extra),
        ("count", period),
        ("user", spec.user.into()),
        ("kernel", spec.kernel.into()),
        ("enabled", 1),
    ];
    all.set(&format!("{number}/"), values);
    Ok(())
}

/// A raw code as a counter's `event`, `unit_mask` and `extra`.
fn split_code(code: u64, x86: bool) -> Result<[u64; 3]> {
    /// Edge, invert and threshold.
    const EXTRA: u64 = (1 << 18) | (1 << 23) | (0xff << 24);
    if !x86 {
        return Ok([code, 0, 0]);
    }
    ensure!(
        code & !(0xf_0000_ffff | EXTRA) == 0,
        "r{code:x} has more than an event, unit mask, edge, invert and threshold; clear the rest"
    );
    let event = (code & 0xff) | ((code >> 32) << 8);
    Ok([event, (code >> 8) & 0xff, code & EXTRA])
}

fn set_ibs(all: &mut Settings, control: &Control, name: &str, period: u64) -> Result<()> {
    let pmu_type = machine::number(&format!("/sys/bus/event_source/devices/{name}/type"));
    let pmu_type = pmu_type.filter(|_| control.has(name));
    let pmu_type = pmu_type.with_context(|| lacks(name))?;
    let directory = format!("{name}/");
    all.set(&directory, [("pmu_type", pmu_type), ("max_count", period)]);
    let options = [
        ("rand_enable", 1),
        ("dispatched_ops", 0),
        ("branch_target", 0),
    ];
    for option in options {
        if control.has(format!("{name}/{}", option.0)) {
            all.set(&directory, [option]);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_raw_code_is_split_as_the_x86_manuals_lay_it_out() {
        assert_eq!(split_code(0x412e, true).unwrap(), [0x2e, 0x41, 0]);
        assert_eq!(
            split_code(0x1_0184_03a0, true).unwrap(),
            [0x1a0, 3, 0x0184_0000]
        );
        assert!(split_code(0x53_003c, true).is_err());
        assert_eq!(split_code(0x4004, false).unwrap(), [0x4004, 0, 0]);
    }

    #[test]
    fn sizes_are_binary_and_bounded() {
        assert_eq!(ring_bytes("512K"), Ok(512 * 1024));
        assert_eq!(ring_bytes("4MiB"), Ok(4 << 20));
        assert_eq!(ring_bytes("4096"), Ok(4096));
        assert_eq!(ring_bytes("1K").unwrap_err(), "give a size from 3K to 96M");
        assert!(ring_bytes("1G").is_err() && ring_bytes("big").is_err());
    }
}
