// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns perf's records into the typed records of the pipeline.

use super::files::MappedFiles;
use super::inbox::{Inbox, Item, OwnedSample};
use super::kernel::KernelSymbols;
use super::output::{Frames, Output, Outputs};
use super::processes::{Backing, Process, Processes};
use super::repeats::Repeats;
use super::{MACHINE, Pending, Waited};
use oxprof_abi::{Cookie, FileOffset, Frame, Periods, RuntimeAddress, StackEnd, Task, event};
use oxprof_host::clock::{self, SECOND};
use oxprof_perfdata::{Fork, Mode, Parser, RawRecord, Record as PerfRecord};
use oxprof_profile::CallGraph;
use oxprof_stream::Record;
use perf_event_open_sys::bindings::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER};

/// The longest that a sample waits for a file to be found, or for the kernel's symbols.
const MAX_WAIT: u64 = 3 * SECOND;

/// How samples are to be recorded.
pub struct Settings {
    /// The number that each sampled event has in the output.
    pub numbers: Vec<u8>,
    pub call_graph: CallGraph,
    /// The most callers of a sample, and the most frames in one of the kernel's call chains.
    pub depth: u64,
    pub chain_limit: usize,
    pub keeps_idle: bool,
}

pub struct Translator {
    pub settings: Settings,
    pub processes: Processes,
    pub files: MappedFiles,
    /// `None` if the kernel is not sampled.
    pub kernel: Option<KernelSymbols>,
    pub out: Outputs,
    pub inbox: Inbox,
    /// The CPU and the task of the latest sample.
    pub latest: Option<(u32, Task)>,
    /// How many samples have found a CPU idle, and have been left out.
    pub idle: u64,
    /// `None` if no thread can have two sets of events.
    pub repeats: Option<Repeats>,
    /// How many samples have been dropped as repeats.
    pub repeated: u64,
}

impl Translator {
    /// Opens the files of the mappings that have just been reported.
    ///
    /// Their records wait until those of all CPUs can be sorted, and behind any sample that waits. By
    /// then a file may have been replaced, or its process may have exited.
    pub fn open_new_files(&mut self) {
        for (time, bytes) in self.inbox.take_mappings() {
            let record = RawRecord::new(&bytes).and_then(|raw| Parser::default().parse(&raw));
            if let Some(PerfRecord::Mmap(mmap)) = record {
                self.processes.foresee(&mmap, time, &mut self.files);
            }
        }
    }

    /// Acts on an item. If that fails, the same item must be offered again later.
    pub fn translate(&mut self, time: u64, item: &Item) -> Waited<()> {
        let (processes, out) = (&mut self.processes, &mut self.out);
        let repeats = &mut self.repeats;
        let mut is_repeat = |source| repeats.as_mut().is_some_and(|it| it.is_repeat(source));
        match item {
            Item::Sample(source, _) if is_repeat(source) => self.repeated += 1,
            Item::Sample(_, sample) | Item::Wait(sample) => return self.sample(time, sample),
            &Item::Lost(cause, count) => {
                let cause = cause as u8;
                out.push(Output::Plain(Record::Loss { time, cause, count }));
            }
            &Item::Gap(end) => {
                out.warn(
                    "some records of mappings were lost, so frames were unknown for a moment; \
                     raise --buffer-size and `ulimit -l`",
                );
                processes.gap(end);
                repeats.iter_mut().for_each(|it| *it = Repeats::default());
                self.kernel.iter_mut().for_each(|it| it.invalidate(end));
            }
            Item::Facts(facts) => processes.learn(facts, time, &mut self.files, out),
            Item::SideBand(source, bytes) => {
                let record = RawRecord::new(bytes).and_then(|raw| Parser::default().parse(&raw));
                let is_new = !is_repeat(source);
                if let Some(
                    PerfRecord::Fork(Fork { child: task, .. })
                    | PerfRecord::Exec(task, _)
                    | PerfRecord::Exit(task),
                ) = record
                {
                    repeats.iter_mut().for_each(|it| it.forget(task.tid));
                }
                match record.filter(|_| is_new) {
                    Some(PerfRecord::Mmap(mmap)) => processes.map(&mmap, time, &mut self.files),
                    Some(PerfRecord::Comm(task, name)) => processes.rename(task, name, time),
                    Some(PerfRecord::Exec(task, name)) => processes.exec(task, name, time, out),
                    Some(PerfRecord::Fork(fork)) => processes.fork(fork, time, out),
                    Some(PerfRecord::Exit(task)) => processes.exit(task, time, out),
                    Some(PerfRecord::Ksymbol(..)) => {
                        self.kernel.iter_mut().for_each(|it| it.invalidate(time));
                    }
                    _ => {}
                }
            }
        }
        processes.sweep(time, false, out);
        Ok(())
    }

    fn sample(&mut self, time: u64, sample: &OwnedSample) -> Waited<()> {
        let (settings, out, inbox) = (&self.settings, &mut self.out, &self.inbox);
        if sample.task.tid == 0 && !settings.keeps_idle {
            self.idle += 1;
            return Ok(());
        }
        let must_go_on = || {
            let is_hurried =
                oxprof_host::ending::since_asked().is_some_and(|it| it.as_millis() > 400);
            clock::now() > time + MAX_WAIT || is_hurried || !inbox.has_room()
        };
        let is_guest = sample.mode == Mode::Virtual;
        let (mut kernel, mut addresses) = if is_guest {
            Default::default()
        } else {
            split_chain(sample)
        };
        // On x86 the chain of a probe begins in the code that reports it, which `ip` is the return address of.
        if settings.numbers[sample.event] >= event::PROBE {
            let own = kernel
                .iter()
                .position(|&it| it.wrapping_add(1) == sample.ip.0);
            kernel.drain(..own.filter(|_| kernel[0] != sample.ip.0).unwrap_or(0));
        }
        if let Some(link) = sample
            .link
            .filter(|_| !kernel.is_empty() && settings.call_graph != CallGraph::None)
        {
            kernel.insert(1, link.wrapping_sub(1));
        }
        let mut is_in_exec = self.kernel.is_none();
        for &address in &kernel {
            match self.kernel.as_mut().map(|it| it.define(address, time, out)) {
                Some(Ok(is_exec)) => is_in_exec |= is_exec,
                Some(Err(Pending)) if !must_go_on() => return Err(Pending),
                _ => KernelSymbols::undefine(address, out),
            }
        }
        let (mut task, process) = self.processes.sampled(sample.task, time);
        // A wait has no cgroup of its own.
        if sample.cgroup != 0 {
            process.cgroup = sample.cgroup;
        }
        task.cgroup = process.cgroup;
        process.may_be_in_exec &= sample.mode != Mode::User;
        let stack = sample.user();
        if is_guest {
            kernel.push(RuntimeAddress::GUEST.0);
        } else if settings.call_graph == CallGraph::Table {
            addresses = stack.pc(MACHINE).map(|pc| pc.0).into_iter().collect();
        }
        let end = match settings.call_graph {
            CallGraph::None => StackEnd::NotWalked,
            _ if is_guest => StackEnd::Whole,
            // The registers are still those of the old program, and the mappings are the new one's.
            _ if process.may_be_in_exec && is_in_exec => StackEnd::NoUserState,
            // Of a waiting thread, only two registers are known, if any.
            _ if sample.periods.is_some() && sample.mode != Mode::User => StackEnd::NoUserState,
            CallGraph::FramePointers if sample.periods.is_some() => StackEnd::BadPointer,
            _ if kernel.len() + addresses.len() >= settings.chain_limit => StackEnd::DepthLimit,
            _ => StackEnd::Whole,
        };
        if end == StackEnd::NoUserState {
            addresses.clear();
        }

        let mut space = Space {
            process,
            files: &mut self.files,
            out,
            time,
            is_pending: false,
        };
        let mut frames = Frames {
            user: addresses.iter().map(|&it| space.frame(it)).collect(),
            attachments: Vec::new(),
            end,
            kernel,
        };
        if settings.call_graph == CallGraph::Table && !frames.user.is_empty() {
            let depth = settings.depth.saturating_sub(frames.kernel.len() as u64);
            let code = |address| space.code(address);
            if stack
                .attach(MACHINE, depth, code, &mut frames.attachments)
                .is_none()
            {
                (frames.attachments, frames.end) = (Vec::new(), StackEnd::NoUserState);
            }
        }
        if space.is_pending && !must_go_on() {
            return Err(Pending);
        }
        (frames.attachments).extend(sample.periods.iter().flat_map(Periods::words));
        if self.latest.replace((sample.cpu, task)) != Some((sample.cpu, task)) {
            out.push(Output::Plain(Record::Cpu(sample.cpu)));
            out.push(Output::Plain(Record::Task(task)));
        }
        out.push(Output::Sample(settings.numbers[sample.event], time, frames));
        Ok(())
    }
}

/// The kernel's and the user's frames in the call chain of `sample`, or else its one instruction. Each
/// caller is its return address minus one.
fn split_chain(sample: &OwnedSample) -> (Vec<u64>, Vec<u64>) {
    let (mut kernel, mut user, mut context) = (Vec::new(), Vec::new(), 0);
    for &word in &sample.chain {
        let frames: &mut Vec<u64> = match context {
            _ if word >= PERF_CONTEXT_MAX => {
                context = word;
                continue;
            }
            PERF_CONTEXT_KERNEL => &mut kernel,
            PERF_CONTEXT_USER if word != 0 => &mut user,
            _ => continue,
        };
        frames.push(word.wrapping_sub((!frames.is_empty()).into()));
    }
    match sample.mode {
        Mode::Kernel if kernel.is_empty() => kernel.push(sample.ip.0),
        Mode::User if user.is_empty() => user.push(sample.ip.0),
        _ => {}
    }
    (kernel, user)
}

/// A process's mappings at the time of one sample.
struct Space<'a> {
    process: &'a Process,
    files: &'a mut MappedFiles,
    out: &'a mut Outputs,
    time: u64,
    /// Whether a file that the sample needs is still being looked for.
    is_pending: bool,
}

impl Space<'_> {
    /// The start and the length of the code around `address`, and the frame of its first byte.
    fn code(&mut self, address: u64) -> Option<[u64; 3]> {
        let (range, mapping) = self.process.space.get_key_value(&address)?;
        let offset = FileOffset(
            mapping
                .offset
                .wrapping_add(range.start - mapping.range.start),
        );
        let (start, length) = (RuntimeAddress(range.start), range.end - range.start);
        let cookie = match &mapping.backing {
            // A sample that comes late may be older than the mapping.
            _ if self.time < mapping.since
                || offset.0.saturating_add(length) > Frame::MAX_OFFSET =>
            {
                None
            }
            Backing::Anonymous => return Some([start.0, length, Frame::Anonymous(start).word()]),
            Backing::Vdso if range.end <= 1 << 32 => Some(Cookie::VDSO32),
            Backing::Vdso => Some(Cookie::VDSO),
            Backing::File(file) => {
                let mapper = self.process.mapper(mapping);
                let cookie = self.files.cookie(file, &mapper, self.time, self.out);
                self.is_pending |= cookie.is_err();
                cookie.unwrap_or_default()
            }
        };
        let first = cookie.map_or(Frame::Unknown(start), |cookie| Frame::File {
            cookie,
            offset,
        });
        Some([start.0, length, first.word()])
    }

    fn frame(&mut self, address: u64) -> u64 {
        let unknown = Frame::Unknown(RuntimeAddress(address)).word();
        self.code(address)
            .map_or(unknown, |[start, _, first]| first + (address - start))
    }
}
