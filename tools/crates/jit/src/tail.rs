// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows a file as it grows, and judges how far behind its writer it may be.
//!
//! Node and Python pass their jitdump through a 2 MB stdio buffer, so the absence of a record
//! proves nothing: an address may have changed hands long ago. Such a file ends on a block
//! boundary, and nearly always inside a record. One that is written promptly ends with a whole
//! record, at any length.

use crate::clock;
use crate::history::History;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

/// stdio writes whole multiples of this until it is flushed.
const BLOCK_BYTES: u64 = 4096;
/// What one look reads at most, so that the recorder soon gets back to its samples.
const LOOK_BYTES: u64 = 4 << 20;
/// How much is kept of what was last read, to notice a file that was written anew.
const LAST_BYTES: usize = 64;
/// A file that holds this much that cannot be read is given up.
const MAX_JUNK_BYTES: u64 = 16 << 20;

/// What is known about the bytes that a [`Format`] is given.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// They were written after this time.
    pub after: u64,
    /// They were written before this time.
    pub before: u64,
    /// The last of them was written after this time.
    pub last_after: u64,
    /// Nothing will follow, so a record that is cut off stays so.
    pub is_final: bool,
}

/// A kind of file.
pub trait Format {
    /// Reads the whole records at the front of `bytes`, and returns their length.
    fn read(&mut self, bytes: &[u8], batch: Batch, history: &mut History) -> Result<usize, String>;

    /// Expects the beginning of a file again, after it was rewritten since `time`.
    fn restart(&mut self, time: u64, history: &mut History);

    /// How many bytes were passed over because they made no sense.
    fn junk(&self) -> u64;

    /// The time up to which everything is known, if all that the JIT reported before `complete`
    /// has been read.
    fn settled(&self, complete: u64) -> u64;

    /// How long after that an address without a name may yet get one.
    fn lateness(&self) -> u64 {
        0
    }
}

/// A file that is being read.
pub struct Tail<F> {
    file: File,
    pub format: F,
    offset: u64,
    last_bytes: Vec<u8>,
    /// Its length and modification time at the last look.
    stamp: (u64, Option<SystemTime>),
    /// Whether it had no name then.
    pub is_deleted: bool,
    /// The beginning of a record.
    pending: Vec<u8>,
    /// Its length was once no multiple of a block, so its writer does not wait for whole ones.
    is_unbuffered: bool,
    /// Whether the last look found its writer holding nothing back.
    was_complete: bool,
    /// All that was reported before this time has been read.
    complete: u64,
}

impl<F: Format> Tail<F> {
    /// Follows a file that nothing was written to before the time `absent`.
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

    /// Everything up to this time is known.
    pub fn settled(&self) -> u64 {
        self.format.settled(self.complete)
    }

    /// Reads what is new, and returns whether that was all. `is_over`: its writer has exited.
    pub fn look(&mut self, is_over: bool, history: &mut History) -> Result<bool, String> {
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
            .resize(old + length.min(LOOK_BYTES) as usize, 0);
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
        let is_ragged = is_all && self.offset % BLOCK_BYTES != 0;

        let mut batch = Batch {
            after: self.complete,
            before: clock::now(),
            last_after: self.complete,
            is_final: is_over && is_ragged,
        };
        let modified = clock::modified(&stat);
        let latest = modified + clock::STAMP_ERROR;
        // A time that contradicts our own is from another clock, or the file was renamed.
        if got > 0 && latest >= batch.after && modified <= batch.before {
            batch.before = batch.before.min(latest);
            // What is first seen after an exit may have waited in a buffer until then.
            if is_ragged && self.was_complete && !is_over {
                batch.last_after = batch.after.max(modified);
            }
        }
        let used = self.format.read(&self.pending, batch, history)?;
        self.pending.drain(..used);
        if self.format.junk() > MAX_JUNK_BYTES {
            return Err(format!("has over {} MiB of junk", MAX_JUNK_BYTES >> 20));
        }
        if history.is_full() {
            let limit = History::MAX_BYTES >> 30;
            return Err(format!(
                "takes more than {limit} GiB to follow; record for less long"
            ));
        }

        self.is_unbuffered |= is_ragged;
        // The last block of a writer that was killed can end with a record by chance.
        let is_flushed = self.is_unbuffered || (is_over && self.offset == 0);
        self.was_complete = is_all && self.pending.is_empty() && is_flushed;
        if self.was_complete {
            self.complete = if is_over { u64::MAX } else { began };
        }
        Ok(is_all)
    }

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

    /// Each byte is a record.
    struct Bytes;

    impl Format for Bytes {
        fn read(&mut self, bytes: &[u8], _: Batch, _: &mut History) -> Result<usize, String> {
            Ok(bytes.len())
        }

        fn restart(&mut self, _: u64, _: &mut History) {}

        fn junk(&self) -> u64 {
            0
        }

        fn settled(&self, complete: u64) -> u64 {
            complete
        }
    }

    #[test]
    fn whole_blocks_are_not_taken_for_all_that_a_dead_writer_had() {
        for (length, settled) in [(8191, u64::MAX), (8192, 7)] {
            let file = tempfile::tempfile().unwrap();
            file.set_len(length).unwrap();
            let mut tail = Tail::new(file, Bytes, 7);
            assert_eq!(tail.look(true, &mut History::default()), Ok(true));
            assert_eq!(tail.settled(), settled);
        }
    }
}
