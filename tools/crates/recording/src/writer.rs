// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a recording while its profile grows.

use crate::chunk::Builder;
use crate::samples::Batch;
use crate::wire::Column;
use crate::{MAGIC, rows, section, state};
use anyhow::Result;
use oxprof_host::Output;
use oxprof_profile::{File, Process, Profile, Repeat, Sample, Sink, Stacks};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

/// A chunk of rows is sealed once it is this long.
const CHUNK_BYTES: usize = 1 << 20;
/// The rows in one section, for a table whose rows hold no texts.
const SHORT_ROWS: usize = 1 << 16;
/// Likewise for one whose rows may each hold kilobytes.
const LONG_ROWS: usize = 1 << 10;

/// How many rows of each table have been written.
#[derive(Default)]
struct Written {
    processes: usize,
    threads: usize,
    functions: usize,
    locations: usize,
    stacks: usize,
    /// The stacks that were forgotten, and so the row of the profile's first stack.
    forgotten_stacks: u64,
    samples: u64,
    bytes: u64,
    /// Files are few, and any field of one may be learnt late.
    files: Vec<File>,
    about: Vec<u8>,
    warnings: usize,
}

/// A [`Sink`] that stores samples, and with them whatever their profile has gained.
///
/// Every call must be given the same profile. A row that has been written may change in these
/// ways: a file in any way; a process that lacks a parent or arguments may gain them; a location
/// without a function may gain one, and with it another file, offset and source.
///
/// ```no_run
/// # fn main() -> anyhow::Result<()> {
/// # let profile = oxprof_profile::Profile::default();
/// let writer = oxprof_recording::Writer::create("oxprof.data".as_ref())?;
/// // Until here, a failure leaves an earlier `oxprof.data` as it was.
/// writer.finish(&profile)?;
/// # Ok(()) }
/// ```
pub struct Writer {
    output: Output,
    chunk: Builder,
    batch: Batch,
    written: Written,
    /// The processes that were written with something missing, and how much they had.
    incomplete: Vec<(usize, usize)>,
    /// The locations that were written without a function.
    unnamed: Vec<usize>,
}

/// How many of a process's parent and arguments are known.
fn known(process: &Process) -> usize {
    usize::from(process.parent.is_some()) + usize::from(!process.arguments.is_empty())
}

fn pieces(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    rows.step_by(size).map(move |at| at..end.min(at + size))
}

impl Writer {
    /// Begins a recording under a temporary name, as [`Output::recording`] does.
    pub fn create(path: &Path) -> Result<Self> {
        let mut output = Output::recording(path)?;
        let begun = output.write_all(&MAGIC);
        begun.map_err(|error| output.explain(error))?;
        Ok(Self {
            output,
            chunk: Builder::new(),
            batch: Batch::default(),
            written: Written {
                bytes: MAGIC.len() as u64,
                ..Written::default()
            },
            incomplete: Vec::new(),
            unnamed: Vec::new(),
        })
    }

    /// Gives the recording its name before it is whole, so that it outlives a `kill -9`.
    pub fn publish(&mut self) -> Result<()> {
        self.output.publish()
    }

    /// Whether samples wait for a [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        !self.batch.is_empty()
    }

    /// How many samples have been written, or wait for the next flush.
    pub fn samples(&self) -> u64 {
        self.written.samples.saturating_add(self.batch.samples())
    }

    /// Whether so many wait that [`Self::push`] should be followed by a flush.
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

    /// Likewise, `model` [with](Sample::with) each of `repeats`.
    pub fn extend(&mut self, profile: &Profile, model: &Sample<'_>, repeats: &[Repeat]) {
        if let Some(first) = repeats.first() {
            let base = self.written.forgotten_stacks;
            self.batch
                .extend(profile, &model.with(first), repeats, base);
        }
    }

    /// Writes everything so far, but for the arcs.
    pub fn flush(&mut self, profile: &Profile) -> Result<()> {
        self.put_all(profile)?;
        self.seal()
    }

    /// Flushes, and then takes the profile's stacks away, so that a long run's memory is bounded.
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
        // A second copy, in case the first is damaged.
        self.put(section::ABOUT, &[state::put_about(&profile.about)]);
        self.put(section::END, &[]);
        self.seal()?;
        self.publish()?;
        Ok(self.written.bytes)
    }

    /// Rows and samples go in chunks of their own, so that damage takes only one or the other.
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
        for piece in changed.chunks(LONG_ROWS) {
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

    fn put_tasks(&mut self, profile: &Profile) -> Result<()> {
        let processes = profile.processes.rows();
        let mut changed = Vec::new();
        self.incomplete.retain_mut(|(row, had)| {
            if known(&processes[*row]) > *had {
                *had = known(&processes[*row]);
                changed.push(*row);
            }
            *had < 2
        });
        let new = self.written.processes..processes.len();
        let states = new.clone().map(|row| (row, known(&processes[row])));
        self.incomplete.extend(states.filter(|&(_, has)| has < 2));
        changed.extend(new);
        for piece in changed.chunks(LONG_ROWS) {
            let columns = rows::put_processes(processes, piece);
            self.put_rows(section::PROCESSES, &columns, |written| {
                written.processes = written.processes.max(piece[piece.len() - 1] + 1);
            })?;
        }
        for piece in pieces(self.written.threads..profile.threads.len(), SHORT_ROWS) {
            let columns = rows::put_threads(&profile.threads.rows()[piece.clone()]);
            self.put_rows(section::THREADS, &columns, |done| done.threads = piece.end)?;
        }
        Ok(())
    }

    fn put_code(&mut self, profile: &Profile) -> Result<()> {
        for piece in pieces(self.written.functions..profile.functions.len(), LONG_ROWS) {
            let columns = rows::put_functions(&profile.functions.rows()[piece.clone()]);
            let kind = section::FUNCTIONS;
            self.put_rows(kind, &columns, |done| done.functions = piece.end)?;
        }

        let locations = profile.locations.rows();
        let is_unnamed = |row: &usize| locations[*row].function.is_none();
        let mut named = Vec::new();
        self.unnamed.retain(|row| {
            named.extend((!is_unnamed(row)).then_some(*row));
            is_unnamed(row)
        });
        for piece in named.chunks(8 * LONG_ROWS) {
            let columns = rows::put_locations(profile, piece.iter().copied());
            self.put_rows(section::NAMINGS, &columns, |_| ())?;
        }
        for piece in pieces(self.written.locations..locations.len(), 8 * LONG_ROWS) {
            self.unnamed.extend(piece.clone().filter(is_unnamed));
            let [columns @ .., _] = rows::put_locations(profile, piece.clone());
            let kind = section::LOCATIONS;
            self.put_rows(kind, &columns, |done| done.locations = piece.end)?;
        }

        let base = self.written.forgotten_stacks;
        for piece in pieces(self.written.stacks..profile.stacks.len(), SHORT_ROWS) {
            let columns = rows::put_stacks(&profile.stacks, piece.clone(), base);
            self.put_rows(section::STACKS, &columns, |done| done.stacks = piece.end)?;
        }
        Ok(())
    }

    /// Adds a section, lets `note` count its rows, and seals the chunk if that has filled it.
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
