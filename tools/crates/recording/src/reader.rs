// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a recording. Damaged chunks are skipped, and a cut file is read up to its last whole
//! chunk.

use crate::chunk::{Found, Scanner};
use crate::ids::Tables;
use crate::samples::{self, Stop};
use crate::wire::Cursor;
use crate::{MAGIC, rows, section, state};
use anyhow::{Result, bail, ensure};
use oxprof_profile::{About, Profile, Sample, Sink, TooLarge};
use std::io::{BufReader, Read};
use std::ops::Range;

/// At most this many damaged parts get a warning of their own. One more warning counts the rest.
const NAMED_DAMAGE: usize = 5;

/// Reads a recording from its first byte, hands its samples to `sink`, and returns its profile.
///
/// A file that is cut or damaged is not an error; the profile's counts and warnings say what is
/// missing. Reading fails if the input cannot be read or is not a recording of a known version, if
/// a chunk with a valid checksum is malformed, if the input expands beyond its
/// [`Allowance`](oxprof_profile::Allowance), or if `sink` fails.
pub fn read_from(input: impl Read, sink: &mut dyn Sink) -> Result<Profile> {
    read(input, Reader::default(), sink)
}

/// Reads only where and when a recording was made, in a fraction of the time.
pub fn read_about(input: impl Read) -> Result<About> {
    let reader = Reader {
        skips_rows: true,
        ..Reader::default()
    };
    Ok(read(input, reader, &mut |_: &Profile, _: &Sample<'_>| Ok(()))?.about)
}

fn read(input: impl Read, mut reader: Reader, sink: &mut dyn Sink) -> Result<Profile> {
    let mut input = BufReader::with_capacity(1 << 16, input);
    let mut magic = Vec::new();
    let mut start = input.by_ref().take(MAGIC.len() as u64);
    start.read_to_end(&mut magic)?;
    if !MAGIC.starts_with(&magic) {
        ensure!(magic.starts_with(&MAGIC[..7]), "not a recording");
        let version = magic[7];
        bail!("the recording has format version {version}; read it with a newer oxprof");
    }

    let mut scanner = Scanner::new(input, MAGIC.len() as u64);
    while !reader.ended {
        let start = scanner.position;
        match scanner.next()? {
            Found::Chunk { sections, samples } => {
                reader.written = samples;
                reader.tables.allowance.earn(scanner.position - start);
                reader.tables.allowance.spend(sections.len())?;
                match reader.chunk(Cursor(&sections), sink) {
                    Ok(()) => {}
                    Err(Stop::Sink(error)) => return Err(error),
                    Err(Stop::Malformed(error)) if error.is::<TooLarge>() => return Err(error),
                    Err(Stop::Malformed(error)) => {
                        bail!("the chunk at byte {start} is malformed ({error}); record again")
                    }
                }
            }
            Found::Damage { samples, unpacked } => {
                reader.tables.allowance.earn(scanner.position - start);
                reader.tables.allowance.spend(unpacked)?;
                reader.written = samples.unwrap_or(reader.written);
                reader.damage.push(start..scanner.position);
            }
            Found::End => break,
        }
    }
    if reader.ended && !matches!(scanner.next()?, Found::End) {
        let warning = "what follows the end of the recording is ignored; keep one to a file";
        reader.tables.profile.warn(warning);
    }
    Ok(reader.finish())
}

/// What has been read of a recording so far.
#[derive(Default)]
struct Reader {
    tables: Tables,
    /// How many samples had been written up to this point, according to the last valid chunk head.
    written: u64,
    /// How many samples have been passed to the sink.
    read: u64,
    /// The byte ranges that were skipped as damaged.
    damage: Vec<Range<u64>>,
    /// The end section has been read, so the recording was not cut.
    ended: bool,
    /// Only the sections that give the run's origin and times are read.
    skips_rows: bool,
}

impl Reader {
    /// Applies the sections of one chunk. Unknown kinds are skipped, so that later releases can add
    /// some.
    fn chunk(&mut self, mut sections: Cursor<'_>, sink: &mut dyn Sink) -> Result<(), Stop> {
        let tables = &mut self.tables;
        while !sections.is_empty() {
            let (kind, body) = (sections.number()?, Cursor(sections.bytes()?));
            match kind {
                _ if self.skips_rows && ![section::ABOUT, section::COUNTS].contains(&kind) => {}
                section::SIZES => get_sizes(body, tables)?,
                section::ABOUT => state::get_about(body, &mut tables.profile, tables.allowance)?,
                section::EVENTS => state::get_events(body, &mut tables.profile)?,
                section::COUNTS => state::get_counts(body, &mut tables.profile)?,
                section::TAKEN => state::get_taken(body, &mut tables.profile.counts)?,
                section::WARNINGS => {
                    state::get_warnings(body, &mut tables.profile, tables.allowance)?
                }
                section::FILES => rows::get_files(body, tables)?,
                section::PROCESSES => rows::get_processes(body, tables)?,
                section::THREADS => rows::get_threads(body, tables)?,
                section::FUNCTIONS => rows::get_functions(body, tables)?,
                section::LOCATIONS => rows::get_locations(body, tables)?,
                section::NAMINGS => rows::get_namings(body, tables)?,
                section::STACKS => rows::get_stacks(body, tables)?,
                section::CODE => rows::get_code(body, tables)?,
                section::ARCS => rows::get_arcs(body, tables)?,
                section::SAMPLES => {
                    self.read = self.read.saturating_add(samples::get(body, tables, sink)?);
                }
                section::END => self.ended = true,
                _ => {}
            }
        }
        Ok(())
    }

    /// Counts the samples of skipped chunks as lost, adds the warnings, and returns the profile.
    fn finish(self) -> Profile {
        let mut profile = self.tables.profile;
        let missing = self.written.saturating_sub(self.read);
        let counts = &mut profile.counts;
        // A recording of arcs has no samples, so it keeps the count from its counts section.
        if self.written.max(self.read) > 0 || counts.taken_by_producer.is_some() {
            counts.recorded = self.read;
        }
        counts.lost_elsewhere = counts.lost_elsewhere.saturating_add(missing);
        counts.cut |= !self.ended;

        for Range { start, end } in self.damage.iter().take(NAMED_DAMAGE) {
            profile.warn(format!(
                "the chunk at bytes {start} to {end} is damaged and was skipped, so the names \
                 that it held show as [damaged]; copy the recording again"
            ));
        }
        if let Some(more @ 1..) = self.damage.len().checked_sub(NAMED_DAMAGE) {
            profile.warn(format!("{more} more damaged chunks were skipped"));
        }
        if missing > 0 {
            profile.warn(format!(
                "{missing} samples were in damaged or missing chunks, and count as lost"
            ));
        }
        if !self.ended {
            profile.warn(format!(
                "the recording was cut short, as by a kill or a full disk, or is still being \
                 written; this is its whole part, with {} samples",
                self.read
            ));
        }
        profile.check_counts("the recording");
        profile
    }
}

/// Reads how many rows each table had before this chunk. The rows of a skipped chunk are thereby
/// accounted for, and later rows keep their numbers.
fn get_sizes(section: Cursor<'_>, tables: &mut Tables) -> Result<()> {
    let [mut sizes] = section.columns()?;
    tables.files.skip_to(sizes.number()?)?;
    tables.processes.skip_to(sizes.number()?)?;
    tables.threads.skip_to(sizes.number()?)?;
    tables.functions.skip_to(sizes.number()?)?;
    tables.locations.skip_to(sizes.number()?)?;
    tables.stacks.skip_to(sizes.number()?)
}
