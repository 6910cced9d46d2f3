// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises an input file and hands it to its reader.

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use oxprof_profile::{Profile, Sink};
use oxprof_symbols::{Search, Sources};
use oxprof_views::{Data, Detail, Tally};
use std::fs::File;
use std::io::{Cursor, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The file that `record` writes and the other commands read, unless told otherwise.
pub const DEFAULT: &str = "oxprof.data";

/// A file this large takes long enough to deserve a progress bar.
const LARGE_BYTES: u64 = 8 << 20;

/// The option that names the one input of a command.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Choice {
    /// A recording, a raw stream, a perf.data file, a trace or a table of call arcs
    #[arg(short = 'i', long = "input", value_name = "FILE", default_value = DEFAULT)]
    pub path: PathBuf,
}

/// A kind of input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Recording,
    Stream,
    Perf,
    /// The table that an instrumented program leaves.
    Arcs,
}

/// An input that has been recognised and not yet read.
pub struct Input<'a> {
    pub format: Format,
    /// In bytes; 0 for a pipe.
    pub size: u64,
    path: &'a Path,
    magic: Vec<u8>,
    file: File,
}

/// Reads any kind of input, names its code, and tells the user its warnings.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    Input::open(path)?.read(Some(search), sink)
}

/// Names and filters what was read, and tells the user of debug files that could not be used.
pub fn name<'a>(
    profile: &'a Profile,
    tally: Tally,
    detail: Detail,
    search: &Search,
) -> Result<Data<'a>> {
    let mut sources = Sources::new(search);
    let data = Data::new(profile, tally, detail, &mut |profile, at| {
        sources.frames(profile, at)
    });
    let warnings = sources.take_warnings().into_iter();
    warnings
        .filter(|it| !profile.warnings.contains(it))
        .for_each(crate::tell);
    data
}

impl<'a> Input<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let mut magic = Vec::new();
        let opened = File::open(path).and_then(|file| {
            (&file).take(8).read_to_end(&mut magic)?;
            Ok((file.metadata()?.len(), file))
        });
        let (size, file) = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("{name} does not exist; make it with `oxprof record`, or name another file")
            }
            ErrorKind::PermissionDenied => {
                anyhow!("{name} may not be read; read it as its owner, or with sudo")
            }
            ErrorKind::IsADirectory => anyhow!("{name} is a directory; name a recording"),
            _ => anyhow!("cannot read {name}: {error}"),
        })?;
        let format = recognise(&magic).map_err(|error| anyhow!("{name} {error}"))?;
        Ok(Self {
            format,
            size,
            path,
            magic,
            file,
        })
    }

    /// Its bytes, from the first.
    pub fn bytes(self) -> impl Read + use<> {
        Cursor::new(self.magic).chain(self.file)
    }

    /// Like [`read`]. Without a `search`, it need not name what the input has left unnamed.
    pub fn read(self, search: Option<&Search>, sink: &mut dyn Sink) -> Result<Profile> {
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
            // A file that cannot be told apart gets its error from the general reader.
            Format::Perf if oxprof_perfdata::is_trace(path).unwrap_or(false) => {
                oxprof_trace::read(path, search_or_default, sink)?
            }
            Format::Perf => oxprof_perfdata::read(path, search_or_default, sink)?,
            Format::Arcs => oxprof_arcfile::read(path, search_or_default, sink)?,
        };
        bar.finish_and_clear();
        profile.warnings.iter().for_each(crate::tell);
        Ok(profile)
    }

    /// It is drawn only on a terminal.
    fn progress(&self) -> Result<ProgressBar> {
        if self.size < LARGE_BYTES {
            return Ok(ProgressBar::hidden());
        }
        // The reader of perf.data opens the file itself, so nothing tells how far it has come.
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

/// The error completes a sentence that begins with the file's name.
fn recognise(magic: &[u8]) -> Result<Format> {
    // A file may be cut inside its magic. Its last byte is a version, for its reader to judge.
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
