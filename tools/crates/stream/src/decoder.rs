// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns records into a profile and its samples.

use crate::code::Code;
use crate::stacks::{ANONYMOUS, Interner};
use crate::tasks::Tasks;
use crate::{Buffer, Cookie, Malformed, ProgramKey, RawSample, Record, Stranger, attachments};
use anyhow::Result;
use oxprof_abi::{Frame, Head, Task, Totals, attachment, event, kind};
use oxprof_profile::{ArchRecord, CallGraph, Event, EventId, FileId, LocationId, Loss, ProcessId};
use oxprof_profile::{Profile, Repeat, Sample, Sink, StackEnd, StackId, ThreadId, Unit};
use std::collections::VecDeque;

/// Which samples a [`Decoder`] holds back, so that their user frames can be completed or named.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    /// Those with an attachment that is not an architecture record.
    pub attachments: bool,
    /// Those with a frame in memory that has no file.
    pub anonymous: bool,
}

/// A sample that waits for [`Decoder::release`].
#[derive(Clone, Debug)]
pub struct Held {
    /// Who was running.
    pub task: Task,
    /// Its row.
    pub thread: ThreadId,
    /// When.
    pub time: u64,
    /// Its user frames as the stream has them, innermost first. The holder may change them.
    pub user: Vec<u64>,
    /// Why they end where they do. Likewise.
    pub end: StackEnd,
    /// What [`attachments`] takes apart.
    pub attachments: Vec<u64>,
    cpu: Option<u32>,
    event: (EventId, u64),
    /// Named at once, as a later symbol may replace theirs.
    kernel: Vec<LocationId>,
}

impl Held {
    /// The heap that it owns, in bytes.
    pub fn bytes(&self) -> usize {
        8 * (self.user.len() + self.attachments.len()) + 4 * self.kernel.len()
    }
}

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

fn arch_record(words: &[u64]) -> Option<ArchRecord<'_>> {
    let (head, words) = attachments(words).find(|(head, _)| head.kind() == attachment::ARCH)?;
    let kind = head.detail() as u8;
    Some(ArchRecord { kind, words })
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
    /// and then shown to `watch`. A fault of the stream is a [`Malformed`].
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

    /// The fast path. Gathers the samples at the start of `words` that have the event of the sample
    /// whose head was `model`, and need nothing special. Returns how many words they had.
    #[inline(never)]
    fn gather_repeats(&mut self, model: Head, words: &[u64]) -> usize {
        let (code, profile) = (&mut self.code, &mut self.profile);
        let mut rest = words;
        self.repeats.clear();
        'heads: while let Some(&head) = rest.first() {
            let length = Head(head).words();
            let detail = oxprof_abi::Sample::of(Head(head));
            let is_plain = Head(head).kind() == kind::SAMPLE
                && detail.event == oxprof_abi::Sample::of(model).event
                && length == 2 + detail.kernel_frames + detail.user_frames;
            let Some(end) = StackEnd::from_code(detail.end).filter(|_| is_plain) else {
                break;
            };
            loop {
                let Some((&[same, time, ref frames @ ..], after)) = rest.split_at_checked(length)
                else {
                    break 'heads;
                };
                if same != head {
                    break;
                }
                let (kernel, user) = frames.split_at(detail.kernel_frames);
                let stack = self.interner.intern(code, profile, kernel, user);
                if stack == ANONYMOUS {
                    break 'heads;
                }
                self.repeats.push(Repeat { time, stack, end });
                rest = after;
            }
        }
        // One CPU's samples of one event come in the order of time.
        let latest = self.repeats.last().map_or(0, |last| last.time);
        profile.about.end = profile.about.end.max(latest);
        profile.counts.recorded += self.repeats.len() as u64;
        self.samples += self.repeats.len() as u64;
        words.len() - rest.len()
    }

    /// Takes any sample. Returns it, without its architecture record, unless it was special.
    fn sample<S: Sink + ?Sized>(
        &mut self,
        raw: &RawSample<'_>,
        sink: &mut S,
    ) -> Result<Option<Sample<'static>>> {
        let Some(&Some((event, cost))) = self.events.get(usize::from(raw.event)) else {
            return Err(Malformed("a sample's event has not been described").into());
        };
        let thread = match self.thread {
            Some(thread) => thread,
            None => self.enter_task()?,
        };
        self.samples += 1;
        self.profile.about.end = self.profile.about.end.max(raw.time);
        // Whatever reason a later release adds, the stack is not whole.
        let end = StackEnd::from_code(raw.end).unwrap_or(StackEnd::Unreadable);
        if end != StackEnd::NotWalked && self.profile.about.call_graph == CallGraph::None {
            self.profile.about.call_graph = CallGraph::FramePointers;
        }
        let mut record = None;
        if !raw.attachments.is_empty() {
            let mut kinds = attachments(raw.attachments).map(|(head, _)| head.kind());
            if self.hold.attachments && kinds.any(|kind| kind != attachment::ARCH) {
                let held = self.keep(raw, thread, (event, cost), end);
                self.held.push_back(held);
                return Ok(None);
            }
            record = arch_record(raw.attachments);
        }
        let (code, profile) = (&mut self.code, &mut self.profile);
        let stack = self.interner.intern(code, profile, raw.kernel, raw.user);
        if stack == ANONYMOUS {
            let held = self.keep(raw, thread, (event, cost), end);
            if !self.hold.anonymous {
                return self.release(&held, |_, _| None, sink).map(|()| None);
            }
            self.held.push_back(held);
            return Ok(None);
        }
        let sample = Sample {
            time: raw.time,
            cpu: self.cpu,
            event,
            thread,
            stack,
            end,
            count: 1,
            cost,
            record: None,
        };
        profile.counts.recorded += 1;
        sink.sample(profile, &Sample { record, ..sample })?;
        Ok(Some(sample))
    }

    #[inline(never)]
    fn enter_task(&mut self) -> Result<ThreadId, Malformed> {
        let task = self.task.as_ref();
        let task = task.ok_or(Malformed("a sample has no task"))?;
        let thread = self.tasks.thread(&mut self.profile, task);
        Ok(*self.thread.insert(thread))
    }

    #[inline(never)]
    fn keep(
        &mut self,
        raw: &RawSample<'_>,
        thread: ThreadId,
        event: (EventId, u64),
        end: StackEnd,
    ) -> Held {
        let locate = |&address| self.code.kernel_location(&mut self.profile, address);
        let kernel = raw.kernel.iter().map(locate).collect();
        Held {
            task: self.task.unwrap_or_default(),
            thread,
            time: raw.time,
            user: raw.user.to_vec(),
            end,
            attachments: raw.attachments.to_vec(),
            cpu: self.cpu,
            event,
            kernel,
        }
    }

    /// Records a sample that was held back. `name` may give an anonymous address its location.
    pub fn release<S: Sink + ?Sized>(
        &mut self,
        held: &Held,
        mut name: impl FnMut(&mut Profile, u64) -> Option<LocationId>,
        sink: &mut S,
    ) -> Result<()> {
        let (code, profile) = (&mut self.code, &mut self.profile);
        let mut stack: Option<StackId> = None;
        for &word in held.user.iter().rev() {
            let named = match Frame::of(word) {
                Frame::Anonymous(address) => name(profile, address),
                _ => None,
            };
            let location = named.unwrap_or_else(|| code.user_location(profile, word));
            stack = Some(profile.stacks.intern(stack, location));
        }
        for &location in held.kernel.iter().rev() {
            stack = Some(profile.stacks.intern(stack, location));
        }
        let sample = Sample {
            time: held.time,
            cpu: held.cpu,
            event: held.event.0,
            thread: held.thread,
            stack: stack.unwrap_or_else(|| self.interner.intern(code, profile, &[], &[])),
            end: held.end,
            count: 1,
            cost: held.event.1,
            record: arch_record(&held.attachments),
        };
        profile.counts.recorded += 1;
        sink.sample(profile, &sample)
    }

    #[inline(never)]
    fn other(
        &mut self,
        head: Head,
        body: &[u64],
        watch: &mut dyn FnMut(&mut Self, &Record<'_>),
    ) -> Result<(), Malformed> {
        let record = Record::parse(head, body)?;
        let profile = &mut self.profile;
        let key = |pid, start_time, exec_count| ProgramKey {
            pid,
            start_time,
            exec_count,
        };
        match record {
            Record::Header { .. } if self.ended || self.samples > 0 => {
                return Err(Malformed("a second stream begins"));
            }
            Record::Header {
                machine,
                cpus,
                release,
                host,
                ..
            } => {
                let about = &mut profile.about;
                (about.machine, about.cpus) = (machine, cpus);
                (about.kernel, about.host) = (release.into(), host.into());
            }
            Record::Start { time, wall_time } => {
                let about = &mut profile.about;
                (about.start, about.end, about.wall_start) = (time, time, wall_time);
                self.tasks.strangers_before = if self.live { time } else { 0 };
            }
            Record::Event {
                number,
                period,
                name,
            } => self.describe_event(number, period, name.to_string()),
            Record::Cpu(cpu) => (self.cpu, self.task, self.thread) = (Some(cpu), None, None),
            Record::Task(task) => (self.task, self.thread) = (Some(task), None),
            Record::Cookie(cookie) => self.define(&cookie)?,
            Record::Symbol {
                address,
                size,
                name,
                module,
            } => {
                if self.code.name(profile, (address, size), name, module) {
                    self.interner.clear();
                }
            }
            Record::Fork {
                time,
                pid,
                parent,
                start_time,
                parent_start_time,
                exec_count,
            } => {
                let child = key(pid, start_time, exec_count);
                let parent = key(parent, parent_start_time, exec_count);
                self.tasks.fork(profile, time, child, parent);
            }
            Record::Exec {
                pid,
                parent,
                start_time,
                exec_count,
                arguments,
                ..
            } => {
                let key = key(pid, start_time, exec_count);
                self.tasks.exec(profile, key, parent, arguments);
            }
            Record::Exit {
                time,
                pid,
                start_time,
            } => self.tasks.exit(profile, time, pid, start_time),
            Record::Loss { cause, count, .. } => {
                let total = match Loss::from_code(cause) {
                    Some(cause) => profile.counts.lost.entry(cause).or_default(),
                    None => &mut profile.counts.lost_elsewhere,
                };
                *total = total.saturating_add(count);
            }
            Record::EventTime {
                number,
                enabled,
                running,
            } => {
                if let Some(id) = self.event(number) {
                    let event = &mut self.profile.events[id];
                    (event.enabled, event.running) = (enabled, running);
                }
            }
            Record::End(totals) => self.end(&totals),
            Record::Sample(_) | Record::Module { .. } | Record::Other(_) => {}
        }
        watch(self, &record);
        Ok(())
    }

    fn describe_event(&mut self, number: u8, period: u64, name: String) {
        let id = self.event(number).unwrap_or_else(|| {
            self.profile.events.push(Event {
                name,
                unit: match number {
                    event::TIMER => Unit::Nanoseconds,
                    _ => Unit::Count,
                },
                period,
                ..Event::default()
            })
        });
        if self.profile.events[id].period != period {
            self.profile.events[id].period = 0;
        }
        self.events.resize(256, None);
        self.events[usize::from(number)] = Some((id, period));
    }

    fn define(&mut self, cookie: &Cookie<'_>) -> Result<(), Malformed> {
        if self.code.file(cookie.number).is_some() {
            return Err(Malformed("a cookie is defined twice"));
        }
        self.code.define(&mut self.profile, cookie);
        Ok(())
    }

    fn end(&mut self, totals: &Totals) {
        self.ended = true;
        let profile = &mut self.profile;
        profile.about.end = profile.about.end.max(totals.time);
        let counts = &mut profile.counts;
        (counts.idle, counts.unrelated) = (totals.idle, totals.unrelated);
        counts.overruns = totals.overruns;
        let (taken, found) = (totals.taken, self.samples.saturating_add(counts.lost()));
        if found != taken {
            counts.lost_elsewhere += taken.saturating_sub(found);
            profile.warn(format!(
                "the driver took {taken} samples, but its stream accounts for {found}; unless a \
                 part of the stream was removed, please report this as a bug"
            ));
        }
        if totals.lost_notices > 0 {
            profile.warn(format!(
                "{} notices of forks, execs and exits were lost, so some command lines are \
                 missing; raise --buffer-size",
                totals.lost_notices
            ));
        }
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
