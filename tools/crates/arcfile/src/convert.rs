// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the tables of one process into a profile.

use crate::layout::{self, kind, unit};
use crate::table::{Moment, Table};
use anyhow::{Context, Result, ensure};
use oxprof_profile::{
    About, BString, ByteSlice, CallArc, Event, EventId, File, FileId, FileKind, FileStamp,
    Function, Location, LocationId, Origin, Process, Profile, Thread, ThreadId, Unit,
};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;

/// The profile of the programs that one process ran, in order.
///
/// `ended` is when the process ended, if that is known. Calls that were still in progress when it
/// was killed are timed up to then, and otherwise up to the last hook of any thread.
pub fn profile(tables: &[Table], ended: Option<Moment>, search: &Search) -> Result<Profile> {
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
        let next = tables
            .get(index + 1)
            .and_then(|next| Moment::of(next.header.start));
        builder.add(table, Moment::of(table.header.end).or(next).or(ended))?;
    }
    let mut profile = builder.profile;
    profile
        .arcs
        .retain(|arc| (arc.calls, arc.self_cost, arc.total_cost) != (0, 0, 0));
    oxprof_symbols::name_profile(&mut profile, search);
    Ok(profile)
}

fn arguments(table: &Table) -> Vec<BString> {
    let text = table.text(table.header.arguments);
    text.strip_suffix(b"\0")
        .unwrap_or(text)
        .split_str("\0")
        .map(BString::from)
        .collect()
}

/// Nanoseconds in a tick.
fn tick_length(table: &Table, end: Option<Moment>) -> Result<f64> {
    let moments = Moment::of(table.header.earlier).zip(end.or(Moment::of(table.header.start)));
    let moments = moments.filter(|(from, to)| from.ticks < to.ticks && from.time < to.time);
    let (from, to) = moments.context("the arc table's clock is damaged; run the program again")?;
    Ok((to.time - from.time) as f64 / (to.ticks - from.ticks) as f64)
}

/// A thread record, and what follows from it for its arcs.
struct Lane {
    thread: ThreadId,
    /// Its clock at the end.
    clock: u64,
    /// The arc that was running at the end, and what it had yet to be charged.
    running: Option<(u64, u64)>,
    /// Turns its costs into the event's unit.
    scale: f64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    locations: FxHashMap<(FileId, u64), LocationId>,
    /// Indices into the profile's arcs.
    arcs: FxHashMap<(ThreadId, Option<LocationId>, LocationId), usize>,
}

impl Builder {
    fn add(&mut self, table: &Table, end: Option<Moment>) -> Result<()> {
        let event = self.event(table)?;
        let lanes = self.lanes(table, event, end)?;
        let mut files = FxHashMap::default();
        let mut unreadable = false;
        for number in table.numbers(kind::ARC) {
            unreadable |= self.arc(table, number, event, &lanes, &mut files).is_none();
        }
        self.warn(table, unreadable);
        let last = end.map_or(table.start(), |end| end.time);
        self.profile.about.end = self.profile.about.end.max(last);
        Ok(())
    }

    fn event(&mut self, table: &Table) -> Result<EventId> {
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
        let events = &mut self.profile.events;
        let known = events
            .iter()
            .find(|(_, event)| event.name == name)
            .map(|(id, _)| id);
        Ok(known.unwrap_or_else(|| {
            events.push(Event {
                name,
                unit,
                ..Event::default()
            })
        }))
    }

    fn lanes(
        &mut self,
        table: &Table,
        event: EventId,
        end: Option<Moment>,
    ) -> Result<FxHashMap<u64, Lane>> {
        let header = &table.header;
        let process = self.profile.processes.push(Process {
            pid: table.pid(),
            name: table.text(header.name).into(),
            parent: Some(header.parent as u32).filter(|&parent| parent != 0),
            arguments: arguments(table),
        });
        let records = table.numbers(kind::THREAD).filter_map(|number| {
            Some((
                number,
                table.record::<layout::Thread<u64>>(kind::THREAD, number)?,
            ))
        });
        let records: Vec<_> = records.collect();
        // Only the cycle clock goes on where no hook reads it.
        let (unit_scale, last_tick) = if header.unit == unit::TICKS {
            let last_hook = records.iter().map(|(_, record)| record.counter).max();
            let (length, last) = (
                tick_length(table, end)?,
                end.map(|end| end.ticks).max(last_hook),
            );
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
                let name = bytemuck::bytes_of(&record.name)
                    .trim_end_with(|c| c == '\0')
                    .into();
                self.profile.threads.push(Thread {
                    process,
                    tid: record.tid as u32,
                    name,
                })
            });
            let rest = last_tick.map_or(0, |last| last - record.counter);
            let running = Some((record.top >> 32, rest)).filter(|&(arc, _)| arc != 0);
            let interrupted = running.and_then(|_| innermost.insert(thread, number));
            if let Some(lane) = interrupted.and_then(|number| lanes.get_mut(&number)) {
                lane.running = None;
            }
            let share = if record.running == 0 {
                1.0
            } else {
                record.enabled as f64 / record.running as f64
            };
            let clock = record.clock.saturating_add(rest);
            lanes.insert(
                number,
                Lane {
                    thread,
                    clock,
                    running,
                    scale: unit_scale * share,
                },
            );
        }
        Ok(lanes)
    }

    fn arc(
        &mut self,
        table: &Table,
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
        let uncharged = lane
            .running
            .filter(|&(running, _)| running == number)
            .map_or(0, |(_, rest)| rest);
        let open = arc
            .open_since
            .checked_sub(1)
            .map_or(0, |since| lane.clock.saturating_sub(since));
        let scaled =
            |cost: u64, more| (cost.saturating_add(more) as f64 * lane.scale).round() as u64;

        let (arcs, thread) = (&mut self.profile.arcs, lane.thread);
        let index = *self
            .arcs
            .entry((thread, caller, callee))
            .or_insert_with(|| {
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
        let sum = &mut arcs[index];
        sum.calls = sum.calls.saturating_add(arc.calls);
        sum.self_cost = sum
            .self_cost
            .saturating_add(scaled(arc.self_cost, uncharged));
        sum.total_cost = sum.total_cost.saturating_add(scaled(arc.total_cost, open));
        Some(())
    }

    fn location(
        &mut self,
        table: &Table,
        number: u64,
        files: &mut FxHashMap<u64, FileId>,
    ) -> Option<LocationId> {
        let function = table.record::<layout::Function<u64>>(kind::FUNCTION, number)?;
        let file = match files.get(&function.file) {
            Some(&file) => file,
            None => *files
                .entry(function.file)
                .or_insert(self.file(table, function.file)?),
        };
        let profile = &mut self.profile;
        Some(
            *self
                .locations
                .entry((file, function.offset))
                .or_insert_with(|| {
                    let name = Some(table.text(function.name)).filter(|name| !name.is_empty());
                    let (start, size) = (function.offset, function.size.max(1));
                    let function = name.map(|name| {
                        profile.functions.push(Function {
                            file,
                            name: name.into(),
                            start,
                            size,
                        })
                    });
                    profile.locations.push(Location {
                        function,
                        ..Location::new(file, start)
                    })
                }),
        )
    }

    fn file(&mut self, table: &Table, number: u64) -> Option<FileId> {
        let record = table.record::<layout::File<u64>>(kind::FILE, number)?;
        let file = match table.text(record.path) {
            b"" => File {
                kind: FileKind::Anonymous,
                path: "[anon]".into(),
                ..File::default()
            },
            path => File {
                kind: FileKind::Elf,
                path: path.into(),
                build_id: table.text(record.build_id).to_vec(),
                // That of a file which could not be opened is zeros, and so matches no file.
                stamp: Some(FileStamp {
                    size: record.size,
                    seconds: record.seconds as i64,
                    nanoseconds: record.nanoseconds as u32,
                }),
                deleted: record.deleted != 0,
            },
        };
        let files = &mut self.profile.files;
        // Two files that could not be opened may differ, though all that is known of them is equal.
        let known = files
            .iter()
            .find(|&(_, known)| *known == file && record.size != 0)
            .map(|(id, _)| id);
        Some(known.unwrap_or_else(|| files.push(file)))
    }

    fn warn(&mut self, table: &Table, unreadable: bool) {
        let (header, profile) = (&table.header, &mut self.profile);
        if table.is_cut() || unreadable {
            profile.counts.cut = true;
            profile.warn("the arc table is cut short or damaged, so calls are missing; run the program again");
        }
        if header.lost_calls > 0 {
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
        let starved = profile
            .events
            .rows()
            .iter()
            .find(|event| event.running < event.enabled);
        if let Some(Event { name, .. }) = starved {
            profile.warn(format!(
                "{name} was counted only part of the time, so costs are estimates; stop other \
                 users of the counters, or keep the program on one kind of core with taskset"
            ));
        }
    }
}
