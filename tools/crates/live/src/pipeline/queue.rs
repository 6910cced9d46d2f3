// SPDX-License-Identifier: MIT OR Apache-2.0

//! The one place where a live sample can wait.

use super::tables::COPY_OVERHEAD;
use oxprof_host::clock;
use oxprof_profile::{Cookie, Holder, ProgramKey, Sweep};
use oxprof_stream::IncompleteSample;
use std::collections::{BTreeMap, VecDeque};

/// The most memory that waiting samples may take. Beyond it some stop waiting, and are
/// recorded with what is known of them. They are not dropped.
const MAX_BYTES: usize = 128 << 20;

/// What a sample waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// This file, whose unwind rules the sample may need, is still being read.
    File(Cookie),
    /// The sample has an anonymous frame, and this program's JIT may not have reported it yet.
    Jit(ProgramKey),
}

/// A sample in the queue.
pub struct Waiting {
    pub sample: IncompleteSample<'static>,
    /// When the sample began to wait for its present reason.
    pub since: u64,
}

impl Waiting {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.sample.bytes()
    }
}

/// The samples that wait for one reason, and the memory that they take.
#[derive(Default)]
struct List {
    samples: VecDeque<Waiting>,
    bytes: usize,
}

/// The samples that cannot be finished yet.
///
/// Samples that wait for the same [`Reason`] leave in the order in which they came. Those with
/// different reasons do not hold each other up, so a JIT that buffers its output delays only its
/// own samples. All of them count against one memory limit.
#[derive(Default)]
pub struct Queue {
    /// The samples for each reason. No list is empty.
    by_reason: BTreeMap<Reason, List>,
    bytes: usize,
}

impl Queue {
    /// Makes a sample wait. This is where its frames and its stack copy are copied.
    pub fn push(&mut self, reason: Reason, sample: IncompleteSample<'_>) {
        let (sample, since) = (sample.into_owned(), clock::now());
        let waiting = Waiting { sample, since };
        self.bytes += waiting.bytes();
        let list = self.by_reason.entry(reason).or_default();
        list.bytes += waiting.bytes();
        list.samples.push_back(waiting);
    }

    /// Takes the sample that has waited longest for `reason`, if `is_due` says that its wait is
    /// over.
    pub fn pop_if(
        &mut self,
        reason: Reason,
        is_due: impl FnOnce(&Waiting) -> bool,
    ) -> Option<IncompleteSample<'static>> {
        let list = self.by_reason.get_mut(&reason)?;
        let waiting = is_due(list.samples.front()?).then(|| list.samples.pop_front())??;
        list.bytes -= waiting.bytes();
        if list.samples.is_empty() {
            self.by_reason.remove(&reason);
        }
        self.bytes -= waiting.bytes();
        Some(waiting.sample)
    }

    /// The samples that wait for `reason`.
    pub fn waiting_for(&self, reason: Reason) -> impl Iterator<Item = &Waiting> {
        let list = self.by_reason.get(&reason);
        list.into_iter().flat_map(|list| &list.samples)
    }

    /// The programs whose JITs are waited for.
    pub fn programs(&self) -> impl Iterator<Item = ProgramKey> {
        self.by_reason.keys().filter_map(|reason| match reason {
            Reason::Jit(program) => Some(*program),
            Reason::File(_) => None,
        })
    }

    /// Everything that is waited for: first the files, and then the JITs.
    pub fn reasons(&self) -> Vec<Reason> {
        self.by_reason.keys().copied().collect()
    }

    /// The time of the oldest sample.
    pub fn oldest(&self) -> Option<u64> {
        let all = self.by_reason.values().flat_map(|list| &list.samples);
        all.map(|waiting| waiting.sample.time).min()
    }

    /// The files that are waited for, each with what its samples have cost, as a number of bytes of
    /// stack copies.
    pub fn file_costs(&self) -> impl Iterator<Item = (Cookie, usize)> {
        self.by_reason
            .iter()
            .map_while(|(reason, list)| match *reason {
                Reason::File(cookie) => {
                    Some((cookie, list.bytes + COPY_OVERHEAD * list.samples.len()))
                }
                Reason::Jit(_) => None,
            })
    }

    /// Whether a quarter of the memory limit has been used.
    pub fn is_filling(&self) -> bool {
        self.bytes > MAX_BYTES / 4
    }

    pub fn is_over_limit(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    /// If the queue is over its memory limit, the reason that takes the most memory, and the time up
    /// to which its samples should stop waiting. That is the older half of them. So a file or a JIT
    /// that hangs does not cut short the waits for others.
    pub fn overflow(&self) -> Option<(Reason, u64)> {
        let lists = self.by_reason.iter().take_while(|_| self.is_over_limit());
        let (&reason, list) = lists.max_by_key(|(_, list)| list.bytes)?;
        Some((reason, list.samples[list.samples.len() / 2].since))
    }
}

impl Holder for Queue {
    fn mark(&self, sweep: &mut Sweep) {
        let all = self.by_reason.values().flat_map(|list| &list.samples);
        all.for_each(|waiting| waiting.sample.mark(sweep));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        let all = self.by_reason.values_mut().flat_map(|it| &mut it.samples);
        all.for_each(|waiting| waiting.sample.renumber(sweep));
    }
}
