// SPDX-License-Identifier: MIT OR Apache-2.0

//! Brings the records of all CPUs, and the results of look-ups, into the order of time.

use super::collector::Summary;
use super::lookup::Facts;
use super::repeats::Source;
use oxprof_abi::{Loss, Periods, RuntimeAddress};
use oxprof_helper::lock;
use oxprof_perfdata::{Mode, Sample, Task, UserStack};
use perf_event_open_sys::bindings::PERF_RECORD_MMAP2;
use rustix::event::{EventfdFlags, eventfd};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// The most memory that the waiting items may take. Further samples are counted as lost.
const MAX_BYTES: usize = 128 << 20;
/// While three quarters of that are in use, copies of stacks are cut to this length, so that they give way to
/// samples.
const SHORT_COPY_BYTES: usize = 1024;

/// A sample that has left its ring. It has only the used part of its stack copy.
pub struct OwnedSample {
    /// The index of its event among the sampled ones.
    pub event: usize,
    pub cpu: u32,
    pub task: Task,
    pub mode: Mode,
    pub ip: RuntimeAddress,
    pub chain: Vec<u64>,
    /// The ID of the task's cgroup, or 0.
    pub cgroup: u64,
    /// The link register at a kprobe on arm64.
    pub link: Option<u64>,
    /// The periods of the wait that the sample stands for, if it does.
    pub periods: Option<Periods>,
    stack: UserStack<'static>,
    /// The registers and then the stack, and the length of the registers.
    bytes: (Vec<u8>, usize),
}

impl OwnedSample {
    pub fn new(sample: &Sample<'_>, cpu: u32) -> Self {
        let user = sample.user;
        Self {
            event: sample.id.attr.saturating_sub(1),
            cpu,
            task: sample.id.task,
            mode: sample.mode,
            ip: sample.ip,
            chain: sample.chain().collect(),
            cgroup: sample.cgroup,
            // The record has the common fields, the probe's address, and then its one argument.
            link: (sample.raw.get(16..).and_then(|it| it.first_chunk()))
                .map(|it| u64::from_ne_bytes(*it)),
            periods: None,
            stack: UserStack {
                registers: &[],
                bytes: &[],
                ..user
            },
            bytes: ([user.registers, user.bytes].concat(), user.registers.len()),
        }
    }

    /// The sample of a wait. `user` is the thread's stack, if that is known.
    pub fn of_wait(
        event: usize,
        (task, cpu): (Task, u32),
        periods: Periods,
        user: Option<UserStack<'_>>,
    ) -> Self {
        let mut sample = Sample::default();
        sample.user = user.unwrap_or_default();
        let pc = sample.user.pc(super::MACHINE);
        Self {
            event,
            task,
            mode: pc.map_or(Mode::Unknown, |_| Mode::User),
            ip: pc.unwrap_or(RuntimeAddress(0)),
            periods: Some(periods),
            ..Self::new(&sample, cpu)
        }
    }

    fn shorten_copy(&mut self) {
        let (bytes, len) = (&mut self.bytes.0, self.bytes.1 + SHORT_COPY_BYTES);
        // The copy no longer reaches the end of the stack.
        self.stack.is_short &= bytes.len() <= len;
        bytes.truncate(len);
        bytes.shrink_to_fit();
    }

    pub fn user(&self) -> UserStack<'_> {
        let (registers, bytes) = self.bytes.0.split_at(self.bytes.1);
        UserStack {
            registers,
            bytes,
            ..self.stack
        }
    }
}

/// Something that has happened at a known time.
pub enum Item {
    Sample(Source, OwnedSample),
    /// A wait has ended, or is to be sampled as far as it has come.
    Wait(OwnedSample),
    /// The bytes of a side-band record.
    SideBand(Source, Box<[u8]>),
    Lost(Loss, u64),
    /// From now on, side-band records may be missing, up to the given time.
    Gap(u64),
    /// `/proc` has been read, just before now.
    Facts(Box<Facts>),
}

impl Item {
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Sample(_, sample) | Self::Wait(sample) => {
                    sample.bytes.0.len() + 8 * sample.chain.len()
                }
                Self::SideBand(_, bytes) => bytes.len(),
                _ => 0,
            }
    }
}

#[derive(Default)]
struct State {
    /// The items by their times, and then by the order in which they came.
    items: BTreeMap<(u64, u64), Item>,
    /// The records of mappings among the items that are new since [`Inbox::take_mappings`].
    mappings: Vec<(u64, Box<[u8]>)>,
    serial: u64,
    bytes: usize,
    /// Every record up to this time has been delivered.
    horizon: u64,
    summary: Option<Summary>,
}

struct Shared {
    state: Mutex<State>,
    /// Readable when the main thread, or the collector, should wake.
    bells: [OwnedFd; 2],
    is_stopping: AtomicBool,
    wants_waits: AtomicBool,
}

/// What the background threads hand to the main thread. A clone refers to the same inbox.
#[derive(Clone)]
pub struct Inbox(Arc<Shared>);

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let bell = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new(Shared {
            state: Mutex::default(),
            bells: [bell()?, bell()?],
            is_stopping: AtomicBool::new(false),
            wants_waits: AtomicBool::new(false),
        })))
    }

    /// Adds `items`, and notes that nothing earlier than `horizon` is still to come from the rings.
    pub fn deliver(&self, items: Vec<(u64, Item)>, horizon: u64) {
        let state = &mut *lock(&self.0.state);
        let (mut dropped, mut gap) = (0, None);
        let add = |state: &mut State, time, item: Item| {
            (state.bytes, state.serial) = (state.bytes + item.bytes(), state.serial + 1);
            match &item {
                Item::SideBand(_, bytes) if bytes.starts_with(&PERF_RECORD_MMAP2.to_ne_bytes()) => {
                    state.mappings.push((time, bytes.clone()));
                }
                _ => {}
            }
            state.items.insert((time, state.serial), item);
        };
        for (time, mut item) in items {
            if let (Item::Sample(_, sample), true) = (&mut item, state.bytes > MAX_BYTES / 4 * 3) {
                sample.shorten_copy();
            }
            match item {
                Item::Sample(..) if state.bytes > MAX_BYTES => dropped += 1,
                Item::Wait(sample) if state.bytes > 2 * MAX_BYTES => {
                    dropped += sample.periods.map_or(1, |it| it.count());
                }
                Item::SideBand(..) if state.bytes > 2 * MAX_BYTES => {
                    gap = Some(gap.map_or(time, |gap: u64| gap.min(time)));
                }
                item => add(state, time, item),
            }
        }
        if dropped > 0 {
            add(state, horizon, Item::Lost(Loss::BufferFull, dropped));
        }
        if let Some(since) = gap {
            add(state, since, Item::Gap(oxprof_host::clock::now()));
        }
        state.horizon = state.horizon.max(horizon);
        self.ring();
    }

    /// Says that the collector has delivered its last record.
    pub fn finish(&self, summary: Summary) {
        let mut state = lock(&self.0.state);
        (state.horizon, state.summary) = (u64::MAX, Some(summary));
        self.ring();
    }

    /// Takes the earliest item with its time, if nothing earlier can still come.
    pub fn take(&self) -> Option<(u64, Item)> {
        let state = &mut *lock(&self.0.state);
        let first = state
            .items
            .first_entry()
            .filter(|it| it.key().0 <= state.horizon)?;
        let ((time, _), item) = first.remove_entry();
        state.bytes -= item.bytes();
        Some((time, item))
    }

    /// Takes copies of the new records of mappings, with their times, ahead of their turn.
    pub fn take_mappings(&self) -> Vec<(u64, Box<[u8]>)> {
        std::mem::take(&mut lock(&self.0.state).mappings)
    }

    /// Takes the collector's summary, once all items have been taken.
    pub fn take_summary(&self) -> Option<Summary> {
        let state = &mut *lock(&self.0.state);
        state.summary.take_if(|_| state.items.is_empty())
    }

    /// Whether the main thread can afford to wait for a look-up.
    pub fn has_room(&self) -> bool {
        lock(&self.0.state).bytes < MAX_BYTES / 2
    }

    /// Makes the inbox readable, until [`Self::silence`].
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0.bells[0], &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0.bells[0], &mut [0; 8]);
    }

    pub fn collectors_bell(&self) -> BorrowedFd<'_> {
        self.0.bells[1].as_fd()
    }

    /// Has the collector make a round at once, and with `is_last` its last.
    pub fn wake_collector(&self, is_last: bool) {
        self.0.is_stopping.fetch_or(is_last, Relaxed);
        let _ = rustix::io::write(&self.0.bells[1], &1u64.to_ne_bytes());
    }

    /// Has the collector sample the waits that are still going on, in its next round.
    pub fn ask_for_waits(&self) {
        self.0.wants_waits.store(true, Relaxed);
    }

    /// Whether that has been asked for since the last call.
    pub fn take_wish_for_waits(&self) -> bool {
        self.0.wants_waits.swap(false, Relaxed)
    }

    /// Whether [`Self::take`] has an item.
    pub fn has_due(&self) -> bool {
        let state = lock(&self.0.state);
        let first = state.items.first_key_value();
        first.is_some_and(|(key, _)| key.0 <= state.horizon)
    }

    pub fn is_stopping(&self) -> bool {
        self.0.is_stopping.load(Relaxed)
    }

    /// Whether every record up to `time` has been delivered.
    pub fn has_reached(&self, time: u64) -> bool {
        lock(&self.0.state).horizon >= time
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.bells[0].as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_give_way_to_samples() {
        let (inbox, stack) = (Inbox::new().unwrap(), vec![0; 65_528]);
        let mut sample = Sample::default();
        (sample.user.bytes, sample.user.is_short) = (&stack, true);
        for time in 0..10_000 {
            let item = Item::Sample(Source::new(0, &sample.id), OwnedSample::new(&sample, 0));
            inbox.deliver(vec![(time, item)], time);
        }
        let copies = Vec::from_iter(std::iter::from_fn(|| match inbox.take()?.1 {
            Item::Sample(_, it) => Some((it.user().bytes.len(), it.user().is_short)),
            _ => None,
        }));
        assert_eq!(copies.len(), 10_000);
        assert_eq!([copies[0], copies[9_999]], [(65_528, true), (1024, false)]);
    }
}
