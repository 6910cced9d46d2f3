// SPDX-License-Identifier: MIT OR Apache-2.0

//! The thread that empties the rings.
//!
//! A ring with copies of stacks fills in a few milliseconds, which is less than the pipeline may need
//! to name a file or to write a chunk. So this thread does nothing but move the records into memory.

use super::cpus;
use super::event::Reading;
use super::events::Events;
use super::inbox::{Inbox, Item, OwnedSample};
use super::repeats::Source;
use super::waits::Waits;
use anyhow::Result;
use oxprof_abi::Loss;
use oxprof_host::clock::{self, MILLISECOND, SECOND};
use oxprof_perfdata::{Parser, RawRecord, Record};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// The longest that a sample waits in a ring.
const INTERVAL: Duration = Duration::from_millis(50);
/// The least time between two rounds, so that a program that maps much does not pay for a wake-up
/// each time.
const PAUSE: Duration = Duration::from_millis(1);
/// The longest that the kernel is taken to need from dating a record to publishing it.
pub const LATENESS: u64 = 2 * MILLISECOND;
/// A ring that has had less room than this may have lost a side-band record, whose path may have
/// 4,096 bytes.
const LONGEST_SIDE_BAND: usize = 4096 + 128;

/// What became of the samples of one event.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub reading: Reading,
    /// The samples that came out of the rings, including those that came twice.
    pub received: u64,
}

/// The collector's counts, at the end of a run.
#[derive(Default)]
pub struct Summary {
    /// The tally of the dummy event, and then of each sampled one.
    pub events: Vec<Tally>,
    /// The samples that came out of the rings, plus those that the kernel has lost.
    pub taken: u64,
    pub throttles: u64,
    /// How often a CPU has come online.
    pub hotplugs: u64,
    /// When sampling stopped.
    pub time: u64,
}

/// What one round has found.
#[derive(Default)]
struct Round {
    items: Vec<(u64, Item)>,
    summary: Summary,
    /// The losses that the rings of samples have reported.
    lost: u64,
    /// What the clock of a time namespace is ahead of that of the records.
    offset: i64,
    /// `None` unless the wall clock is sampled.
    waits: Option<Waits>,
}

impl Round {
    /// Takes in a record, and returns its time.
    fn add(
        &mut self,
        parser: &Parser,
        cpu: u32,
        raw: &RawRecord<'_>,
        of_samples: bool,
    ) -> Option<u64> {
        let (id, record) = (parser.sample_id(raw)?, parser.parse(raw)?);
        let time = id.time?.saturating_add_signed(self.offset);
        if let Some((waits, switch)) = self.waits.as_mut().zip(raw.switch()) {
            waits.note(time, id.task, cpu, switch);
            return Some(time);
        }
        let source = Source::new(cpu, &id);
        let item = match record {
            Record::Lost(count) if of_samples => {
                self.lost += count;
                self.waits.iter_mut().for_each(Waits::doubt);
                Item::Lost(Loss::RingFull, count)
            }
            Record::Throttle => {
                self.summary.throttles += 1;
                return Some(time);
            }
            Record::Sample(sample) => {
                self.summary.events[id.attr].received += 1;
                self.summary.taken += 1;
                Item::Sample(source, OwnedSample::new(&sample, cpu))
            }
            _ if of_samples => return Some(time),
            _ => Item::SideBand(source, raw.bytes.into()),
        };
        self.items.push((time, item));
        Some(time)
    }

    /// Adds the waits that have ended before `now`, and with `takes_all` those that are still going on.
    fn add_waits(&mut self, now: u64, takes_all: bool) {
        if let Some(waits) = &mut self.waits {
            let lost = waits.advance(now, takes_all, |time, sample| {
                self.summary.taken += sample.periods.map_or(0, |it| it.count());
                self.items.push((time, Item::Wait(sample)));
            });
            self.summary.taken += lost;
            self.items
                .extend((lost > 0).then_some((now, Item::Lost(Loss::RingFull, lost))));
        }
    }
}

pub struct Collector {
    events: Events,
    parser: Parser,
    inbox: Inbox,
    poller: OwnedFd,
    round: Round,
    /// When the previous round began.
    previous: u64,
    /// If whole CPUs are sampled, which ones were online, and when their events were last checked.
    online: Option<(Vec<u32>, u64)>,
    /// When the sampling is to begin, if it has been put off.
    pub begins: Option<u64>,
}

impl Collector {
    pub fn new(
        events: Events,
        inbox: Inbox,
        is_machine: bool,
        waits: Option<Waits>,
    ) -> Result<Self> {
        let own = oxprof_host::process::ProcDir::open(std::process::id());
        let mut round = Round {
            offset: own.ok().and_then(|it| it.clock_offset()).unwrap_or(0),
            waits,
            ..Round::default()
        };
        round.summary.events = vec![Tally::default(); events.read().len()];
        let this = Self {
            parser: events.parser(),
            events,
            poller: epoll::create(CreateFlags::CLOEXEC)?,
            inbox,
            round,
            previous: clock::now(),
            begins: None,
            online: is_machine.then(|| (cpus::listed("online"), clock::now())),
        };
        let (data, flags) = (EventData::new_u64(0), EventFlags::IN | EventFlags::ET);
        epoll::add(&this.poller, this.inbox.collectors_bell(), data, flags)?;
        this.watch_rings();
        Ok(this)
    }

    /// Waking is by edges, because the event of a thread that has exited stays readable for good.
    fn watch_rings(&self) {
        for owner in self.events.cpus.iter().flat_map(|cpu| cpu.owners()) {
            let (data, flags) = (EventData::new_u64(0), EventFlags::IN | EventFlags::ET);
            // This fails for a ring that is watched already.
            let _ = epoll::add(&self.poller, owner, data, flags);
        }
    }

    /// Collects records until the inbox says to stop, and then delivers the summary.
    pub fn run(mut self) {
        // On a busy CPU a ring could fill before this thread's turn. Only root is granted this.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        let mut ready = Vec::with_capacity(64);
        while !self.inbox.is_stopping() {
            let began = clock::now();
            if self.begins.take_if(|time| *time <= began).is_some() {
                let _ = self.events.switch(true);
            }
            self.collect();
            (self.round).add_waits(began, self.inbox.take_wish_for_waits());
            self.follow_hotplug(began);
            self.inbox
                .deliver(std::mem::take(&mut self.round.items), began - LATENESS);
            self.previous = began;
            std::thread::sleep(PAUSE);
            let next = self.round.waits.as_ref().map(Waits::until_next_period);
            let next = next.or(self
                .begins
                .map(|it| Duration::from_nanos(it.saturating_sub(clock::now()))));
            let timeout = Timespec::try_from(next.unwrap_or(INTERVAL).min(INTERVAL)).ok();
            ready.clear();
            let room = rustix::buffer::spare_capacity(&mut ready);
            let _ = epoll::wait(&self.poller, room, timeout.as_ref());
        }
        let _ = self.events.switch(false);
        let time = clock::now();
        self.collect();
        self.round.add_waits(time, true);
        let (mut summary, mut items) = (self.round.summary, self.round.items);
        for (tally, reading) in summary.events.iter_mut().zip(self.events.read()) {
            tally.reading = reading;
        }
        // The kernel reports a loss only with the next record that fits, which may never come.
        let lost: u64 = summary.events[1..].iter().map(|it| it.reading.lost).sum();
        let unreported = lost.saturating_sub(self.round.lost);
        items.extend((unreported > 0).then_some((time, Item::Lost(Loss::RingFull, unreported))));
        (summary.taken, summary.time) = (summary.taken + self.round.lost + unreported, time);
        self.inbox.deliver(items, 0);
        // The process may end as soon as it has the summary, and its probes must be removed before.
        drop(self.events);
        self.inbox.finish(summary);
    }

    fn collect(&mut self) {
        let (round, parser) = (&mut self.round, &self.parser);
        // The samples go first. Any mapping that one of them needs is then in a ring already.
        for cpu in &mut self.events.cpus {
            if let Some(samples) = &mut cpu.samples {
                samples.drain(|raw| _ = round.add(parser, cpu.number, &raw, true));
            }
        }
        for cpu in &mut self.events.cpus {
            // Records are lost only after the last one that fitted while the ring was nearly full.
            let (mut times, mut bytes) = (vec![(0, self.previous - LATENESS)], 0);
            let room = cpu.side_band.drain(|raw| {
                bytes += raw.bytes.len();
                times.extend(
                    round
                        .add(parser, cpu.number, &raw, false)
                        .map(|it| (bytes, it)),
                );
            });
            if room < LONGEST_SIDE_BAND {
                let safe = times
                    .iter()
                    .rev()
                    .find(|it| it.0 + LONGEST_SIDE_BAND <= bytes);
                let since = safe.unwrap_or(&times[0]).1;
                round.items.push((since, Item::Gap(clock::now())));
            }
        }
    }

    fn follow_hotplug(&mut self, now: u64) {
        let Some((online, checked)) = &mut self.online else {
            return;
        };
        let is_changed = std::mem::replace(online, cpus::listed("online")) != *online;
        if !is_changed && now < *checked + SECOND {
            return;
        }
        // A CPU that has gone and come back since the last check has been unobserved since then.
        let since = if is_changed { self.previous } else { *checked };
        *checked = now;
        if self.events.follow_hotplug().unwrap_or(true) {
            self.parser = self.events.parser();
            self.watch_rings();
            self.round.summary.hotplugs += 1;
            self.round.items.push((since, Item::Gap(clock::now())));
        }
    }
}
