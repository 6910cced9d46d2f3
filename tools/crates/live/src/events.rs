// SPDX-License-Identifier: MIT OR Apache-2.0

//! The events that `-e` names.

use crate::control::Control;
use perf_event_open_sys as perf;
use std::str::FromStr;

/// An event that most processors can count.
pub struct Hardware {
    /// What `-e` calls it. The first is the usual name.
    pub names: &'static [&'static str],
    /// What it counts.
    pub about: &'static str,
    /// How many cycles `-F` assumes to pass from one to the next.
    pub cycles_apart: u64,
}

const fn hardware(names: &'static [&str], about: &'static str, cycles_apart: u64) -> Hardware {
    Hardware {
        names,
        about,
        cycles_apart,
    }
}

/// The kernel's generic events, in the order of their `PERF_COUNT_HW_*` numbers.
pub const HARDWARE: &[Hardware] = &[
    hardware(&["cycles", "cpu-cycles"], "processor cycles", 1),
    hardware(&["instructions"], "instructions retired", 1),
    hardware(&["cache-references"], "accesses to the last cache", 100),
    hardware(&["cache-misses"], "misses in the last cache", 1000),
    hardware(&["branches", "branch-instructions"], "branches retired", 5),
    hardware(&["branch-misses"], "branches mispredicted", 500),
    hardware(&["bus-cycles"], "bus cycles", 30),
    hardware(&["stalled-cycles-frontend"], "cycles without a fetch", 5),
    hardware(&["stalled-cycles-backend"], "cycles without progress", 5),
    hardware(&["ref-cycles"], "cycles at the nominal clock rate", 1),
];

/// How many cycles `-F` assumes to pass between two occurrences of a raw event.
const RAW_CYCLES_APART: u64 = 10;

/// What interrupts the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A high-resolution timer.
    Timer,
    /// A counter of this entry in [`HARDWARE`].
    Generic(u8),
    /// A counter of the event with this code in the processor's manual.
    Raw(u64),
    /// AMD IBS op sampling.
    IbsOp,
    /// AMD IBS fetch sampling.
    IbsFetch,
}

/// One event, as `-e` spells it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    /// The spelling.
    pub name: String,
    /// What it means.
    pub source: Source,
    /// Whether it counts in user space.
    pub user: bool,
    /// Whether it counts in the kernel.
    pub kernel: bool,
}

impl EventSpec {
    pub(crate) fn new(name: &str, source: Source) -> Self {
        Self {
            name: name.into(),
            source,
            user: true,
            kernel: true,
        }
    }

    /// How often it is assumed to occur in a second on a busy CPU. The timer counts nanoseconds.
    pub(crate) fn rate(&self, hertz: impl FnOnce() -> u64) -> u64 {
        match self.source {
            Source::Timer => 1_000_000_000,
            Source::Generic(index) => hertz() / HARDWARE[usize::from(index)].cycles_apart,
            Source::Raw(_) => hertz() / RAW_CYCLES_APART,
            Source::IbsOp => hertz(),
            // One fetch brings several instructions.
            Source::IbsFetch => hertz() / 4,
        }
    }
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (name, modes) = text.split_once(':').unwrap_or((text, "uk"));
        let generic = HARDWARE.iter().position(|it| it.names.contains(&name));
        let code = name.strip_prefix('r').map(|it| it.trim_start_matches("0x"));
        let code = code.and_then(|code| u64::from_str_radix(code, 16).ok());
        let source = match name {
            "timer" | "cpu-clock" => Source::Timer,
            "ibs_op" | "ibs_op//" => Source::IbsOp,
            "ibs_fetch" | "ibs_fetch//" => Source::IbsFetch,
            _ => (generic.map(|index| Source::Generic(index as u8)))
                .or(code.map(Source::Raw))
                .ok_or("no such event; `oxprof list` names them")?,
        };
        if modes.is_empty() || modes.contains(|mode| mode != 'u' && mode != 'k') {
            return Err("only :u (user space) and :k (kernel) may follow an event".into());
        }
        let (user, kernel) = (modes.contains('u'), modes.contains('k'));
        if !(user && kernel || matches!(source, Source::Generic(_) | Source::Raw(_))) {
            return Err(format!("only counters take :u or :k; use `-e {name}`"));
        }
        Ok(Self {
            user,
            kernel,
            ..Self::new(text, source)
        })
    }
}

/// The name and a description of each event that this machine can sample.
pub fn offered(control: &Control) -> Vec<(&'static str, &'static str)> {
    let mut events = vec![("timer", "CPU time, by a high-resolution timer")];
    if control.counters() > 0 {
        let all = HARDWARE.iter().enumerate();
        let working = all.filter(|&(index, _)| can_sample(index));
        events.extend(working.map(|(_, event)| (event.names[0], event.about)));
    }
    if events.len() > 1 {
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
    events.extend(ibs.into_iter().filter(|(name, _)| control.has(name)));
    events
}

/// Whether the kernel can sample the entry `index` of [`HARDWARE`] on this machine.
///
/// It asks the kernel's perf events, as the driver does, and so does not disturb a recording.
fn can_sample(index: usize) -> bool {
    let mut attributes = perf::bindings::perf_event_attr {
        type_: perf::bindings::PERF_TYPE_HARDWARE,
        size: size_of::<perf::bindings::perf_event_attr>() as u32,
        config: index as u64,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.sample_period = 1_000_000;
    attributes.set_disabled(1);
    attributes.set_exclude_kernel(1);
    // SAFETY: the attributes are as long as they say, and the descriptor is ours to close.
    unsafe {
        let fd = perf::perf_event_open(&mut attributes, 0, -1, -1, 0);
        fd >= 0 && libc::close(fd) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_spelt_as_perf_spells_them() {
        let parse = |text: &str| {
            text.parse()
                .map(|it: EventSpec| (it.source, it.user, it.kernel))
        };
        // The numbers are those of `enum perf_hw_id`.
        assert_eq!(parse("cycles"), Ok((Source::Generic(0), true, true)));
        assert_eq!(
            parse("cache-misses:u"),
            Ok((Source::Generic(3), true, false))
        );
        assert_eq!(
            parse("branch-misses:k"),
            Ok((Source::Generic(5), false, true))
        );
        assert_eq!(parse("ref-cycles"), Ok((Source::Generic(9), true, true)));
        assert_eq!(parse("r1a8:ku"), Ok((Source::Raw(0x1a8), true, true)));
        assert_eq!(parse("ibs_op"), Ok((Source::IbsOp, true, true)));
        for wrong in ["", "r", "cycle", "cycles:", "cycles:pp", "timer:u", "rxyz"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
