// SPDX-License-Identifier: GPL-2.0

//! Everything that passes between the interrupts that take samples and the worker that delivers
//! them.
//!
//! The sampler and the worker do not know each other; both know only this module. Three things
//! cross it, and none of them takes a lock:
//!
//! - Samples go from an interrupt to the worker through a per-CPU [`ring`]. A [`Sender`] and a
//!   [`Receiver`] are its two ends, and [`entry`] defines what is in it.
//! - Cookies go the other way, from the worker to the interrupts, through the [`cookie_cache`].
//! - Both sides count what became of each sample in [`stats`].

pub(crate) mod cookie_cache;
pub(crate) mod copies;
mod entry;
mod notes;
pub(crate) mod record;
pub(crate) mod ring;
pub(crate) mod stats;

pub(crate) use entry::{new, Item, Items, Receiver, Sender, Wake};
pub(crate) use notes::Notes;

use crate::sys::file::FileId;

/// The cookies of the files that were sampled lately, by the files' identities.
pub(crate) type FileCookies = cookie_cache::CookieCache<{ FileId::WORDS }>;

/// What the worker wants to find in the rings, which depends on what the open stream can express.
#[derive(Clone, Copy)]
pub(crate) struct Content {
    /// Side-band records of forks, execs and exits.
    pub(crate) side_band: bool,
    /// The names of the code that the kernel generates, such as BPF programs.
    pub(crate) generated_symbols: bool,
    /// The user frames of a sample that was taken in the kernel.
    pub(crate) user_frames_under_kernel: bool,
    /// Copies of user stacks, without which unwind tables cannot be used.
    pub(crate) stack_copies: bool,
    /// Frames in the vDSO as a cookie and an offset, rather than as addresses.
    pub(crate) vdso_cookie: bool,
    /// The cookie of each task's executable.
    pub(crate) executables: bool,
    /// The idle task's samples, whatever `keep_idle` says.
    pub(crate) idle_samples: bool,
    /// Samples that stand for many periods of the wall clock, and those of probes.
    pub(crate) periods: bool,
    /// Samples without an [`ArchRecord`] from a source whose samples usually have one.
    pub(crate) optional_records: bool,
}

/// Something that is sampled during a run, such as the timer or one counter.
pub(crate) struct Event {
    /// One of [`abi::event`](crate::abi::event), or the number of a counter directory.
    pub(crate) number: u8,
    pub(crate) name: &'static str,
    /// The nanoseconds or the occurrences between two samples.
    pub(crate) period: u64,
    /// Whether its samples can come from NMIs.
    pub(crate) nmi: bool,
    /// Whether it goes on while a virtual machine's guest runs.
    pub(crate) in_guests: bool,
}

impl Event {
    /// Whether the sampled code itself causes the samples, in whichever context it runs.
    pub(crate) fn is_probe(&self) -> bool {
        self.number >= crate::abi::event::PROBE
    }
}

/// Words that a source attaches to a sample, such as the registers of a hardware unit.
///
/// The generic driver carries them to the reader without interpreting them.
pub(crate) struct ArchRecord<'a> {
    /// One of [`abi::arch_record`](crate::abi::arch_record).
    pub(crate) kind: u8,
    pub(crate) words: &'a [u64],
}

impl ArchRecord<'_> {
    /// The most words that a record may have. A sample with more is counted as invalid.
    pub(crate) const MAX_WORDS: usize = 32;
}
