// SPDX-License-Identifier: MIT OR Apache-2.0

//! The helpers that open sampled files. Everything here runs in those helpers.

use anyhow::{Result, ensure};
use oxprof_helper::{Job, Link, Rights, message_bytes};
use oxprof_host::path::path_of;
use oxprof_profile::FileStamp;
use oxprof_symbols::{Cache, Elf, Image, Original, Search};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// The largest file without a build ID that is read whole, to recognise it under another cookie.
const MAX_SUMMED_BYTES: u64 = 64 << 20;
/// The same limit for a file with a build ID. Most sampled files have one, so this limit is low.
const MAX_SUMMED_BYTES_WITH_ID: u64 = 1 << 20;

/// Answers a [`Request`].
pub static READ: Job = Job {
    name: c"oxprof-files",
    rights: Rights::OfUser,
    is_urgent: true,
    timeout: Duration::from_secs(30),
    serve: |link| loop {
        match link.receive_with()? {
            (Request::Read, Some(located)) => read(link, located.into())?,
            (Request::AddDebugFile(wanted), _) => add_debug_file(link, wanted)?,
            (Request::Greet, _) => link.send(&())?,
            _ => return Ok(()),
        }
    },
};

/// Copies files into the cache. A request is the cache's directory and an [`Original`], and comes
/// with the file, or else it is a greeting. The reply is empty: the cache is only a convenience, so a
/// failure is not told.
pub static COPY: Job = Job {
    name: c"oxprof-cache",
    rights: Rights::OfUser,
    is_urgent: false,
    timeout: Duration::from_secs(120),
    serve: |link| {
        let mut cache = None;
        loop {
            let request = link.receive_with::<Option<(OsString, Original)>>()?;
            if let (Some((root, original)), Some(file)) = request {
                let cache = cache.get_or_insert_with(|| Cache::at(root.as_ref()));
                let _ = cache.keep(&original, &File::from(file));
            }
            link.send(&())?;
        }
    },
};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Read the file that comes with the request. The reply is a [`Verdict`].
    Read,
    /// Find a debug file. The reply is the warnings of the search, and whether it has found one. If
    /// so, the recorder sends the file's [`Image`] and gets it back completed, or gets an error.
    AddDebugFile(Stripped),
    /// Do nothing. The empty reply shows that the helper has started.
    Greet,
}

/// What a helper has found a file to be.
#[derive(Serialize, Deserialize)]
pub enum Verdict {
    /// An ELF file, whose [`Image`] takes this many bytes. The recorder answers whether it wants the
    /// image, and then gets it.
    Elf(Option<Contents>, usize),
    NotElf,
    /// The helper's user may not read the file.
    Denied,
    Failed(String),
}

/// Tells the versions of the file at one path apart.
///
/// The build ID is not enough. A file keeps it when it is stripped or patched, or when it is linked
/// again with a static function renamed.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Contents {
    build_id: Vec<u8>,
    /// The checksum of the symbol table.
    symbols: u32,
    code: Option<u32>,
    /// The size and the checksum of the file, unless it is too large to be read whole.
    whole: Option<(u64, u32)>,
    /// The stamp, unless the file has both a build ID and a checksum. Such a file stays the same
    /// file when it is touched or installed again.
    stamp: Option<FileStamp>,
}

/// A file whose debug file is wanted.
#[derive(Serialize, Deserialize)]
pub struct Stripped {
    pub path: Vec<u8>,
    pub build_id: Vec<u8>,
    pub stamp: Option<FileStamp>,
    pub code_sum: Option<u32>,
    pub symbol_dirs: Vec<OsString>,
    /// The users to whom the debug file may belong. Anyone can forge a build ID.
    pub trusted: [u32; 3],
}

fn read(link: &mut Link, located: File) -> io::Result<()> {
    // The file is closed before the reply, after which its file system may be unmounted.
    let opened = File::open(path_of(&located));
    drop(located);
    let read = match opened {
        Ok(file) => read_elf(file),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return link.send(&Verdict::Denied);
        }
        Err(error) => Err(error.into()),
    };
    match read {
        Ok(Some((contents, image))) => {
            link.send(&Verdict::Elf(contents, message_bytes(&image)))?;
            if link.receive()? {
                link.send(&image)?;
            }
            Ok(())
        }
        Ok(None) => link.send(&Verdict::NotElf),
        Err(error) => link.send(&Verdict::Failed(format!("{error:#}"))),
    }
}

fn read_elf(file: File) -> Result<Option<(Option<Contents>, Image)>> {
    let Some(image) = Image::read_any(&file)? else {
        return Ok(None);
    };
    Ok(Some((contents(&file, &image)?, image)))
}

/// Identifies the ELF file of `image`. `None` if that would cost too much.
fn contents(mut file: &File, image: &Image) -> Result<Option<Contents>> {
    let (size, has_id) = (file.metadata()?.len(), !image.build_id().is_empty());
    let mut whole = None;
    if size <= MAX_SUMMED_BYTES_WITH_ID || (!has_id && size <= MAX_SUMMED_BYTES) {
        let (mut sum, mut piece) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
        file.rewind()?;
        while let read @ 1.. = file.read(&mut piece)? {
            sum.update(&piece[..read]);
        }
        whole = Some((size, sum.finalize()));
    }
    Ok((has_id || whole.is_some()).then(|| Contents {
        build_id: image.build_id().to_vec(),
        symbols: image.symbols_checksum(),
        code: image.code_sum(),
        whole,
        stamp: image.stamp().filter(|_| !has_id || whole.is_none()),
    }))
}

fn add_debug_file(link: &mut Link, wanted: Stripped) -> io::Result<()> {
    // No server is asked: other files would have to wait.
    let search = Search {
        symbol_dirs: wanted.symbol_dirs.into_iter().map(Into::into).collect(),
        debuginfod: false,
    };
    let found = search.find_symbols(&oxprof_profile::File {
        path: wanted.path.into(),
        build_id: wanted.build_id,
        stamp: wanted.stamp,
        code_sum: wanted.code_sum,
        ..Default::default()
    });
    drop(found.binary);
    link.send(&(found.warnings, found.debug.is_some()))?;
    let Some((path, debug)) = found.debug else {
        return Ok(());
    };
    let complete = |mut image: Image, debug: Elf| {
        let owner = debug.file().map(File::metadata).transpose()?;
        ensure!(
            owner.is_some_and(|it| wanted.trusted.contains(&it.uid())),
            "it belongs to another user than the binary does"
        );
        image.add_debug_file(&debug)?;
        Ok(image)
    };
    let image = complete(link.receive()?, debug);
    link.send(&image.map_err(|error| format!("{}: {error:#}", path.display())))
}
