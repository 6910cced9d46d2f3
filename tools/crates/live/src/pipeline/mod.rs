// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a producer's records into named samples. It does not know which producer they come from.
//!
//! Most samples go from the decoder straight to the sink. The others take this way:
//!
//! ```text
//!                  +-- queue: a file --+                +-- queue: a JIT --+
//!                  |                   v                |                  v
//! decoder --> files ready? -------> unwind ---> anonymous frame?     name the frames
//!                                                       |                  |
//!                                                       +-------> sink <---+
//! ```
//!
//! [`queue`] holds the samples that wait. [`files`] knows which sampled files have been read, which
//! [`file_reader`] does in the background. [`unwinding`] completes stacks with the rules from
//! [`tables`], and [`jits`] follows the files in which JITs report their code.

mod file_reader;
mod files;
mod jits;
mod queue;
mod tables;
mod unwinding;

use crate::{Agents, CookieFiles, SamplingConfig};
use anyhow::Result;
use file_reader::FileReader;
use files::Files;
use jits::Jits;
use oxprof_abi::Frame;
use oxprof_abi::limit::MAX_ARGUMENT_BYTES;
use oxprof_host::clock;
use oxprof_host::process::ProcDir;
use oxprof_profile::{BString, ProcessId, ProcessKey, Profile, ProgramKey, Sink, Stacks};
use oxprof_stream::{Decoded, Decoder, IncompleteSample, Preexisting, Record, Records};
use oxprof_symbols::Cache;
use queue::{Queue, Reason, Waiting};
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use unwinding::Unwinder;

/// How soon to look again at the files that samples wait for, in nanoseconds.
const FILE_POLL_INTERVAL: u64 = 50 * clock::MILLISECOND;

/// The settings of a [`Pipeline`] that have nothing to do with how samples are taken.
#[derive(Default)]
pub struct PipelineOptions {
    /// The command that is profiled, as the profile should give it.
    pub command: Vec<BString>,
    /// Where debug files are looked for, besides the usual places.
    pub symbol_dirs: Vec<PathBuf>,
    /// The agents in the profiled JVMs. They stop when the pipeline ends.
    pub agents: Agents,
    /// The longest that a sample waits for its JIT. The default is 30 seconds.
    pub max_jit_wait: Option<Duration>,
}

/// The owner of every live sample, from its record until a sink has it.
///
/// [`Self::feed`] takes records, and hands most samples to the sink at once. A sample that needs a
/// file's unwind rules or a JIT's names waits in the pipeline's one queue, and a later
/// [`Self::poll`] hands it on. So samples can reach the sink out of order, but no sample is ever
/// dropped: when memory or time runs out, it goes on with a shorter stack or an unnamed frame.
///
/// A sample counts as recorded when the sink is given it. [`Self::finish`] compares that count and
/// the losses with the number of samples that the producer took, and reports any difference.
///
/// Samples refer to locations, which get their function names later, from [`Self::name`].
pub struct Pipeline {
    decoder: Decoder,
    queue: Queue,
    jits: Jits,
    unwinder: Unwinder,
    files: Files,
    /// The processes for which either a fork or an exit has been recorded, but not both, each with
    /// whether it was the fork. The two can come from different CPUs, and so in either order.
    unpaired: FxHashMap<ProcessKey, bool>,
    /// Whether to look up the arguments of processes that were already running.
    arguments: bool,
    /// When the pipeline was made, on the clock of the start times in `/proc`.
    created: u64,
}

impl Pipeline {
    /// A pipeline for a producer that has just begun to sample as `config` says, and whose cookies
    /// stand for `files`.
    pub fn new(
        files: Arc<dyn CookieFiles>,
        config: &SamplingConfig,
        options: PipelineOptions,
    ) -> Self {
        let mut decoder = Decoder::live();
        let about = &mut decoder.profile.about;
        (about.call_graph, about.command) = (config.call_graph, options.command);
        let cache = config.cache.then(Cache::default);
        Self {
            decoder,
            queue: Queue::default(),
            jits: Jits::new(options.agents, options.max_jit_wait),
            unwinder: Unwinder::new(Arc::downgrade(&files), config.unwind_route),
            files: Files::new(FileReader::new(files, cache, options.symbol_dirs)),
            unpaired: FxHashMap::default(),
            arguments: config.arguments,
            created: clock::since_boot(),
        }
    }

    /// Takes every record that `records` has at present. An error is either the sink's, or a
    /// [`Malformed`](oxprof_stream::Malformed) if the records are at fault.
    pub fn feed(&mut self, records: &mut impl Records, sink: &mut dyn Sink) -> Result<()> {
        self.files.collect(&mut self.decoder);
        while let Some(record) = records.next_record()? {
            match self.decoder.decode(&record, sink)? {
                Decoded::Sample(model, event) => {
                    if let Some(run) = records.sample_run() {
                        self.decoder.decode_run(&model, event, run, sink)?;
                    }
                }
                Decoded::Incomplete(sample) => self.admit(sample, sink)?,
                Decoded::Done => match &record {
                    Record::Cookie(cookie) => self.files.open(&self.decoder, cookie),
                    Record::Fork { child: process, .. } | Record::Exit { process, .. } => {
                        if self.unpaired.remove(process).is_none() {
                            let is_fork = matches!(record, Record::Fork { .. });
                            self.unpaired.insert(*process, is_fork);
                        }
                        self.jits.observe(&record);
                    }
                    other => self.jits.observe(other),
                },
            }
        }
        Ok(())
    }

    /// Unwinds a sample if the files that it needs have been read, and else makes it wait for them.
    fn admit(&mut self, sample: IncompleteSample<'_>, sink: &mut dyn Sink) -> Result<()> {
        if unwinding::is_ready(&sample, &mut self.decoder, &mut self.files) {
            return self.unwind(sample, sink);
        }
        self.queue.push(Reason::File, sample);
        Ok(())
    }

    /// Unwinds a sample as far as files allow. Then it goes to `sink`, or waits for its JIT.
    fn unwind(&mut self, mut sample: IncompleteSample<'_>, sink: &mut dyn Sink) -> Result<()> {
        (self.unwinder).unwind(&mut sample, &self.decoder, &self.files, None);
        let is_anonymous = |&frame: &u64| matches!(Frame::of(frame), Frame::Anonymous(_));
        if sample.attachments.is_empty() && !sample.user.iter().any(is_anonymous) {
            return self.decoder.complete(&sample, |_, _| None, sink);
        }
        self.jits.names.resolver.want(&sample.task, sample.time);
        (self.queue).push(Reason::Jit(ProgramKey::of(&sample.task)), sample);
        Ok(())
    }

    /// Takes in what has become known about files and JITs, and hands `sink` the samples whose wait
    /// is over. Call this after feeding, and at least as often as [`Self::poll_interval`] says.
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.describe_preexisting();
        self.files.collect(&mut self.decoder);
        self.release_file_waits(0, sink)?;
        self.jits.poll(&self.queue, &mut self.decoder.profile);
        self.release_jit_waits(0, sink)?;
        while let Some(cutoff) = self.queue.overflow_cutoff() {
            self.release_file_waits(cutoff, sink)?;
            self.release_jit_waits(cutoff, sink)?;
        }
        Ok(())
    }

    /// How soon [`Self::poll`] should be called again, even if there are no new records. While this
    /// is `None`, the caller can sleep until the producer has something.
    pub fn poll_interval(&self) -> Option<Duration> {
        let for_files = self.queue.waiting_for(Reason::File).next();
        let intervals = [
            for_files.map(|_| FILE_POLL_INTERVAL),
            self.jits.poll_interval(&self.queue),
        ];
        intervals
            .into_iter()
            .flatten()
            .min()
            .map(Duration::from_nanos)
    }

    /// Ends every wait: hands `sink` all queued samples, with what can be known of them at present.
    pub fn release_all(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.release_file_waits(u64::MAX, sink)?;
        self.jits.catch_up(&self.queue);
        self.release_jit_waits(u64::MAX, sink)
    }

    /// Unwinds the samples whose files have been read, or that began to wait by the time `cutoff`.
    fn release_file_waits(&mut self, cutoff: u64, sink: &mut dyn Sink) -> Result<()> {
        while let Some(sample) = self.queue.pop_if(Reason::File, |waiting| {
            unwinding::is_ready(&waiting.sample, &mut self.decoder, &mut self.files)
                || waiting.since <= cutoff
        }) {
            self.unwind(sample, sink)?;
        }
        Ok(())
    }

    /// Records the samples whose JITs have caught up, or that began to wait by the time `cutoff`.
    fn release_jit_waits(&mut self, cutoff: u64, sink: &mut dyn Sink) -> Result<()> {
        for program in Vec::from_iter(self.queue.programs()) {
            let is_due = |jits: &Jits, it: &Waiting| it.since <= cutoff || jits.is_due(program, it);
            let reason = Reason::Jit(program);
            while let Some(mut sample) = self.queue.pop_if(reason, |it| is_due(&self.jits, it)) {
                let mut namer = self.jits.names.namer(&sample.task, sample.time);
                (self.unwinder).unwind(&mut sample, &self.decoder, &self.files, Some(&namer));
                let name = |profile: &mut Profile, address| Some(namer.locate(profile, address));
                self.decoder.complete(&sample, name, sink)?;
            }
        }
        Ok(())
    }

    /// Looks up in `/proc` the processes that were running before sampling began.
    fn describe_preexisting(&mut self) {
        for Preexisting { key, name } in self.decoder.take_preexisting() {
            let Ok(process) = ProcDir::open(key.process.pid) else {
                continue;
            };
            let limit = if self.arguments {
                MAX_ARGUMENT_BYTES
            } else {
                0
            };
            let arguments = process.read_at_most("cmdline", limit as u64);
            // `stat` is read second, so it shows whether the ID had passed to another process or
            // program by the time that the arguments were read.
            let stat = process.stat().filter(|stat| {
                stat.start <= self.created && name.is_none_or(|name| stat.name.starts_with(&name))
            });
            if let Some(stat) = stat {
                (self.decoder).describe_preexisting(key, stat.parent, &arguments);
            }
        }
    }

    /// The processes that were forked during the run, and had not exited by its latest record.
    pub(crate) fn survivors(&self) -> impl Iterator<Item = &ProcessKey> {
        self.unpaired.iter().filter(|it| *it.1).map(|it| it.0)
    }

    /// The profile so far: all that the samples handed to sinks refer to.
    pub fn profile(&self) -> &Profile {
        &self.decoder.profile
    }

    pub(crate) fn profile_mut(&mut self) -> &mut Profile {
        &mut self.decoder.profile
    }

    /// Names the locations that are new, and returns the profile. This passes over the symbol table
    /// of each file that has such locations, so call it seldom.
    pub fn name(&mut self) -> &Profile {
        self.decoder.inherit_command_lines();
        self.files.name(&mut self.decoder);
        self.profile()
    }

    /// Takes the stacks out of the profile, to bound its memory. The stacks of later samples are
    /// numbered from 0 again.
    pub fn take_stacks(&mut self) -> Stacks {
        self.decoder.take_stacks()
    }

    /// The rows of the processes that have exited, each once. No later record changes those rows.
    pub(crate) fn take_exited(&mut self) -> Vec<ProcessId> {
        self.decoder.take_exited()
    }

    /// Whether the producer's end record has arrived.
    pub(crate) fn has_ended(&self) -> bool {
        self.decoder.has_ended()
    }

    /// For use after the last record. Waits for the files that are still being read, hands `sink`
    /// every sample that is left, and compares the counts with the producer's.
    pub fn drain(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.describe_preexisting();
        self.files.wait(&mut self.decoder);
        self.release_all(sink)?;
        self.decoder.profile.check_counts("the recorder");
        Ok(())
    }

    /// [Drains](Self::drain) the pipeline, names all that can be named, and returns the profile.
    pub fn finish(mut self, sink: &mut dyn Sink) -> Result<Profile> {
        self.drain(sink)?;
        self.name();
        self.decoder.profile.counts.cut = !self.has_ended();
        let mut profile = self.decoder.profile;
        self.unwinder.finish(&mut profile);
        self.jits.finish(&mut profile);
        Ok(profile)
    }
}

#[cfg(test)]
mod tests;
