// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a jitdump file, and finds its place again after damage.

mod fields;
mod lines;

use crate::clock::{self, SECOND};
use crate::code::{Code, Lines, Texts, Unwind};
use crate::format::{self, HEAD_BYTES, HEADER_BYTES};
use crate::history::{Arrival, History};
use crate::tail::{Batch, Format};
use fields::Fields;

/// Anything longer is damage.
const MAX_RECORD_BYTES: usize = 256 << 20;
/// A load's head and fixed fields.
const LOAD_BYTES: usize = HEAD_BYTES + 40;
/// What V8 puts in the header's padding.
const V8: u32 = 0xdead_beef;
/// V8 gives its lines addresses that are too high by the size of an ELF header.
const V8_LINE_BIAS: u64 = 0x40;

/// How long a report from a JVM that has fallen behind is waited for.
const LATE_LOAD: u64 = 2 * SECOND;

#[derive(Clone, Copy)]
struct Header {
    writer: u32,
    pid: u32,
    /// On the samples' clock only if the agent wrote it.
    time: u64,
}

/// The process whose code is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct DumpOwner {
    /// Its ID as it knows it, if the file is one that it inherited and shares with its parent.
    pub inheriting_pid: Option<u32>,
    /// When it, or the parent whose file this is, began.
    pub start_time: u64,
    /// What its time namespace adds to the clock.
    pub clock_offset: i64,
}

pub struct Dump {
    owner: DumpOwner,
    header: Option<Header>,
    texts: Texts,
    /// For the next load, with the address that they are meant for.
    lines: Option<(u64, Box<Lines>)>,
    unwind: Option<Unwind>,
    earliest: Option<u64>,
    /// The time of the newest record.
    newest: u64,
    /// The bytes ahead may be the middle of a record.
    is_lost: bool,
    junk: u64,
}

struct Head {
    kind: u32,
    length: usize,
    time: u64,
}

impl Dump {
    pub fn new(owner: DumpOwner) -> Self {
        Self {
            owner,
            header: None,
            texts: Texts::default(),
            lines: None,
            unwind: None,
            earliest: None,
            newest: 0,
            is_lost: false,
            junk: 0,
        }
    }

    fn agent(&self) -> Option<Header> {
        self.header.filter(|header| header.writer == format::AGENT)
    }

    fn time(&self, stamp: u64) -> u64 {
        stamp.saturating_add_signed(self.owner.clock_offset.saturating_neg())
    }

    /// Returns the header's length, once it is all there.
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

    /// The head of the record at the front of `bytes`, if it can be one.
    fn head(&self, bytes: &[u8], horizon: u64) -> Option<Head> {
        let mut fields = Fields(bytes);
        let ([kind, length], [time]) = (fields.u32s()?, fields.u64s()?);
        let (length, time) = (length as usize, self.time(time));
        if kind > 0xff || !(HEAD_BYTES..=MAX_RECORD_BYTES).contains(&length) || time > horizon {
            return None;
        }
        if self.is_lost {
            // Only a load says enough to be told from chance.
            let ([pid, _], [_, _, size, _]) = (fields.u32s()?, fields.u64s()?);
            let is_known = Some(pid) == self.header.map(|header| header.pid)
                || Some(pid) == self.owner.inheriting_pid;
            let is_sound = kind == format::LOAD && size < length as u64;
            if !is_known || !is_sound || time < self.owner.start_time {
                return None;
            }
        }
        Some(Head { kind, length, time })
    }

    /// `None` if the record is too short for its kind.
    fn record(&mut self, head: &Head, mut body: Fields<'_>, history: &mut History) -> Option<()> {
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
                    history.shift(from, to, size, head.time);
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
                    let base = start.wrapping_add(if is_v8 { V8_LINE_BIAS } else { 0 });
                    let lines = lines::read(body, base, count, &mut self.texts);
                    self.lines = lines.map(|lines| (start, Box::new(lines)));
                }
            }
            format::UNWIND_INFO => self.unwind = unwind(body),
            // Others write this on their way out, when their code may still run a little.
            format::CLOSE if self.agent().is_some() => history.wipe(head.time),
            _ => {}
        }
        Some(())
    }

    /// A forked child may go on writing to its parent's file, under its own ID.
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

    fn arrival(&mut self, time: u64) -> Arrival {
        let Some(header) = self.agent() else {
            return Arrival::at(time);
        };
        // Code may have come and gone unseen before the agent began.
        let bound = |earlier: u64| earlier.max(header.time).min(time);
        let earliest = self.earliest.take().unwrap_or(time);
        Arrival {
            // Code can run a moment before the compiler queues its event.
            free: bound(earliest.saturating_sub(format::WAKE_TIME)),
            taken: bound(earliest),
            certain: time,
        }
    }
}

/// The specification puts the header first, but every writer and perf put it last.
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
    fn read(&mut self, bytes: &[u8], batch: Batch, history: &mut History) -> Result<usize, String> {
        let horizon = clock::now() + SECOND;
        let mut rest = bytes;
        while rest.len() >= if self.is_lost { LOAD_BYTES } else { HEAD_BYTES } {
            // Python's forked child writes out its copy of the buffer, and the parent does so
            // again.
            let is_repeat = !self.is_lost && rest.starts_with(&format::MAGIC.to_ne_bytes());
            if self.header.is_none() || is_repeat {
                match self.read_header(rest)? {
                    Some(length) => rest = &rest[length..],
                    None => break,
                }
                continue;
            }
            let Some(head) = self.head(rest, horizon) else {
                if self.newest == 0 && !self.is_lost && self.head(rest, u64::MAX).is_some() {
                    return Err("has times that are not those of CLOCK_MONOTONIC".into());
                }
                (self.lines, self.unwind, self.earliest) = (None, None, None);
                self.is_lost = true;
                self.junk += 1;
                rest = &rest[1..];
                continue;
            };
            let is_cut = rest.len() < head.length;
            if is_cut && !batch.is_final {
                break;
            }
            // Unless the file repeats itself, what was lost may have displaced anything.
            if std::mem::take(&mut self.is_lost) && head.time > self.newest {
                history.wipe(self.newest);
            }
            let (record, after) = rest.split_at(head.length.min(rest.len()));
            rest = after;
            match self.record(&head, Fields(&record[HEAD_BYTES..]), history) {
                Some(()) => self.newest = self.newest.max(head.time),
                None => self.is_lost = !is_cut,
            }
        }
        if batch.is_final {
            rest = &[];
        }
        Ok(bytes.len() - rest.len())
    }

    fn restart(&mut self, time: u64, history: &mut History) {
        history.wipe(time.max(self.newest));
        *self = Self::new(self.owner);
    }

    fn junk(&self) -> u64 {
        self.junk
    }

    fn settled(&self, complete: u64) -> u64 {
        match self.agent() {
            _ if self.is_lost => self.newest,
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
