// SPDX-License-Identifier: MIT OR Apache-2.0

//! The first pass over a file, which finds out everything that the decoder needs.

use crate::flow::{Moment, Site};
use crate::fragments::{self, Announced, Buffer, Fragment, Stored};
use crate::spaces::{KERNEL, Spaces, Window};
use crate::units::{self, Unit};
use anyhow::{Context, Result, anyhow, ensure};
use oxprof_perfdata::{PerfFile, RawRecord, Record, SampleId, Task, Tasks, TimeConv};
use oxprof_profile::{ByteSlice, FileKind, Profile, ThreadId};
use oxprof_symbols::Search;
use perf_event_open_sys::bindings::*;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// How many bytes of trace are in memory at once. This is a whole number of frames.
const CHUNK: u64 = 64 << 10;
/// The trace IDs that frames can carry.
const TRACE_IDS: std::ops::Range<u8> = 1..0x70;

/// A perf.data file with a CoreSight trace, and the result of surveying its records.
///
/// The trace cannot be decoded while the records are first read, because perf stores it later than
/// the records that it belongs between. The survey therefore goes through all the records once, and
/// keeps the history of threads and mappings, so that each fragment can be decoded with the state
/// of its own time.
pub struct Layout {
    pub perf: PerfFile,
    /// The files, the threads and the survey's warnings. It has no samples.
    pub profile: Profile,
    /// The trace units. There is at least one, and a unit's index is that of its lane.
    pub units: Vec<Unit>,
    pub spaces: Spaces,
    /// The fragments, in the order in which they are to be decoded.
    pub fragments: Vec<Fragment>,
    /// For each thread ID, the rows in `profile` that it has had, and since when. A thread gets a
    /// new row when it is renamed or its ID is reused.
    threads: FxHashMap<u32, Vec<(Moment, ThreadId)>>,
    /// For each CPU, its trace ID and its sink, if the kernel reported them. A sink is the device
    /// that collects the output of one or more trace units.
    routes: FxHashMap<u32, (u8, Option<u32>)>,
    clock: Option<TimeConv>,
}

/// Opens a perf.data file, and refuses it unless it is whole.
pub fn open(path: &Path) -> Result<PerfFile> {
    let perf = PerfFile::open(path)?;
    ensure!(
        !perf.is_cut(),
        "the file is cut short or damaged; copy or record it again"
    );
    Ok(perf)
}

/// Calls `visit` with each record and its moment, in the order of time. A damaged file is an error.
pub fn visit(
    perf: &PerfFile,
    mut visit: impl FnMut(Moment, &RawRecord<'_>) -> Result<()>,
) -> Result<()> {
    let mut moment = Moment::default();
    let end = perf.in_order(|record| {
        let time = perf.parser().sample_id(record).and_then(|id| id.time);
        let time = time.filter(|&time| time != u64::MAX);
        moment.time = moment.time.max(time.unwrap_or(0));
        moment.record += 1;
        visit(moment, record)
    })?;
    end.map_err(|error| anyhow!("{error}; copy or record it again"))
}

/// The error message for a record that cannot be parsed.
pub fn damaged(record: &RawRecord<'_>) -> String {
    format!(
        "a record of type {} is damaged; record it again",
        record.kind
    )
}

impl Layout {
    /// Opens and surveys the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(open(path)?, path)
    }

    /// Surveys `perf`, which was opened at `path`.
    pub fn new(perf: PerfFile, path: &Path) -> Result<Self> {
        let mut survey = Survey::default();
        let mut tasks = Tasks::new(&perf);
        visit(&perf, |moment, raw| {
            survey.now = moment;
            if raw.kind == PERF_RECORD_SAMPLE {
                return Ok(());
            }
            survey.note(&mut tasks, raw, perf.parser().sample_id(raw))
        })?;
        ensure!(
            !survey.units.is_empty(),
            "it holds no CoreSight trace; record one with `perf record -e cs_etm//u`"
        );
        let (mut profile, mut end) = (survey.profile, survey.now);
        // The profile has no locations to name yet. The call is made because it also marks the
        // files that have been replaced since they were mapped.
        tasks.name(&mut profile, &Search::default());
        find_beside(&mut profile, path);
        profile.about = perf.about();
        if survey.lost {
            profile.warn(
                "perf lost records; if mappings were among them, some trace is skipped or \
                 misread; give `perf record` a larger -m",
            );
        }
        end.record += 1;
        let warnings = &mut profile.warnings;
        let mut fragments = fragments::pair(&survey.announced, survey.stored, end, warnings);
        let layout = Self {
            perf,
            profile,
            units: survey.units,
            spaces: survey.spaces,
            fragments: Vec::new(),
            threads: survey.threads,
            routes: survey.routes,
            clock: survey.clock,
        };
        for fragment in &mut fragments {
            let known = layout.task(fragment.task.tid, fragment.window);
            fragment.task = known.unwrap_or(fragment.task);
            // A thread's last trace is announced after its exit. Its samples must come before the
            // exit record, because `perf script` forgets the thread there.
            let exit = survey.exits.get(&fragment.task.tid);
            let exit = exit.filter(|&&exit| exit > fragment.window.from);
            fragment.place = exit.map_or(fragment.place, |&exit| exit.min(fragment.place));
        }
        fragments.sort_by_key(|fragment| fragment.place);
        Ok(Self {
            fragments,
            ..layout
        })
    }

    /// The conversion from the trace's timestamps to perf's time, if both are known to come from
    /// one timer.
    pub fn shared_clock(&self) -> Option<TimeConv> {
        (self.clock).filter(|_| self.units.iter().all(|unit| unit.shares_clock))
    }

    /// The row of a thread, under the name that it had at `moment`.
    pub fn thread(&self, tid: u32, moment: Moment) -> Option<ThreadId> {
        let rows = self.threads.get(&tid)?;
        let known = rows.partition_point(|&(since, _)| since <= moment);
        Some(rows[known.saturating_sub(1)].1)
    }

    /// The task that had the thread ID `tid` at the end of `window`, if any record mentions it.
    pub fn task(&self, tid: u32, window: Window) -> Option<Task> {
        let process = self.profile.threads[self.thread(tid, window.to)?].process;
        Some(Task::new(self.profile.processes[process].pid, tid))
    }

    /// The sink that made a framed fragment, if the kernel told sinks apart.
    pub fn sink(&self, fragment: &Fragment) -> Option<u32> {
        let cpu = fragment.cpu.filter(|_| !fragment.per_thread)?;
        self.routes.get(&cpu)?.1
    }

    /// The lane and the trace ID of each unit whose output may be in `fragment`. Unframed trace has
    /// no IDs, so any valid ID serves for it.
    pub fn sources(&self, fragment: &Fragment) -> Vec<(usize, u8)> {
        let mut units = self.units.iter().enumerate();
        if !fragment.framed {
            let own = units.find(|(_, unit)| Some(unit.cpu) == fragment.cpu);
            return vec![(own.map_or(0, |(index, _)| index), TRACE_IDS.start)];
        }
        let sink = self.sink(fragment);
        let mut sources = Vec::new();
        for (index, unit) in units {
            let id = match self.routes.get(&unit.cpu) {
                Some(&(id, own)) if sink.is_none() || sink == own => id,
                None if self.routes.is_empty() => unit.trace_id,
                _ => continue,
            };
            if TRACE_IDS.contains(&id) && sources.iter().all(|&(_, taken)| taken != id) {
                sources.push((index, id));
            }
        }
        sources
    }

    /// Calls `take` with the bytes of `fragment`, a chunk at a time, until `take` returns false.
    /// Only the last chunk can end within a frame.
    pub fn read(
        &self,
        fragment: &Fragment,
        mut take: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut chunk = Vec::new();
        for mut part in fragment.parts.iter().cloned() {
            while !part.is_empty() {
                let end = part.end.min(part.start + CHUNK - chunk.len() as u64);
                chunk.extend(self.perf.read(part.start..end)?);
                part.start = end;
                if chunk.len() as u64 == CHUNK && !take(&std::mem::take(&mut chunk))? {
                    return Ok(());
                }
            }
        }
        take(&chunk).map(drop)
    }
}

/// Redirects each relative path that does not exist from the current directory, but does exist from
/// the directory of `input`.
fn find_beside(profile: &mut Profile, input: &Path) {
    let ids: Vec<_> = profile.files.iter().map(|(id, _)| id).collect();
    for id in ids {
        let file = &mut profile.files[id];
        let path = file.path.to_path_lossy();
        let beside = input.with_file_name("").join(&path);
        if file.kind == FileKind::Elf && !path.exists() && beside.exists() {
            file.path = beside.as_os_str().as_bytes().into();
        }
    }
}

/// The state of the pass over the records. The first six fields become those of the [`Layout`].
#[derive(Default)]
struct Survey {
    profile: Profile,
    units: Vec<Unit>,
    spaces: Spaces,
    threads: FxHashMap<u32, Vec<(Moment, ThreadId)>>,
    routes: FxHashMap<u32, (u8, Option<u32>)>,
    clock: Option<TimeConv>,
    announced: Vec<Announced>,
    stored: BTreeMap<Buffer, Vec<Stored>>,
    /// For each buffer, the earliest moment at which the trace that is yet to be announced can have
    /// begun, and whether that is the moment of a record that marks a start of tracing.
    began: BTreeMap<Buffer, (Moment, bool)>,
    /// The latest exit of each thread ID.
    exits: FxHashMap<u32, Moment>,
    /// Whether perf lost any records.
    lost: bool,
    /// The moment of the latest record.
    now: Moment,
}

impl Survey {
    /// Applies a record to `tasks`, and notes what it says about the trace. `id` is the record's
    /// task and CPU.
    fn note(
        &mut self,
        tasks: &mut Tasks<'_>,
        raw: &RawRecord<'_>,
        id: Option<SampleId>,
    ) -> Result<()> {
        let (task, cpu) = id.map_or((Task::UNKNOWN, None), |id| (id.task, id.cpu));
        let buffers = [
            Buffer::Cpu(cpu.unwrap_or(u32::MAX)),
            Buffer::Thread(task.tid),
        ];
        let now = self.now;
        match tasks.apply(raw).with_context(|| damaged(raw))? {
            Record::Mmap(mmap) => {
                let Some(mapping) = tasks.mapping(mmap.task.pid, mmap.start) else {
                    return Ok(());
                };
                let (file, offset) = (
                    tasks.file(&mut self.profile, mapping.object),
                    mapping.offset,
                );
                let in_kernel = self.profile.files[file].kind.is_kernel();
                let pid = if in_kernel { KERNEL } else { mmap.task.pid };
                self.spaces
                    .map(now, pid, mapping.start..mapping.end, Site { file, offset });
                self.note_thread(tasks, mmap.task);
            }
            Record::Exec(task, _) => {
                self.spaces.exec(now, task.pid);
                self.note_thread(tasks, task);
            }
            Record::Comm(task, _) | Record::SwitchCpuWide(task) => self.note_thread(tasks, task),
            Record::Fork(fork) => {
                if fork.child.pid == fork.child.tid && !fork.is_synthesized {
                    self.spaces.fork(now, fork.parent.pid, fork.child.pid);
                }
                self.note_thread(tasks, fork.child);
            }
            Record::Exit(task) => _ = self.exits.insert(task.tid, now),
            Record::ItraceStart | Record::SwitchIn => {
                for buffer in buffers {
                    let began = self.began.entry(buffer).or_default();
                    *began = if began.1 { *began } else { (now, true) };
                }
                self.note_thread(tasks, task);
            }
            Record::Aux(aux) => {
                // Where CPUs share a sink, all but the last to stop announce 0 bytes. Their trace
                // is announced later, so such a record must not move the start of the window.
                let moved =
                    |buffer| (aux.size > 0).then(|| self.began.insert(buffer, (now, false)))?;
                let began = buffers.map(moved).map(|old| old.unwrap_or_default().0);
                self.announced.push(Announced {
                    aux,
                    task,
                    cpu,
                    began,
                    ended: now,
                });
                self.note_thread(tasks, task);
            }
            Record::Auxtrace(record) => {
                let buffer = record.cpu.map_or(Buffer::Thread(record.tid), Buffer::Cpu);
                let (stored, bytes) = (self.stored.entry(buffer).or_default(), raw.aux.clone());
                stored.push(Stored { record, bytes });
            }
            Record::AuxOutputHwId(word) => {
                // The top byte holds a major and a minor version, and the lowest the trace ID.
                // Version 0.1 added the sink, and a major version above 0 would be incompatible.
                let cpu = cpu
                    .filter(|_| word >> 60 == 0)
                    .with_context(|| damaged(raw))?;
                let sink = (word >> 56 != 0).then_some((word >> 8) as u32);
                self.routes.insert(cpu, (word as u8, sink));
            }
            Record::AuxtraceInfo(body) => self.units = units::parse(body)?,
            Record::TimeConv(clock) => self.clock = Some(clock),
            Record::Lost(_) => self.lost = true,
            _ => {}
        }
        Ok(())
    }

    /// Notes the row that `task` has at present, if that differs from its previous row.
    fn note_thread(&mut self, tasks: &mut Tasks<'_>, task: Task) {
        if task.pid == Task::UNKNOWN.pid {
            return;
        }
        let row = tasks.thread(&mut self.profile, task);
        let rows = self.threads.entry(task.tid).or_default();
        if rows.last().is_none_or(|&(_, last)| last != row) {
            rows.push((self.now, row));
        }
    }
}
