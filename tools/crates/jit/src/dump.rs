// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses a jitdump, and applies its loads, moves and unloads to a [`Journal`].
//!
//! Records have no marker between them, so after damage the parser must *resynchronise*. It
//! advances one byte at a time until it finds a plausible load record.

mod fields;
mod lines;

use crate::clock::{self, SECOND};
use crate::code::{Code, Lines, Texts, Unwind};
use crate::format::{self, HEAD_BYTES, HEADER_BYTES};
use crate::history::Arrival;
use crate::journal::Journal;
use crate::tail::{Batch, Format};
use fields::Fields;
use std::path::Path;

/// A record that claims to be longer than this is taken for damage.
const MAX_RECORD_BYTES: usize = 256 << 20;
/// The length of a load record up to its name: the head and the fixed fields.
const LOAD_BYTES: usize = HEAD_BYTES + 40;
/// The value in the header's padding field that marks a file as written by V8.
const V8: u32 = 0xdead_beef;
/// The addresses in the debug records of V8 and LLVM are too high by this much, the size of an ELF
/// header. They make up for a fault in old versions of `perf inject`.
const LINE_BIAS: u64 = 0x40;

/// How much longer a sample of a JVM waits, because a busy JVM reports its loads late.
const LATE_LOAD: u64 = 2 * SECOND;

/// The fields of the file header that the parser uses.
#[derive(Clone, Copy)]
struct Header {
    /// The padding field, which identifies V8 and our agent.
    writer: u32,
    pid: u32,
    /// When the file was begun. Only the agent is known to take this from the clock of the samples.
    time: u64,
}

/// The process on whose behalf a jitdump is read.
#[derive(Clone, Copy, Debug, Default)]
pub struct DumpOwner {
    /// If the process inherited the file and shares it with its parent, the process's ID in its own
    /// PID namespace. Only the loads and moves with this ID are then used.
    pub inheriting_pid: Option<u32>,
    /// When the process was created, or 0 for an inherited file. Resynchronising accepts no record
    /// from before this time.
    pub start_time: u64,
    /// The nanoseconds that the process's time namespace adds to its timestamps.
    pub clock_offset: i64,
    /// Whether the process's JIT is LLVM's; see [`is_from_llvm`].
    pub uses_llvm: bool,
}

/// Returns whether LLVM wrote the jitdump at `path`. The file has no mark of its writer, but LLVM
/// always makes a directory for it whose name begins in the same way.
pub fn is_from_llvm(path: &Path) -> bool {
    let directory = path.parent().and_then(Path::file_name);
    directory.is_some_and(|name| name.as_encoded_bytes().starts_with(b"llvm-IR-jit-"))
}

/// The parser of one jitdump.
///
/// A [`Tail`](crate::tail::Tail) feeds the parser the file's bytes as they appear. Source lines,
/// unwind information and the agent's earliest time each come in a record of their own before the
/// load that they describe, so the parser keeps them until that load arrives.
#[derive(Default)]
pub struct Dump {
    owner: DumpOwner,
    header: Option<Header>,
    texts: Texts,
    /// The line table for the next load, with the address of the code that it describes.
    lines: Option<(u64, Box<Lines>)>,
    /// The unwind information for the next load.
    unwind: Option<Unwind>,
    /// The earliest time at which the code of the next load may have run.
    earliest: Option<u64>,
    /// The time of the newest record.
    newest: u64,
    /// The parser has met damage, so the next bytes may be the middle of a record.
    in_resync: bool,
    /// How many bytes were skipped while resynchronising.
    junk: u64,
}

/// The fields with which every record begins. `length` includes the head itself.
struct Head {
    kind: u32,
    length: usize,
    time: u64,
}

impl Dump {
    pub fn new(owner: DumpOwner) -> Self {
        Self {
            owner,
            ..Self::default()
        }
    }

    /// Returns the file header if our JVMTI agent wrote the file.
    fn agent(&self) -> Option<Header> {
        self.header.filter(|header| header.writer == format::AGENT)
    }

    /// Converts a timestamp from the process's time namespace to the clock of the samples.
    fn time(&self, stamp: u64) -> u64 {
        stamp.saturating_add_signed(self.owner.clock_offset.saturating_neg())
    }

    /// Parses the file header and returns its length, or `None` if `bytes` does not hold all of it
    /// yet. The error says why the file cannot be used, in words that follow its path.
    fn read_header(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        let mut fields = Fields(bytes);
        let (Some([magic, version, length, _machine, writer, pid]), Some([time, flags])) =
            (fields.u32s(), fields.u64s())
        else {
            return Ok(None);
        };
        let length = length as usize;
        if magic != format::MAGIC || !(HEADER_BYTES..=MAX_RECORD_BYTES).contains(&length) {
            return Err("is not a jitdump file".into());
        }
        if version > 2 {
            return Err(format!("has version {version}, and only 1 and 2 are known"));
        }
        if flags != 0 {
            return Err(
                "has times from the CPU's own counter; unset JITDUMP_USE_ARCH_TIMESTAMP".into(),
            );
        }
        if bytes.len() < length {
            return Ok(None);
        }
        let time = self.time(time);
        self.header = Some(Header { writer, pid, time });
        Ok(Some(length))
    }

    /// Parses the head at the front of `bytes`. Returns `None` if no record can begin there,
    /// because the kind or length is implausible or the time is after `max_time`.
    fn head(&self, bytes: &[u8], max_time: u64) -> Option<Head> {
        let mut fields = Fields(bytes);
        let ([kind, length], [time]) = (fields.u32s()?, fields.u64s()?);
        let (length, time) = (length as usize, self.time(time));
        if kind > 0xff || !(HEAD_BYTES..=MAX_RECORD_BYTES).contains(&length) || time > max_time {
            return None;
        }
        if self.in_resync {
            // Only a load has enough checkable fields to be told from random bytes.
            let ([pid, _], [_, _, size, _]) = (fields.u32s()?, fields.u64s()?);
            let is_known = Some(pid) == self.header.map(|header| header.pid)
                || Some(pid) == self.owner.inheriting_pid;
            let is_load = kind == format::LOAD && size < length as u64;
            if !is_known || !is_load || time < self.owner.start_time {
                return None;
            }
        }
        Some(Head { kind, length, time })
    }

    /// Applies one record to `history`, or keeps it for the next load. Returns `None` if the record
    /// is too short for its kind.
    fn record(
        &mut self,
        head: &Head,
        mut body: Fields<'_>,
        history: &mut dyn Journal,
    ) -> Option<()> {
        match head.kind {
            format::LOAD => {
                let (lines, unwind) = (self.lines.take(), self.unwind.take());
                let arrival = self.arrival(head.time);
                let ([pid, _], [_, start, size, _]) = (body.u32s()?, body.u64s()?);
                let name = body.text().unwrap_or_default();
                if self.is_wanted(pid) {
                    let code = Code {
                        name: self.texts.function(name),
                        size,
                        unwind,
                        lines: lines.filter(|lines| lines.0 == start).map(|lines| lines.1),
                    };
                    history.load(code, start, arrival);
                }
            }
            format::MOVE => {
                let ([pid, _], [_, from, to, size]) = (body.u32s()?, body.u64s()?);
                if self.is_wanted(pid) {
                    history.relocate(from, to, size, head.time);
                }
            }
            format::DEBUG_INFO => {
                let [start, count] = body.u64s()?;
                if count == 0 && body.0.starts_with(&format::UNLOAD_TAG) {
                    history.unload(start, head.time);
                } else if count == 0 && body.0.starts_with(&format::EARLIEST_TAG) {
                    let [_tag, earliest] = body.u64s()?;
                    self.earliest = Some(self.time(earliest));
                } else {
                    let is_v8 = self.header.is_some_and(|header| header.writer == V8);
                    let is_biased = is_v8 || self.owner.uses_llvm;
                    let base = start.wrapping_add(if is_biased { LINE_BIAS } else { 0 });
                    let lines = lines::read(body, base, count, &mut self.texts);
                    self.lines = lines.map(|lines| (start, Box::new(lines)));
                }
            }
            format::UNWIND_INFO => self.unwind = unwind(body),
            // The agent writes this record when it stops while the JVM runs on. Other JITs write it
            // as they exit, when their code may still run a little, so their names stay valid.
            format::CLOSE if self.agent().is_some() => history.invalidate(head.time),
            _ => {}
        }
        Some(())
    }

    /// Returns whether a record with this `pid` describes the owner's code. A forked child may go
    /// on writing to its parent's file, under its own ID.
    fn is_wanted(&self, pid: u32) -> bool {
        match self.owner.inheriting_pid {
            Some(own) => pid == own,
            None => {
                pid == 0
                    || self
                        .header
                        .is_some_and(|header| [0, pid].contains(&header.pid))
            }
        }
    }

    /// Works out when the code of a load with the timestamp `time` came to its address. A JVM
    /// reports a load after the code has begun to run. Other JITs' timestamps are taken as exact.
    fn arrival(&mut self, time: u64) -> Arrival {
        let Some(header) = self.agent() else {
            return Arrival::at(time);
        };
        // No load is dated before the agent began, because other code may have come and gone
        // unreported until then.
        let bound = |earlier: u64| earlier.max(header.time).min(time);
        let earliest = self.earliest.take().unwrap_or(time);
        Arrival {
            // Code can run a moment before the compiler queues its event.
            if_vacant: bound(earliest.saturating_sub(format::WAKE_TIME)),
            earliest: bound(earliest),
            certain: time,
        }
    }
}

/// Parses the body of an unwind record. The specification puts `.eh_frame_hdr` before `.eh_frame`,
/// but the JITs and perf put it after.
fn unwind(mut body: Fields<'_>) -> Option<Unwind> {
    let [length, header_length, _mapped] = body.u64s()?;
    let data = body.0.get(..usize::try_from(length).ok()?)?;
    let (frame, header) = data.split_at(length.checked_sub(header_length)? as usize);
    Some(Unwind {
        eh_frame: frame.into(),
        eh_frame_hdr: header.into(),
    })
}

impl Format for Dump {
    fn read(
        &mut self,
        bytes: &[u8],
        batch: Batch,
        history: &mut dyn Journal,
    ) -> Result<usize, String> {
        let max_time = clock::now() + SECOND;
        let mut rest = bytes;
        let needed = |in_resync| if in_resync { LOAD_BYTES } else { HEAD_BYTES };
        while rest.len() >= needed(self.in_resync) {
            // A file header can appear twice: Python's forked child flushes its copy of the stdio
            // buffer, and the parent later flushes the same bytes.
            let is_repeat = !self.in_resync && rest.starts_with(&format::MAGIC.to_ne_bytes());
            if self.header.is_none() || is_repeat {
                match self.read_header(rest)? {
                    Some(length) => rest = &rest[length..],
                    None => break,
                }
                continue;
            }
            let Some(head) = self.head(rest, max_time) else {
                if self.newest == 0 && !self.in_resync && self.head(rest, u64::MAX).is_some() {
                    return Err("has times that are not those of CLOCK_MONOTONIC".into());
                }
                (self.lines, self.unwind, self.earliest) = (None, None, None);
                self.in_resync = true;
                self.junk += 1;
                rest = &rest[1..];
                continue;
            };
            let is_cut = rest.len() < head.length;
            if is_cut && !batch.is_final {
                break;
            }
            // The skipped bytes may have held records that replaced any of the code. Nothing was
            // missed if this record is no newer than those already read, because the file is then
            // repeating itself.
            if std::mem::take(&mut self.in_resync) && head.time > self.newest {
                history.invalidate(self.newest);
            }
            let (record, after) = rest.split_at(head.length.min(rest.len()));
            rest = after;
            match self.record(&head, Fields(&record[HEAD_BYTES..]), history) {
                Some(()) => self.newest = self.newest.max(head.time),
                None => self.in_resync = !is_cut,
            }
        }
        if batch.is_final {
            rest = &[];
        }
        Ok(bytes.len() - rest.len())
    }

    fn restart(&mut self, time: u64, history: &mut dyn Journal) {
        history.invalidate(time.max(self.newest));
        *self = Self::new(self.owner);
    }

    fn junk(&self) -> u64 {
        self.junk
    }

    fn known_until(&self, complete: u64) -> u64 {
        match self.agent() {
            _ if self.in_resync => self.newest,
            Some(_) if complete < u64::MAX => {
                complete.max(self.newest).saturating_sub(format::WAKE_TIME)
            }
            _ => complete.max(self.newest),
        }
    }

    fn lateness(&self) -> u64 {
        self.agent().map_or(0, |_| LATE_LOAD)
    }
}

#[cfg(test)]
mod tests;
