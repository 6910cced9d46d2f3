// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completes the stacks that the producer could not, and checks those that it may have got wrong.
//!
//! - If the producer lacks an unwind table, it attaches the registers and a copy of the stack, which
//!   are unwound here. A copy may lead into a JIT's code, whose rules are known only later. The sample
//!   then keeps its copy while it waits for the JIT, and is unwound a second time.
//! - If the producer has followed the frame pointer of an interrupted function, that function may not
//!   have had its frame yet. The producer attaches what may be the missing caller: the link register
//!   on arm64, or the top of the stack for generated code.
//! - A stack that was walked by frame pointers alone gets a [`Verdict`] from the files' rules.

use super::compiler::CachePlace;
use super::files::Files;
use super::tables::UnwindTables;
use super::trust::{Framing, Trust};
use crate::{CookieFiles, SamplingConfig, UnwindRoute};
use oxprof_abi::{Cookie, FileOffset, Frame, RuntimeAddress, StackEnd, attachment};
use oxprof_jit::FrameNamer;
use oxprof_profile::{CallGraph, Profile, Sweep};
use oxprof_stream::{Decoder, IncompleteSample, Verdict, attachments};
use oxprof_symbols::Installed;
use oxprof_unwind::generated::{self, Leaf};
use oxprof_unwind::rule::{Machine, Rule, form};
use oxprof_unwind::{RuleSource, StackCopy, jit_rule};
use std::borrow::Cow;
use std::sync::Weak;

/// The DWARF number of arm64's link register.
const LINK_REGISTER: i32 = 30;

/// Room for this many frames spares most stacks from growing step by step.
const USUAL_DEPTH: usize = 48;

/// Adds the missing callers to samples.
pub struct Unwinder {
    route: UnwindRoute,
    /// Whether the producer follows nothing but frame pointers.
    by_pointers: bool,
    /// Whether the producer is given tables as they pay off.
    makes_tables: bool,
    producer: Weak<dyn CookieFiles>,
    tables: UnwindTables,
    trust: Trust,
    /// How many stacks both the producer and this unwinder have unwound.
    compared: u64,
    /// On how many of those they differ.
    differing: u64,
}

/// Finds the unwind rules for the frames of one sample.
struct SampleRules<'a> {
    machine: Machine,
    tables: &'a mut UnwindTables,
    decoder: &'a Decoder,
    files: &'a Files,
    /// Knows the JIT's code at the time of the sample. `None` before the sample has waited for it.
    jit: Option<&'a FrameNamer<'a>>,
    framing: &'a mut dyn FnMut() -> Framing,
    /// Whether a frame was in generated code that is known to keep frame pointers.
    has_trusted: bool,
    /// Whether a frame was in other anonymous code while `jit` was `None`.
    needs_jit: bool,
}

impl SampleRules<'_> {
    /// The rule for generated code of which nothing is known but its program.
    fn generated(&mut self) -> Rule {
        self.has_trusted = self.has_trusted || (self.framing)() != Framing::Unknown;
        Rule::bare(if self.has_trusted {
            form::FRAME_POINTER
        } else {
            form::GUESS
        })
    }

    /// Whether the frame pointer of the function at `frame` leads to its caller.
    fn has_frame_record(&mut self, frame: u64) -> bool {
        match Frame::of(frame) {
            Frame::File { cookie, offset } if !self.files.is_plain_code(self.decoder, cookie) => {
                (self.tables).has_frame_record(self.decoder, self.files, cookie, offset)
            }
            Frame::Unknown(_) => false,
            _ => self.generated().form == form::FRAME_POINTER,
        }
    }

    /// The rule of `frame`, if that is in a file.
    fn of_file_frame(&mut self, frame: u64) -> Rule {
        match Frame::of(frame) {
            Frame::File { cookie, offset } => self.in_file(cookie, offset),
            _ => Rule::default(),
        }
    }

    /// Judges the user `frames` of a walk by frame pointers. The first `certain` are known to be
    /// followed by their callers.
    fn verdict(&mut self, frames: &[u64], certain: usize) -> Verdict {
        let Some((&last, inner)) = frames.split_last() else {
            return Verdict::Sound;
        };
        if !inner
            .iter()
            .skip(certain)
            .all(|&it| self.has_frame_record(it))
        {
            return Verdict::Skips;
        }
        match self.of_file_frame(last).form {
            form::OUTERMOST | form::PLANTED => Verdict::Sound,
            _ => Verdict::EndsEarly,
        }
    }

    /// Puts the caller back into `frames` if the [`attachment::LEAF`] in `words` shows that the first
    /// frame has hidden it. Returns whether the frames are then certain.
    fn mend_leaf(&mut self, words: &[u64], frames: &mut Cow<'_, [u64]>) -> bool {
        let Some((text, places)) = words.split_at_checked(attachment::LEAF_TEXT_WORDS) else {
            return false;
        };
        let text: Vec<_> = text.iter().flat_map(|word| word.to_le_bytes()).collect();
        let is_code = |place| places.get(place).is_some_and(|&frame| frame != 0);
        match generated::leaf(self.machine, &text, is_code) {
            Leaf::InBody => true,
            Leaf::InBodyOrLongPrologue => !self.has_long_prologues(),
            Leaf::Frameless(place) if !frames.is_empty() => {
                frames.to_mut().insert(1, places[place]);
                // The driver has gone on by the frame pointer that this caller left.
                self.has_frame_record(places[place])
            }
            _ => false,
        }
    }
}

impl RuleSource for SampleRules<'_> {
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule {
        if let Some(rule) = self.tables.known_rule(cookie, offset) {
            return rule;
        }
        // Some JITs keep their code in a file, so as to map it twice. Such a file has no rules.
        if self.files.is_plain_code(self.decoder, cookie) {
            self.tables.note(cookie);
            return self.generated();
        }
        self.tables.rule(self.decoder, self.files, cookie, offset)
    }

    fn anonymous(&mut self, address: RuntimeAddress) -> Rule {
        let otherwise = self.generated();
        if self.has_trusted {
            return otherwise;
        }
        self.needs_jit = self.jit.is_none();
        let found = self.jit.and_then(|jit| jit.code(address));
        let rule = found.and_then(|found| {
            let record = found.code.unwind.as_ref()?;
            // An empty record says that the code keeps a frame pointer.
            if record.eh_frame.is_empty() {
                return Some(Rule::bare(form::FRAME_POINTER));
            }
            // A jitdump's `.eh_frame` is taken to lie right after its code.
            let size = found.code.size.checked_next_multiple_of(8)?;
            let section = RuntimeAddress(found.start.0.wrapping_add(size));
            Some(jit_rule(self.machine, &record.eh_frame, section, address))
        });
        rule.unwrap_or(otherwise)
    }

    fn has_long_prologues(&mut self) -> bool {
        (self.framing)() == Framing::Late
    }
}

fn machine(decoder: &Decoder) -> Option<Machine> {
    oxprof_unwind::machine(decoder.profile.about.machine)
}

/// The words of the attachment of this `kind`.
fn attached(words: &[u64], kind: u8) -> Option<&[u64]> {
    attachments(words)
        .find(|it| it.0.kind() == kind)
        .map(|it| it.1)
}

fn cookie(&frame: &u64) -> Option<Cookie> {
    match Frame::of(frame) {
        Frame::File { cookie, .. } => Some(cookie),
        _ => None,
    }
}

impl Unwinder {
    /// `producer` is given the unwind tables of the files that cause many copies.
    pub fn new(
        producer: Weak<dyn CookieFiles>,
        config: &SamplingConfig,
        cache: Option<CachePlace>,
    ) -> Self {
        let route = match producer.upgrade() {
            Some(files) if !files.takes_tables() => UnwindRoute::Copy,
            _ => config.unwind_route,
        };
        Self {
            route,
            makes_tables: route == UnwindRoute::Auto && config.call_graph == CallGraph::Table,
            by_pointers: config.call_graph == CallGraph::FramePointers,
            tables: UnwindTables::new(producer.clone(), cache),
            producer,
            trust: Trust::default(),
            compared: 0,
            differing: 0,
        }
    }

    /// Gets ready to make tables, if any will be made.
    pub fn prepare(&mut self) {
        if self.makes_tables {
            self.tables.compiler().prepare();
        }
    }

    /// Notes that `cookie` stands for a file whose table the cache may keep.
    pub fn may_cache(&mut self, cookie: Cookie, file: Installed) {
        if self.makes_tables {
            self.tables.may_cache(cookie, file);
        }
    }

    /// Notes the cost of a new `sample`, and has tables loaded from the cache that would avoid it.
    pub fn recall_tables(&mut self, sample: &IncompleteSample<'_>, files: &Files) {
        let code = attached(&sample.attachments, attachment::CODE);
        for cookie in code.into_iter().flat_map(StackCopy::cookies_in) {
            self.tables
                .recall(cookie, sample.bytes(), files.has_postponed());
        }
    }

    /// Charges the copy of a `sample` that has to wait to the file at which the producer stopped. That
    /// file's table would shorten the later copies, whatever other file is waited for.
    pub fn charge_waiting(
        &mut self,
        sample: &IncompleteSample<'_>,
        decoder: &Decoder,
        files: &Files,
    ) {
        let has_copy = attached(&sample.attachments, attachment::STACK).is_some();
        let last = sample.user.last().and_then(cookie);
        let last = last.filter(|&it| has_copy && !files.is_opening(decoder, it));
        if let (Some(last), UnwindRoute::Auto) = (last, self.route) {
            self.tables.begin_stack();
            self.tables.note(last);
            self.tables.charge(decoder, files, sample.bytes(), false);
        }
    }

    /// Whether `sample` must not wait for a postponed file. That is so if it may be in generated code,
    /// whose names can vanish, or if it is to be compared with the producer's walk.
    pub fn is_urgent(&self, sample: &IncompleteSample<'_>) -> bool {
        let code = attached(&sample.attachments, attachment::CODE).unwrap_or_default();
        let mut frames = sample.user.iter().chain(code.iter().skip(2).step_by(3));
        self.route == UnwindRoute::Both
            || frames.any(|&frame| matches!(Frame::of(frame), Frame::Anonymous(_)))
    }

    /// Whether the copy of `sample` ends before its stack does. Only tables can give the rest.
    pub fn is_cut(&self, sample: &IncompleteSample<'_>) -> bool {
        attached(&sample.attachments, attachment::STACK).is_some_and(StackCopy::is_partial)
    }

    /// A file that unwinding `sample` may need, and that is still being read.
    pub fn awaited(
        &self,
        sample: &IncompleteSample<'_>,
        decoder: &mut Decoder,
        files: &mut Files,
    ) -> Option<Cookie> {
        let words = &sample.attachments;
        let code = attached(words, attachment::CODE);
        let frames = match code {
            _ if self.by_pointers && sample.verdict.is_none() => &sample.user[..],
            Some(_) => &sample.user[sample.user.len().saturating_sub(1)..],
            None => &[],
        };
        let places = attached(words, attachment::LEAF);
        let places = places.and_then(|it| it.get(attachment::LEAF_TEXT_WORDS..));
        let places = places
            .or(attached(words, attachment::LINK))
            .unwrap_or_default();
        let cookies = frames.iter().chain(places).filter_map(cookie);
        let mut last = None;
        (cookies.chain(code.into_iter().flat_map(StackCopy::cookies_in))).find(|&cookie| {
            if last.replace(cookie) == Some(cookie) {
                return false;
            }
            if matches!(cookie, Cookie::VDSO | Cookie::VDSO32) {
                decoder.add_vdso(cookie);
                files.read_vdso(decoder);
            }
            files.is_opening(decoder, cookie)
        })
    }

    /// Completes the user frames of `sample` from its attachments, and empties the attachments.
    ///
    /// If the stack leads into anonymous code and there is no `jit`, the sample may keep its frames
    /// and its attachments as they were. It must then be unwound again, with a `jit`.
    pub fn unwind(
        &mut self,
        sample: &mut IncompleteSample<'_>,
        decoder: &Decoder,
        files: &Files,
        jit: Option<&FrameNamer<'_>>,
    ) {
        let is_judged =
            !self.by_pointers || sample.verdict.is_some() || sample.end == StackEnd::NotWalked;
        let Some(machine) =
            machine(decoder).filter(|_| !(is_judged && sample.attachments.is_empty()))
        else {
            return;
        };
        let (bytes, task, thread) = (sample.bytes(), sample.task, sample.thread);
        let words = std::mem::take(&mut sample.attachments);
        let copy = StackCopy::of(machine, attachments(&words));
        let leaf = attached(&words, attachment::LEAF);
        let mut cookies: Vec<_> = sample.user.iter().filter_map(cookie).collect();
        cookies.extend(copy.iter().flat_map(StackCopy::cookies));
        // The producer attaches a leaf only once it has been told to trust the program.
        let mut framing = || match self.trust.framing(&task, thread, decoder, &cookies) {
            Framing::Unknown if leaf.is_some() => Framing::Late,
            framing => framing,
        };
        self.tables.begin_stack();
        let mut rules = SampleRules {
            machine: copy.as_ref().map_or(machine, StackCopy::machine),
            tables: &mut self.tables,
            decoder,
            files,
            jit,
            framing: &mut framing,
            has_trusted: false,
            needs_jit: false,
        };
        let is_copied = copy.as_ref().is_some_and(|copy| !copy.is_repeat());
        match copy {
            // The producer has unwound this stack itself, and sent the copy only for comparison.
            Some(copy) if copy.is_repeat() => {
                let mut again = sample.user.iter().take(1).copied().collect();
                let agree = match copy.unwind(&mut rules, &mut again) {
                    StackEnd::CopyExhausted => sample.user.starts_with(&again),
                    end => end == sample.end && *sample.user == again,
                };
                self.compared += 1;
                self.differing += u64::from(!agree);
            }
            Some(copy) => {
                let known = sample.user.len();
                sample.user.to_mut().reserve(USUAL_DEPTH);
                sample.end = copy.unwind(&mut rules, sample.user.to_mut());
                if rules.needs_jit {
                    sample.user.to_mut().truncate(known);
                }
            }
            None if self.by_pointers => {
                let link = attached(&words, attachment::LINK).and_then(<[u64]>::first);
                let link = link.zip(sample.user.first()).filter(|&(_, &first)| {
                    let rule = rules.of_file_frame(first);
                    (rule.kind(), rule.link) == (form::IN_REGISTER, LINK_REGISTER)
                });
                let link = link.map(|it| *it.0);
                if let Some(caller) = link {
                    sample.user.to_mut().insert(1, caller);
                }
                sample.verdict = Some(rules.verdict(&sample.user, link.is_some().into()));
            }
            None => {}
        }
        let is_certain = leaf.is_none_or(|leaf| rules.mend_leaf(leaf, &mut sample.user));
        if !is_certain && sample.end == StackEnd::Whole {
            sample.end = StackEnd::Guessed;
        }
        let (has_trusted, needs_jit) = (rules.has_trusted, rules.needs_jit);
        // A copy is charged once, in its first pass.
        if is_copied && self.route != UnwindRoute::Copy && jit.is_none() {
            // Only a stack that the producer has unwound can be compared.
            let is_urgent =
                sample.end == StackEnd::CopyExhausted || self.route == UnwindRoute::Both;
            self.tables.charge(decoder, files, bytes, is_urgent);
            let producer =
                (has_trusted && self.route == UnwindRoute::Auto).then(|| self.producer.upgrade());
            producer
                .flatten()
                .inspect(|producer| producer.trust_frames(&task));
        }
        if is_copied && needs_jit {
            sample.attachments = words;
        }
    }

    /// Forgets the files that `sweep` has removed, and renumbers the others.
    pub fn renumber(&mut self, decoder: &Decoder, sweep: &Sweep) {
        self.tables.renumber(decoder, sweep);
    }

    /// Warns about tables that could not be loaded, and reports the result of a comparison.
    pub fn finish(self, profile: &mut Profile) {
        if let Some(error) = self.tables.failure() {
            profile.warn(format!(
                "the driver did not get every unwind table ({error}), so sampling cost more; the \
                 stacks are the same"
            ));
        }
        if self.route == UnwindRoute::Both {
            let (compared, differing) = (self.compared, self.differing);
            profile.warn(format!(
                "{compared} stacks were unwound by both routes, and {differing} differ"
            ));
        }
    }
}
