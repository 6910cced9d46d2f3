// SPDX-License-Identifier: MIT OR Apache-2.0

//! How far a profile can be trusted: losses, unnamed code and broken stacks, with their remedies.

use crate::filter::stacks_through;
use crate::text::{number, percent};
use crate::{View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{CallGraph, FileId, FileKind, Id, Loss, Origin, Profile, Runtime, StackEnd};
use std::collections::BTreeMap;

/// Where programs and threads begin. A C library built without frame pointers ends every walk badly
/// just beyond these, and the user has lost nothing by it.
pub(crate) const ENTRIES: &[&str] = &[
    "main",
    "_start",
    "__libc_start_call_main",
    "__libc_start_main",
    "__libc_start_main_impl",
    "start_thread",
    "thread_start",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    "runtime.goexit",
    "runtime.goexit.abi0",
];

/// Shares below this many per cent are stated, but get no advice.
const WORTH_ADVICE: f64 = 1.0;

/// Something that the user should know before reading the rows.
#[derive(Debug)]
pub struct Note {
    /// What is amiss.
    pub fact: String,
    /// What to do about it.
    pub remedy: String,
}

impl std::fmt::Display for Note {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}: {}", self.fact, self.remedy)
    }
}

/// What holds for the whole run: its losses, and whether it was cut.
pub(crate) fn run_notes(profile: &Profile) -> Vec<Note> {
    let cut = profile.counts.cut.then(|| Note {
        fact: "The input was cut short".to_owned(),
        remedy: "this is the part before the cut".to_owned(),
    });
    losses(profile).into_iter().chain(cut).collect()
}

/// What was lost from the whole run, whatever the event.
pub fn losses(profile: &Profile) -> Vec<Note> {
    let counts = &profile.counts;
    let mut causes: Vec<_> = counts
        .lost
        .iter()
        .map(|(&loss, &count)| (count, explain(loss)))
        .collect();
    causes.push(match profile.about.origin {
        Origin::Perf => (
            counts.lost_elsewhere,
            ("by perf", "raise perf record's -m, or lower -F"),
        ),
        _ => (
            counts.lost_elsewhere,
            ("in damaged parts of the file", "copy or record it again"),
        ),
    });
    causes.sort_by_key(|&(count, _)| std::cmp::Reverse(count));
    let mut notes: Vec<Note> = (causes.into_iter())
        .filter(|&(count, _)| count > 0)
        .map(|(count, (cause, remedy))| Note {
            fact: format!(
                "{} samples ({}) lost {cause}",
                number(count),
                percent(100.0 * count as f64 / counts.taken() as f64)
            ),
            remedy: remedy.to_owned(),
        })
        .collect();
    for event in profile
        .events
        .rows()
        .iter()
        .filter(|it| it.running < it.enabled)
    {
        let share = 100.0 * event.running as f64 / event.enabled as f64;
        if share < 100.0 - WORTH_ADVICE {
            let name = printable(event.name.as_bytes());
            notes.push(Note {
                fact: format!(
                    "{name} had a counter for only {} of the time",
                    percent(share)
                ),
                remedy: "lower -F, or record fewer events at once".to_owned(),
            });
        }
    }
    notes
}

fn explain(loss: Loss) -> (&'static str, &'static str) {
    match loss {
        Loss::RingFull => ("to a full CPU ring", "raise --buffer-size, or lower -F"),
        Loss::BufferFull => ("to a full event buffer", "raise --buffer-size, or lower -F"),
        Loss::Budget => ("to the CPU time budget", "lower -F or --depth"),
        Loss::CookiesFull => (
            "to a full table of files",
            "profile less, with -p or a command",
        ),
        Loss::NoMemory => ("for lack of memory", "free some, or lower --buffer-size"),
        Loss::Invalid => (
            "for lack of usable registers",
            "sample fewer events at once",
        ),
    }
}

/// The doubtful parts of one view.
#[derive(Debug, Default)]
pub(crate) struct Health {
    pub kernel: Weight,
    /// Samples taken in code that has no name.
    pub unnamed: Weight,
    pub broken: Weight,
    pub broken_by_cause: BTreeMap<StackEnd, Weight>,
    /// Whether callers were looked for.
    pub walked: bool,
    /// With each file, the flag that would name it.
    unnamed_by_file: BTreeMap<(FileId, Option<&'static str>), Weight>,
}

impl Health {
    pub fn of(view: &View<'_>) -> Self {
        let (profile, code) = (view.profile, view.code);
        let is_entry = |routine: &crate::code::Routine| {
            profile.files[routine.file].kind == FileKind::Elf
                && ENTRIES.iter().any(|entry| routine.symbol == *entry)
        };
        let by_frame_pointers = profile.about.call_graph != CallGraph::Table;
        let entries: Vec<bool> = code.routines.iter().map(is_entry).collect();
        let reached = stacks_through(profile, code, &entries);
        let mut health = Self::default();
        let mut add_leaf = |thread, leaf, weight| {
            let routine = code.routine(code.holder(leaf));
            let kind = profile.files[routine.file].kind;
            if kind.is_kernel() {
                health.kernel += weight;
            }
            if routine.symbol.is_empty() {
                let process = &profile.processes[profile.threads[thread].process];
                let is_jit = matches!(kind, FileKind::Anonymous | FileKind::Jit);
                let flag = is_jit.then(|| Runtime::of_process(process).remedy());
                health.unnamed += weight;
                *health
                    .unnamed_by_file
                    .entry((routine.file, flag))
                    .or_default() += weight;
            }
        };
        for arc in view.arcs {
            add_leaf(arc.thread, arc.callee, crate::data::own_weight(arc));
        }
        for entry in view.entries {
            let leaf = profile.stacks.location(entry.stack);
            add_leaf(view.context(entry).thread, leaf, entry.weight);
        }
        for entry in view.entries {
            let end = view.context(entry).end;
            health.walked |= end != StackEnd::NotWalked;
            let whole = match end {
                StackEnd::NotWalked | StackEnd::Whole => true,
                StackEnd::KernelUnwinder => false,
                _ => by_frame_pointers && reached[entry.stack.index()],
            };
            if !whole {
                health.broken += entry.weight;
                *health.broken_by_cause.entry(end).or_default() += entry.weight;
            }
        }
        health
    }

    pub fn notes(&self, view: &View<'_>) -> Vec<Note> {
        let mut notes = self.unnamed_notes(view);
        let commonest = self
            .broken_by_cause
            .iter()
            .max_by_key(|(_, weight)| **weight);
        if let Some((&end, _)) = commonest.filter(|_| view.share(self.broken) >= WORTH_ADVICE) {
            let (fact, remedy) = broken_remedy(view.profile, end);
            notes.push(Note {
                fact: format!("{} of stacks {fact}", percent(view.share(self.broken))),
                remedy: remedy.to_owned(),
            });
        }
        notes
    }

    /// One note for each remedy, which names the file that needs it most.
    fn unnamed_notes(&self, view: &View<'_>) -> Vec<Note> {
        let mut by_remedy = BTreeMap::<_, Vec<(Weight, FileId)>>::new();
        for (&(file, flag), &weight) in &self.unnamed_by_file {
            let remedy = flag.unwrap_or(match view.profile.files[file].kind {
                kind if kind.is_kernel() && view.profile.about.origin == Origin::Perf => {
                    "record and report as root, to read /proc/kallsyms"
                }
                FileKind::Kernel | FileKind::Module => "the kernel has no symbol for it",
                FileKind::Vdso => "the kernel strips it",
                FileKind::Elf => "install debug symbols, or give --symbol-dir or DEBUGINFOD_URLS",
                _ => "its mapping could not be known, so no name is guessed",
            });
            by_remedy.entry(remedy).or_default().push((weight, file));
        }
        let mut notes: Vec<(Weight, Note)> = Vec::new();
        for (remedy, files) in by_remedy {
            let weight = files.iter().map(|&(weight, _)| weight).sum();
            let Some(&(_, worst)) = files.iter().max() else {
                continue;
            };
            let (share, name) = (percent(view.share(weight)), view.code.file_name(worst));
            let fact = match files.len() - 1 {
                0 => format!("{share} unnamed in {name}"),
                more => format!("{share} unnamed in {name} and {more} more"),
            };
            let remedy = remedy.to_owned();
            notes.push((weight, Note { fact, remedy }));
        }
        notes.retain(|&(weight, _)| view.share(weight) >= WORTH_ADVICE);
        notes.sort_by_key(|&(weight, _)| std::cmp::Reverse(weight));
        notes.into_iter().map(|(_, note)| note).collect()
    }
}

fn broken_remedy(profile: &Profile, end: StackEnd) -> (&'static str, &'static str) {
    match (end, profile.about.call_graph) {
        (StackEnd::DepthLimit, _) => ("reach the depth limit", "--bottom-up is still right"),
        (StackEnd::KernelUnwinder, _) => ("break in the kernel", "--bottom-up is still right"),
        (StackEnd::NoUserState, _) => ("have no user part", "their tasks were in exec or exit"),
        (StackEnd::NoRule, CallGraph::Table) => (
            "end in code without unwind tables",
            "build it with -fasynchronous-unwind-tables",
        ),
        (_, CallGraph::Table) => ("are cut short", "`report --json` counts the causes"),
        _ => (
            "are broken",
            "record with `oxprof record --call-graph table`, or build with -fno-omit-frame-pointer",
        ),
    }
}
