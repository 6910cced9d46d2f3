// SPDX-License-Identifier: MIT OR Apache-2.0

//! Per-thread event counters that are read without a system call, where the kernel allows that.
//!
//! A [`Counter`] holds no descriptor, so a program that closes or reuses descriptors cannot
//! disturb it, and it cannot disturb the program.

mod cpu;
mod event;
mod page;

pub use cpu::ticks;
pub use event::{Event, Unit, UnknownEvent};
pub use page::Share;

use event::Source;
use page::Page;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use std::fmt;

/// Counts one event for the thread that opened it.
pub struct Counter(Way);

enum Way {
    Ticks,
    ThreadTime,
    Register(Page),
    Ring(Page),
    Usage(fn(&libc::rusage) -> libc::c_long),
}

impl Counter {
    /// The cycle clock.
    pub const TICKS: Self = Self(Way::Ticks);

    /// Whether it is the cycle clock.
    #[inline(always)]
    pub fn is_ticks(&self) -> bool {
        matches!(self.0, Way::Ticks)
    }

    /// Starts counting for the calling thread. Allocates nothing.
    pub fn open(event: Event) -> Result<Self, Refusal> {
        let refuse = |cause| Refusal { event, cause };
        Ok(Self(match event.source() {
            Source::Ticks => Way::Ticks,
            Source::ThreadTime => Way::ThreadTime,
            Source::Hardware { kind, config } => {
                let page = Page::hardware(kind, config).map_err(|errno| refuse(Some(errno)))?;
                if !page.allows_user_reads() || cpu::reads_are_forbidden() {
                    return Err(refuse(None));
                }
                Way::Register(page)
            }
            // These happen in the kernel, and most systems keep its events from ordinary users.
            Source::Software { config, usage } => match (Page::software(config), usage) {
                (Ok(page), _) => Way::Ring(page),
                (Err(_), Some(field)) => Way::Usage(field),
                (Err(errno), None) => return Err(refuse(Some(errno))),
            },
        }))
    }

    /// The count so far, from an arbitrary start.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        match self.0 {
            Way::Ticks => ticks(),
            _ => self.read_event(),
        }
    }

    #[inline(never)]
    fn read_event(&self) -> u64 {
        match &self.0 {
            Way::Ticks => ticks(),
            Way::Register(page) => page.count(),
            Way::Ring(page) => page.records(),
            Way::ThreadTime => nanoseconds(ClockId::ThreadCPUTime),
            Way::Usage(field) => {
                // SAFETY: `rusage` is made of integers, and the call writes only to it.
                let usage = unsafe {
                    let mut usage = std::mem::zeroed();
                    libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
                    usage
                };
                field(&usage) as u64
            }
        }
    }

    /// How much of the time it has counted, if it has to take turns on the hardware.
    #[inline(always)]
    pub fn share(&self) -> Option<Share> {
        match &self.0 {
            Way::Register(page) => Some(page.share()),
            _ => None,
        }
    }
}

/// The time on `clock`.
pub fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// One moment, as [`ticks`] and as `CLOCK_MONOTONIC` nanoseconds.
pub fn moment() -> (u64, u64) {
    // The narrowest of a few brackets is one that nothing interrupted.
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
pub struct Refusal {
    event: Event,
    /// `None`: it counts, but user space may not read it.
    cause: Option<Errno>,
}

impl fmt::Display for Refusal {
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
                match self.event.source() {
                    Source::Software { .. } => 1,
                    _ => 2,
                }
            ),
            Some(errno) => write!(f, "{}", std::io::Error::from(errno).kind()),
        }
    }
}

impl std::error::Error for Refusal {}
