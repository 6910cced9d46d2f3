// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a perf.data file into a profile and its samples.

use crate::bytes::Bytes;
use crate::chain::Chains;
use crate::{PerfFile, RawRecord, Record, Tasks};
use anyhow::{Context, Result};
use oxprof_abi::arch_record::{IBS_FETCH, IBS_OP};
use oxprof_profile::{Allowance, ArchRecord, CallGraph, Event, EventId, Profile, Sample, Sink};
use oxprof_symbols::Search;
use perf_event_open_sys::bindings::*;
use rustc_hash::FxHashMap;
use std::path::Path;

/// Reads the perf.data file at `path`, sends its samples to `sink`, and names their code.
///
/// If the file is cut or damaged, the part before that place is read, and the profile has a
/// warning.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let perf = PerfFile::open(path).with_context(|| path.display().to_string())?;
    let mut reader = Reader::new(&perf, sink);
    let mut allowance = Allowance::default();
    allowance.earn(perf.data.end);
    let end = perf.in_order(|record| {
        reader.record(record)?;
        let kept = allowance.check(reader.bytes_kept());
        kept.with_context(|| path.display().to_string())
    })?;
    Ok(reader.finish(path, end, search))
}

/// Fills a profile from records that arrive in the order of time.
struct Reader<'a> {
    perf: &'a PerfFile,
    sink: &'a mut dyn Sink,
    profile: Profile,
    tasks: Tasks<'a>,
    chains: Chains,
    /// For each of the file's events: its ID in the profile, which a dummy event lacks, and the
    /// kind of architecture record that its samples carry, if it is an IBS event.
    events: Vec<(Option<EventId>, Option<u8>)>,
    /// The last value of each counter that is read with the samples of its group's leader. The key
    /// is the counter's ID and, if each thread has a counter of its own, the thread.
    values: FxHashMap<(u64, Option<u32>), u64>,
    /// The buffer for the current sample's architecture record.
    words: Vec<u64>,
    losses: Losses,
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
    fn new(perf: &'a PerfFile, sink: &'a mut dyn Sink) -> Self {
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
            if attr.has(PERF_SAMPLE_CALLCHAIN) && !attr.no_user_chain {
                profile.about.call_graph = CallGraph::FramePointers;
            } else if attr.has(PERF_SAMPLE_CALLCHAIN)
                && attr.has(PERF_SAMPLE_STACK_USER | PERF_SAMPLE_BRANCH_STACK)
            {
                profile.warn(
                    "the user stacks of `perf record --call-graph dwarf` and `lbr` are not read; \
                     use `perf record -g` or `oxprof record --call-graph table`",
                );
            }
        }
        Self {
            perf,
            sink,
            profile,
            tasks: Tasks::new(perf),
            chains: Chains::default(),
            events,
            values: FxHashMap::default(),
            words: Vec::new(),
            losses: Losses::default(),
        }
    }

    /// About how many bytes the profile's tables, their indexes and the sink take.
    fn bytes_kept(&self) -> usize {
        let profile = &self.profile;
        let rows = profile.locations.len() + profile.threads.len() + profile.processes.len();
        64 * profile.stacks.len() + 128 * rows + self.sink.bytes_kept()
    }

    fn record(&mut self, raw: &RawRecord<'_>) -> Result<()> {
        let losses = &mut self.losses;
        match &self.tasks.apply(raw) {
            Some(Record::Sample(sample)) => match self.events[sample.id.attr].0 {
                Some(event) => return self.sample(event, sample),
                None => self.skip(raw),
            },
            Some(Record::Lost(count)) => losses.records = losses.records.saturating_add(*count),
            Some(Record::LostSamples(n)) => losses.samples = losses.samples.saturating_add(*n),
            Some(Record::Throttle) => losses.throttled = true,
            Some(_) => {}
            None => self.skip(raw),
        }
        Ok(())
    }

    /// Counts a record that is damaged, or is a sample of an event that takes none.
    fn skip(&mut self, raw: &RawRecord<'_>) {
        self.losses.damaged += 1;
        self.profile.counts.lost_elsewhere += u64::from(raw.kind == PERF_RECORD_SAMPLE);
    }

    fn sample(&mut self, event: EventId, parsed: &crate::Sample<'_>) -> Result<()> {
        let (profile, tasks) = (&mut self.profile, &mut self.tasks);
        let (id, attr) = (parsed.id, &self.perf.attrs()[parsed.id.attr]);
        let (stack, end) = self.chains.stack(profile, tasks, attr, parsed);
        let time = id.time.unwrap_or(0);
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
        let mut sample = Sample {
            time,
            cpu: id.cpu.filter(|&cpu| cpu != u32::MAX),
            event,
            thread: tasks.thread(profile, id.task),
            stack,
            end,
            count: 1,
            cost: parsed.period,
            record,
        };
        if !attr.has(PERF_SAMPLE_READ) || parsed.group(attr).next().is_none() {
            profile.counts.recorded += 1;
            return self.sink.sample(profile, &sample);
        }
        // In a group that is sampled by its leader, one sample holds the values of all the
        // counters. Each counter that has advanced gets a sample, whose cost is the increase.
        let owner = attr.inherit.then_some(id.task.tid);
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
                (sample.event, sample.cost) = (event, value - before);
                profile.events[event].period = 0;
                profile.counts.recorded += 1;
                self.sink.sample(profile, &sample)?;
            }
        }
        Ok(())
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
