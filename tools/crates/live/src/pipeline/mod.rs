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
//! [`queue`] holds the samples that wait. [`files`] has helpers read the sampled files, and names
//! their code. [`unwinding`] completes stacks with the rules from [`tables`], which has
//! the [`compiler`] load tables into the producer. [`jits`] follows
//! the files in which JITs report their code. [`preexisting`] describes older processes, and
//! [`quota`] keeps any one process from filling the profile. [`moved_code`] finds the anonymous
//! frames that are really in a program's own text. [`kernel_code`] copies the kernel's hot
//! instructions. [`sweeping`] frees what an endless run no longer
//! needs.

mod compiler;
mod files;
mod jits;
mod kernel_code;
mod moved_code;
mod preexisting;
mod queue;
mod quota;
mod sweeping;
mod tables;
mod trust;
mod unwinding;

use crate::{Agents, CookieFiles, SamplingConfig};
use anyhow::Result;
use files::{FileReader, Files};
use jits::Jits;
use kernel_code::KernelCode;
use moved_code::MovedCode;
use oxprof_abi::Frame;
use oxprof_host::clock;
use oxprof_host::ending::{Stage, Wait};
use oxprof_profile::CallGraph;
use oxprof_profile::{BString, ProcessId, ProcessKey, Profile, ProgramKey, Sink, Stacks};
use oxprof_stream::{Decoded, Decoder, IncompleteSample, Record, Records};
use oxprof_symbols::Cache;
use preexisting::Describer;
use queue::{Queue, Reason, Waiting};
use quota::Quota;
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use unwinding::Unwinder;

/// How soon to look again at the files that samples wait for, in nanoseconds.
const FILE_POLL_INTERVAL: u64 = 50 * clock::MILLISECOND;

/// How soon to look again whether the postponed files are due.
const POSTPONED_POLL_INTERVAL: u64 = 1000 * clock::MILLISECOND;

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
    /// Whether the system's own files may wait for some seconds while no CPU is idle.
    pub is_patient: bool,
    /// Whether helpers are started at once, because a command waits and does not feel that yet.
    pub prepares: bool,
    /// Whether the profile gets the instructions of the kernel's costliest functions.
    pub keeps_kernel_code: bool,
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
    moved_code: MovedCode,
    unwinder: Unwinder,
    files: Files,
    kernel_code: KernelCode,
    /// The processes for which either a fork or an exit has been recorded, but not both, each with
    /// whether it was the fork. The two can come from different CPUs, and so in either order.
    unpaired: FxHashMap<ProcessKey, bool>,
    describer: Describer,
    quota: Quota,
    schedule: sweeping::Schedule,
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
        if config.call_graph == CallGraph::FramePointers {
            decoder.ask_for_verdicts();
        }
        let about = &mut decoder.profile.about;
        (about.call_graph, about.command) = (config.call_graph, options.command);
        let cache = config.cache.then(Cache::directory).flatten();
        let place = cache.clone().map(|root| (root, files::caller()));
        let mut unwinder = Unwinder::new(Arc::downgrade(&files), config, place);
        let reader = FileReader::new(files, cache, options.symbol_dirs);
        if options.prepares {
            reader.prepare();
            unwinder.prepare();
            // This writes to all of the cache of stacks, and so takes its page faults.
            decoder.take_stacks();
        }
        Self {
            decoder,
            queue: Queue::default(),
            moved_code: MovedCode::default(),
            jits: Jits::new(options.agents, options.max_jit_wait),
            unwinder,
            files: Files::new(reader, options.is_patient),
            kernel_code: KernelCode::new(options.keeps_kernel_code),
            unpaired: FxHashMap::default(),
            describer: Describer::new(config.arguments),
            quota: Quota::default(),
            schedule: Default::default(),
        }
    }

    /// Takes every record that `records` has at present. An error is either the sink's, or a
    /// [`Malformed`](oxprof_stream::Malformed) if the records are at fault.
    pub fn feed(&mut self, records: &mut impl Records, sink: &mut dyn Sink) -> Result<()> {
        self.files.collect(&mut self.decoder);
        while let Some(mut record) = records.next_record()? {
            if let (true, Record::Sample(sample)) = (self.quota.is_spent, &mut record) {
                Quota::withhold(sample);
            }
            match self.decoder.decode(&record, sink)? {
                Decoded::Sample(..) if self.quota.is_spent => {}
                Decoded::Sample(model, event) => {
                    if let Some(run) = records.sample_run() {
                        self.decoder.decode_run(&model, event, run, sink)?;
                    }
                }
                Decoded::Incomplete(sample) => {
                    self.unwinder.recall_tables(&sample, &self.files);
                    self.admit(sample, sink)?;
                }
                Decoded::Done => match &record {
                    Record::Task(task) => self.quota.switch(&mut self.decoder.profile, Some(task)),
                    Record::Cookie(record) => {
                        self.files.open(&self.decoder, record);
                        if let Some(file) = self.files.installed(record) {
                            self.unwinder.may_cache(record.cookie, file);
                        }
                    }
                    Record::Fork { child: process, .. } | Record::Exit { process, .. } => {
                        let is_fork = matches!(record, Record::Fork { .. });
                        if !is_fork {
                            self.quota.switch(&mut self.decoder.profile, None);
                            self.quota.forget(process);
                        }
                        if self.unpaired.remove(process).is_none() {
                            self.unpaired.insert(*process, is_fork);
                        }
                        self.jits.observe(&record);
                    }
                    Record::Module { name, time, .. } => {
                        self.kernel_code.changed(&mut self.decoder, name, *time)
                    }
                    other => self.jits.observe(other),
                },
            }
        }
        self.quota.switch(&mut self.decoder.profile, None);
        Ok(())
    }

    /// Unwinds a sample if the files that it needs have been read, and else makes it wait for them.
    fn admit(&mut self, sample: IncompleteSample<'_>, sink: &mut dyn Sink) -> Result<()> {
        match self
            .unwinder
            .awaited(&sample, &mut self.decoder, &mut self.files)
        {
            Some(cookie) => {
                // The recorder's own program is large, and the work on it would cause more such samples.
                let is_cut = self.unwinder.is_cut(&sample) && !self.files.is_own(cookie);
                if is_cut || self.unwinder.is_urgent(&sample) {
                    self.files.hurry(&self.decoder, cookie, usize::MAX);
                }
                (self.unwinder).charge_waiting(&sample, &self.decoder, &self.files);
                self.queue.push(Reason::File(cookie), sample);
            }
            None => self.unwind(sample, sink)?,
        }
        Ok(())
    }

    /// Unwinds a sample as far as files allow. Then it goes to `sink`, or waits for its JIT.
    fn unwind(&mut self, mut sample: IncompleteSample<'_>, sink: &mut dyn Sink) -> Result<()> {
        (self.unwinder).unwind(&mut sample, &self.decoder, &self.files, None);
        let is_anonymous = |&frame: &u64| matches!(Frame::of(frame), Frame::Anonymous(_));
        if sample.attachments.is_empty() && !sample.user.iter().any(is_anonymous) {
            return self.decoder.complete(&sample, |_, _| None, sink);
        }
        self.moved_code.want(&sample);
        self.jits.names.resolver.want(&sample.task, sample.time);
        (self.queue).push(Reason::Jit(ProgramKey::of(&sample.task)), sample);
        Ok(())
    }

    /// Takes in what has become known about files and JITs, and hands `sink` the samples whose wait
    /// is over. Call this after feeding, and at least as often as [`Self::poll_interval`] says.
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.describer.poll(&mut self.decoder, None);
        self.kernel_code.poll(&mut self.decoder);
        self.moved_code
            .poll(&mut self.decoder, &mut self.files, None);
        self.files.collect(&mut self.decoder);
        self.jits.poll(&self.queue, &mut self.decoder.profile);
        self.files.poll();
        for reason in self.queue.reasons() {
            self.release(reason, 0, sink)?;
        }
        for (cookie, cost) in self.queue.file_costs() {
            // A full queue would cut stacks short.
            let cost = if self.queue.is_filling() {
                usize::MAX
            } else {
                cost
            };
            self.files.hurry(&self.decoder, cookie, cost);
        }
        while let Some((reason, cutoff)) = self.queue.overflow() {
            self.release(reason, cutoff, sink)?;
        }
        Ok(())
    }

    /// How soon [`Self::poll`] should be called again, even if there are no new records. While this
    /// is `None`, the caller can sleep until the producer has something.
    pub fn poll_interval(&self) -> Option<Duration> {
        let mut awaited = self.queue.file_costs();
        let is_reading = awaited.any(|it| !self.files.is_postponed(&self.decoder, it.0));
        let intervals = [
            is_reading.then_some(FILE_POLL_INTERVAL),
            (self.files.has_postponed()).then_some(POSTPONED_POLL_INTERVAL),
            self.jits.poll_interval(&self.queue),
        ];
        intervals
            .into_iter()
            .flatten()
            .min()
            .map(Duration::from_nanos)
    }

    /// Ends every wait: hands `sink` all queued samples, with what can be known of them at present.
    /// `is_end` says that the run is over, so that slow files are worth a longer wait.
    pub fn release_all(&mut self, is_end: bool, sink: &mut dyn Sink) -> Result<()> {
        if !is_end && self.files.has_postponed() {
            (self.files).catch_up(&mut self.decoder, &Wait::new(Stage::Snapshot));
        }
        for reason in self.queue.reasons() {
            if let Reason::File(_) = reason {
                self.release(reason, u64::MAX, sink)?;
            }
        }
        self.jits.catch_up(&self.queue, is_end);
        let mut reasons = self.queue.reasons().into_iter();
        reasons.try_for_each(|reason| self.release(reason, u64::MAX, sink))
    }

    /// Passes on the samples that wait for `reason`, if that is over or if they began to wait by
    /// the time `cutoff`.
    fn release(&mut self, reason: Reason, cutoff: u64, sink: &mut dyn Sink) -> Result<()> {
        loop {
            let is_due = |waiting: &Waiting| match reason {
                _ if waiting.since <= cutoff => true,
                Reason::File(cookie) => !self.files.is_opening(&self.decoder, cookie),
                Reason::Jit(program) => {
                    self.jits.is_due(program, waiting)
                        && !self
                            .moved_code
                            .is_pending(program, &self.decoder, &self.files)
                }
            };
            let Some(mut sample) = self.queue.pop_if(reason, is_due) else {
                return Ok(());
            };
            let task = sample.task;
            match reason {
                // The sample may need another file as well.
                Reason::File(_) if cutoff == 0 => {
                    self.decoder.recall_verdict(&mut sample);
                    self.admit(sample, sink)?;
                }
                Reason::File(_) => self.unwind(sample, sink)?,
                Reason::Jit(_) => {
                    self.moved_code.restore(&mut sample, &self.decoder);
                    let mut namer = self.jits.names.namer(&task, sample.time);
                    (self.unwinder).unwind(&mut sample, &self.decoder, &self.files, Some(&namer));
                    let name = |it: &mut Profile, address| Some(namer.locate(it, address));
                    self.decoder.complete(&sample, name, sink)?;
                }
            }
            self.quota.charge(&mut self.decoder.profile, &task);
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
        self.kernel_code.poll(&mut self.decoder);
        self.kernel_code.store(&mut self.decoder.profile, None);
        self.profile()
    }

    /// Adds the warnings about JITs that have exited, which otherwise come only at the end.
    pub(crate) fn warn_of_past_jits(&mut self) {
        self.jits.names.warn(&mut self.decoder.profile);
    }

    /// Whether any file is still being read, so that [`Self::name`] may find more names later.
    pub(crate) fn is_reading_files(&mut self) -> bool {
        self.files.collect(&mut self.decoder);
        self.files.is_reading()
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
        self.describer.poll(&mut self.decoder, None);
        // The JITs' helpers read on while the files are waited for.
        self.jits.names.resolver.poll();
        let wait = Wait::new(Stage::Files);
        self.moved_code
            .poll(&mut self.decoder, &mut self.files, Some(&wait));
        self.files.wait(&mut self.decoder);
        self.release_all(true, sink)?;
        self.decoder.profile.check_counts("the recorder");
        Ok(())
    }

    /// [Drains](Self::drain) the pipeline, names all that can be named, and returns the profile.
    pub fn finish(mut self, sink: &mut dyn Sink) -> Result<Profile> {
        self.drain(sink)?;
        let wait = Wait::new(Stage::Extras);
        self.describer.poll(&mut self.decoder, Some(&wait));
        self.name();
        self.kernel_code
            .store(&mut self.decoder.profile, Some(&wait));
        self.files.wait_for_copies(&wait);
        self.decoder.profile.counts.cut = !self.has_ended();
        let mut profile = self.decoder.profile;
        self.unwinder.finish(&mut profile);
        self.jits.finish(&mut profile);
        Ok(profile)
    }
}

#[cfg(test)]
mod tests;
