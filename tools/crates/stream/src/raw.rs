// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a raw stream: one that was saved to a file as it came from the driver, by `cat` or `dd`.
//!
//! Such a stream has no names for user code, and its cookies can only be opened while the driver
//! runs. So each file is looked for at its path, and is used only if its size and modification time
//! show it to be the file that was sampled.

use crate::{Buffer, Decoded, Decoder, Malformed, Record, Records, UNVERIFIABLE};
use anyhow::{Context, Result};
use oxprof_abi::Cookie;
use oxprof_profile::{BString, FileId, FileKind, FileStamp, Profile, Sink};
use oxprof_symbols::{Elf, Search, name_profile, own_vdso};
use rustc_hash::FxHashMap;
use std::io::Read;

#[derive(Default)]
struct Reader {
    decoder: Decoder,
    /// Whether the stream comes from the kernel that is running, and so has the same vDSO.
    same_kernel: bool,
    /// The first row of each version of each file, by its device, inode, stamp and path.
    versions: FxHashMap<(u64, u64, FileStamp, BString), FileId>,
}

impl Reader {
    /// Decodes every whole record in `buffer`.
    fn feed(&mut self, buffer: &mut Buffer, sink: &mut dyn Sink) -> Result<()> {
        let decoder = &mut self.decoder;
        while let Some(record) = buffer.next_record()? {
            match (decoder.decode(&record, sink)?, record) {
                (Decoded::Sample(model, event), _) => {
                    if let Some(run) = buffer.sample_run() {
                        decoder.decode_run(&model, event, run, sink)?;
                    }
                }
                (Decoded::Incomplete(sample), _) => decoder.complete(&sample, |_, _| None, sink)?,
                (
                    _,
                    Record::Header {
                        release, version, ..
                    },
                ) => {
                    let own = rustix::system::uname();
                    self.same_kernel =
                        release == own.release().to_bytes() && version == own.version().to_bytes();
                }
                // The driver can give one file several cookies. They should share one row.
                (_, Record::Cookie(it)) if it.flags == 0 => {
                    let version = (it.device, it.inode, it.stamp, it.path.to_owned());
                    if let Some(file) = decoder.file(it.cookie) {
                        decoder.redirect(it.cookie, *self.versions.entry(version).or_insert(file));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Reads a stream from its first byte. With a `search` it names the user code, and without one it
/// looks at no other file.
///
/// A stream that is cut or damaged is read up to that point, and the profile's warnings say so.
pub fn read_from(
    mut input: impl Read,
    search: Option<&Search>,
    sink: &mut dyn Sink,
) -> Result<Profile> {
    let (mut buffer, mut reader) = (Buffer::default(), Reader::default());
    let mut fault = None;
    while fault.is_none() && buffer.fill(&mut input)? > 0 {
        if let Err(error) = reader.feed(&mut buffer, sink) {
            fault = Some(error.downcast::<Malformed>()?);
        }
    }
    if let (Some(fault), 0) = (fault, buffer.position()) {
        return Err(fault.into());
    }

    let mut decoder = reader.decoder;
    decoder.inherit_command_lines();
    let (vdso, ended) = (decoder.file(Cookie::VDSO), decoder.has_ended());
    let mut profile = decoder.profile;
    profile.counts.cut = !ended;
    profile.check_counts("its stream");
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
        if let Some(vdso) = vdso.filter(|_| reader.same_kernel) {
            let own = own_vdso().and_then(Elf::from_bytes);
            profile.files[vdso].build_id =
                own.map(|elf| elf.build_id().to_vec()).unwrap_or_default();
        }
        name(&mut profile, search);
    }
    Ok(profile)
}

/// Names the code of the files that can be verified, and warns about the others.
fn name(profile: &mut Profile, search: &Search) {
    let files = profile.files.iter();
    let unverifiable = files.filter(|(_, file)| file.stamp == Some(UNVERIFIABLE));
    let unverifiable: Vec<FileId> = unverifiable.map(|(id, _)| id).collect();
    for &id in &unverifiable {
        let file = &mut profile.files[id];
        // `name_profile` passes over a file of this kind. The real kind is put back below.
        file.kind = FileKind::Unknown;
        let why = if file.deleted {
            "had been deleted"
        } else {
            "had only just been written"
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

/// Shows `visit` every record of a stream. Returns whether the last one was the end record.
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
            let Some(record) = buffer.next_record().with_context(damaged)? else {
                break;
            };
            ended = matches!(record, Record::End(_));
            visit(&record)?;
        }
    }
    Ok(ended)
}
