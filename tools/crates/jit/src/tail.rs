// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a file as it grows, like `tail -f`, and judges how far the file lags behind its writer.
//!
//! Node and Python pass their jitdump through a 2 MB stdio buffer. The absence of a record from
//! such a file proves nothing, because the record that reuses an address may still be in the
//! buffer. A buffered file is recognised by its end, which falls on a block boundary and nearly
//! always inside a record. A file that is written promptly ends with a whole record, at any length.

use crate::clock;
use crate::journal::Journal;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

/// Until a stream is flushed, stdio writes it only in multiples of this size.
const BLOCK_BYTES: u64 = 4096;
/// The most that one call of [`Tail::read_new`] reads, so that the other processes soon get
/// their turn.
const READ_BYTES: u64 = 4 << 20;
/// How many of the bytes last read are kept. If they change in the file, the file was rewritten.
const LAST_BYTES: usize = 64;
/// A file is given up once it has held more invalid bytes than this.
const MAX_JUNK_BYTES: u64 = 16 << 20;

/// Beyond this length, a file must be stored in no less than one part in [`MAX_COMPRESSION`] of its
/// length. Holes cost their writer nothing, and would take any amount of time and memory to read.
const MAX_SPARSE_BYTES: u64 = 32 << 20;
const MAX_COMPRESSION: u64 = 64;

/// When the bytes that a [`Format`] is given were written. This dates the lines of a perf map.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// All the bytes were written after this time.
    pub after: u64,
    /// All the bytes were written before this time.
    pub before: u64,
    /// The last byte was written after this time. The file's modification time can make this bound
    /// tighter than `after`.
    pub last_after: u64,
    /// No more bytes will follow, so a record that is cut off will never be completed.
    pub is_final: bool,
}

/// The parser for one kind of file: a jitdump or a perf map.
pub trait Format {
    /// Applies the whole records at the front of `bytes` to `history`, and returns how many bytes
    /// it used. The next call is given the remaining bytes again. An error says why the file is
    /// unusable, in words that follow its path.
    fn read(
        &mut self,
        bytes: &[u8],
        batch: Batch,
        history: &mut dyn Journal,
    ) -> Result<usize, String>;

    /// Prepares to parse the file from its beginning, because it was rewritten at some point after
    /// `time`.
    fn restart(&mut self, time: u64, history: &mut dyn Journal);

    /// Returns how many bytes have been skipped as invalid.
    fn junk(&self) -> u64;

    /// Returns the time up to which the history is known, given that everything that the JIT
    /// reported before `complete` has been read.
    fn known_until(&self, complete: u64) -> u64;

    /// Returns how far [`Self::known_until`] should be past a sample's time before the sample is
    /// named. This allows for a JIT that reports a load after the code has run.
    fn lateness(&self) -> u64 {
        0
    }
}

/// An open file that a JIT may still be writing, and the position up to which it has been read.
///
/// Each call of [`Self::read_new`] passes the new bytes to the parser `F`. Afterwards,
/// [`Self::known_until`] says which sample times the file can answer for.
pub struct Tail<F> {
    file: File,
    pub format: F,
    offset: u64,
    /// The bytes just before `offset`, at most [`LAST_BYTES`] of them.
    last_bytes: Vec<u8>,
    /// The file's length and modification time at the last read.
    stamp: (u64, Option<SystemTime>),
    /// Whether the file had been unlinked at the last read.
    pub is_deleted: bool,
    /// Bytes that have been read but not parsed, because they are only the beginning of a record.
    pending: Vec<u8>,
    /// The writer does not wait for whole blocks. That is known of its runtime, or the file has been
    /// seen with a length that is not a multiple of [`BLOCK_BYTES`].
    pub is_unbuffered: bool,
    /// Whether the last read got everything that the writer had reported, with nothing left in a
    /// buffer.
    was_complete: bool,
    /// Everything that the JIT reported before this time has been read.
    complete: u64,
}

impl<F: Format> Tail<F> {
    /// Begins to follow `file`. The caller knows that nothing was written to it before the time
    /// `absent`.
    pub fn new(file: File, format: F, absent: u64) -> Self {
        Self {
            file,
            format,
            offset: 0,
            last_bytes: Vec::new(),
            stamp: (0, None),
            is_deleted: false,
            pending: Vec::new(),
            is_unbuffered: false,
            was_complete: true,
            complete: absent,
        }
    }

    /// Returns the time up to which the file gives a full account of the process's code.
    pub fn known_until(&self) -> u64 {
        self.format.known_until(self.complete)
    }

    /// Reads up to [`READ_BYTES`] of new data into `history`, and returns whether that reached the
    /// end of the file. `is_dead` says that the writer has exited. An error says why the file must
    /// be given up, in words that follow its path.
    pub fn read_new(&mut self, is_dead: bool, history: &mut dyn Journal) -> Result<bool, String> {
        let explain = |error: io::Error| format!("cannot be read: {error}");
        let began = clock::now();
        let stat = self.file.metadata().map_err(explain)?;
        self.is_deleted = stat.nlink() == 0;
        let stamp = (stat.len(), stat.modified().ok());
        if std::mem::replace(&mut self.stamp, stamp) != stamp && self.was_rewritten() {
            self.format.restart(self.complete, history);
            (self.offset, self.last_bytes, self.pending) = Default::default();
        }
        let length = stat.len().saturating_sub(self.offset);
        let old = self.pending.len();
        self.pending
            .resize(old + length.min(READ_BYTES) as usize, 0);
        let got = match &mut self.pending[old..] {
            [] => 0,
            room => self.file.read_at(room, self.offset).map_err(explain)?,
        };
        self.pending.truncate(old + got);
        self.offset += got as u64;
        if got > 0 {
            self.last_bytes = self.pending[self.pending.len().saturating_sub(LAST_BYTES)..].into();
        }
        let is_all = got as u64 == length || got == 0;
        let ends_mid_block = is_all && self.offset % BLOCK_BYTES != 0;

        let mut batch = Batch {
            after: self.complete,
            before: clock::now(),
            last_after: self.complete,
            is_final: is_dead && ends_mid_block,
        };
        let modified = clock::modified(&stat);
        let latest = modified + clock::STAMP_ERROR;
        // The modification time narrows the interval, unless it lies outside the interval. In that
        // case it comes from another clock, or the file was written earlier and renamed into place.
        if got > 0 && latest >= batch.after && modified <= batch.before {
            batch.before = batch.before.min(latest);
            // Bytes that first appear after an exit may have waited in a buffer, so the
            // modification time does not say when their code was loaded.
            if ends_mid_block && self.was_complete && !is_dead {
                batch.last_after = batch.after.max(modified);
            }
        }
        let used = self.format.read(&self.pending, batch, history)?;
        self.pending.drain(..used);
        if self.format.junk() > MAX_JUNK_BYTES {
            return Err(format!("has over {} MiB of junk", MAX_JUNK_BYTES >> 20));
        }
        if self.offset > MAX_SPARSE_BYTES && stat.blocks() * 512 < self.offset / MAX_COMPRESSION {
            return Err("is almost all holes".into());
        }

        self.is_unbuffered |= ends_mid_block;
        // A writer that was killed may have lost its buffer, even if its last block happens to end
        // with a whole record.
        let is_flushed = self.is_unbuffered || (is_dead && self.offset == 0);
        self.was_complete = is_all && self.pending.is_empty() && is_flushed;
        if self.was_complete {
            self.complete = if is_dead { u64::MAX } else { began };
        }
        Ok(is_all)
    }

    /// Returns whether the bytes last read are missing from the file, or have changed.
    fn was_rewritten(&self) -> bool {
        let mut bytes = [0; LAST_BYTES];
        let bytes = &mut bytes[..self.last_bytes.len()];
        let read = (self.file).read_exact_at(bytes, self.offset - bytes.len() as u64);
        read.is_err() || *bytes != self.last_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A format in which each byte is a whole record.
    struct Bytes;

    impl Format for Bytes {
        fn read(&mut self, bytes: &[u8], _: Batch, _: &mut dyn Journal) -> Result<usize, String> {
            Ok(bytes.len())
        }

        fn restart(&mut self, _: u64, _: &mut dyn Journal) {}

        fn junk(&self) -> u64 {
            0
        }

        fn known_until(&self, complete: u64) -> u64 {
            complete
        }
    }

    #[test]
    fn whole_blocks_are_not_taken_for_all_that_a_dead_writer_had() {
        for (length, known_until) in [(8191, u64::MAX), (8192, 7)] {
            let file = tempfile::tempfile().unwrap();
            file.set_len(length).unwrap();
            let mut tail = Tail::new(file, Bytes, 7);
            assert_eq!(tail.read_new(true, &mut Vec::new()), Ok(true));
            assert_eq!(tail.known_until(), known_until);
        }
    }
}
