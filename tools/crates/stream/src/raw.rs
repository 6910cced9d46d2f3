// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a stream that was saved as it is, by `cat` or `dd`.
//!
//! Such a stream has no names of user code, and the cookies' files can no longer be opened. So a
//! file is taken from its path, and only if its size and time show it to be the one that ran.

use crate::{Buffer, Decoder, Malformed, Record, UNVERIFIABLE};
use anyhow::{Context, Result};
use oxprof_abi::cookie;
use oxprof_profile::{FileId, FileKind, Profile, Sink};
use oxprof_symbols::{Elf, Search, name_profile, own_vdso};
use rustc_hash::FxHashMap;
use std::io::Read;
use std::path::Path;

/// Reads the stream in the file `path`, and names its code.
pub fn read(path: &Path, search: &Search, sink: &mut dyn Sink) -> Result<Profile> {
    let file = std::fs::File::open(path).with_context(|| path.display().to_string())?;
    read_from(file, Some(search), sink)
}

/// Reads a stream from its first byte. Without a `search` it looks at no other file.
///
/// A stream that is cut or damaged is read up to that point, and its warnings say so.
pub fn read_from(
    mut input: impl Read,
    search: Option<&Search>,
    sink: &mut dyn Sink,
) -> Result<Profile> {
    let (mut buffer, mut decoder) = (Buffer::default(), Decoder::default());
    let mut same_kernel = false;
    let mut versions = FxHashMap::default();
    let mut watch = |decoder: &mut Decoder, record: &Record<'_>| match *record {
        Record::Header {
            release, version, ..
        } => {
            let own = rustix::system::uname();
            same_kernel =
                release == own.release().to_bytes() && version == own.version().to_bytes();
        }
        Record::Cookie(it) if it.flags == 0 => {
            let version = (it.device, it.inode, it.stamp, it.path.to_owned());
            if let Some(file) = decoder.file(it.number) {
                decoder.alias(it.number, *versions.entry(version).or_insert(file));
            }
        }
        _ => {}
    };
    let mut fault = None;
    while fault.is_none() && buffer.fill(&mut input)? > 0 {
        if let Err(error) = decoder.feed(&mut buffer, sink, &mut watch) {
            fault = Some(error.downcast::<Malformed>()?);
        }
    }
    if let (Some(fault), 0) = (fault, buffer.position()) {
        return Err(fault.into());
    }

    decoder.settle();
    let (vdso, ended) = (decoder.file(cookie::VDSO), decoder.has_ended());
    let mut profile = decoder.profile;
    profile.counts.cut = !ended;
    if let Some(fault) = fault {
        profile.warn(format!(
            "the stream is damaged near byte {} ({fault}), and what follows is ignored; capture \
             it again",
            buffer.position()
        ));
    } else if !ended {
        profile.warn(
            "the stream was cut short, and this is its whole part; to get all of it, write 0 to \
             `enable` and let the reader finish",
        );
    }
    if let Some(search) = search {
        if let Some(vdso) = vdso.filter(|_| same_kernel) {
            let own = own_vdso().and_then(Elf::from_bytes);
            profile.files[vdso].build_id =
                own.map(|elf| elf.build_id().to_vec()).unwrap_or_default();
        }
        name(&mut profile, search);
    }
    Ok(profile)
}

fn name(profile: &mut Profile, search: &Search) {
    let files = profile.files.iter();
    let unverifiable = files.filter(|(_, file)| file.stamp == Some(UNVERIFIABLE));
    let unverifiable: Vec<FileId> = unverifiable.map(|(id, _)| id).collect();
    for &id in &unverifiable {
        let file = &mut profile.files[id];
        // Keeps `name_profile` from looking for it.
        file.kind = FileKind::Unknown;
        let why = match file.deleted {
            true => "had been deleted",
            false => "had only just been written",
        };
        let warning = format!(
            "{} {why} when it ran, so a raw stream cannot name its code; use `oxprof record`",
            file.path
        );
        profile.warn(warning);
    }
    name_profile(profile, search);
    for id in unverifiable {
        profile.files[id].kind = FileKind::Elf;
    }
}

/// Shows `visit` every record of a stream. Returns whether the last was the end record.
pub fn each_record(
    mut input: impl Read,
    mut visit: impl FnMut(&Record<'_>) -> Result<()>,
) -> Result<bool> {
    let mut buffer = Buffer::default();
    let mut ended = false;
    while buffer.fill(&mut input)? > 0 {
        loop {
            let position = buffer.position();
            let damaged = || format!("the stream is damaged near byte {position}");
            let Some((head, body)) = buffer.record().with_context(damaged)? else {
                break;
            };
            let record = Record::parse(head, body).with_context(damaged)?;
            ended = matches!(record, Record::End(_));
            visit(&record)?;
        }
    }
    Ok(ended)
}
