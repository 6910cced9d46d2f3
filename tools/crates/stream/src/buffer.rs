// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gathers reads of any size into whole records.

use crate::Malformed;
use oxprof_abi::{Head, MAGIC};
use std::io::{self, Read};

/// The most that is read at once: little enough to stay in the processor's cache.
const READ_BYTES: usize = 128 << 10;

const _: () = assert!(cfg!(target_endian = "little"), "words are read in place");

/// The part of a stream that has been read and not yet used.
pub struct Buffer {
    words: Vec<u64>,
    /// The words that have been used.
    used: usize,
    /// The bytes that have been read.
    filled: usize,
    /// The position of the first word in the stream, in bytes.
    base: u64,
}

impl Default for Buffer {
    fn default() -> Self {
        Self {
            words: vec![0; Head::MAX_WORDS + READ_BYTES / 8],
            used: 0,
            filled: 0,
            base: 0,
        }
    }
}

impl Buffer {
    /// Reads once, after every whole record has been taken. Returns 0 at the end of `input`.
    pub fn fill(&mut self, mut input: impl Read) -> io::Result<usize> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        let used = 8 * std::mem::take(&mut self.used);
        bytes.copy_within(used..self.filled, 0);
        self.filled -= used;
        self.base += used as u64;
        let read = input.read(&mut bytes[self.filled..][..READ_BYTES])?;
        self.filled += read;
        Ok(read)
    }

    /// Takes the next record, if all of it has been read: its head, and the words after that.
    #[inline(always)]
    pub fn record(&mut self) -> Result<Option<(Head, &[u64])>, Malformed> {
        if self.used == 0 && self.base == 0 && self.filled >= MAGIC.len() {
            if self.words[0] != u64::from_le_bytes(MAGIC) {
                return Err(Malformed("it does not begin as a version 2 stream does"));
            }
            self.used = 1;
        }
        let words = &self.words[..self.filled / 8];
        let Some(&head) = words.get(self.used) else {
            return Ok(None);
        };
        let head = Head(head);
        if head.words() == 0 {
            return Err(Malformed("a record has no length"));
        }
        let Some(body) = words.get(self.used + 1..self.used + head.words()) else {
            return Ok(None);
        };
        self.used += head.words();
        Ok(Some((head, body)))
    }

    /// The words that have been read and not taken. They begin with a record's head.
    pub(crate) fn unused(&self) -> &[u64] {
        &self.words[self.used..self.filled / 8]
    }

    /// Takes whole records of [`Self::unused`].
    pub(crate) fn skip(&mut self, words: usize) {
        self.used += words;
    }

    /// How many bytes of the stream have been taken.
    pub fn position(&self) -> u64 {
        self.base + 8 * self.used as u64
    }
}
