// SPDX-License-Identifier: MIT OR Apache-2.0

//! The table of events, and per-thread counters that are read without a system call.
//!
//! [`Event`] translates between perf's names for events and the kernel's numbers for them. Every
//! command that takes `-e` uses it, so all of them accept the same spellings.
//!
//! A [`Counter`] counts one event for one thread. The arcs library reads a counter at every
//! function entry and exit, so a read uses an instruction or a mapped page wherever the kernel
//! allows that. A counter holds no file descriptor, so the profiled program may close or reuse any
//! descriptor without disturbing it. Nothing in this crate allocates.
//!
//! # Examples
//!
//! ```
//! use oxprof_counter::{Counter, Event, Unit};
//!
//! assert_eq!(Event::named("CPU-Cycles"), Some(Event::Perf(0, 0)));
//! assert_eq!(Event::Perf(0, 0).to_string(), "cycles");
//!
//! let event = Event::parse("task-clock")?;
//! assert_eq!(event.unit(), Unit::Nanoseconds);
//! let counter = Counter::open(event)?;
//! let before = counter.read();
//! assert!(counter.read() >= before);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cpu;
mod event;
mod page;

pub use cpu::ticks;
pub use event::{Event, HARDWARE, HardwareEvent, Modes, SOFTWARE, Unit, UnknownEvent};
pub use page::Share;

use page::Page;
use perf_event_open_sys::bindings as perf;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use std::fmt;

/// Counts one event for the thread that opened it.
///
/// [`Counter::open`] picks the cheapest way to read the event that this machine allows. The count
/// starts at an arbitrary value, so only the difference between two reads means anything.
pub struct Counter(Method);

/// How a counter is read.
enum Method {
    /// With the instruction that reads the cycle clock.
    Ticks,
    /// With `clock_gettime`, which is a system call for this clock.
    ThreadTime,
    /// From the hardware register that the event's page names.
    Register(Page),
    /// From the head of the event's ring; see [`Page::software`].
    Ring(Page),
    /// With the system call `getrusage`.
    Usage(UsageField),
}

/// Picks one count out of the result of `getrusage`.
type UsageField = fn(&libc::rusage) -> libc::c_long;

/// Where `getrusage` reports the software event `config`, if it does.
fn usage_field(config: u64) -> Option<UsageField> {
    match u32::try_from(config).ok()? {
        perf::PERF_COUNT_SW_PAGE_FAULTS => Some(|usage| usage.ru_minflt + usage.ru_majflt),
        perf::PERF_COUNT_SW_PAGE_FAULTS_MIN => Some(|usage| usage.ru_minflt),
        perf::PERF_COUNT_SW_PAGE_FAULTS_MAJ => Some(|usage| usage.ru_majflt),
        perf::PERF_COUNT_SW_CONTEXT_SWITCHES => Some(|usage| usage.ru_nvcsw + usage.ru_nivcsw),
        _ => None,
    }
}

impl Counter {
    /// A counter of [`Event::Time`], which reads the cycle clock.
    pub const TICKS: Self = Self(Method::Ticks);

    /// Whether this counter reads the cycle clock.
    #[inline(always)]
    pub fn is_ticks(&self) -> bool {
        matches!(self.0, Method::Ticks)
    }

    /// Whether each [`Self::read`] is a system call.
    #[inline(always)]
    pub fn makes_system_calls(&self) -> bool {
        matches!(self.0, Method::ThreadTime | Method::Usage(_))
    }

    /// Starts counting `event` for the calling thread.
    pub fn open(event: Event) -> Result<Self, OpenError> {
        let refuse = |cause| OpenError { event, cause };
        Ok(Self(match event {
            Event::Time => Method::Ticks,
            Event::CPU_CLOCK | Event::TASK_CLOCK => Method::ThreadTime,
            // Software events happen in the kernel, and most systems do not let ordinary users
            // count there. Such users get the same numbers, more slowly, from `getrusage`.
            Event::Perf(perf::PERF_TYPE_SOFTWARE, config) => match Page::software(config) {
                Ok(page) => Method::Ring(page),
                Err(errno) => Method::Usage(usage_field(config).ok_or(refuse(Some(errno)))?),
            },
            Event::Perf(pmu, config) => {
                let page = Page::hardware(pmu, config).map_err(|errno| refuse(Some(errno)))?;
                if !page.allows_user_reads() || cpu::reads_are_forbidden() {
                    return Err(refuse(None));
                }
                Method::Register(page)
            }
        }))
    }

    /// The count so far, from an arbitrary start.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        match self.0 {
            Method::Ticks => ticks(),
            _ => self.read_event(),
        }
    }

    /// Reads any counter. This is kept out of line so that the inlined [`Self::read`] stays small.
    #[inline(never)]
    fn read_event(&self) -> u64 {
        match &self.0 {
            Method::Ticks => ticks(),
            Method::Register(page) => page.count(),
            Method::Ring(page) => page.records(),
            Method::ThreadTime => nanoseconds(ClockId::ThreadCPUTime),
            Method::Usage(field) => {
                // SAFETY: `rusage` is made of integers, so zeros are a valid value, and
                // `getrusage` writes nothing but that structure.
                let usage = unsafe {
                    let mut usage = std::mem::zeroed();
                    libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
                    usage
                };
                field(&usage) as u64
            }
        }
    }

    /// For a hardware event, how much of the time the event has had a register. When there are
    /// more events than registers, the kernel multiplexes them.
    #[inline(always)]
    pub fn share(&self) -> Option<Share> {
        match &self.0 {
            Method::Register(page) => Some(page.share()),
            _ => None,
        }
    }
}

/// The time on `clock`, in nanoseconds.
pub fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The present moment, both as [`ticks`] and as `CLOCK_MONOTONIC` nanoseconds.
///
/// Two such pairs give the rate of the cycle clock.
pub fn moment() -> (u64, u64) {
    // Each attempt reads the cycle clock before and after the other clock. The attempt whose two
    // readings are closest is the least likely to have been interrupted.
    let brackets = (0..4).map(|_| {
        let before = ticks();
        let time = nanoseconds(ClockId::Monotonic);
        let width = ticks().wrapping_sub(before);
        (width, before.wrapping_add(width / 2), time)
    });
    let (_, ticks, time) = brackets.min().unwrap_or_default();
    (ticks, time)
}

/// Why an event cannot be counted here.
#[derive(Clone, Copy, Debug)]
pub struct OpenError {
    event: Event,
    /// The kernel's error, or `None` if the event opened but user space may not read its register.
    cause: Option<Errno>,
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot count {}: ", self.event)?;
        match self.cause {
            None => write!(f, "programs may not read counters; {}", cpu::ALLOW_READS),
            Some(Errno::NOENT | Errno::NODEV | Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                f.write_str("this machine has no such counter; `time` works everywhere")
            }
            Some(Errno::ACCESS | Errno::PERM) => write!(
                f,
                "permission denied; run `sysctl kernel.perf_event_paranoid={}` as root, and check \
                 `ulimit -l`",
                match self.event {
                    Event::Perf(perf::PERF_TYPE_SOFTWARE, _) => 1,
                    _ => 2,
                }
            ),
            Some(errno) => write!(f, "{}", std::io::Error::from(errno).kind()),
        }
    }
}

impl std::error::Error for OpenError {}
