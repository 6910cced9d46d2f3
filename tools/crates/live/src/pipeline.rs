// SPDX-License-Identifier: MIT OR Apache-2.0

//! From the bytes of a live stream to named samples. It knows nothing of the control files.

use crate::cookies::Lender;
use crate::files::Files;
use crate::unwinding::Unwinding;
use anyhow::{Context, Result};
use oxprof_abi::Frame;
use oxprof_host::process::ProcDir;
use oxprof_jit::{Jit, Process};
use oxprof_profile::{Profile, Sink};
use oxprof_stream::{Buffer, Decoder, Held, Malformed, Record, Stranger};
use oxprof_symbols::{Cache, Image};
use rustix::time::{ClockId, clock_gettime};
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// How many reads one call makes, so that its caller gets a turn however fast samples come.
const MAX_READS: usize = 8;
/// How soon to look again for the files that samples wait for.
const FILE_PAUSE: Duration = Duration::from_millis(50);

/// Decodes a live stream, and finds the names and command lines that it lacks.
pub struct Pipeline {
    /// What holds the profile.
    pub decoder: Decoder,
    /// What the user calls each of the driver's events.
    pub event_names: Vec<(u8, String)>,
    /// Whether to look up the command lines of processes that were already running.
    pub arguments: bool,
    /// Holds the samples that have anonymous frames, until their JIT has named those.
    pub jit: Jit<Held>,
    pub(crate) unwinding: Unwinding,
    buffer: Buffer,
    files: Files,
    /// When it was made, in nanoseconds of `CLOCK_BOOTTIME`.
    made: u64,
}

impl Pipeline {
    /// For a stream whose sampling has just begun, and whose files `lender` opens.
    /// `cache` keeps copies of them for `annotate`.
    pub fn new(lender: Arc<dyn Lender>, cache: Option<Cache>) -> Self {
        let now = clock_gettime(ClockId::Boottime);
        let mut decoder = Decoder::live();
        (decoder.hold.anonymous, decoder.hold.attachments) = (true, true);
        Self {
            decoder,
            jit: Jit::default(),
            event_names: Vec::new(),
            arguments: true,
            unwinding: Unwinding::new(Arc::downgrade(&lender)),
            buffer: Buffer::default(),
            files: Files::new(lender, cache),
            made: now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64,
        }
    }

    /// Has the debug files of what is sampled from now on looked for in `dirs` as well.
    pub fn set_symbol_dirs(&mut self, dirs: Vec<PathBuf>) {
        self.files.opener.set_symbol_dirs(dirs);
    }

    /// Hands `sink` the samples that can be read without waiting. Returns whether more may come.
    pub fn pump<S: Sink + ?Sized>(&mut self, mut stream: impl Read, sink: &mut S) -> Result<bool> {
        self.files.collect(&mut self.decoder);
        let mut open = true;
        for _ in 0..MAX_READS {
            match self.buffer.fill(&mut stream) {
                Ok(0) => open = false,
                Ok(_) => self.decode(sink)?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error).context("cannot read the driver's stream"),
            }
            if !open {
                break;
            }
        }
        for stranger in self.decoder.take_strangers() {
            self.introduce(&stranger);
        }
        self.unwind(sink, false)?;
        self.jit.poll(&mut self.decoder.profile);
        self.release(sink)?;
        Ok(open)
    }

    /// How soon [`Self::pump`] should be called again, even if the stream has nothing new.
    pub fn pause(&self) -> Option<Duration> {
        let for_files = self.unwinding.is_waiting().then_some(FILE_PAUSE);
        for_files.into_iter().chain(self.jit.pause()).min()
    }

    /// Passes on the samples that were held back, to `sink` or to their JIT.
    fn unwind<S: Sink + ?Sized>(&mut self, sink: &mut S, hurry: bool) -> Result<()> {
        let is_anonymous = |&frame: &u64| matches!(Frame::of(frame), Frame::Anonymous(_));
        while let Some(held) = (self.unwinding).next(&mut self.decoder, &mut self.files, hurry) {
            if held.attachments.is_empty() && !held.user.iter().any(is_anonymous) {
                self.decoder.release(&held, |_, _| None, sink)?;
            } else {
                self.jit.hold(&{ held.task }, held.time, held.bytes(), held);
            }
        }
        Ok(())
    }

    /// Hands `sink` the samples that wait for a file or a JIT as well, as far as they are known now.
    pub fn hurry<S: Sink + ?Sized>(&mut self, sink: &mut S) -> Result<()> {
        self.unwind(sink, true)?;
        self.jit.hurry();
        self.release(sink)
    }

    fn release<S: Sink + ?Sized>(&mut self, sink: &mut S) -> Result<()> {
        while let Some((mut held, mut namer)) = self.jit.take() {
            (self.unwinding).finish_with(&mut held, &self.decoder, &self.files, &namer);
            let name = |profile: &mut Profile, address| Some(namer.locate(profile, address));
            self.decoder.release(&held, name, sink)?;
        }
        Ok(())
    }

    fn decode<S: Sink + ?Sized>(&mut self, sink: &mut S) -> Result<()> {
        let mut watch = |decoder: &mut Decoder, record: &Record<'_>| match record {
            Record::Cookie(cookie) => self.files.open(decoder, cookie),
            Record::Event { number, .. } => {
                let name = self.event_names.iter().find(|(known, _)| known == number);
                if let (Some(event), Some((_, name))) = (decoder.event(*number), name) {
                    decoder.profile.events[event].name.clone_from(name);
                }
            }
            &Record::Fork {
                time,
                pid,
                parent,
                start_time,
                parent_start_time,
                exec_count,
            } => {
                let parent = Process::new(parent, parent_start_time).image(exec_count);
                self.jit
                    .resolver
                    .fork(time, Process::new(pid, start_time), parent);
            }
            &Record::Exec {
                time,
                pid,
                start_time,
                exec_count,
                ..
            } => {
                let image = Process::new(pid, start_time).image(exec_count);
                self.jit.resolver.exec(time, image);
            }
            &Record::Exit {
                time,
                pid,
                start_time,
            } => {
                self.jit.resolver.exit(time, Process::new(pid, start_time));
            }
            _ => {}
        };
        let fed = self.decoder.feed(&mut self.buffer, sink, &mut watch);
        fed.map_err(|error| match error.is::<Malformed>() {
            true => error.context("the driver's stream is faulty; load the module of this oxprof"),
            false => error,
        })
    }

    fn introduce(&mut self, stranger: &Stranger) -> Option<()> {
        let pid = stranger.key.pid;
        let process = ProcDir::open(pid).ok()?;
        let arguments = match self.arguments {
            true => process.read_at_most("cmdline", oxprof_abi::limit::MAX_ARGUMENT_BYTES as u64),
            false => Vec::new(),
        };
        // Read second, it shows whether the ID has passed to another process or program.
        let now = process.stat().filter(|now| now.start <= self.made)?;
        if stranger
            .name
            .as_ref()
            .is_none_or(|name| now.name.starts_with(name))
        {
            self.decoder.introduce(stranger.key, now.parent, &arguments);
        }
        Some(())
    }

    /// The image of a cookie's file, once it has been read.
    pub fn image(&self, cookie: u32) -> Option<&Arc<Image>> {
        self.files.image(self.decoder.file(cookie)?)
    }

    /// Names the new locations. It passes over symbol tables, so call it seldom.
    pub fn name(&mut self) {
        self.decoder.settle();
        self.files.name(&mut self.decoder);
    }

    /// After the end of the stream: waits for the last files, and names all that can be named.
    pub fn finish<S: Sink + ?Sized>(mut self, sink: &mut S) -> Result<Profile> {
        self.files.wait(&mut self.decoder);
        self.hurry(sink)?;
        self.name();
        self.unwinding.finish(&mut self.decoder.profile);
        self.jit.finish(&mut self.decoder.profile);
        self.decoder.profile.counts.cut = !self.decoder.has_ended();
        Ok(self.decoder.profile)
    }
}
