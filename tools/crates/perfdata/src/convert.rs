// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a perf.data file into a profile and its samples.

use crate::bytes::Bytes;
use crate::chain::Chains;
use crate::sample_type::{BRANCH_STACK, CALLCHAIN, STACK_USER};
use crate::{PerfFile, Record, Tasks, kind};
use anyhow::{Context, Result};
use oxprof_abi::arch_record::{IBS_FETCH, IBS_OP};
use oxprof_profile::{ArchRecord, CallGraph, Event, EventId, Profile, Sample, Sink};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::path::Path;

/// Reads the perf.data file at `path`, sends its samples to `sink`, and names their code.
///
/// Of a file that is cut or damaged, the part before that place is read, with a warning.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let perf = PerfFile::open(path).with_context(|| path.display().to_string())?;
    let mut reader = Reader::new(&perf, sink);
    let end = perf.in_order(|record| reader.record(record))?;
    Ok(reader.finish(path, end, search))
}

struct Reader<'a> {
    perf: &'a PerfFile,
    sink: &'a mut dyn Sink,
    profile: Profile,
    tasks: Tasks<'a>,
    chains: Chains,
    /// For each of the file's events: its row, and the type of the record that its samples carry.
    events: Vec<(Option<EventId>, Option<u8>)>,
    /// The last value of each counter that is read with its group's samples, by ID and, if
    /// threads inherit it, by thread.
    values: FxHashMap<(u64, Option<u32>), u64>,
    words: Vec<u64>,
    /// perf counts a loss twice: with the other records of a full buffer, and again for its event.
    lost_records: u64,
    lost_samples: u64,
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
            if attr.has(CALLCHAIN) && !attr.no_user_chain {
                profile.about.call_graph = CallGraph::FramePointers;
            } else if attr.has(CALLCHAIN) && attr.has(STACK_USER | BRANCH_STACK) {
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
            lost_records: 0,
            lost_samples: 0,
            damaged: 0,
            throttled: false,
        }
    }

    fn record(&mut self, record: &Record<'_>) -> Result<()> {
        /// In `misc`: the samples were dropped on purpose, by a filter.
        const FILTERED: u16 = 1 << 15;
        let word = |offset| Bytes::at(record.body(), offset).u64().unwrap_or(0);
        match record.kind {
            kind::SAMPLE => return self.sample(record),
            kind::LOST => self.lost_records = self.lost_records.saturating_add(word(8)),
            kind::LOST_SAMPLES if record.misc & FILTERED == 0 => {
                self.lost_samples = self.lost_samples.saturating_add(word(0));
            }
            kind::THROTTLE => self.throttled = true,
            _ => self.damaged += u64::from(!self.tasks.apply(record)),
        }
        Ok(())
    }

    fn sample(&mut self, record: &Record<'_>) -> Result<()> {
        let (profile, tasks) = (&mut self.profile, &mut self.tasks);
        let parsed = self.perf.sample(record);
        let parsed = parsed.and_then(|it| Some((it, self.events[it.id.attr].0?)));
        let Some((parsed, event)) = parsed else {
            self.damaged += 1;
            profile.counts.lost_elsewhere += 1;
            return Ok(());
        };
        let (id, attr) = (parsed.id, &self.perf.attrs()[parsed.id.attr]);
        let (stack, end) = self
            .chains
            .stack(profile, tasks, attr, record.misc, &parsed);
        let (pid, tid) = (id.pid.unwrap_or(u32::MAX), id.tid.unwrap_or(u32::MAX));
        let time = id.time.unwrap_or(0);
        if profile.counts.recorded == 0 || time < profile.about.start {
            profile.about.start = time;
        }
        profile.about.end = time.max(profile.about.end);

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
            thread: tasks.thread(profile, pid, tid),
            stack,
            end,
            count: 1,
            cost: parsed.period,
            record,
        };
        if parsed.group(attr).next().is_none() {
            profile.counts.recorded += 1;
            return self.sink.sample(profile, &sample);
        }
        // The leader's sample stands for every counter of the group that has moved.
        let owner = attr.inherit.then_some(tid);
        for (id, value) in parsed.group(attr) {
            let attr = self.perf.attr_of_id.get(&id);
            let Some(event) = attr.and_then(|&attr| self.events[attr].0) else {
                continue;
            };
            let before = self.values.insert((id, owner), value).unwrap_or(0);
            // A thread's counter goes back only when another thread has been given its ID.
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
        if self.damaged > 0 {
            let count = self.damaged;
            profile.warn(format!("{path}: {count} damaged records were skipped"));
        }
        let lost = self.lost_records.max(self.lost_samples);
        profile.counts.lost_elsewhere = profile.counts.lost_elsewhere.saturating_add(lost);
        if lost > 0 {
            profile.warn(format!(
                "perf lost {lost} records; if mappings were among them, names may be wrong; \
                 give `perf record` a larger -m or a lower -F"
            ));
        }
        if self.throttled {
            profile.warn(
                "the kernel throttled perf, so some time has no samples; \
                 give `perf record` a lower -F",
            );
        }
        self.tasks.name(&mut profile, search);
        profile
    }
}
