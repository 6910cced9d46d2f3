// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares the anonymous memory in a program's text with the program's file. This runs in a helper.

use anyhow::{Context, Result};
use oxprof_helper::{Job, Rights};
use oxprof_host::maps;
use oxprof_host::path::path_of;
use oxprof_host::process::ProcDir;
use oxprof_profile::{FileStamp, ProcessKey};
use oxprof_symbols::{Elf, ElfAddress, stamp};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

/// Code is compared in pieces of this size, so that a patched instruction costs only its piece.
const PIECE: u64 = 4096;
/// How many pieces of a program are compared, which is 1 GiB.
const MAX_PIECES: usize = 1 << 18;
/// The most separate ranges that are reported.
const MAX_RANGES: usize = 1024;

/// A request is a [`ProcessKey`]. The reply is an optional [`Moved`], with the program's file.
pub static COMPARE: Job = Job {
    name: c"oxprof-text",
    rights: Rights::Inspect,
    is_urgent: true,
    timeout: Duration::from_secs(10),
    serve: |link| loop {
        let (moved, file) = compare(link.receive()?).ok().unzip();
        link.send_with(&moved, file.as_ref().map(File::as_fd))?;
    },
};

/// The parts of a program's text that are anonymous copies of its file.
#[derive(Serialize, Deserialize)]
pub struct Moved {
    /// The addresses of each part, and the offset of its first byte in the file, in ascending order.
    pub ranges: Vec<(Range<u64>, u64)>,
    pub path: Vec<u8>,
    pub device: u64,
    pub inode: u64,
    pub stamp: FileStamp,
}

/// Returns what has been moved in `process`, and an `O_PATH` descriptor of its program.
fn compare(process: ProcessKey) -> Result<(Moved, File)> {
    let process = ProcDir::open_exactly(process.pid, process.start_time).context("it is gone")?;
    let (text, located) = (
        process.stat().context("it is gone")?.text,
        process.locate("exe")?,
    );
    let (metadata, path) = (located.metadata()?, std::fs::read_link(path_of(&located))?);
    let elf = Elf::new(File::open(path_of(&located))?)?;
    let memory = File::open(path_of(&process.locate("mem")?))?;
    let code = elf.segments().iter().filter(|segment| segment.executable);
    let first = code
        .map(|it| it.address.0)
        .min()
        .context("it has no code")?;
    let bias = text.start.wrapping_sub(first);

    // The kernel has files of its own for huge pages, and libhugetlbfs uses deleted ones.
    let list = process.read("maps");
    let copies = maps::parse(&list).filter(|it| it.inode == 0 || it.is_deleted);
    let copies = copies.filter(|it| it.inode != metadata.ino());
    let pieces = copies.flat_map(|it| {
        let (start, end) = (
            it.range.start.0.max(text.start),
            it.range.end.0.min(text.end),
        );
        let starts = (start..end).step_by(PIECE as usize);
        starts.map(move |start| start..end.min(start + PIECE))
    });
    let equal = pieces.take(MAX_PIECES).filter_map(|piece| {
        let address = ElfAddress(piece.start.wrapping_sub(bias));
        let original = elf
            .read_loaded(address, piece.end - piece.start)
            .ok()?
            .bytes;
        let mut copy = vec![0; original.len()];
        memory.read_exact_at(&mut copy, piece.start).ok()?;
        let offset = elf
            .segments()
            .offset(address)
            .filter(|_| copy == original)?;
        Some((piece.start..piece.start + copy.len() as u64, offset.0))
    });
    let mut ranges: Vec<(Range<u64>, u64)> = Vec::new();
    for (piece, offset) in equal {
        match ranges.last_mut() {
            Some((last, at))
                if (last.end, *at + (last.end - last.start)) == (piece.start, offset) =>
            {
                last.end = piece.end;
            }
            _ => ranges.push((piece, offset)),
        }
    }
    ranges.truncate(MAX_RANGES);
    let moved = Moved {
        ranges,
        path: path.into_os_string().into_vec(),
        device: metadata.dev(),
        inode: metadata.ino(),
        stamp: stamp(&metadata),
    };
    Ok((moved, located))
}
