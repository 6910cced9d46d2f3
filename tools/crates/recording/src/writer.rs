// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a recording while its profile grows.

use crate::chunk::Builder;
use crate::samples::Batch;
use crate::wire::{Column, text_bytes};
use crate::{MAGIC, rows, section, state};
use anyhow::Result;
use oxprof_host::Output;
use oxprof_profile::{File, FunctionId, Process, Profile, Repeat, Sample, Sink, Stacks};
use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

/// A chunk of rows is sealed once it is this long, and a section ends once its texts are.
const CHUNK_BYTES: usize = 1 << 20;
/// The most rows in one section, for a table whose rows take only a few bytes each.
const SHORT_ROWS: usize = 1 << 16;
/// The most rows in one section, for a table whose rows hold texts that may take kilobytes.
const LONG_ROWS: usize = 1 << 10;

/// What the recording holds so far, so that a flush writes only what is new. The fields that are
/// named after a table count its rows.
#[derive(Default)]
struct Written {
    processes: usize,
    threads: usize,
    functions: usize,
    locations: usize,
    stacks: usize,
    /// How many stacks [`Writer::forget_stacks`] has removed from the profile. This is also the
    /// file's row number for the profile's stack 0.
    forgotten_stacks: u64,
    samples: u64,
    bytes: u64,
    /// A copy of each file as it was written. Any field of a file may change later, and files are
    /// few enough to be compared at each flush.
    files: Vec<File>,
    /// The functions whose instructions have been written.
    code: BTreeSet<FunctionId>,
    /// The about section as it was last written.
    about: Vec<u8>,
    warnings: usize,
}

/// A [`Sink`] that writes samples to a recording, together with the profile that they refer to.
///
/// Samples are collected in memory. Each [flush](Self::flush) writes the rows that the profile has
/// gained and then the samples, so the file can be read up to the last flush. [`Self::finish`]
/// completes the file. A writer that is dropped before it has been [published](Self::publish) or
/// finished deletes its file, and leaves an earlier file of the same name as it was. The [crate's
/// documentation](crate) has an example.
///
/// Every call must be given the same profile. A row that has been written may change only in these
/// ways:
///
/// - A file may change in any way.
/// - A process that lacks a parent, arguments or a cgroup may gain them.
/// - A function may gain its instructions, and lose them again.
/// - A location without a function may gain one, and with it another file, offset and source.
pub struct Writer {
    output: Output,
    chunk: Builder,
    batch: Batch,
    written: Written,
    /// The row of each process that was written without one of its late fields, and what
    /// [`known`] returned for it then.
    incomplete: Vec<(usize, usize)>,
    /// The rows of the locations that were written without a function.
    unnamed: Vec<usize>,
}

/// Counts how many of a process's late fields are filled in: its parent, its arguments and its cgroup.
fn known(process: &Process) -> usize {
    let missing = [
        process.parent.is_none(),
        process.arguments.is_empty(),
        process.cgroup.is_empty(),
    ];
    missing.into_iter().filter(|is_missing| !is_missing).count()
}

const LATE_FIELDS: usize = 3;

/// Splits `rows` into consecutive ranges, one for each section. A range has at most `most` rows,
/// and ends with the row that brings its texts to [`CHUNK_BYTES`]. `bytes` measures the texts of a
/// row.
fn pieces(
    mut rows: Range<usize>,
    most: usize,
    bytes: impl Fn(usize) -> usize,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let (start, mut total) = (rows.start, 0);
        for row in rows.by_ref().take(most) {
            total += bytes(row);
            if total >= CHUNK_BYTES {
                break;
            }
        }
        (rows.start > start).then_some(start..rows.start)
    })
}

/// Splits a list of row numbers in the way that [`pieces`] splits a range.
fn listed_pieces(
    rows: &[usize],
    most: usize,
    bytes: impl Fn(usize) -> usize,
) -> impl Iterator<Item = &[usize]> {
    pieces(0..rows.len(), most, move |at| bytes(rows[at])).map(|piece| &rows[piece])
}

impl Writer {
    /// Begins a recording under a temporary name, as [`Output::recording`] does.
    pub fn create(path: &Path) -> Result<Self> {
        let mut output = Output::recording(path)?;
        let begun = output.write_all(&MAGIC);
        begun.map_err(|error| output.explain(error))?;
        Ok(Self {
            output,
            chunk: Builder::default(),
            batch: Batch::default(),
            written: Written {
                bytes: MAGIC.len() as u64,
                ..Written::default()
            },
            incomplete: Vec::new(),
            unnamed: Vec::new(),
        })
    }

    /// Gives the recording its real name before it is complete, so that what has been flushed can
    /// be found after a `kill -9`.
    pub fn publish(&mut self) -> Result<()> {
        self.output.publish()
    }

    /// See [`Output::yield_to_ending`].
    pub fn yield_to_ending(&mut self) -> Result<()> {
        self.output.yield_to_ending()
    }

    /// Returns whether the output is [written in place](Output::is_in_place).
    pub fn is_in_place(&self) -> bool {
        self.output.is_in_place()
    }

    /// Returns whether any samples are waiting for a [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        !self.batch.is_empty()
    }

    /// How many samples have been written, or wait for the next flush.
    pub fn samples(&self) -> u64 {
        self.written.samples.saturating_add(self.batch.samples())
    }

    /// How many bytes have been written.
    pub fn bytes(&self) -> u64 {
        self.written.bytes
    }

    /// Returns whether enough samples are waiting to fill a chunk. The caller of [`Self::push`] or
    /// [`Self::extend`] should then flush.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.batch.is_full()
    }

    /// Keeps a sample for the next flush. Its time is rounded down to a microsecond.
    #[inline(always)]
    pub fn push(&mut self, profile: &Profile, sample: &Sample<'_>) {
        let base = self.written.forgotten_stacks;
        self.batch.push(profile, sample, base);
    }

    /// Keeps one sample for each of `repeats` for the next flush: `model` [with](Sample::with) that
    /// repeat's fields.
    pub fn extend(&mut self, profile: &Profile, model: &Sample<'_>, repeats: &[Repeat]) {
        if let Some(first) = repeats.first() {
            let base = self.written.forgotten_stacks;
            self.batch
                .extend(profile, &model.with(first), repeats, base);
        }
    }

    /// Writes the profile's new and changed rows, its counts, and the waiting samples. Arcs are
    /// written only by [`Self::finish`].
    pub fn flush(&mut self, profile: &Profile) -> Result<()> {
        self.put_all(profile)?;
        self.seal()
    }

    /// Flushes, and then empties the profile's stacks, so that the memory of a long run is bounded.
    /// All earlier stack IDs become invalid, and a stack that recurs is stored again.
    pub fn forget_stacks(&mut self, profile: &mut Profile) -> Result<()> {
        self.flush(profile)?;
        self.written.forgotten_stacks += std::mem::take(&mut self.written.stacks) as u64;
        profile.stacks = Stacks::default();
        Ok(())
    }

    /// Completes and publishes the recording. Returns its size in bytes.
    pub fn finish(mut self, profile: &Profile) -> Result<u64> {
        self.put_all(profile)?;
        for arcs in profile.arcs.chunks(SHORT_ROWS) {
            self.put_events(profile);
            self.put_rows(section::ARCS, &rows::put_arcs(arcs), |_| ())?;
        }
        // The about section is written again, in case the chunk with the earlier copy gets damaged.
        self.put(section::ABOUT, &[state::put_about(&profile.about)]);
        self.put(section::END, &[]);
        self.seal()?;
        self.publish()?;
        Ok(self.written.bytes)
    }

    /// Adds everything that is new, and leaves the last chunk unsealed. Rows and samples go into
    /// separate chunks, so that one damaged chunk loses either names or samples, but not both.
    fn put_all(&mut self, profile: &Profile) -> Result<()> {
        let about = state::put_about(&profile.about);
        if about.0 != self.written.about {
            self.written.about.clone_from(&about.0);
            self.put(section::ABOUT, &[about]);
        }
        self.put_files(profile)?;
        self.put_tasks(profile)?;
        self.put_code(profile)?;
        self.seal()?;

        self.put_events(profile);
        self.put(section::COUNTS, &[state::put_counts(profile)]);
        if let Some(taken) = state::put_taken(&profile.counts) {
            self.put(section::TAKEN, &[taken]);
        }
        if profile.warnings.len() != self.written.warnings {
            self.written.warnings = profile.warnings.len();
            self.put(section::WARNINGS, &[state::put_warnings(&profile.warnings)]);
        }
        if self.is_behind() {
            self.written.samples = self.samples();
            let columns = std::mem::take(&mut self.batch).finish();
            self.put(section::SAMPLES, &columns);
        }
        Ok(())
    }

    fn put_events(&mut self, profile: &Profile) {
        self.put(section::EVENTS, &[state::put_events(profile.events.rows())]);
    }

    fn put_files(&mut self, profile: &Profile) -> Result<()> {
        let files = profile.files.rows();
        let differs = |&row: &usize| self.written.files.get(row) != Some(&files[row]);
        let changed: Vec<usize> = (0..files.len()).filter(differs).collect();
        let bytes = |row: usize| text_bytes(&files[row].path) + text_bytes(&files[row].build_id);
        for piece in listed_pieces(&changed, LONG_ROWS, bytes) {
            self.put_rows(section::FILES, &rows::put_files(files, piece), |written| {
                for &row in piece {
                    match written.files.get_mut(row) {
                        Some(file) => file.clone_from(&files[row]),
                        None => written.files.push(files[row].clone()),
                    }
                }
            })?;
        }
        Ok(())
    }

    /// Adds the processes that are new or have gained a field, and then the new threads.
    fn put_tasks(&mut self, profile: &Profile) -> Result<()> {
        let processes = profile.processes.rows();
        let mut changed = Vec::new();
        self.incomplete.retain_mut(|(row, had)| {
            if known(&processes[*row]) > *had {
                *had = known(&processes[*row]);
                changed.push(*row);
            }
            *had < LATE_FIELDS
        });
        let new = self.written.processes..processes.len();
        let states = new.clone().map(|row| (row, known(&processes[row])));
        self.incomplete
            .extend(states.filter(|&(_, has)| has < LATE_FIELDS));
        changed.extend(new);
        let bytes = |row: usize| {
            let arguments = processes[row].arguments.iter().map(text_bytes);
            text_bytes(&processes[row].name)
                + text_bytes(&processes[row].cgroup)
                + arguments.sum::<usize>()
        };
        for piece in listed_pieces(&changed, LONG_ROWS, bytes) {
            let columns = rows::put_processes(processes, piece);
            self.put_rows(section::PROCESSES, &columns, |written| {
                written.processes = written.processes.max(piece[piece.len() - 1] + 1);
            })?;
        }
        let threads = profile.threads.rows();
        let bytes = |row: usize| text_bytes(&threads[row].name);
        for piece in pieces(self.written.threads..threads.len(), SHORT_ROWS, bytes) {
            let columns = rows::put_threads(&threads[piece.clone()]);
            self.put_rows(section::THREADS, &columns, |done| done.threads = piece.end)?;
        }
        Ok(())
    }

    /// Adds the new functions, the old locations that have gained a function, the new locations and
    /// the new stacks. In this order, each row is defined before it is used.
    fn put_code(&mut self, profile: &Profile) -> Result<()> {
        let functions = profile.functions.rows();
        let bytes = |row: usize| text_bytes(&functions[row].name);
        for piece in pieces(self.written.functions..functions.len(), LONG_ROWS, bytes) {
            let columns = rows::put_functions(&functions[piece.clone()]);
            let kind = section::FUNCTIONS;
            self.put_rows(kind, &columns, |done| done.functions = piece.end)?;
        }

        let with_code = BTreeSet::from_iter(profile.code.keys().copied());
        for id in &with_code ^ &self.written.code {
            let code = profile.code.get(&id).map_or(&[][..], Vec::as_slice);
            self.put_rows(section::CODE, &rows::put_code(id, code), |_| ())?;
        }
        self.written.code = with_code;

        let locations = profile.locations.rows();
        let is_unnamed = |row: &usize| locations[*row].function.is_none();
        let mut named = Vec::new();
        self.unnamed.retain(|row| {
            named.extend((!is_unnamed(row)).then_some(*row));
            is_unnamed(row)
        });
        let bytes = |row: usize| rows::source_bytes(&locations[row]);
        for piece in listed_pieces(&named, 8 * LONG_ROWS, bytes) {
            let columns = rows::put_locations(profile, piece.iter().copied());
            self.put_rows(section::NAMINGS, &columns, |_| ())?;
        }
        let new = self.written.locations..locations.len();
        for piece in pieces(new, 8 * LONG_ROWS, bytes) {
            self.unnamed.extend(piece.clone().filter(is_unnamed));
            let [columns @ .., _] = rows::put_locations(profile, piece.clone());
            let kind = section::LOCATIONS;
            self.put_rows(kind, &columns, |done| done.locations = piece.end)?;
        }

        let base = self.written.forgotten_stacks;
        for piece in pieces(self.written.stacks..profile.stacks.len(), SHORT_ROWS, |_| 0) {
            let columns = rows::put_stacks(&profile.stacks, piece.clone(), base);
            self.put_rows(section::STACKS, &columns, |done| done.stacks = piece.end)?;
        }
        Ok(())
    }

    /// Adds a section of rows, calls `note` to enter them in [`Written`], and seals the chunk if it
    /// is full.
    fn put_rows(
        &mut self,
        kind: u64,
        columns: &[Column],
        note: impl FnOnce(&mut Written),
    ) -> Result<()> {
        self.put(kind, columns);
        note(&mut self.written);
        if self.chunk.len() >= CHUNK_BYTES {
            self.seal()?;
        }
        Ok(())
    }

    /// Adds a section to the current chunk. A new chunk first gets a section with the sizes of the
    /// tables, so that a reader can number its rows even if earlier chunks are damaged.
    fn put(&mut self, kind: u64, columns: &[Column]) {
        if self.chunk.len() == 0 {
            let written = &self.written;
            let mut sizes = Column::default();
            sizes.count(written.files.len());
            sizes.count(written.processes);
            sizes.count(written.threads);
            sizes.count(written.functions);
            sizes.count(written.locations);
            sizes.number(written.forgotten_stacks + written.stacks as u64);
            self.chunk.section(section::SIZES, &[sizes]);
        }
        self.chunk.section(kind, columns);
    }

    /// Compresses the current chunk and writes it to the file, unless it is empty.
    fn seal(&mut self) -> Result<()> {
        if self.chunk.len() == 0 {
            return Ok(());
        }
        let written = self.chunk.seal(self.written.samples).and_then(|bytes| {
            self.written.bytes += bytes.len() as u64;
            self.output.write_all(bytes)
        });
        written.map_err(|error| self.output.explain(error))
    }
}

impl Sink for Writer {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> Result<()> {
        self.push(profile, sample);
        if self.is_full() {
            self.flush(profile)?;
        }
        Ok(())
    }
}
