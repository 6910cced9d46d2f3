// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds the stack copies of `perf record --call-graph dwarf`, and checks whether a stack from
//! another source reaches its outermost frame.
//!
//! The walk is the [`StackCopy`] that serves live recordings. Its rules must come only from files
//! that can be shown to be those that ran, but that can be judged only once all the mappings and the
//! time of the last sample are known. A [`Survey`] therefore reads the records once beforehand.

use crate::attr::UserCallers;
use crate::callers::Frame;
use crate::convert::is_real_time;
use crate::objects::Objects;
use crate::provenance::Provenance;
use crate::{Mapping, ObjectId, PerfFile, RawRecord, Sample, Tasks, unwinding_registers};
use anyhow::Result;
use object::elf::{EM_386, EM_AARCH64, EM_NONE, EM_X86_64};
use oxprof_abi::{Cookie, FileOffset, RuntimeAddress, StackEnd};
use oxprof_profile::{FileKind, Runtime};
use oxprof_symbols::Search;
use oxprof_unwind::rule::{Rule, form};
use oxprof_unwind::{RuleSource, Rules, StackCopy};
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;
use rustc_hash::FxHashMap;

/// More callers than fit in the largest copy.
const MAX_CALLERS: u64 = 1 << 14;
/// How many rules are cached before the cache is emptied.
const MAX_CACHED: usize = 1 << 18;

/// What a first pass over the records has found.
struct Survey {
    objects: Objects,
    origin: Provenance,
}

impl Survey {
    fn of(perf: &PerfFile) -> Result<Self> {
        let (mut tasks, mut about) = (Tasks::new(perf), perf.about());
        about.start = u64::MAX;
        let wanted = |raw: &RawRecord<'_>| {
            if raw.kind != PERF_RECORD_SAMPLE {
                return true;
            }
            if let Some(time) = perf.time_of(raw).filter(|&time| is_real_time(time)) {
                (about.start, about.end) = (about.start.min(time), about.end.max(time));
            }
            false
        };
        // The second pass meets the same damage, and reports it.
        let _end = perf.some_in_order(wanted, &mut |raw| {
            tasks.apply(raw);
            Ok(())
        })?;
        Ok(Self {
            objects: tasks.objects,
            origin: Provenance::new(perf, &about),
        })
    }
}

/// The unwind rules of the mapped files. A file is read when its first rule is needed.
struct Files<'a> {
    /// `None` if no event needs rules.
    survey: Option<Survey>,
    search: &'a Search,
    /// `None` for a file that is missing, cannot be trusted, or is for another architecture. The
    /// user hears of that when the file's code is named.
    rules: FxHashMap<ObjectId, Option<Rules>>,
    cached: FxHashMap<(ObjectId, FileOffset), Rule>,
    /// About how much memory `rules` takes.
    bytes: usize,
}

impl Files<'_> {
    /// The rule for the byte at `offset` in the file `object`.
    fn rule(&mut self, object: ObjectId, offset: FileOffset) -> Rule {
        if let Some(&rule) = self.cached.get(&(object, offset)) {
            return rule;
        }
        let rules = self.rules.entry(object).or_insert_with(|| {
            let Survey { objects, origin } = self.survey.as_ref()?;
            let file = objects
                .has(object)
                .then(|| objects.verified(object, origin))?;
            let image = self.search.find_symbols(&file).image_with_rules()?;
            Rules::new(image.ok()?.into()).inspect(|rules| self.bytes += rules.bytes())
        });
        let rule = rules.as_ref().map(|it| it.at(offset)).unwrap_or_default();
        if self.cached.len() == MAX_CACHED {
            self.cached.clear();
        }
        self.cached.insert((object, offset), rule);
        rule
    }
}

/// Supplies the rules for one sample. A frame's cookie is an index into `mappings`, and its offset
/// counts from the start of that mapping.
struct SampleRules<'s, 'a> {
    files: &'s mut Files<'a>,
    mappings: &'s [Mapping],
    tasks: &'s Tasks<'s>,
}

impl RuleSource for SampleRules<'_, '_> {
    fn in_file(&mut self, cookie: Cookie, distance: FileOffset) -> Rule {
        let mapping = &self.mappings[cookie.0 as usize];
        if self.tasks.object(mapping.object).kind != FileKind::Anonymous {
            let offset = FileOffset(mapping.offset.0.wrapping_add(distance.0));
            return self.files.rule(mapping.object, offset);
        }
        // The file does not say with which options a JVM ran, so only the runtimes that always keep
        // frame pointers are trusted.
        let files = self.mappings.iter().map(|it| self.tasks.object(it.object));
        Rule::bare(match Runtime::of_paths(files.map(|file| &file.path[..])) {
            Some(Runtime::Node | Runtime::Dotnet) => form::FRAME_POINTER,
            _ => form::GUESS,
        })
    }

    fn anonymous(&mut self, _: RuntimeAddress) -> Rule {
        Rule::bare(form::GUESS)
    }
}

/// Finds and checks the user frames of samples by the unwind rules of their files.
pub(crate) struct Unwinder<'a> {
    /// The ELF machine by whose numbering the samples hold their registers.
    machine: u16,
    files: Files<'a>,
    /// Buffers for one sample: the code that its copy points into, the copy as attachments, and the
    /// encoded frames.
    mappings: Vec<Mapping>,
    attachments: Vec<u64>,
    found: Vec<u64>,
}

impl<'a> Unwinder<'a> {
    /// Surveys the file if any of its events needs rules. `tasks` must not have had any record yet,
    /// and is told the survey's objects, so that both know a file by the same ID.
    pub fn new(perf: &PerfFile, tasks: &mut Tasks<'_>, search: &'a Search) -> Result<Self> {
        let mut ways = perf.attrs().iter().map(|attr| attr.user_callers());
        let needs_rules = ways.any(|it| matches!(it, UserCallers::Copy | UserCallers::Branches));
        let survey = needs_rules.then(|| Survey::of(perf)).transpose()?;
        if let Some(survey) = &survey {
            tasks.objects.clone_from(&survey.objects);
        }
        Ok(Self {
            machine: machine(perf),
            files: Files {
                survey,
                search,
                rules: FxHashMap::default(),
                cached: FxHashMap::default(),
                bytes: 0,
            },
            mappings: Vec::new(),
            attachments: Vec::new(),
            found: Vec::new(),
        })
    }

    /// Whether the stack copies of the recorded machine can be unwound.
    pub fn knows_machine(&self) -> bool {
        unwinding_registers(self.machine) != 0
    }

    /// About how many bytes the files' rules take.
    pub fn bytes_kept(&self) -> usize {
        self.files.bytes
    }

    /// The instruction in user space at which the thread was interrupted or entered the kernel.
    pub fn pc(&self, sample: &Sample<'_>) -> Option<RuntimeAddress> {
        sample.user.pc(self.machine)
    }

    /// Returns [`StackEnd::Whole`] if the rules say that the last of `frames` has no caller, and
    /// `otherwise` if they do not.
    pub fn judge(
        &mut self,
        tasks: &Tasks<'_>,
        sample: &Sample<'_>,
        frames: &[Frame],
        otherwise: StackEnd,
    ) -> StackEnd {
        let rule = frames.last().and_then(|last| {
            let mapping = code_at(tasks, sample, last.address)?;
            let is_file = tasks.object(mapping.object).kind != FileKind::Anonymous;
            is_file.then(|| {
                self.files
                    .rule(mapping.object, mapping.offset_of(last.address))
            })
        });
        match rule.map(|rule| rule.kind()) {
            Some(form::OUTERMOST) => StackEnd::Whole,
            _ => otherwise,
        }
    }

    /// Appends the callers in the sample's stack copy to `frames`, and returns why the walk ended.
    pub fn unwind(
        &mut self,
        tasks: &Tasks<'_>,
        sample: &Sample<'_>,
        frames: &mut Vec<Frame>,
    ) -> StackEnd {
        match self.walk(tasks, sample) {
            Ok(end) => {
                let address = |&word| match oxprof_abi::Frame::of(word) {
                    oxprof_abi::Frame::File { cookie, offset } => {
                        let start = self.mappings[cookie.0 as usize].start;
                        Some(Frame::user(RuntimeAddress(start.0 + offset.0)))
                    }
                    _ => None,
                };
                frames.extend(self.found.iter().skip(1).map_while(address));
                // A larger copy would not have helped if the kernel could not fill this one.
                match end {
                    StackEnd::CopyExhausted if sample.user.is_short => StackEnd::Unreadable,
                    end => end,
                }
            }
            Err(end) => end,
        }
    }

    /// Unwinds into `self.found`. An error says why the walk could not begin.
    fn walk(&mut self, tasks: &Tasks<'_>, sample: &Sample<'_>) -> Result<StackEnd, StackEnd> {
        let machine = oxprof_unwind::machine(self.machine).filter(|_| self.knows_machine());
        let machine = machine.ok_or(StackEnd::NoRule)?;
        let pc = self.pc(sample).ok_or(StackEnd::NoUserState)?;
        let mappings = &mut self.mappings;
        mappings.clear();
        let mut code = |address| {
            let mapping = code_at(tasks, sample, RuntimeAddress(address))?;
            let (cookie, offset) = (Cookie(mappings.len() as u32), FileOffset(0));
            let length = mapping.end.0 - mapping.start.0;
            mappings.push(mapping);
            let first = oxprof_abi::Frame::File { cookie, offset }.word();
            (length <= oxprof_abi::Frame::MAX_OFFSET).then_some([mapping.start.0, length, first])
        };
        let [start, _, first] = code(pc.0).ok_or(StackEnd::UnknownMapping)?;
        self.attachments.clear();
        let attached = (sample.user).attach(self.machine, MAX_CALLERS, code, &mut self.attachments);
        let attachments = oxprof_stream::attachments(&self.attachments);
        let copy = attached.and_then(|()| StackCopy::of(machine, attachments));
        let copy = copy.ok_or(StackEnd::NoRule)?;
        let mut rules = SampleRules {
            files: &mut self.files,
            mappings: &self.mappings,
            tasks,
        };
        self.found.clear();
        self.found.push(first + (pc.0 - start));
        Ok(copy.unwind(&mut rules, &mut self.found))
    }
}

/// The executable mapping that held `address` when `sample` was taken.
fn code_at(tasks: &Tasks<'_>, sample: &Sample<'_>, address: RuntimeAddress) -> Option<Mapping> {
    let mapping = tasks.space(sample.id.task.pid)?.find(address)?;
    (mapping.is_code && mapping.since <= sample.id.time.unwrap_or(u64::MAX)).then_some(*mapping)
}

/// The ELF machine by whose numbering the file's samples hold their registers.
fn machine(perf: &PerfFile) -> u16 {
    /// The registers that perf asks for on x86-64.
    const X86_64: u64 = 0xff_0fff;
    const ARM64: u64 = unwinding_registers(EM_AARCH64);
    let has = |test: fn(u64) -> bool| perf.attrs().iter().any(|it| test(it.user_registers));
    match perf.about().machine {
        EM_386 => EM_X86_64,
        // A file that is cut short does not name its machine, but the set of registers shows it.
        // Bit 46 is the length of arm64's SVE vectors.
        EM_NONE if has(|registers| registers == X86_64) => EM_X86_64,
        EM_NONE if has(|registers| registers & !(1 << 46) == ARM64) => EM_AARCH64,
        machine => machine,
    }
}
