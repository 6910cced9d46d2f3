// SPDX-License-Identifier: MIT OR Apache-2.0

//! The table of events, and the rule for spelling them.
//!
//! Names and numbers are perf's. `oxprof record`, `oxprof arcs` and the reader of `perf.data` all
//! use this table. Nothing here allocates, because the arcs library calls it inside the profiled
//! program.

use perf_event_open_sys::bindings as perf;
use std::fmt;

/// Something that can be counted.
///
/// [`Event::named`] looks an event up by any of its names, and `Display` gives its usual name.
/// An event that has no name is shown by its numbers, as in `11/config=0x2/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Elapsed time, read without a system call from the processor's fixed-rate counter: the TSC on
    /// x86-64, or `cntvct_el0` on arm64.
    Time,
    /// One of the kernel's perf events: the `type` and the `config` of a `perf_event_attr`.
    Perf(u32, u64),
}

/// What a counter's values measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Time, in steps of the cycle clock; see [`ticks`](crate::ticks).
    Ticks,
    /// Time, in nanoseconds.
    Nanoseconds,
    /// Occurrences of the event.
    Count,
}

/// A row of the table: a hardware event that most processors can count.
pub struct HardwareEvent {
    /// What `-e` calls the event. The first name is the usual one.
    pub names: &'static [&'static str],
    /// What the event counts, for `oxprof list`.
    pub about: &'static str,
    /// A guess at the cycles between two occurrences, from which `-F` derives a period.
    pub cycles_apart: u64,
}

const fn row(names: &'static [&str], about: &'static str, cycles_apart: u64) -> HardwareEvent {
    HardwareEvent {
        names,
        about,
        cycles_apart,
    }
}

/// The kernel's generic hardware events. An event's index is its `config` (`enum perf_hw_id`).
pub const HARDWARE: &[HardwareEvent] = &[
    row(&["cycles", "cpu-cycles"], "processor cycles", 1),
    row(&["instructions"], "instructions retired", 1),
    row(&["cache-references"], "accesses to the last cache", 100),
    row(&["cache-misses"], "misses in the last cache", 1000),
    row(&["branches", "branch-instructions"], "branches retired", 5),
    row(&["branch-misses"], "branches mispredicted", 500),
    row(&["bus-cycles"], "bus cycles", 30),
    row(&["stalled-cycles-frontend"], "cycles without a fetch", 5),
    row(&["stalled-cycles-backend"], "cycles without progress", 5),
    row(&["ref-cycles"], "cycles at the nominal clock rate", 1),
];

/// The names of each software event, and what it counts. Its index is its `config` (`enum perf_sw_ids`).
pub const SOFTWARE: &[(&[&str], &str)] = &[
    (&["cpu-clock"], "CPU time"),
    (&["task-clock"], "CPU time, the same as timer"),
    (&["page-faults", "faults"], "page faults"),
    (
        &["context-switches", "cs"],
        "switches from one thread to another",
    ),
    (
        &["cpu-migrations", "migrations"],
        "moves of a thread to another CPU",
    ),
    (&["minor-faults"], "page faults that needed no disk"),
    (&["major-faults"], "page faults that waited for a disk"),
    (
        &["alignment-faults"],
        "unaligned accesses that the kernel completed",
    ),
    (
        &["emulation-faults"],
        "instructions that the kernel emulated",
    ),
];

/// The first half of a cache event's name, in the order of `enum perf_hw_cache_id`.
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];

/// The second half of a cache event's name, and its bits of `config`. The second byte of `config`
/// is the operation, and the third byte is 1 to count only misses.
const ACCESSES: [(&str, u64); 6] = [
    ("loads", 0),
    ("load-misses", 0x10000),
    ("stores", 0x100),
    ("store-misses", 0x10100),
    ("prefetches", 0x200),
    ("prefetch-misses", 0x10200),
];

/// Every event that has a name of its own, with its names. The first name is the usual one.
fn named_events() -> impl Iterator<Item = (Event, &'static [&'static str])> {
    let hardware = (0..).map(Event::hardware);
    let software = (0..).map(|config| Event::Perf(perf::PERF_TYPE_SOFTWARE, config));
    std::iter::once((Event::Time, &["time"][..]))
        .chain(hardware.zip(HARDWARE.iter().map(|row| row.names)))
        .chain(software.zip(SOFTWARE.iter().map(|row| row.0)))
}

/// Every cache event, with the two halves of its name.
fn cache_events() -> impl Iterator<Item = (Event, &'static str, &'static str)> {
    (0..).zip(CACHES).flat_map(|(id, cache)| {
        let event = |bits| Event::Perf(perf::PERF_TYPE_HW_CACHE, id | bits);
        ACCESSES.map(|(access, bits)| (event(bits), cache, access))
    })
}

/// What follows `prefix` in `text`, if `text` starts with `prefix` in either case.
fn after<'a>(prefix: &str, text: &'a str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

impl Event {
    /// The time that a CPU spends running.
    pub const CPU_CLOCK: Self = Self::Perf(perf::PERF_TYPE_SOFTWARE, 0);
    /// The time that a task spends running.
    pub const TASK_CLOCK: Self = Self::Perf(perf::PERF_TYPE_SOFTWARE, 1);

    /// The event at the index `config` of [`HARDWARE`].
    pub const fn hardware(config: u64) -> Self {
        Self::Perf(perf::PERF_TYPE_HARDWARE, config)
    }

    /// Looks up an event's name, in either case and without a `:u` or `:k` (see [`Modes::split`]).
    ///
    /// A raw event is spelt `r` and then its hexadecimal code, with or without `0x`.
    pub fn named(name: &str) -> Option<Self> {
        let is_name = |known: &&str| known.eq_ignore_ascii_case(name);
        if let Some((event, _)) = named_events().find(|(_, names)| names.iter().any(is_name)) {
            return Some(event);
        }
        for (event, cache, access) in cache_events() {
            let rest = after(cache, name).and_then(|rest| after("-", rest));
            if rest.is_some_and(|rest| rest.eq_ignore_ascii_case(access)) {
                return Some(event);
            }
        }
        let code = after("r", name)?;
        let code = u64::from_str_radix(after("0x", code).unwrap_or(code), 16).ok()?;
        Some(Self::Perf(perf::PERF_TYPE_RAW, code))
    }

    /// Parses the spelling of an event that a [`Counter`](crate::Counter) is to count.
    ///
    /// A counter sees hardware events in user mode only, so `:u` may follow the name and `:k` may
    /// not. A counter follows one thread, so `cpu-clock` means `task-clock`.
    pub fn parse(text: &str) -> Result<Self, UnknownEvent> {
        let (name, modes) = Modes::split(text).ok_or(UnknownEvent)?;
        if modes.kernel && text.contains(':') {
            return Err(UnknownEvent);
        }
        match Self::named(name).ok_or(UnknownEvent)? {
            Self::CPU_CLOCK => Ok(Self::TASK_CLOCK),
            event => Ok(event),
        }
    }

    /// What the event's counts measure.
    pub fn unit(self) -> Unit {
        match self {
            Self::Time => Unit::Ticks,
            Self::CPU_CLOCK | Self::TASK_CLOCK => Unit::Nanoseconds,
            Self::Perf(..) => Unit::Count,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((_, names)) = named_events().find(|(event, _)| event == self) {
            return f.write_str(names[0]);
        }
        if let Some((_, cache, access)) = cache_events().find(|(event, ..)| event == self) {
            return write!(f, "{cache}-{access}");
        }
        match self {
            Self::Perf(perf::PERF_TYPE_RAW, code) => write!(f, "r{code:x}"),
            Self::Perf(pmu, config) => write!(f, "{pmu}/config={config:#x}/"),
            Self::Time => Ok(()),
        }
    }
}

/// The processor modes in which an event is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modes {
    /// The event is counted in user space.
    pub user: bool,
    /// The event is counted in the kernel.
    pub kernel: bool,
}

impl Modes {
    /// Splits a spelling such as `cycles:u` into the name and the modes, ignoring blanks around it.
    ///
    /// A name without a colon asks for both modes. The result is `None` unless one or both of the
    /// letters `u` and `k`, and nothing else, follow the colon.
    pub fn split(text: &str) -> Option<(&str, Self)> {
        let text = text.trim();
        let (name, letters) = text.split_once(':').unwrap_or((text, "uk"));
        let (user, kernel) = (letters.contains('u'), letters.contains('k'));
        let valid = (user || kernel) && letters.trim_matches(['u', 'k']).is_empty();
        valid.then_some((name, Self { user, kernel }))
    }
}

/// The error of [`Event::parse`]. Its message lists the names that would have worked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownEvent;

impl fmt::Display for UnknownEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no such event; use one of ")?;
        named_events().try_for_each(|(_, names)| write!(f, "{}, ", names[0]))?;
        f.write_str("a cache event such as L1-dcache-load-misses, or rHEX")
    }
}

impl std::error::Error for UnknownEvent {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_the_codes_of_the_kernels_interface() {
        for (name, shown, (pmu, config)) in [
            ("cpu-cycles:u", "cycles", (0, 0)),
            (" Branch-Misses\r", "branch-misses", (0, 5)),
            ("stalled-cycles-frontend", "stalled-cycles-frontend", (0, 7)),
            ("ref-cycles", "ref-cycles", (0, 9)),
            ("cpu-clock", "task-clock", (1, 1)),
            ("faults", "page-faults", (1, 2)),
            ("cs", "context-switches", (1, 3)),
            ("migrations", "cpu-migrations", (1, 4)),
            ("minor-faults", "minor-faults", (1, 5)),
            ("major-faults", "major-faults", (1, 6)),
            (
                "l1-dcache-load-misses",
                "L1-dcache-load-misses",
                (3, 0x10000),
            ),
            ("LLC-stores", "LLC-stores", (3, 0x102)),
            ("branch-load-misses", "branch-load-misses", (3, 0x10005)),
            ("node-prefetch-misses", "node-prefetch-misses", (3, 0x10206)),
            ("r1C2", "r1c2", (4, 0x1c2)),
            ("r0x1a8", "r1a8", (4, 0x1a8)),
        ] {
            let event = Event::parse(name).unwrap();
            assert_eq!(event.to_string(), shown);
            assert_eq!(event, Event::Perf(pmu, config));
        }
        for name in [
            "",
            "r",
            "LLC",
            "LLé-loads",
            "cycles,instructions",
            "cycles:k",
            "cycles:uk",
        ] {
            assert_eq!(Event::parse(name), Err(UnknownEvent), "{name}");
        }
    }

    #[test]
    fn any_pair_of_numbers_can_be_shown() {
        assert_eq!(Event::Perf(1, 0).to_string(), "cpu-clock");
        assert_eq!(Event::Perf(0, 10).to_string(), "0/config=0xa/");
        assert_eq!(Event::Perf(3, 0x307).to_string(), "3/config=0x307/");
    }

    #[test]
    fn only_u_and_k_may_follow_a_colon() {
        let modes = |text| Modes::split(text).map(|(name, it)| (name, it.user, it.kernel));
        assert_eq!(modes(" cycles "), Some(("cycles", true, true)));
        assert_eq!(modes("cycles:k"), Some(("cycles", false, true)));
        assert_eq!(modes("r1a8:ku"), Some(("r1a8", true, true)));
        for wrong in ["cycles:", "cycles:pp", "cycles:upk", "cycles:u:k"] {
            assert_eq!(modes(wrong), None, "{wrong}");
        }
    }
}
