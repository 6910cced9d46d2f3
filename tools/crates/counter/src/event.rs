// SPDX-License-Identifier: MIT OR Apache-2.0

//! The events and their names, which are perf's.

use perf_event_open_sys::bindings as perf;
use std::fmt;

/// Something that can be counted for a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(Name);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Name {
    /// An index into `NAMED`.
    Named(usize),
    /// Indices into `CACHES` and `ACCESSES`.
    Cache(usize, usize),
    Raw(u64),
}

/// What a counter's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Those of [`ticks`](crate::ticks).
    Ticks,
    /// Time.
    Nanoseconds,
    /// Occurrences.
    Count,
}

type UsageField = fn(&libc::rusage) -> libc::c_long;

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Ticks,
    ThreadTime,
    Hardware {
        kind: u32,
        config: u64,
    },
    Software {
        config: u64,
        usage: Option<UsageField>,
    },
}

const fn hardware(config: u32) -> Source {
    Source::Hardware {
        kind: perf::PERF_TYPE_HARDWARE,
        config: config as u64,
    }
}

const fn software(config: u32, usage: Option<UsageField>) -> Source {
    Source::Software {
        config: config as u64,
        usage,
    }
}

/// Each event's names, the usual one first.
#[rustfmt::skip]
const NAMED: &[(&[&str], Source)] = &[
    (&["time"], Source::Ticks),
    (&["task-clock", "cpu-clock"], Source::ThreadTime),
    (&["cycles", "cpu-cycles"], hardware(perf::PERF_COUNT_HW_CPU_CYCLES)),
    (&["instructions"], hardware(perf::PERF_COUNT_HW_INSTRUCTIONS)),
    (&["cache-references"], hardware(perf::PERF_COUNT_HW_CACHE_REFERENCES)),
    (&["cache-misses"], hardware(perf::PERF_COUNT_HW_CACHE_MISSES)),
    (&["branches", "branch-instructions"], hardware(perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS)),
    (&["branch-misses"], hardware(perf::PERF_COUNT_HW_BRANCH_MISSES)),
    (&["bus-cycles"], hardware(perf::PERF_COUNT_HW_BUS_CYCLES)),
    (&["ref-cycles"], hardware(perf::PERF_COUNT_HW_REF_CPU_CYCLES)),
    (&["stalled-cycles-frontend"], hardware(perf::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND)),
    (&["stalled-cycles-backend"], hardware(perf::PERF_COUNT_HW_STALLED_CYCLES_BACKEND)),
    (&["page-faults", "faults"],
        software(perf::PERF_COUNT_SW_PAGE_FAULTS, Some(|u| u.ru_minflt + u.ru_majflt))),
    (&["minor-faults"], software(perf::PERF_COUNT_SW_PAGE_FAULTS_MIN, Some(|u| u.ru_minflt))),
    (&["major-faults"], software(perf::PERF_COUNT_SW_PAGE_FAULTS_MAJ, Some(|u| u.ru_majflt))),
    (&["context-switches", "cs"],
        software(perf::PERF_COUNT_SW_CONTEXT_SWITCHES, Some(|u| u.ru_nvcsw + u.ru_nivcsw))),
    (&["cpu-migrations", "migrations"], software(perf::PERF_COUNT_SW_CPU_MIGRATIONS, None)),
];

/// In the order of `perf_hw_cache_id`.
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];

/// Each `perf_hw_cache_op_id` in order: its accesses, and then its misses.
const ACCESSES: [&str; 6] = [
    "loads",
    "load-misses",
    "stores",
    "store-misses",
    "prefetches",
    "prefetch-misses",
];

impl Event {
    /// Elapsed time, from the cycle clock.
    pub const TIME: Self = Self(Name::Named(0));

    /// The event called `name`, in either case. Allocates nothing.
    pub fn parse(name: &str) -> Result<Self, UnknownEvent> {
        let name = name.trim();
        // Hardware events always count in user mode alone, which perf spells like this.
        let name = name.strip_suffix(":u").unwrap_or(name);
        let is_name = |known: &&str| known.eq_ignore_ascii_case(name);
        let named = || {
            NAMED
                .iter()
                .position(|(names, _)| names.iter().any(is_name))
        };
        let cache = || {
            CACHES.iter().enumerate().find_map(|(index, cache)| {
                let (head, rest) = name.split_at_checked(cache.len())?;
                let rest = rest
                    .strip_prefix('-')
                    .filter(|_| head.eq_ignore_ascii_case(cache))?;
                let access = ACCESSES
                    .iter()
                    .position(|known| known.eq_ignore_ascii_case(rest))?;
                Some(Name::Cache(index, access))
            })
        };
        let raw = || {
            u64::from_str_radix(name.strip_prefix('r')?, 16)
                .ok()
                .map(Name::Raw)
        };
        named()
            .map(Name::Named)
            .or_else(cache)
            .or_else(raw)
            .map(Self)
            .ok_or(UnknownEvent)
    }

    /// What its counter's values are.
    pub fn unit(self) -> Unit {
        match self.source() {
            Source::Ticks => Unit::Ticks,
            Source::ThreadTime => Unit::Nanoseconds,
            _ => Unit::Count,
        }
    }

    pub(crate) fn source(self) -> Source {
        match self.0 {
            Name::Named(index) => NAMED[index].1,
            Name::Cache(cache, access) => Source::Hardware {
                kind: perf::PERF_TYPE_HW_CACHE,
                config: (cache | ((access / 2) << 8) | ((access % 2) << 16)) as u64,
            },
            Name::Raw(config) => Source::Hardware {
                kind: perf::PERF_TYPE_RAW,
                config,
            },
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Name::Named(index) => f.write_str(NAMED[index].0[0]),
            Name::Cache(cache, access) => write!(f, "{}-{}", CACHES[cache], ACCESSES[access]),
            Name::Raw(config) => write!(f, "r{config:x}"),
        }
    }
}

/// No event has that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownEvent;

impl fmt::Display for UnknownEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no such event; use one of ")?;
        NAMED
            .iter()
            .try_for_each(|(names, _)| write!(f, "{}, ", names[0]))?;
        f.write_str("a cache event such as L1-dcache-load-misses, or rHEX")
    }
}

impl std::error::Error for UnknownEvent {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_the_codes_of_the_kernels_interface() {
        for (name, shown, codes) in [
            ("cpu-cycles:u", "cycles", (0, 0)),
            (" Branch-Misses\r", "branch-misses", (0, 5)),
            (
                "l1-dcache-load-misses",
                "L1-dcache-load-misses",
                (3, 0x10000),
            ),
            ("LLC-stores", "LLC-stores", (3, 0x102)),
            ("branch-load-misses", "branch-load-misses", (3, 0x10005)),
            ("r1C2", "r1c2", (4, 0x1c2)),
        ] {
            let event = Event::parse(name).unwrap();
            assert_eq!(event.to_string(), shown);
            assert!(
                matches!(event.source(), Source::Hardware { kind, config } if (kind, config) == codes)
            );
        }
        for name in [
            "",
            "r",
            "LLC",
            "LLé-loads",
            "cycles,instructions",
            "cycles:k",
        ] {
            assert_eq!(Event::parse(name), Err(UnknownEvent), "{name}");
        }
    }
}
