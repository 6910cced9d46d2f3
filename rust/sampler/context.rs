// SPDX-License-Identifier: GPL-2.0

//! Writes the samples of one interrupt context into that context's ring.

use super::budget::Budget;
use super::config::{Config, Shared, ENTRY_WORDS};
use super::frames::Frames;
use super::stack::{copy, Interrupted, Pc, Resolver, Stack};
use crate::abi::{self, attachment, kind, Cookie, Head, Loss, StackEnd};
use crate::channel::{copies, record::Writer, ArchRecord, Notes, Sender};
use crate::sys::interrupt::Interrupt;
use crate::sys::machine;
use crate::sys::task::{Identity, Task};
use kernel::prelude::*;

/// What one context keeps from one sample to the next: its ring, its budget and its caches.
pub(super) struct ContextSampler {
    pub(super) ring: Sender,
    /// The task that the latest task record in the ring describes. A sample of the same task needs
    /// no task record of its own.
    task: Option<Identity>,
    budget: Budget,
    ring_words: usize,
    /// The words that a sample reserves if the ring has them, a copy of its stack included.
    entry_words: usize,
    resolver: Resolver,
}

impl ContextSampler {
    /// `sharers` is the number of contexts among which the CPU's budget is divided.
    pub(super) fn new(
        config: &Config,
        ring: Sender,
        ring_words: usize,
        sharers: u32,
    ) -> Result<Self> {
        let copy_words = config
            .tables
            .as_ref()
            .map_or(0, |_| copy::WORDS.min(ring_words / 4));
        Ok(Self {
            ring,
            task: None,
            budget: Budget::new(sharers),
            ring_words,
            entry_words: ENTRY_WORDS + config.depth + copy_words,
            resolver: Resolver::new(config)?,
        })
    }

    /// Writes a sample, if the budget and the ring allow it. Returns why its stack ended.
    #[inline(always)]
    pub(super) fn sample(
        &mut self,
        shared: &Shared,
        irq: &Interrupt,
        event: u8,
        at: &impl Interrupted,
        record: Option<&ArchRecord<'_>>,
    ) -> Result<StackEnd, Loss> {
        self.budget.admit(irq.now())?;
        let plain = shared.config.depth == 0 && record.is_none();
        let outcome = if plain && self.write_plain(shared, irq, event, at).is_some() {
            Ok(StackEnd::NotWalked)
        } else {
            self.write(shared, irq, event, at, record)
        };
        self.budget.charge(machine::now);
        outcome
    }

    /// Like [`Self::sample`], for a sample with an attachment or a stand-in. Unless it `is_charged`, the
    /// budget neither refuses it nor pays for it.
    pub(super) fn sample_in_full(
        &mut self,
        shared: &Shared,
        irq: &Interrupt,
        event: u8,
        at: &impl Interrupted,
        is_charged: bool,
    ) -> Result<StackEnd, Loss> {
        let admitted = self.budget.admit(irq.now());
        if !is_charged {
            return self.write(shared, irq, event, at, None);
        }
        admitted?;
        let outcome = self.write(shared, irq, event, at, None);
        self.budget.charge(machine::now);
        outcome
    }

    /// Writes the commonest kind of sample without callers, at half the cost of [`Self::write`].
    ///
    /// That is a sample of the same task as the last one, in user code whose mapping is cached.
    /// For any other sample it writes nothing and returns `None`.
    #[inline(always)]
    fn write_plain(
        &mut self,
        shared: &Shared,
        irq: &Interrupt,
        event: u8,
        at: &impl Interrupted,
    ) -> Option<()> {
        let Pc::User(pc) = at.pc() else {
            return None;
        };
        let identity = irq.task().identity();
        if !identity.is(&self.task) {
            return None;
        }
        let frame = self.resolver.mappings.translate(irq, &identity, pc.0)?;
        let sample = abi::Sample {
            event,
            end: StackEnd::NotWalked as u8,
            kernel_frames: 0,
            user_frames: 1,
        };
        let head = Head::new(kind::SAMPLE, 3, sample.detail());
        let words = [head.0, irq.now(), frame];
        let mut entry = self.ring.reserve(words.len())?;
        *entry.words().first_chunk_mut()? = words;
        shared.wake(irq, entry.commit(words.len(), None)?);
        Some(())
    }

    /// Writes a sample of any kind.
    #[inline(never)]
    fn write(
        &mut self,
        shared: &Shared,
        irq: &Interrupt,
        event: u8,
        at: &impl Interrupted,
        record: Option<&ArchRecord<'_>>,
    ) -> Result<StackEnd, Loss> {
        let config = &shared.config;
        // Room for the worst case is reserved first. The walk may take references to files, which
        // only a committed entry can hand on, so it must not fail for lack of room afterwards.
        let mut entry = match self.ring.reserve(self.entry_words) {
            Some(entry) => entry,
            // A short copy of the stack is better than no sample.
            None => {
                (self.ring.reserve(ENTRY_WORDS.wrapping_add(config.depth))).ok_or(Loss::RingFull)?
            }
        };
        let copy_words = copies::allowance(entry.free(), self.ring_words);
        let copy_words = copy_words
            .min(self.budget.copy_words())
            .min(at.copy_words());
        let mut out = Writer::new(entry.words());

        let identity = irq.task().identity();
        if let Some(task) = at.stand_in() {
            out.record(kind::TASK, 0, |out| out.words(&task.words()));
            self.task = None;
        } else if !identity.is(&self.task) {
            let notes = &mut self.resolver.notes;
            write_task(
                irq.task(),
                &identity,
                &mut self.task,
                config,
                notes,
                &mut out,
            );
        }

        // The head is filled in last, when the length is known.
        let start = out.len();
        out.words(&[0, irq.now()]);
        let mut stack = Stack::new(shared, irq, &identity, &mut self.resolver, copy_words, out);
        let end = match stack.begin(at.pc()) {
            _ if config.depth == 0 || record.is_some() => StackEnd::NotWalked,
            _ if config.unwalked == Some(identity.process.pid) => StackEnd::NotWalked,
            first => first
                .and_then(|()| at.backtrace(&mut stack))
                .err()
                .unwrap_or(StackEnd::Whole),
        };
        let (mut out, sample) = stack.finish(event, end);
        if let Some(record) = record {
            out.record(attachment::ARCH, record.kind.into(), |out| {
                out.words(record.words)
            });
        }
        out.words(at.attachment());
        let len = out.len();
        let head = Head::new(kind::SAMPLE, len.wrapping_sub(start), sample.detail());
        out.set(start, head.0);

        let Some(wake) = entry.commit(len, Some(&mut self.resolver.notes)) else {
            // A task record may have been lost with the entry.
            self.task = None;
            return Err(Loss::Invalid);
        };
        shared.wake(irq, wake);
        Ok(end)
    }
}

/// Writes the task record for `identity`, and remembers it as the `latest`.
#[inline(never)]
fn write_task(
    task: Task<'_>,
    identity: &Identity,
    latest: &mut Option<Identity>,
    config: &Config,
    notes: &mut Notes,
    out: &mut Writer<'_>,
) {
    // A thread that has been reaped may no longer find its process's name and start time. If the
    // latest record is about that thread, it is the better description.
    if task.is_reaped() && latest.is_some_and(|latest| latest.tid == identity.tid) {
        return;
    }
    let space = task.address_space().filter(|_| config.content.executables);
    let executable =
        space.and_then(|space| Frames::new(config, notes, space).cookie(&space.executable()?));
    let record = abi::Task {
        pid: identity.process.pid,
        tid: identity.tid,
        start_time: identity.process.start_time,
        exec_count: identity.process.exec_count,
        inner_pid: task.inner_pid(),
        executable: executable.unwrap_or(Cookie::NONE),
        thread_name: identity.thread_name.to_le_bytes(),
        process_name: identity.process_name.to_le_bytes(),
        user: task.user(),
        cgroup: task.cgroups().next().unwrap_or(0),
    };
    out.record(kind::TASK, 0, |out| out.words(&record.words()));
    *latest = Some(*identity);
}
