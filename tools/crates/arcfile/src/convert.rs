// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the tables of one process into a profile.

use crate::layout::{self, kind, unit};
use crate::table::{ArcTable, Moment};
use anyhow::{Context, Result, ensure};
use oxprof_profile::{
    About, Allowance, BString, ByteSlice, CallArc, Event, EventId, File, FileId, FileKind,
    FileStamp, Function, Location, LocationId, Origin, Process, Profile, Thread, ThreadId, Unit,
};
use oxprof_symbols::{FileOffset, Search};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// Merges the tables of one process into a profile. `tables` are in the order in which the process
/// ran their programs.
///
/// `ended` is when the process ended, if the caller knows. If the process was killed, the calls
/// that were in progress are timed up to `ended`, or else up to the last hook of any thread.
/// `search` is used to name the functions that the tables have no names for.
pub fn profile(tables: &[ArcTable], ended: Option<Moment>, search: &Search) -> Result<Profile> {
    let first = tables.first().context("there is no arc table")?;
    let mut builder = Builder::default();
    builder.profile.about = About {
        origin: Origin::Arcs,
        command: arguments(first),
        host: first.text(first.header.host).into(),
        kernel: first.text(first.header.kernel).into(),
        machine: first.header.machine as u16,
        start: first.start(),
        wall_start: first.header.wall_start,
        ..About::default()
    };
    for (index, table) in tables.iter().enumerate() {
        let next = tables.get(index + 1);
        let next = next.and_then(|next| Moment::of(next.header.start));
        builder.add(table, Moment::of(table.header.end).or(next).or(ended))?;
    }
    let mut profile = builder.profile;
    let is_used = |arc: &CallArc| (arc.calls, arc.self_cost, arc.total_cost) != (0, 0, 0);
    profile.arcs.retain(is_used);
    oxprof_symbols::name_profile(&mut profile, search);
    Ok(profile)
}

fn arguments(table: &ArcTable) -> Vec<BString> {
    let text = table.text(table.header.arguments);
    let text = text.strip_suffix(b"\0").unwrap_or(text);
    text.split_str("\0").map(BString::from).collect()
}

/// The length of a tick in nanoseconds, measured between the two known moments that are furthest
/// apart.
fn tick_length(table: &ArcTable, end: Option<Moment>) -> Result<f64> {
    let moments = Moment::of(table.header.earlier).zip(end.or(Moment::of(table.header.start)));
    let moments = moments.filter(|(from, to)| from.ticks < to.ticks && from.time < to.time);
    let (from, to) = moments.context("the arc table's clock is damaged; run the program again")?;
    Ok((to.time - from.time) as f64 / (to.ticks - from.ticks) as f64)
}

/// What one thread record means for the arcs that belong to it.
///
/// A thread has one record for its ordinary calls, and further ones for signal handlers that
/// interrupted its hooks. The library calls each a lane.
struct Lane {
    thread: ThreadId,
    /// The record's clock at the end of the run.
    clock: u64,
    /// The cell number of the arc that was running at the end, and its cost since the last hook.
    running: Option<(u64, u64)>,
    /// The factor that turns ticks into nanoseconds, and makes up for a multiplexed counter.
    scale: f64,
}

/// A profile that tables are being added to, with the indices that keep its rows unique.
#[derive(Default)]
struct Builder {
    profile: Profile,
    locations: FxHashMap<(FileId, FileOffset), LocationId>,
    /// Indices into the profile's arcs.
    arcs: FxHashMap<(ThreadId, Option<LocationId>, LocationId), usize>,
    /// Bounds the copies of texts, since any number of records can refer to one text.
    allowance: Allowance,
}

impl Builder {
    /// Adds the arcs of `table`, whose program ended at `end` if that is known.
    fn add(&mut self, table: &ArcTable, end: Option<Moment>) -> Result<()> {
        let event = self.event(table)?;
        let lanes = self.lanes(table, event, end)?;
        let mut files = FxHashMap::default();
        let mut unreadable = false;
        self.allowance.earn(table.size());
        for number in table.numbers(kind::ARC) {
            unreadable |= self.arc(table, number, event, &lanes, &mut files).is_none();
            self.allowance.check(0)?;
        }
        self.warn(table, unreadable);
        let last = end.map_or(table.start(), |end| end.time);
        self.profile.about.end = self.profile.about.end.max(last);
        Ok(())
    }

    /// The event that `table` counts, which is added to the profile if it is new.
    fn event(&mut self, table: &ArcTable) -> Result<EventId> {
        let name = table.text(table.header.event).to_str_lossy().into_owned();
        let known_unit = table.header.unit <= unit::COUNT;
        ensure!(
            known_unit && !name.is_empty(),
            "the arc table's event is damaged; run the program again"
        );
        let unit = if table.header.unit == unit::COUNT {
            Unit::Count
        } else {
            Unit::Nanoseconds
        };
        let event = Event {
            name,
            unit,
            ..Event::default()
        };
        let events = &mut self.profile.events;
        Ok(events.find_or_push(event, |a, b| a.name == b.name))
    }

    /// Adds the process and the threads of `table`, and returns its lanes by their cell numbers.
    fn lanes(
        &mut self,
        table: &ArcTable,
        event: EventId,
        end: Option<Moment>,
    ) -> Result<FxHashMap<u64, Lane>> {
        let header = &table.header;
        let process = self.profile.processes.push(Process {
            pid: table.pid(),
            name: table.text(header.name).into(),
            parent: Some(header.parent as u32).filter(|&parent| parent != 0),
            arguments: arguments(table),
            ..Process::default()
        });
        let read = |number| Some((number, table.record(kind::THREAD, number)?));
        let records = table.numbers(kind::THREAD).filter_map(read);
        let records: Vec<(_, layout::Thread<u64>)> = records.collect();
        // The cycle clock is the same for all threads, so what a thread used after its last hook is
        // known. With any other event that cost is missing.
        let (unit_scale, last_tick) = if header.unit == unit::TICKS {
            let last_hook = records.iter().map(|(_, record)| record.counter).max();
            let last = end.map(|end| end.ticks).max(last_hook);
            let length = tick_length(table, end)?;
            let span = last.unwrap_or(0).saturating_sub(header.start[0]) as f64 * length;
            self.profile.about.end = table.start().saturating_add(span as u64);
            (length, last)
        } else {
            (1.0, None)
        };

        // A thread's first record is its own, and the others are of signal handlers.
        let mut threads = FxHashMap::default();
        let mut lanes = FxHashMap::<u64, Lane>::default();
        let mut innermost = FxHashMap::default();
        for (number, record) in records {
            let thread = *threads.entry(record.tid).or_insert_with(|| {
                let event = &mut self.profile.events[event];
                event.enabled = event.enabled.saturating_add(record.enabled);
                event.running = event.running.saturating_add(record.running);
                let name = bytemuck::bytes_of(&record.name);
                self.profile.threads.push(Thread {
                    process,
                    tid: record.tid as u32,
                    name: name.trim_end_with(|c| c == '\0').into(),
                })
            });
            let rest = last_tick.map_or(0, |last| last - record.counter);
            let running = Some((record.top >> 32, rest)).filter(|&(arc, _)| arc != 0);
            // Only the innermost lane that has a call in progress was running at the end.
            let interrupted = running.and_then(|_| innermost.insert(thread, number));
            if let Some(lane) = interrupted.and_then(|number| lanes.get_mut(&number)) {
                lane.running = None;
            }
            let share = if record.running == 0 {
                1.0
            } else {
                record.enabled as f64 / record.running as f64
            };
            let lane = Lane {
                thread,
                clock: record.clock.saturating_add(rest),
                running,
                scale: unit_scale * share,
            };
            lanes.insert(number, lane);
        }
        Ok(lanes)
    }

    /// Adds the arc in cell `number` to the profile. `None` if a record that it needs is damaged.
    ///
    /// `files` caches the profile's files by their cell numbers in this table.
    fn arc(
        &mut self,
        table: &ArcTable,
        number: u64,
        event: EventId,
        lanes: &FxHashMap<u64, Lane>,
        files: &mut FxHashMap<u64, FileId>,
    ) -> Option<()> {
        let arc = table.record::<layout::Arc<u64>>(kind::ARC, number)?;
        let lane = lanes.get(&arc.thread)?;
        let caller = match arc.functions & u64::from(u32::MAX) {
            0 => None,
            caller => Some(self.location(table, caller, files)?),
        };
        let callee = self.location(table, arc.functions >> 32, files)?;
        let running = lane.running.filter(|&(running, _)| running == number);
        let uncharged = running.map_or(0, |(_, rest)| rest);
        // A call that never returned adds its cost up to the end to the total.
        let since = arc.open_since.checked_sub(1);
        let open = since.map_or(0, |since| lane.clock.saturating_sub(since));
        let scaled =
            |cost: u64, more| (cost.saturating_add(more) as f64 * lane.scale).round() as u64;

        let (arcs, thread) = (&mut self.profile.arcs, lane.thread);
        let entry = self.arcs.entry((thread, caller, callee));
        let index = *entry.or_insert_with(|| {
            arcs.push(CallArc {
                event,
                thread,
                caller,
                callee,
                calls: 0,
                self_cost: 0,
                total_cost: 0,
            });
            arcs.len() - 1
        });
        let (sum, self_cost) = (&mut arcs[index], scaled(arc.self_cost, uncharged));
        sum.calls = sum.calls.saturating_add(arc.calls);
        sum.self_cost = sum.self_cost.saturating_add(self_cost);
        sum.total_cost = sum.total_cost.saturating_add(scaled(arc.total_cost, open));
        Some(())
    }

    /// The location of the entry of the function in cell `number`, which is added if it is new.
    fn location(
        &mut self,
        table: &ArcTable,
        number: u64,
        files: &mut FxHashMap<u64, FileId>,
    ) -> Option<LocationId> {
        let record = table.record::<layout::Function<u64>>(kind::FUNCTION, number)?;
        let file = match files.entry(record.file) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.file(table, record.file)?),
        };
        let entry = self.locations.entry((file, FileOffset(record.offset)));
        Some(*entry.or_insert_with(|| {
            let mut location = Location::new(file, record.offset);
            if let name @ [_, ..] = table.text(record.name) {
                self.allowance.owe(name.len());
                location.function = Some(self.profile.functions.push(Function {
                    file,
                    name: name.into(),
                    start: record.offset,
                    size: record.size.max(1),
                }));
            }
            self.profile.locations.push(location)
        }))
    }

    /// The file in cell `number`, which is added to the profile if it is new.
    fn file(&mut self, table: &ArcTable, number: u64) -> Option<FileId> {
        let record = table.record::<layout::File<u64>>(kind::FILE, number)?;
        for text in [record.path, record.build_id] {
            self.allowance.owe(table.text(text).len());
        }
        let file = match table.text(record.path) {
            b"" => File::new(FileKind::Anonymous, "[anon]"),
            path => File {
                code_sum: None,
                kind: FileKind::Elf,
                path: path.into(),
                build_id: table.text(record.build_id).to_vec(),
                // A file that could not be opened has a stamp of zeros, which matches no file.
                stamp: Some(FileStamp {
                    size: record.size,
                    seconds: record.seconds as i64,
                    nanoseconds: record.nanoseconds as u32,
                }),
                deleted: record.deleted != 0,
            },
        };
        // Two files that could not be opened may differ, though all that is known of them is equal.
        let is_same = |known: &File, file: &File| known == file && record.size != 0;
        Some(self.profile.files.find_or_push(file, is_same))
    }

    /// Warns of whatever makes the counts of `table` incomplete or inexact.
    fn warn(&mut self, table: &ArcTable, unreadable: bool) {
        let (header, profile) = (&table.header, &mut self.profile);
        if table.is_cut() || unreadable {
            profile.counts.cut = true;
            profile.warn("the arc table is cut short or damaged, so calls are missing; run the program again");
        }
        let lost = &mut profile.counts.lost_elsewhere;
        *lost = lost.saturating_add(header.lost_calls);
        if let Some(warning) = table.sandbox_warning() {
            profile.warn(warning);
        } else if header.lost_calls > 0 {
            profile.warn(format!(
                "{} calls were not counted, for want of memory, of room for the table or of a \
                 counter; check the disk and `ulimit -a`",
                header.lost_calls
            ));
        }
        let unmatched = header.stray_returns.saturating_add(header.missed_returns);
        if unmatched > 0 {
            profile.warn(format!(
                "{unmatched} calls were left by a jump that could not be followed exactly, so the \
                 calls just after them may have the wrong caller; with clang, build with \
                 -finstrument-functions-after-inlining and a shared libgcc"
            ));
        }
        let mut events = profile.events.rows().iter();
        let multiplexed = events.find(|event| event.running < event.enabled);
        if let Some(Event { name, .. }) = multiplexed {
            profile.warn(format!(
                "{name} was counted only part of the time, so costs are estimates; stop other \
                 users of the counters, or keep the program on one kind of core with taskset"
            ));
        }
    }
}
