// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns records into a profile and its samples.
//!
//! [`samples`] decodes sample records, and [`other`] acts on all other records. They share three
//! pieces of state: [`tasks`] follows processes and threads, [`locations`] gives each frame its row
//! in the profile, and [`stacks`] caches whole stacks so that most samples need neither of those.
//! A sample that cannot be finished from the stream alone is handed back as an [`incomplete`] one.

mod cgroups;
mod incomplete;
mod locations;
mod other;
mod samples;
mod stacks;
mod tasks;
mod verdicts;

pub use incomplete::IncompleteSample;
pub use locations::UNVERIFIABLE;
pub use tasks::Preexisting;

use crate::{CookieRecord, Malformed, Record};
use anyhow::Result;
use locations::Locations;
use oxprof_abi::{Cookie, Task};
use oxprof_profile::{EventId, FileId, ProcessId, Profile, ProgramKey, Repeat, Sample, Sink};
use oxprof_profile::{FunctionId, Holder, ProcessKey, Stacks, Sweep, ThreadId};
use rustc_hash::FxHashMap;
use stacks::StackCache;
use tasks::Tasks;
pub use verdicts::Verdict;
use verdicts::Verdicts;

/// Builds the profile of one stream, a record at a time.
///
/// The decoder names kernel code, whose symbols are in the stream. It never opens a file, so user
/// frames stay a file and an offset until the decoder's owner names them. It keeps no sample:
/// [`Self::decode`] either hands a sample to the sink or returns it to the caller.
///
/// The default decoder is for a raw stream, and [`Self::live`] makes one for a live stream.
#[derive(Default)]
pub struct Decoder {
    /// The profile so far. To empty its stacks, use [`Self::take_stacks`].
    pub profile: Profile,
    locations: Locations,
    stack_cache: StackCache,
    verdicts: Verdicts,
    /// The samples of the latest run. The vector is kept to reuse its memory.
    repeats: Vec<Repeat>,
    tasks: Tasks,
    /// Each event's row and period, indexed by the event's number in the stream.
    events: Vec<Option<(EventId, u64)>>,
    /// The CPU that the next sample was taken on.
    cpu: Option<u32>,
    /// The task that the next sample was taken in.
    task: Option<Task>,
    /// The row of `task`, once it has been sampled.
    thread: Option<ThreadId>,
    live: bool,
    ended: bool,
    /// The number of samples at each kernel address since the owner last asked. It stays empty unless `live`.
    kernel_leaves: FxHashMap<u64, u64>,
}

/// What [`Decoder::decode`] did with a record.
pub enum Decoded<'a> {
    /// The record was this sample, of the event with this number, and the sink has been given it.
    /// More samples like it may follow, which [`Decoder::decode_run`] takes faster.
    Sample(Sample<'static>, u8),
    /// The record was a sample that the caller must pass to [`Decoder::complete`], sooner or later.
    Incomplete(IncompleteSample<'a>),
    /// The decoder has done all that the record calls for.
    Done,
}

impl Decoder {
    /// A decoder for a stream that is still being sampled. Its owner unwinds stack copies, and
    /// regularly calls [`Self::take_preexisting`] and [`Self::take_exited`].
    pub fn live() -> Self {
        let mut decoder = Self {
            live: true,
            ..Self::default()
        };
        decoder.tasks.exited = Some(Vec::new());
        decoder
    }

    /// From now on, returns the first sample of each stack as incomplete, for the owner to give it a
    /// [`Verdict`]. This is for stacks that are walked by frame pointers.
    pub fn ask_for_verdicts(&mut self) {
        self.verdicts = Verdicts::needed();
    }

    /// Acts on one record. An error is either the sink's, or a [`Malformed`] if
    /// the record contradicts those before it.
    #[inline(always)]
    pub fn decode<'a>(&mut self, record: &Record<'a>, sink: &mut dyn Sink) -> Result<Decoded<'a>> {
        if let Record::Sample(sample) = record {
            return self.sample(sample, sink);
        }
        self.other(record)?;
        Ok(Decoded::Done)
    }

    /// Whether the stream's end record has been decoded.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// The row of the file that `cookie` stands for, if the cookie has been defined or used.
    pub fn file(&self, cookie: Cookie) -> Option<FileId> {
        self.locations.file(cookie)
    }

    /// Each cookie that has a file, with that file.
    pub fn cookies(&self) -> impl Iterator<Item = (Cookie, FileId)> {
        self.locations.cookies()
    }

    /// Forgets a cookie that no later record will use, so that a sweep can remove its file.
    pub fn forget(&mut self, cookie: Cookie) {
        self.locations.forget(cookie);
    }

    /// Gives the vDSO of `cookie` a row among the files, even if no frame has been in it yet.
    pub fn add_vdso(&mut self, cookie: Cookie) {
        self.locations.undefined(&mut self.profile, cookie);
    }

    /// Makes `cookie` stand for `file` in later frames. This is for a cookie whose own file has
    /// turned out to have the same contents as `file`.
    pub fn redirect(&mut self, cookie: Cookie, file: FileId) {
        self.locations.redirect(cookie, file);
    }

    /// Takes the stacks out of the profile. The stacks of later samples are numbered from 0 again.
    pub fn take_stacks(&mut self) -> Stacks {
        self.stack_cache.clear();
        self.verdicts.clear();
        std::mem::take(&mut self.profile.stacks)
    }

    /// The processes that are older than the stream and were first seen since the last call.
    pub fn take_preexisting(&mut self) -> Vec<Preexisting> {
        std::mem::take(&mut self.tasks.preexisting)
    }

    /// Defines a cookie that is not the producer's, as a record of the stream would.
    pub fn define(&mut self, record: &CookieRecord<'_>) -> Result<(), Malformed> {
        self.locations.define(&mut self.profile, record)
    }

    /// Whether the stream has shown that the process of `key` has gone on to another program.
    pub fn has_later_program(&self, key: ProgramKey) -> bool {
        self.tasks.has_later_program(key)
    }

    /// Gives a [`Preexisting`] process its parent and its arguments, each of which ends with a NUL.
    /// Nothing happens if the stream has shown by now that the process has begun another program.
    pub fn describe_preexisting(&mut self, key: ProgramKey, parent: u32, arguments: &[u8]) {
        if self.tasks.lacks_command_line(key) {
            self.tasks.exec(&mut self.profile, key, parent, arguments);
        }
    }

    /// The rows of the exited processes that the decoder has stopped following since the last call.
    /// No later record changes those rows.
    pub fn take_exited(&mut self) -> Vec<ProcessId> {
        let exited = self.tasks.exited.as_mut();
        exited.map(std::mem::take).unwrap_or_default()
    }

    /// The processes of which the stream has shown something, but no exit.
    pub fn living(&self) -> Vec<ProcessKey> {
        self.tasks.living()
    }

    /// Notes that `process` has exited by now, although the stream has not said so.
    pub fn assume_exit(&mut self, process: ProcessKey) {
        let now = self.profile.about.end;
        self.tasks.exit(&mut self.profile, now, process);
    }

    /// How many processes the decoder is following.
    pub fn followed(&self) -> usize {
        self.tasks.len()
    }

    /// Gives each forked process that has been sampled its parent's command line, if that is known.
    pub fn inherit_command_lines(&mut self) {
        self.tasks.inherit_all(&mut self.profile);
    }

    /// Whether a process has been sampled in a cgroup without a known path, since the last call.
    pub fn take_new_cgroups(&mut self) -> bool {
        std::mem::take(&mut self.tasks.cgroups.has_new)
    }

    /// Gives the cgroup `id` its path.
    pub fn name_cgroup(&mut self, id: u64, path: &[u8]) {
        self.tasks.cgroups.name(&mut self.profile, id, path);
    }

    /// How many samples were taken in each of the kernel's functions since the last call. A function can be
    /// listed several times.
    pub fn take_kernel_leaves(&mut self) -> Vec<(FunctionId, u64)> {
        let leaves = self.kernel_leaves.drain();
        let function =
            |address| self.profile.locations[self.locations.known_kernel(address)?].function;
        leaves
            .filter_map(|(address, count)| Some((function(address)?, count)))
            .collect()
    }
}

impl Holder for Decoder {
    fn mark(&self, sweep: &mut Sweep) {
        self.locations.mark(sweep);
    }

    fn renumber(&mut self, sweep: &Sweep) {
        self.locations.renumber(sweep);
        self.tasks.renumber(sweep);
        self.stack_cache.clear();
        self.verdicts.clear();
        self.thread = None;
    }
}
