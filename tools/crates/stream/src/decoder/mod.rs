// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns records into a profile and its samples.

mod held;
mod other;
mod samples;

pub use held::{Held, Hold};

use crate::code::Code;
use crate::stacks::Interner;
use crate::tasks::Tasks;
use crate::{Buffer, ProgramKey, RawSample, Record, Stranger};
use anyhow::Result;
use oxprof_abi::{Task, kind};
use oxprof_profile::{EventId, FileId, ProcessId, Profile, Repeat, Sink, ThreadId};
use std::collections::VecDeque;

/// Reads one stream. It names kernel code, and leaves files and their code to its owner.
#[derive(Default)]
pub struct Decoder {
    /// What it has built so far.
    pub profile: Profile,
    /// Which samples to put in `held`.
    pub hold: Hold,
    /// The samples held back, in the order of the stream. They are not yet counted as recorded.
    pub held: VecDeque<Held>,
    code: Code,
    interner: Interner,
    repeats: Vec<Repeat>,
    tasks: Tasks,
    /// Each event's row and period, by its number.
    events: Vec<Option<(EventId, u64)>>,
    cpu: Option<u32>,
    task: Option<Task>,
    /// The row of `task`, once it has been sampled.
    thread: Option<ThreadId>,
    /// The sample records so far.
    samples: u64,
    live: bool,
    ended: bool,
}

impl Decoder {
    /// A decoder whose owner calls [`Self::take_strangers`] and [`Self::take_gone`].
    pub fn live() -> Self {
        let mut decoder = Self {
            live: true,
            ..Self::default()
        };
        decoder.tasks.gone = Some(Vec::new());
        decoder
    }

    /// Takes every whole record in `buffer`. Samples go to `sink`; any other record is acted on
    /// and then shown to `watch`. A fault of the stream is a [`Malformed`](crate::Malformed).
    pub fn feed<S: Sink + ?Sized>(
        &mut self,
        buffer: &mut Buffer,
        sink: &mut S,
        watch: &mut dyn FnMut(&mut Self, &Record<'_>),
    ) -> Result<()> {
        while let Some((head, body)) = buffer.record()? {
            if head.kind() == kind::SAMPLE {
                let Some(last) = self.sample(&RawSample::parse(head, body)?, sink)? else {
                    continue;
                };
                let taken = self.gather_repeats(head, buffer.unused());
                buffer.skip(taken);
                sink.repeats(&self.profile, &last, &self.repeats)?;
            } else {
                self.other(head, body, watch)?;
            }
        }
        Ok(())
    }

    /// Whether the stream's last record has been read.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// The row of the event that the driver calls `number`.
    pub fn event(&self, number: u8) -> Option<EventId> {
        Some((*self.events.get(usize::from(number))?)?.0)
    }

    /// The file that `cookie` stands for, if it has been defined or used.
    pub fn file(&self, cookie: u32) -> Option<FileId> {
        self.code.file(cookie)
    }

    /// Gives the vDSO its file, even if no frame has been in it yet.
    pub fn use_vdso(&mut self) {
        self.code
            .undefined(&mut self.profile, oxprof_abi::cookie::VDSO);
    }

    /// Charges the new frames of `cookie` to `file`, which has the same contents as its own.
    pub fn alias(&mut self, cookie: u32, file: FileId) {
        self.code.alias(cookie, file);
    }

    /// Must be called when the profile's stacks have been taken away.
    pub fn stacks_were_taken(&mut self) {
        self.interner.clear();
    }

    /// The processes met since the last call that are older than the stream.
    pub fn take_strangers(&mut self) -> Vec<Stranger> {
        std::mem::take(&mut self.tasks.strangers)
    }

    /// Gives a stranger its parent and its arguments, each ended by a NUL, unless it is known by
    /// now to have begun another program.
    pub fn introduce(&mut self, key: ProgramKey, parent: u32, arguments: &[u8]) {
        if self.tasks.is_unexplained(key) {
            self.tasks.exec(&mut self.profile, key, parent, arguments);
        }
    }

    /// The processes that have exited and been forgotten since the last call.
    pub fn take_gone(&mut self) -> Vec<ProcessId> {
        let gone = self.tasks.gone.as_mut();
        gone.map(std::mem::take).unwrap_or_default()
    }

    /// How many processes it is following.
    pub fn followed(&self) -> usize {
        self.tasks.len()
    }

    /// Fills in the command lines that processes have from their parents.
    pub fn settle(&mut self) {
        self.tasks.settle(&mut self.profile);
    }
}
