// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completes the stacks that the producer could not.
//!
//! There are two cases. If the producer lacks an unwind table, it attaches the registers and a copy
//! of the stack, which are unwound here. On arm64 it also attaches the link register to a stack of
//! frame pointers, and the unwind rules tell whether that register holds a caller that is missing.
//!
//! A copy may lead into a JIT's code, whose rules are known only later. The sample then keeps its
//! copy while it waits for the JIT, and is unwound a second time.

use super::files::Files;
use super::tables::UnwindTables;
use crate::{CookieFiles, UnwindRoute};
use oxprof_abi::{Cookie, FileOffset, Frame, RuntimeAddress, StackEnd, attachment};
use oxprof_jit::FrameNamer;
use oxprof_profile::{Profile, Sweep};
use oxprof_stream::{Decoder, IncompleteSample, attachments};
use oxprof_unwind::rule::{Machine, Rule, form};
use oxprof_unwind::{RuleSource, StackCopy, jit_rule};
use std::borrow::Cow;
use std::sync::Weak;

/// The DWARF number of arm64's link register.
const LINK_REGISTER: i32 = 30;

/// Adds the missing callers to samples.
pub struct Unwinder {
    route: UnwindRoute,
    tables: UnwindTables,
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
    /// Whether a frame was in anonymous code while `jit` was `None`.
    needs_jit: bool,
}

impl RuleSource for SampleRules<'_> {
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule {
        // Some JITs keep their code in a file, so as to map it twice. Such a file has no rules.
        if self.files.is_plain_code(self.decoder, cookie) {
            return Rule::bare(form::FRAME_POINTER);
        }
        self.tables.rule(self.decoder, self.files, cookie, offset)
    }

    fn anonymous(&mut self, address: RuntimeAddress) -> Rule {
        self.needs_jit = self.jit.is_none();
        let found = self.jit.and_then(|jit| jit.code(address));
        let rule = found.and_then(|found| {
            let record = found.code.unwind.as_ref();
            let record = record.filter(|it| !it.eh_frame.is_empty())?;
            // A jitdump's `.eh_frame` is taken to lie right after its code.
            let size = found.code.size.checked_next_multiple_of(8)?;
            let section = RuntimeAddress(found.start.0.wrapping_add(size));
            Some(jit_rule(self.machine, &record.eh_frame, section, address))
        });
        rule.unwrap_or(Rule::bare(form::FRAME_POINTER))
    }
}

fn machine(decoder: &Decoder) -> Option<Machine> {
    oxprof_unwind::machine(decoder.profile.about.machine)
}

/// If the sample has a link register: the innermost user frame, and the frame that the register
/// points to. The latter is the caller only if the innermost function has not saved the register
/// yet.
fn link(sample: &IncompleteSample<'_>) -> Option<(Cookie, FileOffset, u64)> {
    let mut all = attachments(&sample.attachments);
    let (_, words) = all.find(|(head, _)| head.kind() == attachment::LINK)?;
    match Frame::of(*sample.user.first()?) {
        Frame::File { cookie, offset } => Some((cookie, offset, *words.first()?)),
        _ => None,
    }
}

/// A file that unwinding `sample` may need, and that is still being read.
pub fn awaited(
    sample: &IncompleteSample<'_>,
    decoder: &mut Decoder,
    files: &mut Files,
) -> Option<Cookie> {
    let copy = machine(decoder).and_then(|it| StackCopy::of(it, attachments(&sample.attachments)));
    let last = sample.user.last().and_then(|&last| match Frame::of(last) {
        Frame::File { cookie, .. } if copy.is_some() => Some(cookie),
        _ => None,
    });
    let cookies = copy.iter().flat_map(StackCopy::cookies).chain(last);
    let mut cookies = cookies.chain(link(sample).map(|link| link.0));
    cookies.find(|&cookie| {
        if matches!(cookie, Cookie::VDSO | Cookie::VDSO32) {
            decoder.add_vdso(cookie);
            files.read_vdso(decoder);
        }
        files.is_opening(decoder, cookie)
    })
}

impl Unwinder {
    /// `producer` is given the unwind tables of the files that cause many copies.
    pub fn new(producer: Weak<dyn CookieFiles>, route: UnwindRoute) -> Self {
        Self {
            route,
            tables: UnwindTables::new(producer),
            compared: 0,
            differing: 0,
        }
    }

    /// Completes the user frames of `sample` from its attachments, and empties the attachments.
    ///
    /// If the stack leads into anonymous code and there is no `jit`, the sample keeps its frames
    /// and its attachments as they were. It must then be unwound again, with a `jit`.
    pub fn unwind(
        &mut self,
        sample: &mut IncompleteSample<'_>,
        decoder: &Decoder,
        files: &Files,
        jit: Option<&FrameNamer<'_>>,
    ) {
        let Some(machine) = machine(decoder) else {
            return;
        };
        self.tables.begin_stack();
        let mut rules = SampleRules {
            machine,
            tables: &mut self.tables,
            decoder,
            files,
            jit,
            needs_jit: false,
        };
        let copy = StackCopy::of(machine, attachments(&sample.attachments));
        match (link(sample), copy) {
            (Some((cookie, offset, caller)), _) => {
                let rule = self.tables.rule(decoder, files, cookie, offset);
                if (rule.kind(), rule.link) == (form::IN_REGISTER, LINK_REGISTER) {
                    sample.user.to_mut().insert(1, caller);
                }
            }
            // The producer has unwound this stack itself, and sent the copy only for comparison.
            (None, Some(copy)) if copy.is_repeat() => {
                let mut again = sample.user.iter().take(1).copied().collect();
                let agree = match copy.unwind(&mut rules, &mut again) {
                    StackEnd::CopyExhausted => sample.user.starts_with(&again),
                    end => end == sample.end && *sample.user == again,
                };
                self.compared += 1;
                self.differing += u64::from(!agree);
            }
            (None, Some(copy)) => {
                let known = sample.user.len();
                sample.end = copy.unwind(&mut rules, sample.user.to_mut());
                let needs_jit = rules.needs_jit;
                // A copy is charged once, in its first pass.
                if self.route != UnwindRoute::Copy && jit.is_none() {
                    self.tables.charge(decoder, files, sample.bytes());
                }
                if needs_jit {
                    return sample.user.to_mut().truncate(known);
                }
            }
            (None, None) => {}
        }
        sample.attachments = Cow::default();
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
