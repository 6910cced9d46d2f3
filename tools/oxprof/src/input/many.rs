// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads any number of files and folders as one profile.

use super::{Format, Input};
use anyhow::{Context, Result, ensure};
use oxprof_profile::{About, KeptSamples, Merger, Profile, Sample, Sink};
use oxprof_recording::PieceName;
use oxprof_symbols::Search;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How long before the start of its piece a sample may have been taken, if it had to wait for its names.
const MAX_EARLINESS: u64 = 60_000_000_000;

struct Part {
    path: PathBuf,
    /// Which of the user's arguments has led to the file.
    argument: u32,
    /// When its run began and ended, in nanoseconds since the epoch. It is empty until it is needed.
    dates: Range<u64>,
}

/// The files that the user has named.
pub struct Inputs {
    parts: Vec<Part>,
    /// Whether the parts are joined. One file that is named by itself is read as it is.
    are_joined: bool,
    /// Whether each argument is a run that must be kept apart from the others.
    pub are_runs: bool,
    has_dates: bool,
    /// The date from which times are counted.
    origin: u64,
}

/// The files in `folder` that are not hidden, sorted.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir();
    let entries = entries.with_context(|| {
        format!(
            "cannot read {}; read it as its owner, or with sudo",
            folder.display()
        )
    })?;
    let shown = entries
        .flatten()
        .filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files = Vec::from_iter(shown.map(|it| it.path()).filter(|it| !it.is_dir()));
    ensure!(
        !files.is_empty(),
        "{} is a directory without recordings; name a recording",
        folder.display()
    );
    files.sort();
    Ok(files)
}

/// Opens a file. A piece may have been renamed or deleted since its folder was listed, or have nothing in it yet.
fn with_input<T>(path: &Path, work: impl FnOnce(Input<'_>) -> Result<T>) -> Result<Option<T>> {
    let mut path = path.to_owned();
    loop {
        if PieceName::of(&path).is_some() && path.metadata().is_ok_and(|it| it.len() == 0) {
            return Ok(None);
        }
        match Input::open(&path) {
            Err(_) if PieceName::of(&path).is_some() && !path.exists() => {}
            opened => return opened.and_then(work).map(Some),
        }
        match PieceName::find_again(&path).filter(|it| it.file_name() != path.file_name()) {
            Some(renamed) => path = renamed,
            None => return Ok(None),
        }
    }
}

impl Inputs {
    /// Finds the files that `paths` name. A file that is named twice counts once.
    pub fn new(paths: &[PathBuf]) -> Result<Self> {
        let (mut parts, mut seen, mut are_joined) = (Vec::new(), HashSet::new(), paths.len() > 1);
        for (path, argument) in paths.iter().zip(0..) {
            // perf can write one recording as a folder.
            let is_folder =
                path.is_dir() && !["data", "data.0"].iter().any(|it| path.join(it).exists());
            are_joined |= is_folder;
            let path = if path == Path::new("-") {
                "/dev/stdin".into()
            } else {
                path.clone()
            };
            for path in if is_folder { list(&path)? } else { vec![path] } {
                if path
                    .metadata()
                    .map_or(true, |it| seen.insert((it.dev(), it.ino())))
                {
                    parts.push(Part {
                        path,
                        argument,
                        dates: 0..0,
                    });
                }
            }
        }
        Ok(Self {
            parts,
            are_joined,
            are_runs: false,
            has_dates: false,
            origin: 0,
        })
    }

    /// The paths of the files.
    pub fn paths(&self) -> Vec<&Path> {
        self.parts.iter().map(|it| &*it.path).collect()
    }

    /// Gives `visit` the present path of each file that has not been deleted, and is not an empty piece.
    pub fn each_path(&self, mut visit: impl FnMut(&Path) -> Result<()>) -> Result<()> {
        let mut parts = self.parts.iter();
        parts.try_for_each(|part| with_input(&part.path, |input| visit(input.path)).map(drop))
    }

    /// The one file that has been named, if nothing else has.
    pub fn single(&self) -> Option<&Path> {
        self.parts
            .first()
            .filter(|_| !self.are_joined)
            .map(|it| &*it.path)
    }

    /// When the first run began and when the last ended, in nanoseconds since the epoch.
    pub fn dates(&mut self) -> Result<Range<u64>> {
        if !std::mem::replace(&mut self.has_dates, true) {
            for part in &mut self.parts {
                let about = with_input(&part.path, describe)?.unwrap_or_default();
                part.dates = about.wall_start
                    ..about
                        .wall_start
                        .saturating_add(about.end.saturating_sub(about.start));
            }
            self.parts.sort_by_key(|it| it.dates.start);
            self.origin = self
                .parts
                .iter()
                .map(|it| it.dates.start)
                .find(|&it| it > 0)
                .unwrap_or(0);
        }
        Ok(self.origin..self.parts.iter().map(|it| it.dates.end).max().unwrap_or(0))
    }

    /// Leaves out the files that can have no sample within `times`, which count from the first run's start.
    pub fn keep_within(&mut self, times: &[Range<u64>]) -> Result<()> {
        if self.are_joined && !times.is_empty() {
            let origin = self.dates()?.start;
            let overlaps = |part: &Part, time: &Range<u64>| {
                let [start, end] =
                    [part.dates.start, part.dates.end].map(|it| it.saturating_sub(origin));
                part.dates.start == 0
                    || (time.start <= end && start.saturating_sub(MAX_EARLINESS) < time.end)
            };
            self.parts
                .retain(|part| times.iter().any(|time| overlaps(part, time)));
            ensure!(
                !self.parts.is_empty(),
                "no recording covers that time; `oxprof info` gives their start and length"
            );
        }
        Ok(())
    }

    /// Reads all files, and sends their samples to `sink`. `search` finds the binaries that name their code, if
    /// names are needed. The readers' warnings are shown to the user.
    pub fn read(&mut self, search: Option<&Search>, sink: &mut dyn Sink) -> Result<Profile> {
        if let Some(path) = self.single() {
            return Input::open(path)?.read(search, sink);
        }
        let mut merger = Merger::new(self.dates()?.start);
        let mut runs = HashMap::new();
        let bar = indicatif::ProgressBar::new(self.parts.len() as u64);
        for Part { path, argument, .. } in bar.wrap_iter(self.parts.iter()) {
            let mut samples = KeptSamples::default();
            // Recordings get their missing names all at once, below.
            let read = |input: Input<'_>| {
                let search = search.filter(|_| input.format != Format::Recording);
                input.read_quietly(search, &mut samples)
            };
            let name = path.display();
            let Some(part) = with_input(path, read)? else {
                merger.profile.warn(format!(
                    "{name} is empty or has been deleted, and is left out"
                ));
                continue;
            };
            let count = runs.len() as u32;
            let run = *runs.entry(argument).or_insert(count) * u32::from(self.are_runs);
            merger
                .add(&part, &samples, run, sink)
                .with_context(|| name.to_string())?;
            let is_incomplete = part.counts.cut || part.counts.lost_elsewhere > 0;
            for warning in part.warnings {
                merger.profile.warn(if is_incomplete {
                    format!("{name}: {warning}")
                } else {
                    warning
                });
            }
        }
        bar.finish_and_clear();
        let mut profile = merger.profile;
        profile.about.runs = runs.len() as u32 * u32::from(self.are_runs);
        search.inspect(|search| oxprof_symbols::name_profile(&mut profile, search));
        profile.warnings.iter().for_each(crate::tell);
        Ok(profile)
    }
}

/// What an input says of its run.
fn describe(input: Input<'_>) -> Result<About> {
    ensure!(
        input.size > 0,
        "{} is a pipe, which cannot be read twice as it must be here; save it as a file",
        input.path.display()
    );
    let name = input.path.display().to_string();
    match input.format {
        Format::Recording => oxprof_recording::read_about(input.bytes()).context(name),
        _ => Ok(input
            .read_quietly(None, &mut |_: &Profile, _: &Sample<'_>| Ok(()))?
            .about),
    }
}
