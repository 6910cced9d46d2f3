// SPDX-License-Identifier: GPL-2.0

//! What the sampler is told when a run starts, and what all of its contexts share.

use super::generated::OrdinaryCode;
use super::scope::Scope;
use crate::abi;
use crate::channel::{stats::Stats, ArchRecord, Content, FileCookies, Notes, Wake};
use crate::sys::interrupt::Interrupt;
use crate::sys::work::JobQueue;
use crate::unwind::Tables;
use kernel::prelude::*;
use kernel::sync::Arc;

/// The most words that a sample takes in a ring, not counting its callers and its stack copy. The
/// terms are, in order: the [`Notes`], a task record, a sample with one frame, the attachment for
/// the link register or for a leaf, and an [`ArchRecord`].
pub(super) const ENTRY_WORDS: usize = Notes::WORDS
    + (1 + abi::Task::WORDS)
    + 3
    + abi::attachment::LEAF_WORDS
    + (1 + ArchRecord::MAX_WORDS);

/// The size of the smallest ring, in words. An empty ring takes any entry of half its size.
pub(crate) const MIN_RING_WORDS: usize = 4096;

/// Room for the records of about a thousand short-lived processes.
const SIDE_BAND_WORDS: usize = 1 << 15;

static_assert!(ENTRY_WORDS + abi::limit::MAX_DEPTH as usize <= MIN_RING_WORDS / 2);

/// The settings of one run. They do not change while it lasts.
pub(crate) struct Config {
    pub(crate) content: Content,
    /// The most callers that a sample gets. With 0, no stack is walked.
    pub(crate) depth: usize,
    /// The process whose samples get no callers. If that is the reader, a copy of its stack would give
    /// it more work, and so more samples with copies.
    pub(crate) unwalked: Option<u32>,
    pub(crate) scope: Scope,
    /// That process of the scope which is sampled only from the end of its next exec.
    pub(crate) awaited: Option<u32>,
    /// The time before which nothing is sampled, or 0.
    pub(crate) begins: u64,
    /// Whether the idle task's samples are recorded, rather than only counted.
    pub(crate) keep_idle: bool,
    /// Whether exec records carry the command line.
    pub(crate) arguments: bool,
    /// The size of a ring that takes samples of any kind. It is a power of two, and at least [`MIN_RING_WORDS`].
    pub(crate) ring_words: usize,
    /// The unwind tables, if user stacks are walked by them rather than by frame pointers.
    pub(crate) tables: Option<Arc<Tables>>,
    /// Whether stacks that the tables cover are copied too, for the reader to check the walk.
    pub(crate) copy_all_stacks: bool,
    pub(crate) cookies: Arc<FileCookies>,
    pub(crate) stats: Arc<Stats>,
}

impl Config {
    /// The size of a ring that takes no samples.
    pub(super) fn side_band_words(&self) -> usize {
        self.ring_words.min(SIDE_BAND_WORDS)
    }
}

/// The part of the sampler that every context reads.
pub(super) struct Shared {
    pub(super) config: Config,
    /// Runs the worker, which empties the rings.
    pub(super) worker: Pin<KBox<JobQueue>>,
    pub(super) code: OrdinaryCode,
}

impl Shared {
    /// Schedules the worker as a commit has asked.
    #[inline(always)]
    pub(super) fn wake(&self, irq: &Interrupt, wake: Wake) {
        match wake {
            Wake::No => {}
            Wake::Later => self.worker.run_later(irq),
            Wake::Now => self.worker.run_now(irq),
        }
    }
}
