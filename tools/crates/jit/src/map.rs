// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a perf map: lines of `START SIZE NAME`, with the numbers in hexadecimal.

use crate::code::{Code, Texts};
use crate::history::Arrival;
use crate::journal::Journal;
use crate::tail::{Batch, Format};
use oxprof_profile::ByteSlice;

/// The rest of a longer line is skipped as invalid, which bounds the memory for an unfinished line.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The parser of one perf map.
///
/// Each line becomes a load in the [`Journal`]. A line has no timestamp, so it is dated by the
/// [`Batch`] in which it was read.
#[derive(Default)]
pub struct Map {
    texts: Texts,
    /// The total length of the lines that were not entries.
    junk: u64,
    /// The previous batch ended inside an overlong line, so the rest of that line must be skipped.
    is_skipping: bool,
    /// The time by which the latest entry had been written. No later entry is dated before it.
    newest: u64,
    /// How many of the bytes still to be read may have been written by an earlier program. A line
    /// that begins in them is loaded without its name. The line is not skipped, because it may
    /// equally describe code of this program, which must not get the name of other code.
    stale_bytes: u64,
}

impl Map {
    /// Makes a parser for a map whose first `stale_bytes` may be an earlier program's.
    pub fn new(stale_bytes: u64) -> Self {
        Self {
            stale_bytes,
            ..Self::default()
        }
    }
}

/// Splits a hexadecimal number from the front of `text`, and skips the blanks after it.
fn number(text: &[u8]) -> Option<(u64, &[u8])> {
    let (word, rest) = text.split_at(text.find_byteset(b" \t")?);
    let digits = word.strip_prefix(b"0x").or(word.strip_prefix(b"0X"));
    let digits = digits.unwrap_or(word).to_str().ok()?;
    Some((
        u64::from_str_radix(digits, 16).ok()?,
        rest.trim_ascii_start(),
    ))
}

/// Parses one line of a perf map into its start address, size and name. Returns `None` if the line
/// is not an entry.
pub fn fields(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let (start, rest) = number(line.trim_ascii())?;
    let (size, name) = number(rest)?;
    Some((start, size, name))
}

impl Format for Map {
    fn read(
        &mut self,
        bytes: &[u8],
        batch: Batch,
        history: &mut dyn Journal,
    ) -> Result<usize, String> {
        let mut used = 0;
        for line in bytes.lines_with_terminator() {
            let is_whole = line.ends_with(b"\n") || batch.is_final;
            if !is_whole && line.len() <= MAX_LINE_BYTES {
                break;
            }
            used += line.len();
            let is_stale = self.stale_bytes > 0;
            self.stale_bytes = self.stale_bytes.saturating_sub(line.len() as u64);
            let is_junk = std::mem::replace(&mut self.is_skipping, !is_whole);
            // A name that contains a newline continues on a line that is not an entry.
            let entry = fields(&line[..line.len().min(MAX_LINE_BYTES)]).filter(|_| !is_junk);
            let Some((start, size, name)) = entry else {
                self.junk += line.len() as u64;
                continue;
            };
            let code = Code {
                name: self.texts.function(if is_stale { b"" } else { name }),
                size,
                ..Code::default()
            };
            let is_last = used == bytes.len();
            let after = if is_last {
                batch.last_after
            } else {
                batch.after
            };
            self.newest = self.newest.max(batch.before);
            history.load(code, start, Arrival::between(after, self.newest));
        }
        Ok(used)
    }

    /// A rewritten map lists all the code afresh, so the old entries are invalidated.
    fn restart(&mut self, time: u64, history: &mut dyn Journal) {
        history.invalidate(time);
        (self.is_skipping, self.stale_bytes) = (false, 0);
    }

    fn junk(&self) -> u64 {
        self.junk
    }

    fn known_until(&self, complete: u64) -> u64 {
        complete
    }
}

#[cfg(test)]
mod tests;
