// SPDX-License-Identifier: MIT OR Apache-2.0

//! Completes the stacks that the driver could not: from a copy, or from arm64's link register.
//!
//! A sample waits here until the files that it may need have been read. If its copy then leads into
//! a JIT's code, it keeps the copy while it waits for the JIT, and is unwound again.

use crate::cookies::Lender;
use crate::files::Files;
use crate::tables::Tables;
use oxprof_abi::{Frame, StackEnd, attachment, cookie};
use oxprof_jit::Namer;
use oxprof_profile::Profile;
use oxprof_stream::{Decoder, Held, attachments};
use oxprof_unwind::rule::{Machine, Rule, form};
use oxprof_unwind::{Code, Snapshot, jit_rule};
use std::collections::VecDeque;
use std::sync::Weak;

/// No sample waits for a file while those that do take this much memory.
const MAX_WAITING_BYTES: usize = 128 << 20;

/// Who unwinds stacks that have no frame pointers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Route {
    /// The driver, once it has the tables, and until then the recorder
    #[default]
    Auto,
    /// The recorder, from a copy of each stack
    Copy,
    /// Both, to count the stacks on which they differ
    Both,
}

pub(crate) struct Unwinding {
    pub route: Route,
    tables: Tables,
    waiting: VecDeque<Held>,
    waiting_bytes: usize,
    /// How many stacks have been unwound both ways, and how many of those differ.
    compared: [u64; 2],
}

/// The rules for one sample.
struct Finder<'a> {
    machine: Machine,
    tables: &'a mut Tables,
    decoder: &'a Decoder,
    files: &'a Files,
    jit: Option<&'a Namer<'a>>,
    needs_jit: bool,
}

impl Code for Finder<'_> {
    fn in_file(&mut self, cookie: u32, offset: u64) -> Rule {
        // Some JITs keep their code in a file, so as to map it twice.
        if self.files.is_plain_code(self.decoder, cookie) {
            return Rule::bare(form::FRAME_POINTER);
        }
        self.tables.rule(self.decoder, self.files, cookie, offset)
    }

    fn anonymous(&mut self, address: u64) -> Rule {
        self.needs_jit = self.jit.is_none();
        let found = self.jit.and_then(|jit| jit.code(address));
        let rule = found.and_then(|found| {
            let record = found.code.unwind.as_ref();
            let record = record.filter(|it| !it.eh_frame.is_empty())?;
            let section = found
                .start
                .wrapping_add(found.code.size.checked_next_multiple_of(8)?);
            Some(jit_rule(self.machine, &record.eh_frame, section, address))
        });
        rule.unwrap_or(Rule::bare(form::FRAME_POINTER))
    }
}

fn machine(decoder: &Decoder) -> Option<Machine> {
    oxprof_unwind::machine(decoder.profile.about.machine)
}

/// The caller of the innermost user frame, if that has not saved it yet.
fn link(held: &Held) -> Option<(u32, u64, u64)> {
    let mut all = attachments(&held.attachments);
    let (_, words) = all.find(|(head, _)| head.kind() == attachment::LINK)?;
    match Frame::of(*held.user.first()?) {
        Frame::File { cookie, offset } => Some((cookie, offset, *words.first()?)),
        _ => None,
    }
}

/// Whether every file that unwinding `held` may need has been read, or cannot be.
fn is_ready(held: &Held, decoder: &mut Decoder, files: &mut Files) -> bool {
    let snapshot = machine(decoder).and_then(|it| Snapshot::of(it, attachments(&held.attachments)));
    let last = held.user.last().and_then(|&last| match Frame::of(last) {
        Frame::File { cookie, .. } if snapshot.is_some() => Some(cookie),
        _ => None,
    });
    let cookies = snapshot.iter().flat_map(Snapshot::cookies).chain(last);
    let mut cookies = cookies.chain(link(held).map(|link| link.0));
    cookies.all(|cookie| {
        if cookie == cookie::VDSO {
            decoder.use_vdso();
            files.read_vdso(decoder);
        }
        !files.is_opening(decoder, cookie)
    })
}

impl Unwinding {
    pub fn new(lender: Weak<dyn Lender>) -> Self {
        Self {
            route: Route::default(),
            tables: Tables::new(lender),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            compared: [0; 2],
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The next sample, of those that wait here and those that `decoder` holds, that is unwound as
    /// far as files tell. If it still has attachments, [`Self::finish_with`] wants to see it.
    pub fn next(&mut self, decoder: &mut Decoder, files: &mut Files, hurry: bool) -> Option<Held> {
        let hurry = hurry || self.waiting_bytes > MAX_WAITING_BYTES;
        let is_due = |held: &Held| is_ready(held, decoder, files) || hurry;
        let mut next = None;
        if self.waiting.front().is_some_and(is_due) {
            next = self.waiting.pop_front();
            self.waiting_bytes -= next.as_ref().map_or(0, Held::bytes);
        }
        while next.is_none() {
            let held = decoder.held.pop_front()?;
            if is_ready(&held, decoder, files) || hurry {
                next = Some(held);
            } else {
                self.waiting_bytes += held.bytes();
                self.waiting.push_back(held);
            }
        }
        let mut held = next?;
        self.unwind(&mut held, decoder, files, None);
        Some(held)
    }

    /// Unwinds what is left of a sample whose JIT has had its say.
    pub fn finish_with(
        &mut self,
        held: &mut Held,
        decoder: &Decoder,
        files: &Files,
        jit: &Namer<'_>,
    ) {
        self.unwind(held, decoder, files, Some(jit));
    }

    fn unwind(
        &mut self,
        held: &mut Held,
        decoder: &Decoder,
        files: &Files,
        jit: Option<&Namer<'_>>,
    ) {
        let Some(machine) = machine(decoder).filter(|_| !held.attachments.is_empty()) else {
            return;
        };
        if let Some((cookie, offset, caller)) = link(held) {
            let rule = self.tables.rule(decoder, files, cookie, offset);
            if (rule.shape(), rule.link) == (form::IN_REGISTER, 30) {
                held.user.insert(1, caller);
            }
            self.tables.excuse();
            return held.attachments = Vec::new();
        }
        let Some(snapshot) = Snapshot::of(machine, attachments(&held.attachments)) else {
            return;
        };
        let mut finder = Finder {
            machine,
            tables: &mut self.tables,
            decoder,
            files,
            jit,
            needs_jit: false,
        };
        if snapshot.is_repeat() {
            let mut again = held.user.iter().take(1).copied().collect();
            let end = snapshot.unwind(&mut finder, &mut again);
            let agree = match end {
                StackEnd::CopyExhausted => held.user.starts_with(&again),
                _ => (end, &again) == (held.end, &held.user),
            };
            self.compared[0] += 1;
            self.compared[1] += u64::from(!agree);
            self.tables.excuse();
            return held.attachments = Vec::new();
        }
        let known = held.user.len();
        held.end = snapshot.unwind(&mut finder, &mut held.user);
        let needs_jit = finder.needs_jit;
        match self.route == Route::Copy || jit.is_some() {
            true => self.tables.excuse(),
            false => self.tables.charge(decoder, files, held.bytes()),
        }
        match needs_jit {
            true => held.user.truncate(known),
            false => held.attachments = Vec::new(),
        }
    }

    /// Adds what the user should know to `profile`.
    pub fn finish(self, profile: &mut Profile) {
        if let Some(error) = self.tables.failure() {
            profile.warn(format!(
                "the driver did not get every unwind table ({error}), so sampling cost more; the \
                 stacks are the same"
            ));
        }
        if self.route == Route::Both {
            let [compared, differing] = self.compared;
            profile.warn(format!(
                "{compared} stacks were unwound by both routes, and {differing} differ"
            ));
        }
    }
}
