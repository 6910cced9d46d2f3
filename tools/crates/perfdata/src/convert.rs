// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a perf.data file into a profile and its samples.

use crate::attr::UserCallers;
use crate::bytes::Bytes;
use crate::callers::{Callers, Frame};
use crate::chain::Chains;
use crate::deferred::{Deferred, Waiting};
use crate::unwinder::Unwinder;
use crate::wall::{self, Stretch, Timelines};
use crate::{Fork, Mode, PerfFile, RawRecord, Record, SampleId, Task, Tasks};
use anyhow::{Context, Result};
use oxprof_abi::arch_record::{IBS_FETCH, IBS_OP};
use oxprof_profile::{Allowance, ArchRecord, CallGraph, Event, EventId, Profile, Sample, Sink};
use oxprof_profile::{RuntimeAddress, StackEnd, ThreadId, ThreadState, Unit};
use oxprof_symbols::Search;
use perf_event_open_sys::bindings::*;
use rustc_hash::FxHashMap;
use std::path::Path;

/// Whether a sample's `time` is when it was taken. `perf record --off-cpu` writes the sums of short
/// waits when it ends, with times in the last 2^32 nanoseconds so that they are sorted last.
pub(crate) fn is_real_time(time: u64) -> bool {
    time < u64::MAX << 32
}

/// Reads the perf.data file or directory at `path`, sends its samples to `sink`, and names their code.
///
/// If the file is cut or damaged, the part before that place is read, and the profile has a
/// warning.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let perf = PerfFile::open(path).with_context(|| path.display().to_string())?;
    let mut reader = Reader::new(&perf, search, sink)?;
    let mut allowance = Allowance::default();
    allowance.earn(perf.size());
    let end = perf.in_order(|record| {
        reader.record(record)?;
        let kept = allowance.check(reader.bytes_kept());
        kept.with_context(|| path.display().to_string())
    })?;
    let unfinished = reader.deferred.give_up_all();
    reader.release(unfinished, &[])?;
    let last = reader.timelines.end(reader.profile.about.end);
    reader.send_stretches(last)?;
    Ok(reader.finish(path, end, search))
}

/// Fills a profile from records that arrive in the order of time.
struct Reader<'a> {
    perf: &'a PerfFile,
    sink: &'a mut dyn Sink,
    profile: Profile,
    tasks: Tasks<'a>,
    callers: Callers<'a>,
    chains: Chains,
    deferred: Deferred,
    /// For each of the file's events: its ID in the profile, which a dummy event lacks, and the
    /// kind of architecture record that its samples carry, if it is an IBS event.
    events: Vec<(Option<EventId>, Option<u8>)>,
    /// The last value of each counter that is read with the samples of its group's leader. The key
    /// is the counter's ID and, if each thread has a counter of its own, the thread.
    values: FxHashMap<(u64, Option<u32>), u64>,
    /// The buffer for the events that the current sample counts for, each with its cost.
    costs: Vec<(EventId, u64)>,
    /// The buffer for the current sample's architecture record.
    words: Vec<u64>,
    losses: Losses,
    /// The event that is made from the records of task switches, if the file has those.
    wall: Option<EventId>,
    timelines: Timelines,
}

/// What is missing from the file.
#[derive(Default)]
struct Losses {
    /// The sum of the `LOST` records, in which the kernel counts what did not fit into a ring.
    records: u64,
    /// The sum of the `LOST_SAMPLES` records. perf reports the same losses again in these, by
    /// event, so the greater of the two sums counts and they must not be added.
    samples: u64,
    /// How many records could not be parsed.
    damaged: u64,
    throttled: bool,
}

impl<'a> Reader<'a> {
    fn new(perf: &'a PerfFile, search: &'a Search, sink: &'a mut dyn Sink) -> Result<Self> {
        let mut tasks = Tasks::new(perf);
        let unwinder = Unwinder::new(perf, &mut tasks, search)?;
        let mut profile = Profile {
            about: perf.about(),
            ..Profile::default()
        };
        let mut events = Vec::new();
        for attr in perf.attrs() {
            if attr.is_dummy() {
                events.push((None, None));
                continue;
            }
            let event = profile.events.push(Event {
                name: attr.name.clone(),
                unit: attr.unit(),
                period: attr.period.unwrap_or(0),
                ..Event::default()
            });
            let record = match perf.pmu_name(attr.pmu) {
                Some(b"ibs_fetch") => Some(IBS_FETCH),
                Some(b"ibs_op") => Some(IBS_OP),
                _ => None,
            };
            events.push((Some(event), record));
        }
        let has_switches = perf.attrs().iter().any(|it| it.has_switches) && !perf.has_trace();
        let wall = has_switches.then(|| {
            profile.events.push(Event {
                name: Event::WALL.into(),
                unit: Unit::Nanoseconds,
                period: wall::PERIOD,
                ..Event::default()
            })
        });
        let sampled = || perf.attrs().iter().filter(|attr| !attr.is_dummy());
        let uses = |way| sampled().any(|attr| attr.user_callers() == way);
        let graphs = [
            (UserCallers::Copy, CallGraph::Table),
            (UserCallers::Branches, CallGraph::Branches),
            (UserCallers::Chain, CallGraph::FramePointers),
        ];
        let graph = graphs.into_iter().find(|&(way, _)| uses(way));
        profile.about.call_graph = graph.map_or(CallGraph::None, |it| it.1);
        if uses(UserCallers::Copy) && !unwinder.knows_machine() {
            profile.warn(
                "the stack copies of `perf record --call-graph dwarf` are unwound only for x86 \
                 and arm64; use `perf record -g`",
            );
        }
        if perf.has_trace() {
            profile.warn(
                "only the ordinary samples are shown, as the file's trace is not Arm CoreSight; \
                 turn the trace into samples with `perf inject --itrace`",
            );
        }
        Ok(Self {
            perf,
            sink,
            profile,
            tasks,
            callers: Callers {
                frames: Vec::new(),
                unwinder,
            },
            chains: Chains::default(),
            deferred: Deferred::default(),
            events,
            values: FxHashMap::default(),
            costs: Vec::new(),
            words: Vec::new(),
            losses: Losses::default(),
            wall,
            timelines: Timelines::default(),
        })
    }

    /// About how many bytes the profile's tables, their indexes and the sink take.
    fn bytes_kept(&self) -> usize {
        let profile = &self.profile;
        let rows = profile.locations.len() + profile.threads.len() + profile.processes.len();
        let rules = self.callers.unwinder.bytes_kept();
        64 * profile.stacks.len() + 128 * rows + rules + self.sink.bytes_kept()
    }

    fn record(&mut self, raw: &RawRecord<'_>) -> Result<()> {
        if self.wall.is_some() && raw.kind != PERF_RECORD_SAMPLE {
            self.follow_switches(raw)?;
        }
        let losses = &mut self.losses;
        match &mut self.tasks.apply(raw) {
            Some(Record::Sample(sample)) => match self.events[sample.id.attr].0 {
                Some(event) => return self.sample(event, raw, sample),
                None => self.skip(raw),
            },
            &mut Some(Record::CallchainDeferred(cookie, chain)) => {
                let id = self.perf.parser.sample_id(raw);
                let tid = id.map_or(Task::UNKNOWN, |id| id.task).tid;
                let stale = self.deferred.enter(tid, cookie);
                self.release(stale, &[])?;
                let waiting = self.deferred.arrive(tid, cookie, chain);
                self.release(waiting, chain)?;
            }
            // The chain that comes after an exec is the new program's, and not that of its caller.
            Some(Record::Exec(task, _)) => {
                let stale = self.deferred.give_up(task.tid);
                self.release(stale, &[])?;
            }
            Some(Record::Lost(count)) => losses.records = losses.records.saturating_add(*count),
            Some(Record::LostSamples(n)) => losses.samples = losses.samples.saturating_add(*n),
            Some(Record::Throttle) => losses.throttled = true,
            Some(_) => {}
            None => self.skip(raw),
        }
        Ok(())
    }

    /// Shows the wall clock a switch, an exit or a loss. The run begins with the file's first sample.
    fn follow_switches(&mut self, raw: &RawRecord<'_>) -> Result<()> {
        let id = self.perf.parser.sample_id(raw).unwrap_or_default();
        let (task, has_begun) = (id.task, self.profile.counts.recorded > 0);
        let Some(time) = id.time.filter(|&it| has_begun && is_real_time(it)) else {
            return Ok(());
        };
        let stretches = match (raw.switch(), raw.kind) {
            // After a loss, any thread may have run unseen.
            (_, PERF_RECORD_LOST) => self.timelines.end(self.profile.about.end),
            (_, PERF_RECORD_EXIT) => self.timelines.exit(task.tid, time),
            (Some(switch), _) if task.tid != 0 && task.tid != Task::UNKNOWN.tid => {
                self.profile.about.end = self.profile.about.end.max(time);
                let thread = self.tasks.thread(&mut self.profile, task);
                Vec::from_iter(self.timelines.switch(task.tid, thread, time, switch))
            }
            _ => {
                if let Some(Record::Fork(Fork { child: task, .. }) | Record::Exec(task, _)) =
                    self.perf.parser.parse(raw)
                {
                    self.timelines.reuse(task.tid);
                }
                return Ok(());
            }
        };
        self.send_stretches(stretches)
    }

    /// Gives the sink the wall clock's samples. They are not perf's, and do not count as recorded.
    fn send_stretches(&mut self, stretches: impl IntoIterator<Item = Stretch>) -> Result<()> {
        for (it, event) in stretches.into_iter().zip(self.wall.into_iter().cycle()) {
            let (stack, end) = it.stack.unwrap_or_else(|| {
                let (address, mode) = (RuntimeAddress(0), Mode::Unknown);
                let (id, frames) = (SampleId::default(), [Frame { address, mode }]);
                let (profile, tasks) = (&mut self.profile, &mut self.tasks);
                (self.chains).stack(profile, tasks, &id, &frames, StackEnd::NotWalked)
            });
            let cost = it.count.saturating_mul(wall::PERIOD);
            let sample = Sample {
                time: it.end.saturating_sub(cost),
                cpu: None,
                event,
                thread: it.thread,
                state: it.state,
                stack,
                end,
                count: it.count,
                cost,
                record: None,
            };
            self.sink.sample(&self.profile, &sample)?;
        }
        Ok(())
    }

    /// Counts a record that is damaged, or is a sample of an event that takes none.
    fn skip(&mut self, raw: &RawRecord<'_>) {
        self.losses.damaged += 1;
        self.profile.counts.lost_elsewhere += u64::from(raw.kind == PERF_RECORD_SAMPLE);
    }

    /// Sends the sample `raw` of `event` to the sink, or keeps it until its user frames have come.
    fn sample(
        &mut self,
        event: EventId,
        raw: &RawRecord<'_>,
        parsed: &mut crate::Sample<'_>,
    ) -> Result<()> {
        let Task { pid, tid } = parsed.id.task;
        // The BPF program of `--off-cpu` writes the two IDs in the other order than perf itself.
        let is_process = |pid| self.tasks.space(pid).is_some();
        if self.perf.attrs()[parsed.id.attr].is_off_cpu && !is_process(pid) && is_process(tid) {
            parsed.id.task = Task::new(tid, pid);
        }
        let thread = self.tasks.thread(&mut self.profile, parsed.id.task);
        let mut costs = std::mem::take(&mut self.costs);
        self.find_costs(event, parsed, &mut costs);
        let Some(cookie) = parsed.deferred_cookie() else {
            let sent = self.send(parsed, thread, &costs);
            self.costs = costs;
            return sent;
        };
        let stale = self.deferred.enter(tid, cookie);
        self.release(stale, &[])?;
        let record = raw.bytes.to_vec();
        let waiting = Waiting {
            record,
            thread,
            costs,
        };
        match self.deferred.chain(tid).map(<[u8]>::to_vec) {
            Some(chain) => self.release(vec![waiting], &chain)?,
            None => self.deferred.wait(tid, cookie, waiting),
        }
        Ok(())
    }

    /// Sends samples that have waited, with the user frames in `chain`, which is empty if they have
    /// not come.
    fn release(&mut self, samples: Vec<Waiting>, chain: &[u8]) -> Result<()> {
        for waiting in samples {
            let raw = RawRecord::new(&waiting.record);
            if let Some(Record::Sample(mut sample)) = raw.and_then(|it| self.perf.parser.parse(&it))
            {
                sample.deferred = chain;
                self.send(&sample, waiting.thread, &waiting.costs)?;
            }
        }
        Ok(())
    }

    /// Fills `costs` with the events that a sample of `event` counts for.
    fn find_costs(
        &mut self,
        event: EventId,
        parsed: &crate::Sample<'_>,
        costs: &mut Vec<(EventId, u64)>,
    ) {
        costs.clear();
        let attr = &self.perf.attrs()[parsed.id.attr];
        if !attr.has(PERF_SAMPLE_READ) || parsed.group(attr).next().is_none() {
            return costs.push((event, parsed.period));
        }
        // In a group that is sampled by its leader, one sample holds the values of all the
        // counters. Each counter that has advanced gets a sample, whose cost is the increase.
        let owner = attr.inherit.then_some(parsed.id.task.tid);
        for (id, value) in parsed.group(attr) {
            let attr = self.perf.parser.attr_of_id.get(&id);
            let Some(event) = attr.and_then(|&attr| self.events[attr].0) else {
                continue;
            };
            let before = self.values.insert((id, owner), value).unwrap_or(0);
            // A thread's counter goes down only if a new thread has reused the thread ID, and the
            // new thread's counter began at 0.
            let is_new = owner.is_some() && value < before;
            let before = if is_new { 0 } else { before };
            if value > before {
                self.profile.events[event].period = 0;
                costs.push((event, value - before));
            }
        }
    }

    /// Finds the stack of `parsed`, and gives the sink a sample for each of `costs`.
    fn send(
        &mut self,
        parsed: &crate::Sample<'_>,
        thread: ThreadId,
        costs: &[(EventId, u64)],
    ) -> Result<()> {
        let (profile, tasks) = (&mut self.profile, &mut self.tasks);
        let (id, attr) = (&parsed.id, &self.perf.attrs()[parsed.id.attr]);
        let end = self.callers.find(tasks, attr, parsed);
        let (stack, end) = (self.chains).stack(profile, tasks, id, &self.callers.frames, end);
        let time = Some(id.time.unwrap_or(0)).filter(|&time| is_real_time(time));
        let time = time.unwrap_or(profile.about.end);
        if profile.counts.recorded == 0 || time < profile.about.start {
            profile.about.start = time;
        }
        profile.about.end = time.max(profile.about.end);

        // The raw data of IBS is a 32-bit word of capabilities and then the registers. An
        // architecture record has the processor's family and model next to the capabilities.
        let mut raw = Bytes(parsed.raw);
        let record = self.events[id.attr].1.and_then(|kind| {
            self.words.clear();
            let processor = oxprof_ibs::processor_code(&profile.about.processor);
            self.words.push(oxprof_abi::pair(raw.u32()?, processor));
            self.words.extend(raw.words());
            let words = &self.words;
            Some(ArchRecord { kind, words })
        });
        let state = if attr.is_off_cpu {
            ThreadState::Blocked
        } else {
            ThreadState::Running
        };
        for &(event, cost) in costs {
            let sample = Sample {
                time,
                cpu: id.cpu.filter(|&cpu| cpu != u32::MAX),
                event,
                thread,
                state,
                stack,
                end,
                count: 1,
                cost,
                record,
            };
            profile.counts.recorded += 1;
            self.sink.sample(profile, &sample)?;
        }
        if self.wall.is_none() || id.task.tid == 0 || attr.is_off_cpu {
            return Ok(());
        }
        let (task, is_leaving) = ((id.task.tid, thread), attr.samples_switches());
        let ran = self.timelines.sample(task, time, (stack, end), is_leaving);
        self.send_stretches(ran)
    }

    /// Adds the warnings, and names the code. `end` says whether the file was read to its end.
    fn finish(self, path: &Path, end: Result<()>, search: &Search) -> Profile {
        let (mut profile, path) = (self.profile, path.display());
        profile.about.wall_start = self.perf.wall_time(profile.about.start).unwrap_or(0);
        profile.counts.cut = end.is_err() || self.perf.is_cut();
        if profile.counts.cut {
            let cause = end.err().map(|error| error.to_string());
            let cause = cause.unwrap_or_else(|| "the file's end is missing or damaged".into());
            profile.warn(format!(
                "{path}: {cause}; only the samples before that are shown"
            ));
        }
        if self.losses.damaged > 0 {
            let count = self.losses.damaged;
            profile.warn(format!("{path}: {count} damaged records were skipped"));
        }
        let lost = self.losses.records.max(self.losses.samples);
        profile.counts.lost_elsewhere = profile.counts.lost_elsewhere.saturating_add(lost);
        if lost > 0 {
            profile.warn(format!(
                "perf lost {lost} records; if mappings were among them, names may be wrong; \
                 give `perf record` a larger -m or a lower -F"
            ));
        }
        if self.losses.throttled {
            profile.warn(
                "the kernel throttled perf, so some time has no samples; \
                 give `perf record` a lower -F",
            );
        }
        self.tasks.name(&mut profile, search);
        profile
    }
}
