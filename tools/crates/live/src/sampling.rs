// SPDX-License-Identifier: MIT OR Apache-2.0

//! What to sample and how, in terms that do not depend on the producer.

use crate::driver::{self, Control};
use crate::perf;
use anyhow::{Result, ensure};
use oxprof_abi::limit;
use oxprof_counter::{Event, HARDWARE, Modes, SOFTWARE};
use oxprof_host::cpus::CpuList;
use oxprof_host::machine::Processor;
use oxprof_profile::CallGraph;
use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, PERF_TYPE_RAW, PERF_TYPE_SOFTWARE};
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

/// The default rate is no multiple of a usual timer tick, so that sampling does not fall into step
/// with periodic work.
const DEFAULT_HERTZ: u64 = 1999;
/// The wall clock's rate is lower, because it samples every thread and not only those on a CPU.
const DEFAULT_WALL_HERTZ: u64 = 499;
const DEFAULT_DEPTH: u64 = 256;
/// How many cycles a frequency assumes to pass between two occurrences of a raw event.
const RAW_CYCLES_APART: u64 = 10;

/// The settings of a run, which `oxprof record` and `oxprof top` fill in from their options.
#[derive(Clone, Debug, Default)]
pub struct SamplingConfig {
    /// What takes the samples.
    pub backend: Backend,
    /// The events to sample. If there are none, cycles are sampled, or else the timer.
    pub events: Vec<EventSpec>,
    /// How many samples to take in a second on a busy CPU.
    pub frequency: Option<u64>,
    /// How many events pass between two samples. This overrides `frequency`.
    pub period: Option<u64>,
    /// How callers are found.
    pub call_graph: CallGraph,
    /// Who unwinds stacks, if `call_graph` asks for unwind tables.
    pub unwind_route: UnwindRoute,
    /// The most callers to record for a sample.
    pub depth: Option<u64>,
    /// Whether to record the samples of idle CPUs, instead of only counting them.
    pub idle: bool,
    /// The CPUs to sample, unless all are.
    pub cpus: Option<CpuList>,
    /// The size of each CPU's ring, in bytes.
    pub ring_bytes: Option<u64>,
    /// Whether to record the arguments of commands.
    pub arguments: bool,
    /// Whether to keep copies of the user's own binaries for `oxprof annotate`.
    pub cache: bool,
    /// How long the sampling waits before it begins.
    pub delay: Duration,
}

impl SamplingConfig {
    /// The most callers of a sample, if callers are recorded.
    pub(crate) fn depth(&self) -> u64 {
        self.depth.unwrap_or(DEFAULT_DEPTH)
    }

    /// Fails if CPUs are chosen that this machine lacks, or that do not go with the events.
    pub(crate) fn check_cpus(&self) -> Result<()> {
        let Some(chosen) = &self.cpus else {
            return Ok(());
        };
        let [possible, online] = ["possible", "online"].map(CpuList::that_are);
        ensure!(
            chosen.0.is_subset(&possible.0) && !chosen.0.is_disjoint(&online.0),
            "-C {chosen} does not fit this machine; the CPUs that are online are {online}"
        );
        ensure!(
            self.events.iter().all(|it| it.source != SampleSource::Wall),
            "the wall clock samples threads and not CPUs; leave out -C"
        );
        Ok(())
    }

    /// Whether any event is a probe, whose hits can come in bursts.
    pub(crate) fn has_probes(&self) -> bool {
        self.events.iter().any(|it| it.source.is_probe())
    }

    /// Fails if `event` is a clock, and its period is out of bounds.
    pub(crate) fn check_period(&self, event: &EventSpec) -> Result<()> {
        let (least, most) = (limit::MIN_TIMER_PERIOD, limit::MAX_TIMER_PERIOD);
        ensure!(
            !event.source.is_clock() || (least..=most).contains(&self.period_of(event)),
            "the timer's period is in nanoseconds; give -c from {least} to {most}"
        );
        Ok(())
    }

    /// The period of `event`, in nanoseconds for a clock and in occurrences for the others.
    ///
    /// The period stays fixed during a run. A frequency is turned into one by a guess at how often
    /// the event occurs. It does not apply to a probe, each of whose hits is a sample.
    pub(crate) fn period_of(&self, event: &EventSpec) -> u64 {
        self.period.unwrap_or_else(|| {
            let usual = match event.source {
                SampleSource::Wall => DEFAULT_WALL_HERTZ,
                _ => DEFAULT_HERTZ,
            };
            let frequency = self.frequency.unwrap_or(usual).max(1);
            let cycles_apart = match event.source {
                SampleSource::Timer | SampleSource::Wall => return 1_000_000_000 / frequency,
                SampleSource::Generic(index) => HARDWARE[usize::from(index)].cycles_apart,
                SampleSource::Raw(_) => RAW_CYCLES_APART,
                SampleSource::IbsOp => 1,
                // One fetch brings several instructions.
                SampleSource::IbsFetch => 4,
                _ => return 1,
            };
            // An odd period does not keep hitting the same instruction of a loop.
            (Processor::first().hertz() / cycles_apart / frequency) | 1
        })
    }
}

/// Which producer takes the samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// The driver if it is usable and free, and else perf events.
    #[default]
    Auto,
    /// `oprofile.ko`.
    Driver,
    /// The kernel's perf events.
    Perf,
}

impl Backend {
    /// Returns `Driver` or `Perf`. Fails, with the remedy, if this process cannot use that.
    pub fn choose(self) -> Result<Self> {
        match self {
            Self::Driver => driver::check().map(|()| self),
            Self::Auto if driver::is_available() => Ok(Self::Driver),
            _ => perf::Access::probe().map(|_| Self::Perf),
        }
    }
}

/// The error for events that this machine cannot sample. It holds their names.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = &self.0;
        write!(
            f,
            "this machine cannot sample {events}; `oxprof list` says what it can, such as timer"
        )
    }
}

impl std::error::Error for Unsupported {}

/// The name and a description of each event that this machine can sample. `control` is the driver, if
/// that is loaded.
pub fn offered_events(control: Option<&Control>) -> Vec<(&'static str, &'static str)> {
    let mut events = vec![
        ("timer", "CPU time, by a high-resolution timer"),
        ("wall", "each thread's whole time, whether it runs or waits"),
    ];
    events.extend(
        SOFTWARE
            .iter()
            .skip(1)
            .map(|(names, about)| (names[0], *about)),
    );
    let clocks = events.len();
    // The driver gets its counters from perf events. Asking those directly gives the same answer, and
    // does not disturb a recording that is under way.
    if control.is_none_or(|control| control.counters() > 0) {
        let working = HARDWARE
            .iter()
            .enumerate()
            .filter(|it| perf::can_sample(it.0));
        events.extend(working.map(|(_, event)| (event.names[0], event.about)));
    }
    if events.len() > clocks {
        events.push((
            "rNNN",
            "the event with this hexadecimal code in the processor's manual",
        ));
    }
    let ibs = [
        (
            "ibs_op",
            "AMD IBS: what an operation did, and how long its memory took",
        ),
        ("ibs_fetch", "AMD IBS: how an instruction fetch went"),
    ];
    events.extend(
        ibs.into_iter()
            .filter(|(name, _)| control.is_some_and(|it| it.has(name))),
    );
    events
}

/// Who unwinds the stacks of code that has no frame pointers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnwindRoute {
    /// The driver does, once it has a file's unwind table. Until then it copies the stack, and the
    /// pipeline unwinds the copy.
    #[default]
    Auto,
    /// The pipeline does, from a copy of each stack. The driver is given no tables.
    Copy,
    /// Both do, and the pipeline counts the stacks on which they differ.
    Both,
}

/// What causes a sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SampleSource {
    /// A high-resolution timer.
    Timer,
    /// The wall clock, which also samples the threads that wait.
    Wall,
    /// A counter of the event at this index of [`HARDWARE`].
    Generic(u8),
    /// A counter of the event that has this code in the processor's manual.
    Raw(u64),
    /// AMD IBS op sampling.
    IbsOp,
    /// AMD IBS fetch sampling.
    IbsFetch,
    /// The kernel's software event with this `config`.
    Software(u64),
    /// The tracepoint `GROUP:NAME`.
    Tracepoint(String),
    /// The entry to the kernel function `NAME` or `MODULE:NAME`.
    Kprobe(String),
    /// The entry to a function of a file.
    Uprobe(PathBuf, String),
}

impl SampleSource {
    /// Whether the source counts nanoseconds.
    pub(crate) fn is_clock(&self) -> bool {
        matches!(self, Self::Timer | Self::Wall)
    }

    /// Whether the sampled code itself causes the samples.
    pub fn is_probe(&self) -> bool {
        matches!(
            self,
            Self::Software(_) | Self::Tracepoint(_) | Self::Kprobe(_) | Self::Uprobe(..)
        )
    }
}

/// One event to sample, parsed from a spelling such as `cycles:u`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    /// The user's spelling, which becomes the event's name in the profile.
    pub name: String,
    /// What takes the samples.
    pub source: SampleSource,
    /// Whether the event counts in user space, in the kernel, or in both.
    pub modes: Modes,
    /// The condition that the fields of a tracepoint must meet.
    pub filter: Option<String>,
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let both = Modes {
            user: true,
            kernel: true,
        };
        let (source, modes) = match Modes::split(text) {
            Some((name, modes)) => (named_source(name)?, modes),
            None => (probe_source(text)?, both),
        };
        if modes != both
            && matches!(
                source,
                SampleSource::Wall | SampleSource::IbsOp | SampleSource::IbsFetch
            )
        {
            return Err("this event takes no :u or :k; leave that out".into());
        }
        Ok(Self {
            // Views know the wall clock by its name.
            name: match source {
                SampleSource::Wall => oxprof_profile::Event::WALL.into(),
                _ => text.into(),
            },
            source,
            modes,
            filter: None,
        })
    }
}

/// The source whose name is one word.
fn named_source(name: &str) -> Result<SampleSource, &'static str> {
    Ok(match (&name.to_ascii_lowercase()[..], Event::named(name)) {
        ("timer", _) | (_, Some(Event::CPU_CLOCK | Event::TASK_CLOCK)) => SampleSource::Timer,
        ("wall", _) => SampleSource::Wall,
        ("ibs_op" | "ibs_op//", _) => SampleSource::IbsOp,
        ("ibs_fetch" | "ibs_fetch//", _) => SampleSource::IbsFetch,
        (_, Some(Event::Perf(PERF_TYPE_HARDWARE, index))) => SampleSource::Generic(index as u8),
        (_, Some(Event::Perf(PERF_TYPE_RAW, code))) => SampleSource::Raw(code),
        (_, Some(Event::Perf(PERF_TYPE_SOFTWARE, config))) => SampleSource::Software(config),
        (_, Some(Event::Perf(..))) => {
            return Err(
                "the events of single caches have no names here; use cache-misses, or the \
                        event's raw code as rNNN",
            );
        }
        _ if name.contains('/') => return Err("give a PMU's event by its raw code, as rNNN"),
        _ if name.starts_with('{') => {
            return Err("events are not grouped here; leave out the braces");
        }
        _ => return Err("no such event; `oxprof list` names them"),
    })
}

/// The source of a spelling whose colon is not followed by modes.
fn probe_source(text: &str) -> Result<SampleSource, &'static str> {
    let is_word = |it: &str| {
        !it.is_empty()
            && it
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-*".contains(c))
    };
    Ok(match text.split_once(':').unwrap_or_default() {
        ("kprobe", name) if name.split([':', '.']).all(is_word) => {
            SampleSource::Kprobe(name.into())
        }
        ("kprobe", _) => return Err("name a kernel function, as in kprobe:vfs_read"),
        ("uprobe", place) => match place
            .split_once(':')
            .filter(|it| !it.0.is_empty() && !it.1.is_empty())
        {
            Some((file, name)) => SampleSource::Uprobe(file.into(), name.into()),
            None => return Err("name a file and its function, as in uprobe:libc.so.6:malloc"),
        },
        (name, letters)
            if named_source(name).is_ok()
                && letters.chars().all(|c| "ukhIGHpPSDWeb:".contains(c)) =>
        {
            return Err(
                "only :u (user space) and :k (kernel) may follow an event; for samples without \
                        skid, use ibs_op on AMD processors",
            );
        }
        (group, name) if is_word(group) && is_word(name) => SampleSource::Tracepoint(text.into()),
        _ => return Err("no such event; `oxprof list` names them"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_spelt_as_perf_spells_them() {
        let parse = |text: &str| {
            text.parse()
                .map(|it: EventSpec| (it.source, it.modes.user, it.modes.kernel))
        };
        // The numbers are those of `enum perf_hw_id`.
        assert_eq!(parse("cycles"), Ok((SampleSource::Generic(0), true, true)));
        assert_eq!(
            parse("cache-misses:u"),
            Ok((SampleSource::Generic(3), true, false))
        );
        assert_eq!(
            parse("branch-misses:k"),
            Ok((SampleSource::Generic(5), false, true))
        );
        assert_eq!(
            parse("ref-cycles"),
            Ok((SampleSource::Generic(9), true, true))
        );
        assert_eq!(parse("r1a8:ku"), Ok((SampleSource::Raw(0x1a8), true, true)));
        assert_eq!(parse("ibs_op"), Ok((SampleSource::IbsOp, true, true)));
        assert_eq!(parse("cpu-clock:u"), Ok((SampleSource::Timer, true, false)));
        assert_eq!(
            parse("faults:k"),
            Ok((SampleSource::Software(2), false, true))
        );
        let source = |text| parse(text).unwrap().0;
        assert_eq!(
            source("9p:9p_client_req"),
            SampleSource::Tracepoint("9p:9p_client_req".into())
        );
        assert_eq!(
            source("timer:timer_start"),
            SampleSource::Tracepoint("timer:timer_start".into())
        );
        assert_eq!(
            source("kprobe:xfs:xfs_ilock"),
            SampleSource::Kprobe("xfs:xfs_ilock".into())
        );
        assert_eq!(
            source("uprobe:./a:ns::f"),
            SampleSource::Uprobe("./a".into(), "ns::f".into())
        );
        assert_eq!(parse("Cycles"), parse("cycles"));
        for wrong in [
            "",
            "r",
            "cycle",
            "cycles:",
            "cycles:pp",
            "wall:u",
            "rxyz",
            "kprobe:",
            "uprobe:f",
            "a:../b",
        ] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
