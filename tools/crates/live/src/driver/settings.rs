// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out what to write to the driver's control files for a run.

use super::Control;
use crate::sampling::Unsupported;
use crate::{EventSpec, SampleSource, SamplingConfig, Target, UnwindRoute};
use anyhow::{Context, Result, bail, ensure};
use oxprof_abi::{event, limit, user_unwind};
use oxprof_host::machine::{self, SampleLimit};
use oxprof_profile::CallGraph;

/// The highest sampling frequency that the driver allows.
pub const MAX_HERTZ: u64 = 1_000_000_000 / limit::MIN_TIMER_PERIOD;
const DEFAULT_RING_BYTES: u64 = 512 << 10;
/// The default size of a ring with unwind tables. It is larger because whole stacks are copied
/// until their files' tables are in the driver.
const TABLE_RING_BYTES: u64 = 2 << 20;
/// The default size of a ring with probes, which can be hit a million times a second.
const PROBE_RING_BYTES: u64 = 32 << 20;
/// By default the rings of all CPUs together take no more than this, nor more than one part in so many of
/// the machine's memory. The event buffer takes twice as much again.
const ALL_RINGS_BYTES: u64 = 128 << 20;
const MEMORY_SHARE: u64 = 32;
/// The default is not made smaller than this.
const LEAST_RING_BYTES: u64 = 64 << 10;
/// The most cookies that the driver allows to be live at once.
const MAX_COOKIES: u64 = 1 << 16;
/// The longest time that a sample waits in a ring, in milliseconds.
const SYNC_INTERVAL: u64 = 250;

/// Parses the size of a ring, such as `4M`, and checks it against the driver's limits.
pub fn parse_ring_bytes(text: &str) -> Result<u64, String> {
    let least = limit::MIN_RING_UNITS * limit::RING_UNIT_BYTES;
    let most = limit::MAX_RING_UNITS * limit::RING_UNIT_BYTES;
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    let bytes = bytes.ok().filter(|bytes| (least..=most).contains(bytes));
    bytes.ok_or_else(|| format!("give a size from {}K to {}M", least >> 10, most >> 20))
}

/// The size of each ring if the `usual` one is to be used on `cpus`, in a machine with that much `memory`.
fn fit_ring(usual: u64, cpus: u64, memory: u64) -> u64 {
    let share = ALL_RINGS_BYTES.min(memory / MEMORY_SHARE) / cpus;
    1 << share.clamp(LEAST_RING_BYTES, usual).ilog2()
}

/// The values for the control files.
///
/// The files keep their values between runs, and another client may have changed any of them. So
/// this lists every file that a run depends on, even where the driver's default is wanted.
#[derive(Debug, Default)]
pub struct Settings {
    /// Each file's path in oprofilefs, with its value.
    pub files: Vec<(String, u64)>,
    /// The number that the driver will give each event, with the user's name for the event.
    pub names: Vec<(u8, String)>,
}

impl Settings {
    fn set<const N: usize>(&mut self, directory: &str, values: [(&str, u64); N]) {
        let path = |(name, value)| (format!("{directory}{name}"), value);
        self.files.extend(values.map(path));
    }

    /// The settings that sample `events` as `config` says.
    pub fn new(
        config: &SamplingConfig,
        control: &Control,
        events: &[EventSpec],
        target: &Target,
    ) -> Result<Self> {
        let mut settings = Settings::default();
        let (ring_bytes, unwind) = match (config.call_graph, config.unwind_route) {
            (CallGraph::Table, UnwindRoute::Both) => (TABLE_RING_BYTES, user_unwind::BOTH),
            (CallGraph::Table, _) => (TABLE_RING_BYTES, user_unwind::TABLES),
            (_, UnwindRoute::Auto) => (DEFAULT_RING_BYTES, user_unwind::FRAME_POINTERS),
            _ => bail!("--unwind-route is about unwind tables; leave out --call-graph"),
        };
        let ring_bytes = if config.has_probes() {
            PROBE_RING_BYTES
        } else {
            ring_bytes
        };
        let cpus = (config.cpus.as_ref()).map_or(u64::MAX, |it| it.0.len() as u64);
        let cpus = cpus.min(machine::cpus());
        let ring_bytes =
            (config.ring_bytes).unwrap_or_else(|| fit_ring(ring_bytes, cpus, machine::memory()));
        // The event buffer has room for the contents of every ring twice over.
        let words = (2 * ring_bytes / 8).saturating_mul(cpus);
        let words = words.clamp(limit::MIN_BUFFER_WORDS, limit::MAX_BUFFER_WORDS);
        let depth = match config.call_graph {
            CallGraph::None => 0,
            _ => config.depth(),
        };
        let common = [
            ("cpu_buffer_size", ring_bytes / limit::RING_UNIT_BYTES),
            ("buffer_size", words),
            // The driver wakes the reader when at most this many words are free, which is whenever
            // the rings have yielded anything. So the reader needs no timer of its own.
            ("buffer_watershed", words - 1),
            ("sync_interval", SYNC_INTERVAL),
            ("cookie_limit", MAX_COOKIES),
            ("backtrace_depth", depth),
            ("user_unwind", unwind),
            ("skip_own_stacks", 1),
            ("keep_idle", config.idle.into()),
            (
                "target_on_exec",
                matches!(target, Target::Command(_)).into(),
            ),
            ("start_delay", config.delay.as_nanos() as u64),
            ("arguments", config.arguments.into()),
        ];
        settings.set("", common);
        settings.select(config, control, events)?;
        Ok(settings)
    }

    /// Turns on the sample source of each of `events`, and turns off all the others.
    fn select(
        &mut self,
        config: &SamplingConfig,
        control: &Control,
        events: &[EventSpec],
    ) -> Result<()> {
        let counters = control.counters();
        let mut free = 0..counters;
        if control.has("overflow_time") {
            // The other half is for the PMU's own driver.
            let time = SampleLimit::now()
                .time
                .map_or(limit::MAX_OVERFLOW_TIME, |it| it / 2);
            let in_guests = !machine::has_mediated_pmu();
            self.set(
                "",
                [("overflow_time", time), ("count_guests", in_guests.into())],
            );
        }
        for spec in events {
            let (name, period) = (&spec.name, config.period_of(spec));
            let number = match spec.source {
                SampleSource::Timer => {
                    self.set(
                        "",
                        [
                            ("timer_period", period),
                            ("timer_user", spec.modes.user.into()),
                            ("timer_kernel", spec.modes.kernel.into()),
                        ],
                    );
                    event::TIMER
                }
                SampleSource::Wall => {
                    self.set("", [("wall_period", period)]);
                    event::WALL
                }
                SampleSource::Generic(_) | SampleSource::Raw(_) => {
                    ensure!(counters > 0, Unsupported(name.clone()));
                    let number = free.next().with_context(|| {
                        format!("there are only {counters} counters; give -e fewer events")
                    })?;
                    set_counter(self, number, spec, period)?;
                    number
                }
                SampleSource::IbsOp => {
                    set_ibs(self, control, "ibs_op", period)?;
                    event::IBS_OP
                }
                SampleSource::IbsFetch => {
                    set_ibs(self, control, "ibs_fetch", period)?;
                    event::IBS_FETCH
                }
                // Probes are added to the open stream.
                _ => continue,
            };
            self.names.push((number, name.clone()));
        }

        let has = |source: SampleSource| events.iter().any(|spec| spec.source == source);
        self.set("", [("timer_enable", has(SampleSource::Timer).into())]);
        self.set("", [("wall_enable", has(SampleSource::Wall).into())]);
        for number in free {
            self.set(&format!("{number}/"), [("enabled", 0)]);
        }
        for (directory, source) in [
            ("ibs_op/", SampleSource::IbsOp),
            ("ibs_fetch/", SampleSource::IbsFetch),
        ] {
            if control.has(directory) {
                self.set(directory, [("enable", has(source).into())]);
            }
        }
        Ok(())
    }
}

/// Sets the counter directory `number` to sample `spec`.
fn set_counter(all: &mut Settings, number: u8, spec: &EventSpec, period: u64) -> Result<()> {
    let (generic, [event, unit_mask, extra]) = match spec.source {
        SampleSource::Raw(code) => (0, split_code(code, cfg!(target_arch = "x86_64"))?),
        SampleSource::Generic(index) => (1, [index.into(), 0, 0]),
        _ => unreachable!("only counters are set here"),
    };
    let values = [
        ("generic", generic),
        ("event", event),
        ("unit_mask", unit_mask),
        ("extra", extra),
        ("count", period),
        ("user", spec.modes.user.into()),
        ("kernel", spec.modes.kernel.into()),
        ("enabled", 1),
    ];
    all.set(&format!("{number}/"), values);
    Ok(())
}

/// Splits a raw event's code into the values of a counter's files `event`, `unit_mask` and `extra`.
fn split_code(code: u64, x86: bool) -> Result<[u64; 3]> {
    /// The bits of x86's event select register for edge detection, inversion and the threshold.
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

/// Sets the directory `name`, which is `ibs_op` or `ibs_fetch`, to sample with `period`.
fn set_ibs(all: &mut Settings, control: &Control, name: &str, period: u64) -> Result<()> {
    let pmu_type = machine::number(&format!("/sys/bus/event_source/devices/{name}/type"));
    let pmu_type = pmu_type.filter(|_| control.has(name));
    let pmu_type = pmu_type.with_context(|| Unsupported(name.into()))?;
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
    fn rings_shrink_with_many_cpus_or_little_memory() {
        let ring = |cpus, gigabytes: u64| fit_ring(2 << 20, cpus, gigabytes << 30) >> 10;
        assert_eq!(
            [ring(8, 16), ring(256, 1024), ring(96, 2), ring(4096, 2)],
            [2048, 512, 512, 64]
        );
    }

    #[test]
    fn sizes_are_binary_and_bounded() {
        assert_eq!(parse_ring_bytes("512K"), Ok(512 * 1024));
        assert_eq!(parse_ring_bytes("4MiB"), Ok(4 << 20));
        assert_eq!(parse_ring_bytes("4096"), Ok(4096));
        assert_eq!(
            parse_ring_bytes("1K").unwrap_err(),
            "give a size from 3K to 96M"
        );
        assert!(parse_ring_bytes("1G").is_err() && parse_ring_bytes("big").is_err());
    }
}
