// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts the bytes of a stream into records.

use crate::{Malformed, Record};
use oxprof_abi::{Head, MAGIC, Sample, StackEnd, kind};
use std::io::{self, Read};

/// The most that is read at once. It is small enough to stay in the processor's cache.
const READ_BYTES: usize = 128 << 10;

const _: () = assert!(cfg!(target_endian = "little"), "words are read in place");

/// A source of typed records, which is all that a [`Decoder`](crate::Decoder) needs of its input.
///
/// [`Buffer`] gets its records by parsing the driver's stream. Another source can build its records
/// in any way, and needs to implement only [`Self::next_record`].
pub trait Records {
    /// Takes the next record. `None` means that there is no whole record at present.
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed>;

    /// Offers the records that come next for decoding in bulk. This is only a faster way to take
    /// them: whatever is not taken from the run still comes from [`Self::next_record`].
    fn sample_run(&mut self) -> Option<SampleRun<'_>> {
        None
    }
}

/// The part of a stream that has been read but not yet taken as records.
///
/// A read may end in the middle of a record, or even of a word. The buffer keeps such a remainder
/// for the next [`Self::fill`]. Records borrow from the buffer, so no frame or text is copied.
pub struct Buffer {
    words: Vec<u64>,
    /// How many of `words` have been taken as records.
    used: usize,
    /// How many bytes of `words` hold input.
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
    /// Reads from `input` once, and returns the number of bytes, which is 0 at the end of `input`.
    /// Take every whole record before calling this again.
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

    /// How many bytes of the stream have been taken as records.
    pub fn position(&self) -> u64 {
        self.base + 8 * self.used as u64
    }
}

impl Records for Buffer {
    #[inline(always)]
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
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
        Record::parse(head, body).map(Some)
    }

    #[inline]
    fn sample_run(&mut self) -> Option<SampleRun<'_>> {
        let words = &self.words[self.used..self.filled / 8];
        let used = &mut self.used;
        (Head(*words.first()?).kind() == kind::SAMPLE).then_some(SampleRun { words, used })
    }
}

/// The samples at the front of a [`Buffer`], ready to be decoded in bulk.
///
/// While one thread keeps running, the driver sends nothing but sample records. They are most of
/// any stream, and reading them in one tight loop saves building a [`Record`] for each.
pub struct SampleRun<'a> {
    /// The words that have not been taken. The first is the head of a record.
    words: &'a [u64],
    /// The buffer's count of the words that have been taken.
    used: &'a mut usize,
}

impl SampleRun<'_> {
    /// Shows `accept` the time, the stack's end, the kernel frames and the user frames of each
    /// sample, and takes the sample if `accept` returns true. The run also ends before any record
    /// that is not a whole sample of `event` without attachments.
    #[inline(always)]
    pub(crate) fn take_while(
        self,
        event: u8,
        mut accept: impl FnMut(u64, StackEnd, &[u64], &[u64]) -> bool,
    ) {
        let mut rest = self.words;
        'heads: while let Some(&head) = rest.first() {
            let length = Head(head).words();
            let detail = Sample::of(Head(head));
            let is_plain = Head(head).kind() == kind::SAMPLE
                && detail.event == event
                && length == 2 + detail.kernel_frames + detail.user_frames;
            let Some(end) = StackEnd::from_code(detail.end).filter(|_| is_plain) else {
                break;
            };
            // Samples with equally deep stacks have equal heads, which need no second check.
            loop {
                let Some((&[same, time, ref frames @ ..], after)) = rest.split_at_checked(length)
                else {
                    break 'heads;
                };
                if same != head {
                    break;
                }
                let (kernel, user) = frames.split_at(detail.kernel_frames);
                if !accept(time, end, kernel, user) {
                    break 'heads;
                }
                rest = after;
            }
        }
        *self.used += self.words.len() - rest.len();
    }
}
