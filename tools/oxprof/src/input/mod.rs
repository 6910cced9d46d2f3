// SPDX-License-Identifier: MIT OR Apache-2.0

//! Opens a command's input, recognises its format by its first bytes, and hands it to the reader
//! for that format. To add an input format, extend [`Format`], [`recognise`] and [`Input::read`].

mod many;

pub use many::Inputs;

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use oxprof_profile::{Profile, Sink};
use oxprof_symbols::{Search, Sources};
use oxprof_views::{Analysis, Detail, Tally};
use std::collections::HashSet;
use std::fs::File;
use std::io::{Cursor, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The file that `record` writes and the other commands read, unless told otherwise.
pub const DEFAULT: &str = "oxprof.data";

/// Reading a file of at least this size shows a progress bar.
const LARGE_BYTES: u64 = 8 << 20;

/// The option that names the inputs of a command.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Choice {
    /// A recording, a folder of them, a raw stream, perf.data or a table of call arcs; repeat to join several
    #[arg(short = 'i', long = "input", value_name = "FILE", default_value = DEFAULT)]
    pub paths: Vec<PathBuf>,
}

impl Choice {
    pub fn files(&self) -> Result<Inputs> {
        Inputs::new(&self.paths)
    }
}

/// The format of an input file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A recording, which `oxprof record` writes.
    Recording,
    /// A raw capture of the driver's stream.
    Stream,
    /// A perf.data file, with samples or with a trace.
    Perf,
    /// The table of call arcs that an instrumented program writes.
    Arcs,
}

/// An open input whose format is known, but which has not been read yet.
pub struct Input<'a> {
    pub format: Format,
    /// The size in bytes, or 0 for a pipe.
    pub size: u64,
    path: &'a Path,
    /// The bytes that were read to recognise the format. They are kept, as a pipe cannot be
    /// rewound.
    magic: Vec<u8>,
    file: File,
}

/// Makes the [`Analysis`] of a profile that was read into `tally`, and tells the user of any debug
/// files that could not be used.
pub fn analyse<'a>(
    profile: &'a Profile,
    tally: Tally,
    detail: Detail,
    search: &Search,
) -> Result<Analysis<'a>> {
    let mut sources = Sources::new(search);
    let mut lookup = |profile: &Profile, location| sources.frames(profile, location);
    let analysis = Analysis::new(profile, tally, detail, &mut lookup);
    tell_warnings(profile, &sources.take_warnings());
    analysis
}

/// Shows each of `warnings` once, except those that were shown already when `profile` was read.
pub fn tell_warnings<'a>(profile: &'a Profile, warnings: impl IntoIterator<Item = &'a String>) {
    let mut told: HashSet<_> = profile.warnings.iter().collect();
    let new = warnings.into_iter().filter(|&it| told.insert(it));
    new.for_each(crate::tell);
}

impl<'a> Input<'a> {
    /// Opens the file at `path` and recognises its format.
    pub fn open(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let mut magic = Vec::new();
        let opened = File::open(oxprof_perfdata::main_file(path)).and_then(|file| {
            (&file).take(8).read_to_end(&mut magic)?;
            Ok((file.metadata()?.len(), file))
        });
        let (mut size, file) = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("{name} does not exist; make it with `oxprof record`, or name another file")
            }
            ErrorKind::PermissionDenied => {
                anyhow!("{name} may not be read; read it as its owner, or with sudo")
            }
            ErrorKind::IsADirectory if path.join("data.0").is_file() => anyhow!(
                "{name} is the output of `perf record --threads`, but lacks its file `data`; \
                 copy the whole directory"
            ),
            ErrorKind::IsADirectory => anyhow!("{name} is a directory; name a recording"),
            _ => anyhow!("cannot read {name}: {error}"),
        })?;
        let format = recognise(&magic).map_err(|error| anyhow!("{name} {error}"))?;
        if format == Format::Perf && path.is_dir() {
            size = oxprof_perfdata::PerfFile::open(path).map_or(size, |perf| perf.size());
        }
        Ok(Self {
            format,
            size,
            path,
            magic,
            file,
        })
    }

    /// Returns a reader of all the input's bytes, including those that recognised its format.
    pub fn bytes(self) -> impl Read + use<> {
        Cursor::new(self.magic).chain(self.file)
    }

    /// Reads the input, sends its samples to `sink`, and shows its warnings. `search` finds the binaries that name its code. If `search` is `None`, the caller needs no names, and the
    /// readers of recordings and streams do not look for binaries.
    pub fn read(self, search: Option<&Search>, sink: &mut dyn Sink) -> Result<Profile> {
        let profile = self.read_quietly(search, sink)?;
        profile.warnings.iter().for_each(crate::tell);
        Ok(profile)
    }

    fn read_quietly(self, search: Option<&Search>, sink: &mut dyn Sink) -> Result<Profile> {
        let (path, format) = (self.path, self.format);
        let bar = self.progress()?;
        let bytes = bar.wrap_read(self.bytes());
        let name = || path.display().to_string();
        let search_or_default = &search.cloned().unwrap_or_default();
        let profile = match format {
            Format::Recording => {
                let mut profile = oxprof_recording::read_from(bytes, sink).with_context(name)?;
                if let Some(search) = search {
                    oxprof_symbols::name_profile(&mut profile, search);
                }
                profile
            }
            Format::Stream => oxprof_stream::read_from(bytes, search, sink).with_context(name)?,
            // If the check for a trace fails, the perf.data reader reports what is wrong.
            Format::Perf if oxprof_perfdata::is_trace(path).unwrap_or(false) => {
                oxprof_trace::read(path, search_or_default, sink)?
            }
            Format::Perf => oxprof_perfdata::read(path, search_or_default, sink)?,
            Format::Arcs => oxprof_arcfile::read(path, search_or_default, sink)?,
        };
        bar.finish_and_clear();
        Ok(profile)
    }

    /// Makes the progress bar, which is drawn only for a large file and only on a terminal.
    fn progress(&self) -> Result<ProgressBar> {
        if self.size < LARGE_BYTES {
            return Ok(ProgressBar::hidden());
        }
        // The perf.data reader opens the file itself, so its progress cannot be measured here.
        let template = match self.format {
            Format::Perf => "reading {total_bytes} {spinner} {elapsed}",
            _ => "reading {wide_bar} {bytes}/{total_bytes}",
        };
        let bar = ProgressBar::new(self.size).with_finish(ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template(template)?);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Ok(bar)
    }
}

/// Recognises a format by the first 8 bytes of a file. The text of an error is meant to follow the
/// file's name.
fn recognise(magic: &[u8]) -> Result<Format> {
    // A file may be cut short within its magic number. The eighth byte is not compared, because it
    // is a version, which the format's reader checks.
    let begins = |known: [u8; 8]| known.starts_with(&magic[..magic.len().min(7)]);
    Ok(match magic {
        [] => bail!("is empty, so it was cut before its first byte; record again"),
        b"PERFILE2" | b"2ELIFREP" => Format::Perf,
        _ if begins(oxprof_recording::MAGIC) => Format::Recording,
        _ if begins(oxprof_abi::MAGIC) => Format::Stream,
        _ if begins(oxprof_arcfile::MAGIC) => Format::Arcs,
        _ if magic == oxprof_abi::classic::ESCAPE.to_ne_bytes() => {
            bail!("is a classic stream, which has no file names; capture `stream`, not `buffer`")
        }
        [0x1f, 0x8b, ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            bail!("is compressed; unpack it first")
        }
        _ => bail!("is not a recording, a raw stream or perf.data; make one with `oxprof record`"),
    })
}
