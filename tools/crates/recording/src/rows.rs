// SPDX-License-Identifier: MIT OR Apache-2.0

//! Encodes and decodes the sections that add rows to a table, or replace earlier rows.
//!
//! Each `put_` function returns the columns of one kind of section, and the `get_` function of the
//! same name reads them into the profile. A new row takes the next row number. Many fields are
//! stored as the difference from the previous row, which is usually small.

use crate::ids::Tables;
use crate::wire::{Column, Cursor, MAX_LIST_BYTES, code, cost, text_bytes};
use anyhow::{Result, ensure};
use oxprof_profile::{CallArc, EventId, File, FileKind, FileStamp, Function, Id, Location};
use oxprof_profile::{FunctionId, Process, Profile, SourceFrame, StackId, Stacks, Thread};
use std::ops::Range;

const FILE_KINDS: &[FileKind] = &[
    FileKind::Elf,
    FileKind::Vdso,
    FileKind::Kernel,
    FileKind::Module,
    FileKind::Jit,
    FileKind::Anonymous,
    FileKind::Unknown,
];

pub fn put_files(files: &[File], rows: &[usize]) -> [Column; 2] {
    let [mut out, mut sums] = <[Column; 2]>::default();
    for &row in rows {
        let file = &files[row];
        sums.optional(file.code_sum);
        out.count(row);
        out.number(code(FILE_KINDS, file.kind));
        out.text(&file.path);
        out.text(&file.build_id);
        out.number(u8::from(file.deleted) | (u8::from(file.stamp.is_some()) << 1));
        if let Some(stamp) = file.stamp {
            out.number(stamp.size);
            out.difference(stamp.seconds as u64);
            out.number(stamp.nanoseconds);
        }
    }
    [out, sums]
}

pub fn get_files(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut input] = section.columns()?;
    // Version 0.1.0 wrote only the first column.
    let mut sums = section.columns().ok().map(|[_, sums]| sums);
    while !input.is_empty() {
        tables.allowance.spend(cost::<File>())?;
        let row = input.number()?;
        let mut file = File {
            kind: input.choice(FILE_KINDS)?,
            path: input.text()?,
            build_id: input.bytes()?.to_vec(),
            code_sum: sums.as_mut().map_or(Ok(None), Cursor::optional)?,
            ..File::default()
        };
        let flags = input.number()?;
        file.deleted = flags & 1 != 0;
        if flags & 2 != 0 {
            file.stamp = Some(FileStamp {
                size: input.number()?,
                seconds: input.difference()? as i64,
                nanoseconds: input.small()?,
            });
        }
        if row == tables.files.len {
            tables.files.push(tables.profile.files.push(file));
        } else if let Some(id) = tables.files.get(row)? {
            tables.profile.files[id] = file;
        }
    }
    Ok(())
}

pub fn put_processes(processes: &[Process], rows: &[usize]) -> [Column; 3] {
    let [mut numbers, mut texts, mut cgroups]: [Column; 3] = Default::default();
    let (mut last_row, mut last_pid) = (0, 0);
    for &row in rows {
        let process = &processes[row];
        let (row, pid) = (row as u64, u64::from(process.pid));
        numbers.difference(row.wrapping_sub(last_row));
        numbers.difference(pid.wrapping_sub(last_pid));
        numbers.optional(process.parent);
        texts.text(&process.name);
        texts.texts(&process.arguments);
        cgroups.text(&process.cgroup);
        (last_row, last_pid) = (row, pid);
    }
    [numbers, texts, cgroups]
}

pub fn get_processes(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut numbers, mut texts] = section.columns()?;
    // Version 0.1.0 wrote only those two columns.
    let mut cgroups = section.columns().ok().map(|[_, _, cgroups]| cgroups);
    let (mut row, mut pid) = (0u64, 0u32);
    while !numbers.is_empty() {
        row = row.wrapping_add(numbers.difference()?);
        pid = pid.wrapping_add(numbers.difference()? as u32);
        tables.allowance.spend(cost::<Process>())?;
        let process = Process {
            pid,
            parent: numbers.optional()?,
            name: texts.text()?,
            arguments: texts.list(&mut tables.allowance, Cursor::text)?,
            cgroup: cgroups
                .as_mut()
                .map(Cursor::text)
                .transpose()?
                .unwrap_or_default(),
            ..Process::default()
        };
        if row == tables.processes.len {
            let id = tables.profile.processes.push(process);
            tables.processes.push(id);
        } else if let Some(id) = tables.processes.get(row)? {
            tables.profile.processes[id] = process;
        }
    }
    Ok(())
}

pub fn put_threads(threads: &[Thread]) -> [Column; 2] {
    let [mut numbers, mut names]: [Column; 2] = Default::default();
    let (mut last_process, mut last_tid) = (0, 0);
    for thread in threads {
        let (process, tid) = (u64::from(thread.process.0), u64::from(thread.tid));
        numbers.difference(process.wrapping_sub(last_process));
        numbers.difference(tid.wrapping_sub(last_tid));
        names.text(&thread.name);
        (last_process, last_tid) = (process, tid);
    }
    [numbers, names]
}

pub fn get_threads(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut numbers, mut names] = section.columns()?;
    let (mut process, mut tid) = (0u64, 0u32);
    while !numbers.is_empty() {
        process = process.wrapping_add(numbers.difference()?);
        tid = tid.wrapping_add(numbers.difference()? as u32);
        tables.allowance.spend(cost::<Thread>())?;
        let thread = Thread {
            process: tables.process(process)?,
            tid,
            name: names.text()?,
        };
        tables.threads.push(tables.profile.threads.push(thread));
    }
    Ok(())
}

pub fn put_functions(functions: &[Function]) -> [Column; 4] {
    let [mut files, mut starts, mut sizes, mut names]: [Column; 4] = Default::default();
    let mut last_start = 0;
    for function in functions {
        files.number(function.file.0);
        starts.difference(function.start.wrapping_sub(last_start));
        sizes.number(function.size);
        names.text(&function.name);
        last_start = function.start;
    }
    [files, starts, sizes, names]
}

pub fn get_functions(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut files, mut starts, mut sizes, mut names] = section.columns()?;
    let mut start = 0u64;
    while !files.is_empty() {
        start = start.wrapping_add(starts.difference()?);
        tables.allowance.spend(cost::<Function>())?;
        let function = Function {
            file: tables.file(files.number()?)?,
            name: names.text()?,
            start,
            size: sizes.number()?,
        };
        let id = tables.profile.functions.push(function);
        tables.functions.push(id);
    }
    Ok(())
}

/// Encodes the instructions of one function. Empty `code` takes back an earlier section.
pub fn put_code(function: FunctionId, code: &[u8]) -> [Column; 2] {
    let mut row = Column::default();
    row.number(function.0);
    [row, Column(code.to_vec())]
}

pub fn get_code(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut row, code] = section.columns()?;
    match tables.functions.get(row.number()?)? {
        Some(id) if code.is_empty() => drop(tables.profile.code.remove(&id)),
        Some(id) => drop(tables.profile.code.insert(id, code.0.to_vec())),
        None => {}
    }
    Ok(tables.allowance.spend(cost::<Function>())?)
}

/// The flags in the byte that each location has in the first column. They say which of the other
/// columns have an entry for the location.
mod form {
    /// The location has a function.
    pub const FUNCTION: u8 = 1;
    /// The location is in its function's file, and its offset is stored relative to the function's
    /// start.
    pub const INSIDE: u8 = 2;
    /// The function is not stored, because it is the row after the greatest that this section has
    /// used.
    pub const NEXT: u8 = 4;
    /// The location has source frames.
    pub const SOURCE: u8 = 8;
}

/// Returns an upper bound on the bytes of text in the source frames of `location`.
pub fn source_bytes(location: &Location) -> usize {
    let bytes = |frame: &SourceFrame| text_bytes(&frame.function) + text_bytes(&frame.path);
    location.source.iter().map(bytes).sum()
}

/// Encodes the locations with the given `rows`, which must be in rising order. The last column
/// holds the row numbers. Only a section of namings needs it; for new locations the caller drops
/// it.
pub fn put_locations(profile: &Profile, rows: impl Iterator<Item = usize>) -> [Column; 6] {
    let mut columns: [Column; 6] = Default::default();
    let [forms, functions, offsets, elsewhere, sources, numbers] = &mut columns;
    let (mut next_function, mut last_offset, mut last_row) = (0, 0, 0);
    for row in rows {
        let location = &profile.locations.rows()[row];
        let mut form = 0;
        if let Some(id) = location.function {
            form |= form::FUNCTION;
            match u64::from(id.0) {
                function if function == next_function => form |= form::NEXT,
                function => functions.number(function),
            }
            next_function = next_function.max(u64::from(id.0) + 1);
            let function = &profile.functions[id];
            if function.file == location.file && function.start <= location.offset {
                form |= form::INSIDE;
                offsets.number(location.offset - function.start);
            }
        }
        if form & form::INSIDE == 0 {
            elsewhere.number(location.file.0);
            elsewhere.difference(location.offset.wrapping_sub(last_offset));
            last_offset = location.offset;
        }
        // Too many source frames are left out together, since a part would show wrong callers.
        if (1..=MAX_LIST_BYTES).contains(&source_bytes(location)) {
            form |= form::SOURCE;
            sources.count(location.source.len());
            for frame in &location.source {
                sources.text(&frame.function);
                sources.text(&frame.path);
                sources.number(frame.line);
            }
        }
        forms.0.push(form);
        numbers.count(row - last_row);
        last_row = row;
    }
    columns
}

/// Decodes each location of a section and passes it to `found`. It passes `None` for a location
/// that is stored relative to a lost function, since its file and offset are then unknown.
fn each_location(
    section: Cursor<'_>,
    tables: &mut Tables,
    mut found: impl FnMut(&mut Tables, Option<Location>) -> Result<()>,
) -> Result<()> {
    let [
        forms,
        mut functions,
        mut offsets,
        mut elsewhere,
        mut sources,
    ] = section.columns()?;
    let (mut next_function, mut last_offset) = (0, 0u64);
    for &form in forms.0 {
        tables.allowance.spend(cost::<Location>())?;
        let mut function = None;
        if form & form::FUNCTION != 0 {
            let row = match form & form::NEXT {
                0 => functions.number()?,
                _ => next_function,
            };
            function = tables.functions.get(row)?;
            next_function = next_function.max(row + 1);
        }
        let place = if form & form::INSIDE != 0 {
            let offset = offsets.number()?;
            let function = function.map(|id| &tables.profile.functions[id]);
            function.map(|function| (function.file, function.start.wrapping_add(offset)))
        } else {
            let file = tables.file(elsewhere.number()?)?;
            last_offset = last_offset.wrapping_add(elsewhere.difference()?);
            Some((file, last_offset))
        };
        let source = match form & form::SOURCE {
            0 => Box::default(),
            _ => sources.list(&mut tables.allowance, source_frame)?.into(),
        };
        let location = place.map(|(file, offset)| Location {
            file,
            offset,
            function,
            source,
        });
        found(tables, location)?;
    }
    Ok(())
}

fn source_frame(input: &mut Cursor<'_>) -> Result<SourceFrame> {
    Ok(SourceFrame {
        function: input.text()?,
        path: input.text()?,
        line: input.small()?,
    })
}

pub fn get_locations(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    each_location(section, tables, |tables, location| {
        let location = location.unwrap_or_else(|| Location::new(tables.lost_file(), 0));
        let id = tables.profile.locations.push(location);
        tables.locations.push(id);
        Ok(())
    })
}

/// Reads a section of *namings*: replacements for locations that were first written without a
/// function.
pub fn get_namings(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [.., mut numbers] = section.columns::<6>()?;
    let mut row = 0u64;
    each_location(section, tables, |tables, location| {
        row = row.wrapping_add(numbers.number()?);
        if let (Some(id), Some(location)) = (tables.locations.get(row)?, location) {
            tables.profile.locations[id] = location;
        }
        Ok(())
    })
}

/// Encodes the stacks `ids`. `base` is the file's row number for the profile's stack 0.
///
/// A new sample usually adds a *chain* of stacks, in which each is the caller of the next. Only the
/// first stack of a chain needs its caller stored.
pub fn put_stacks(stacks: &Stacks, ids: Range<usize>, base: u64) -> [Column; 3] {
    let [mut callers, mut lengths, mut locations]: [Column; 3] = Default::default();
    let (mut length, mut next_location) = (0, 0);
    for index in ids {
        let stack = StackId::from_index(index);
        let caller = stacks.caller(stack);
        if length == 0 || caller.is_none_or(|caller| caller.index() + 1 != index) {
            if length != 0 {
                lengths.count(length);
            }
            callers.number(caller.map_or(0, |caller| base + u64::from(caller.0) + 1));
            length = 0;
        }
        length += 1;
        let location = u64::from(stacks.location(stack).0);
        let is_next = location == next_location;
        locations.number(if is_next { 0 } else { location + 1 });
        next_location = next_location.max(location + 1);
    }
    lengths.count(length);
    [callers, lengths, locations]
}

pub fn get_stacks(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut callers, mut lengths, mut locations] = section.columns()?;
    let mut next_location = 0;
    while !callers.is_empty() {
        let mut caller_row = callers.number()?.checked_sub(1);
        for _ in 0..lengths.number()? {
            let caller = caller_row.map(|row| tables.stack(row)).transpose()?;
            let row = locations.number()?.checked_sub(1).unwrap_or(next_location);
            let location = tables.location(row)?;
            next_location = next_location.max(row + 1);
            caller_row = Some(tables.stacks.len);
            tables.push_stack(caller, location)?;
        }
    }
    Ok(())
}

pub fn put_arcs(arcs: &[CallArc]) -> [Column; 1] {
    let mut out = Column::default();
    for arc in arcs {
        out.number(arc.event.0);
        out.number(arc.thread.0);
        out.optional(arc.caller.map(|caller| caller.0));
        out.number(arc.callee.0);
        out.number(arc.calls);
        out.number(arc.self_cost);
        out.number(arc.total_cost);
    }
    [out]
}

pub fn get_arcs(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut input] = section.columns()?;
    while !input.is_empty() {
        let event = get_event(&mut input, &tables.profile)?;
        let thread = tables.thread(input.number()?)?;
        let caller = input.number()?.checked_sub(1);
        tables.allowance.spend(cost::<CallArc>())?;
        let arc = CallArc {
            event,
            thread,
            caller: caller.map(|row| tables.location(row)).transpose()?,
            callee: tables.location(input.number()?)?,
            calls: input.number()?,
            self_cost: input.number()?,
            total_cost: input.number()?,
        };
        tables.profile.arcs.push(arc);
    }
    Ok(())
}

/// Reads an event's ID, and checks that the profile has that event.
pub fn get_event(input: &mut Cursor<'_>, profile: &Profile) -> Result<EventId> {
    let event = EventId(input.small()?);
    ensure!(profile.events.get(event).is_some(), "an event is unknown");
    Ok(event)
}
