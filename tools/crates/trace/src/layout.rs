// SPDX-License-Identifier: MIT OR Apache-2.0

//! The survey of a file that comes before decoding: its trace units, tasks and pieces of trace.

use crate::flow::{Moment, Site, Task};
use crate::fragments::{self, Buffer, Fragment, Session, Stored};
use crate::spaces::{KERNEL, Spaces};
use crate::units::{self, Unit};
use crate::word;
use anyhow::{Context, Result, anyhow, ensure};
use oxprof_perfdata::{PerfFile, Record, Tasks, kind};
use oxprof_profile::{ByteSlice, FileKind, Profile, ThreadId};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// How much trace is in memory at once. It is a whole number of frames.
const CHUNK: u64 = 64 << 10;
/// In `misc`: a `COMM` is an exec, a `FORK` is of an older task, or a `SWITCH` is outwards.
const MISC_FLAG: u16 = 1 << 13;
/// The trace IDs that frames can carry.
const TRACE_IDS: std::ops::Range<u8> = 1..0x70;

pub struct Layout {
    pub perf: PerfFile,
    /// Has the files, threads and warnings.
    pub profile: Profile,
    pub units: Vec<Unit>,
    pub spaces: Spaces,
    /// In the order of their places.
    pub fragments: Vec<Fragment>,
    /// The rows that each thread ID has had.
    threads: FxHashMap<u32, Vec<(Moment, ThreadId)>>,
    /// Each CPU's trace ID and sink, if the kernel reported them.
    routes: FxHashMap<u32, (u8, Option<u32>)>,
    clock: Option<Clock>,
}

/// Turns the ticks of the architected timer into perf's time. It is a `TIME_CONV` record.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    shift: u32,
    multiplier: u64,
    zero: u64,
    /// For a counter of fewer than 64 bits: a recent value, and the mask of its bits.
    short: Option<(u64, u64)>,
}

impl Clock {
    fn parse(body: &[u8]) -> Option<Self> {
        let is_short = word(body, 5).is_some_and(|flags| flags & 0xff00 != 0);
        Some(Self {
            shift: word(body, 0).filter(|&shift| shift < 64)? as u32,
            multiplier: word(body, 1).filter(|&multiplier| multiplier > 0)?,
            zero: word(body, 2)?,
            short: word(body, 3).zip(word(body, 4)).filter(|_| is_short),
        })
    }

    pub fn time(&self, ticks: u64) -> u64 {
        let whole = |(base, mask): (u64, u64)| base.wrapping_add(ticks.wrapping_sub(base) & mask);
        let scaled = u128::from(self.short.map_or(ticks, whole)) * u128::from(self.multiplier);
        self.zero.wrapping_add((scaled >> self.shift) as u64)
    }
}

/// Opens a perf.data file, which must be whole.
pub fn open(path: &Path) -> Result<PerfFile> {
    let perf = PerfFile::open(path)?;
    ensure!(
        !perf.is_cut(),
        "the file is cut short or damaged; copy or record it again"
    );
    Ok(perf)
}

/// Visits the records in the order of time. Damage is an error.
pub fn visit(
    perf: &PerfFile,
    mut visit: impl FnMut(Moment, &Record<'_>) -> Result<()>,
) -> Result<()> {
    let mut moment = Moment::default();
    let end = perf.in_order(|record| {
        let time = perf.sample_id(record).and_then(|id| id.time);
        moment.time = moment
            .time
            .max(time.filter(|&time| time != u64::MAX).unwrap_or(0));
        moment.record += 1;
        visit(moment, record)
    })?;
    end.map_err(|error| anyhow!("{error}; copy or record it again"))
}

pub fn damaged(record: &Record<'_>) -> String {
    format!(
        "a record of type {} is damaged; record it again",
        record.kind
    )
}

impl Layout {
    /// `path` is where `perf` was opened.
    pub fn new(perf: PerfFile, path: &Path) -> Result<Self> {
        let mut survey = Survey::default();
        let mut tasks = Tasks::new(&perf);
        visit(&perf, |moment, record| {
            survey.end = moment;
            if record.kind == kind::AUXTRACE_INFO {
                survey.units = units::parse(record.body())?;
            }
            let noted = tasks
                .apply(record)
                .then(|| survey.note(&perf, &mut tasks, record));
            noted.flatten().with_context(|| damaged(record))
        })?;
        ensure!(
            !survey.units.is_empty(),
            "it holds no CoreSight trace; record one with `perf record -e cs_etm//u`"
        );
        let Survey {
            mut profile,
            spaces,
            mut end,
            ..
        } = survey;
        // There is nothing to name yet, but this settles which files can be trusted.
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
        let mut fragments = fragments::pair(&survey.sessions, survey.stored, end, warnings);
        for fragment in &mut fragments {
            let known = spaces.task(fragment.task.tid, fragment.window);
            fragment.task = known.unwrap_or(fragment.task);
            // A thread's last trace is announced after its exit, when perf has forgotten it.
            let exit = survey.exits.get(&fragment.task.tid);
            let exit = exit.filter(|&&exit| exit > fragment.window.from);
            fragment.place = exit.map_or(fragment.place, |&exit| exit.min(fragment.place));
        }
        fragments.sort_by_key(|fragment| fragment.place);
        Ok(Self {
            perf,
            profile,
            units: survey.units,
            spaces,
            fragments,
            threads: survey.threads,
            routes: survey.routes,
            clock: survey.clock,
        })
    }

    /// Converts the trace's timestamps, if they are known to count perf's clock.
    pub fn shared_clock(&self) -> Option<Clock> {
        (self.clock).filter(|_| self.units.iter().all(|unit| unit.shares_clock))
    }

    /// The row of a thread, under the name that it had at `moment`.
    pub fn thread(&self, tid: u32, moment: Moment) -> Option<ThreadId> {
        let rows = self.threads.get(&tid)?;
        let known = rows.partition_point(|&(since, _)| since <= moment);
        Some(rows[known.saturating_sub(1)].1)
    }

    /// The sink that made a framed fragment, if the kernel told sinks apart.
    pub fn sink(&self, fragment: &Fragment) -> Option<u32> {
        let cpu = fragment.cpu.filter(|_| !fragment.per_thread)?;
        self.routes.get(&cpu)?.1
    }

    /// The units whose trace a fragment may hold, by index, each with its trace ID.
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

    /// Gives a fragment's bytes to `take`, for as long as it returns true. Only the last call
    /// may end within a frame.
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

/// A relative path that leads nowhere from here may lead somewhere from the input's folder.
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

#[derive(Default)]
struct Survey {
    profile: Profile,
    units: Vec<Unit>,
    spaces: Spaces,
    threads: FxHashMap<u32, Vec<(Moment, ThreadId)>>,
    routes: FxHashMap<u32, (u8, Option<u32>)>,
    clock: Option<Clock>,
    sessions: Vec<Session>,
    stored: BTreeMap<Buffer, Vec<Stored>>,
    /// The earliest that each buffer's next session began, and whether a record marked its start.
    began: BTreeMap<Buffer, (Moment, bool)>,
    exits: FxHashMap<u32, Moment>,
    lost: bool,
    /// That of the latest record.
    end: Moment,
}

impl Survey {
    /// `None` if the record is damaged.
    fn note(&mut self, perf: &PerfFile, tasks: &mut Tasks<'_>, record: &Record<'_>) -> Option<()> {
        let (now, flagged) = (self.end, record.misc & MISC_FLAG != 0);
        let word = |index| word(record.body(), index);
        let halves = |index| word(index).map(|word| (word as u32, (word >> 32) as u32));
        let task = |(pid, tid)| Task { pid, tid };
        let id = perf.sample_id(record).unwrap_or_default();
        let author = id.pid.zip(id.tid).map_or(Task::UNKNOWN, task);
        let buffers = [
            Buffer::Cpu(id.cpu.unwrap_or(u32::MAX)),
            Buffer::Thread(author.tid),
        ];
        match record.kind {
            kind::MMAP | kind::MMAP2 => {
                let (owner, start) = (task(halves(0)?), word(1)?);
                let Some(mapping) = tasks.mapping(owner.pid, start) else {
                    return Some(());
                };
                let site = Site {
                    file: tasks.file(&mut self.profile, mapping.object),
                    offset: mapping.offset,
                };
                let in_kernel = self.profile.files[site.file].kind.is_kernel();
                let pid = if in_kernel { KERNEL } else { owner.pid };
                self.spaces.map(now, pid, mapping.start..mapping.end, site);
                self.meet(tasks, owner);
            }
            kind::COMM => {
                let owner = task(halves(0)?);
                if flagged {
                    self.spaces.exec(now, owner.pid);
                }
                self.meet(tasks, owner);
            }
            kind::FORK => {
                let ((pid, parent), (tid, _)) = (halves(0)?, halves(1)?);
                if pid == tid && !flagged {
                    self.spaces.fork(now, parent, pid);
                }
                self.meet(tasks, Task { pid, tid });
            }
            kind::EXIT => _ = self.exits.insert(halves(1)?.0, now),
            kind::ITRACE_START | kind::SWITCH if !flagged => {
                for buffer in buffers {
                    let began = self.began.entry(buffer).or_default();
                    *began = if began.1 { *began } else { (now, true) };
                }
                self.meet(tasks, author);
            }
            kind::SWITCH_CPU_WIDE => self.meet(tasks, task(halves(0)?)),
            kind::AUX => {
                // Where CPUs share a sink, all but the last to stop report nothing.
                let size = word(1)?;
                let mut began = |buffer| match size {
                    0 => Moment::default(),
                    _ => {
                        self.began
                            .insert(buffer, (now, false))
                            .unwrap_or_default()
                            .0
                    }
                };
                let began = buffers.map(&mut began);
                self.sessions.push(Session {
                    offset: word(0)?,
                    size,
                    flags: word(2)?,
                    task: author,
                    cpu: id.cpu,
                    began,
                    ended: now,
                });
                self.meet(tasks, author);
            }
            kind::AUXTRACE => {
                let ((_, tid), (cpu, _)) = (halves(3)?, halves(4)?);
                let buffer = if cpu == u32::MAX {
                    Buffer::Thread(tid)
                } else {
                    Buffer::Cpu(cpu)
                };
                let (offset, bytes) = (word(1)?, record.aux.clone());
                self.stored
                    .entry(buffer)
                    .or_default()
                    .push(Stored { offset, bytes, tid });
            }
            kind::AUX_OUTPUT_HW_ID => {
                // The top byte is its version. Sinks came with 0.1, and 1.0 would be incompatible.
                let word = word(0).filter(|word| word >> 60 == 0)?;
                let sink = (word >> 56 != 0).then_some((word >> 8) as u32);
                self.routes.insert(id.cpu?, (word as u8, sink));
            }
            kind::TIME_CONV => self.clock = Clock::parse(record.body()),
            kind::LOST => self.lost = true,
            _ => {}
        }
        Some(())
    }

    fn meet(&mut self, tasks: &mut Tasks<'_>, task: Task) {
        if task.pid == Task::UNKNOWN.pid {
            return;
        }
        self.spaces.meet(self.end, task);
        let row = tasks.thread(&mut self.profile, task.pid, task.tid);
        let rows = self.threads.entry(task.tid).or_default();
        if rows.last().is_none_or(|&(_, last)| last != row) {
            rows.push((self.end, row));
        }
    }
}
