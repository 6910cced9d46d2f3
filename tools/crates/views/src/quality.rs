// SPDX-License-Identifier: MIT OR Apache-2.0

//! Says how far a profile can be trusted. It finds lost samples, unnamed code and broken stacks,
//! and words a remedy for each.

mod stacks;

use crate::filter::stacks_through;
use crate::interpreter::{self, Interpreter};
use crate::report::summary::wall_time;
use crate::text::{duration, number, percent};
use crate::{View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{CallGraph, FileId, FileKind, Id, Loss, Origin, Profile, Runtime, StackEnd};
use oxprof_profile::{Event, LocationId, Unit};
use stacks::Breakage;
use std::collections::BTreeMap;

/// The functions in which programs and threads begin.
///
/// If the C library was built without frame pointers, every walk by frame pointers fails just
/// beyond these functions. The user misses no caller then, so such a stack counts as whole.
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

/// A problem that affects less than this percentage of a view gets no note of its own.
const WORTH_ADVICE: f64 = 1.0;

/// Timer overruns get a note if they could hide at least this percentage of the CPU time. This is
/// above [`WORTH_ADVICE`] because it is applied to the worst case; see [`overruns`].
const OVERRUNS_WORTH_ADVICE: f64 = 5.0;

/// Fewer overruns than this get no note, however short the run. A single delay can cause as many.
const FEW_OVERRUNS: u64 = 10;

/// A problem that the user should know about before trusting a report. It is displayed as `fact:
/// remedy`.
#[derive(Debug)]
pub struct Note {
    /// What is wrong, and how much of the profile it affects.
    pub fact: String,
    /// What the user can do about the problem.
    pub remedy: &'static str,
}

impl std::fmt::Display for Note {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}: {}", self.fact, self.remedy)
    }
}

/// Returns the notes that apply to every event: the [`losses`], and whether the input is cut short.
pub(crate) fn run_notes(profile: &Profile) -> Vec<Note> {
    let cut = profile.counts.cut.then(|| Note {
        fact: "The input was cut short".to_owned(),
        remedy: "this is the part before the cut",
    });
    losses(profile).into_iter().chain(cut).collect()
}

/// Returns the notes on all that the profile misses: one on timer overruns, one for each cause of
/// lost samples with the largest first, and one for each event that was throttled or had a hardware
/// counter for only part of the run.
pub fn losses(profile: &Profile) -> Vec<Note> {
    let counts = &profile.counts;
    let elsewhere = match profile.about.origin {
        Origin::Perf => ("by perf", "raise perf record's -m, or lower -F"),
        Origin::Arcs => ("by the hooks", "the warnings say why"),
        _ => ("in damaged parts of the file", "copy or record it again"),
    };
    let causes = counts.lost.iter().map(|(&loss, &n)| (n, explain(loss)));
    let mut causes: Vec<_> = causes.collect();
    // `lost_elsewhere` includes the unaccounted samples, which get a note of their own.
    let explained = counts.lost_elsewhere.saturating_sub(counts.unaccounted);
    let unknown = ("for no known cause", "please report this as a bug");
    causes.extend([(explained, elsewhere), (counts.unaccounted, unknown)]);
    causes.sort_by_key(|&(count, _)| std::cmp::Reverse(count));
    let mut notes = Vec::from_iter(overruns(profile));
    for (count, (cause, remedy)) in causes.into_iter().filter(|&(count, _)| count > 0) {
        let share = percent(100.0 * count as f64 / counts.taken() as f64);
        let fact = match profile.about.origin {
            Origin::Arcs => format!("{} calls lost {cause}", number(count)),
            _ => format!("{} samples ({share}) lost {cause}", number(count)),
        };
        notes.push(Note { fact, remedy });
    }
    for event in profile.events.rows() {
        let share = 100.0 * event.running as f64 / event.enabled as f64;
        if event.running < event.enabled && share < 100.0 - WORTH_ADVICE {
            let (name, share) = (printable(event.name.as_bytes()), percent(share));
            notes.push(Note {
                fact: format!("{name} had a counter for only {share} of the time"),
                remedy: "lower -F, or record fewer events at once",
            });
        }
    }
    notes
}

/// Returns a note if a profile of running code covers less than half of its run. `costs` has the total
/// of some of its events.
///
/// Cycles are taken for nanoseconds, which overstates the CPU time of any processor above 1 GHz.
pub fn waiting_note<'a>(
    profile: &Profile,
    costs: impl IntoIterator<Item = (&'a Event, u64)>,
) -> Option<Note> {
    /// A shorter run may be all start-up.
    const LEAST_RUN: u64 = 200_000_000;
    let wall = wall_time(profile).filter(|&it| it >= LEAST_RUN)?;
    let is_cpu = |event: &Event| {
        let clocks = ["timer", "cpu-clock", "task-clock", "cycles", "cpu-cycles"];
        event
            .name
            .split(':')
            .next()
            .is_some_and(|it| clocks.contains(&it))
    };
    let (_, cost) = costs.into_iter().find(|(event, _)| is_cpu(event))?;
    let counts = &profile.counts;
    let is_complete = (counts.lost().saturating_add(counts.overruns)) <= counts.recorded / 2;
    let has_wall = profile.events.rows().iter().any(Event::is_wall);
    (cost < wall / 2 && is_complete && !has_wall).then(|| Note {
        fact: "Nothing was sampled for most of the run, and waiting is left out".to_owned(),
        remedy: "record with -e wall to see it",
    })
}

/// Returns a note if the timer missed so many periods that the CPU time may be far too low.
///
/// The driver counts overruns on all CPUs, and cannot know what ran in a missed period. They are
/// compared with the samples alone, as if all had hit the profiled code. Comparing them with the
/// idle and unrelated interrupts too would let many quiet CPUs hide the overruns of one busy CPU.
fn overruns(profile: &Profile) -> Option<Note> {
    let (missed, events) = (profile.counts.overruns, profile.events.rows());
    let is_timer = |event: &&Event| event.unit == Unit::Nanoseconds && event.period > 0;
    let period = events.iter().find(is_timer)?.period;
    let mut samples = profile.counts.taken();
    if events.len() > 1 {
        // The total includes the counters' samples, so assume at most one busy CPU for the timer.
        samples = samples.min(wall_time(profile).unwrap_or(0) / period);
    }
    let share = 100.0 * missed as f64 / (missed as f64 + samples as f64);
    let (count, time) = (number(missed), duration(missed.saturating_mul(period)));
    (missed >= FEW_OVERRUNS && share >= OVERRUNS_WORTH_ADVICE).then(|| Note {
        fact: format!("{count} timer periods were missed, so CPU time may be {time} too low"),
        remedy: "lower -F",
    })
}

/// Returns the words that complete "samples lost ...", and the remedy.
fn explain(loss: Loss) -> (&'static str, &'static str) {
    match loss {
        Loss::RingFull => ("to a full CPU ring", "raise --buffer-size, or lower -F"),
        Loss::BufferFull => ("to a full event buffer", "raise --buffer-size, or lower -F"),
        Loss::Budget => ("to the CPU time budget", "lower -F or --depth"),
        Loss::CookiesFull => (
            "to a full table of files",
            "profile less, with -p or a command",
        ),
        Loss::DiskFull => ("to a full disk", "free some room, or lower --keep"),
        Loss::NoMemory => ("for lack of memory", "free some, or lower --buffer-size"),
        Loss::Invalid => (
            "for lack of usable registers",
            "sample fewer events at once",
        ),
    }
}

/// The parts of one view that are in the kernel, have no name or have a broken stack.
#[derive(Debug, Default)]
pub(crate) struct Quality {
    /// Samples taken in the kernel.
    pub kernel: Weight,
    /// Samples taken in code that has no name.
    pub unnamed: Weight,
    /// Samples whose stacks lack their outer callers.
    pub broken: Weight,
    pub broken_by_cause: BTreeMap<StackEnd, Weight>,
    /// The same samples, by what their remedy depends on.
    breakages: BTreeMap<Breakage, Weight>,
    /// Whether the stack of any sample was walked.
    pub walked: bool,
    /// The unnamed samples by file. For JIT code, the key also holds the remedy that suits the
    /// process's runtime.
    unnamed_by_file: BTreeMap<(FileId, Option<&'static str>), Weight>,
}

impl Quality {
    pub fn of(view: &View<'_>) -> Self {
        let (profile, code) = (view.profile, view.code);
        let is_entry = |routine: &crate::code::Routine| {
            profile.files[routine.file].kind == FileKind::Elf
                && ENTRIES.iter().any(|entry| routine.symbol == *entry)
        };
        let by_frame_pointers = profile.about.call_graph != CallGraph::Table;
        let entries: Vec<bool> = code.routines.iter().map(is_entry).collect();
        let reached = stacks_through(profile, code, &entries);
        let mut quality = Self::default();
        // Most leaves add to nothing, and this small table tells so without a look at the routine.
        let is_plain = |(id, _)| {
            let routine = code.routine(code.outer_routine(id));
            !routine.symbol.is_empty() && !profile.files[routine.file].kind.is_kernel()
        };
        let plain: Vec<bool> = profile.locations.iter().map(is_plain).collect();
        let mut add_leaf = |thread, leaf: LocationId, weight| {
            if plain[leaf.index()] {
                return;
            }
            let routine = code.routine(code.outer_routine(leaf));
            let kind = profile.files[routine.file].kind;
            if kind.is_kernel() {
                quality.kernel += weight;
            }
            if routine.symbol.is_empty() {
                let process = &profile.processes[profile.threads[thread].process];
                let is_jit = matches!(kind, FileKind::Anonymous | FileKind::Jit);
                let flag = is_jit.then(|| Runtime::of_process(process).remedy());
                quality.unnamed += weight;
                let key = (routine.file, flag);
                *quality.unnamed_by_file.entry(key).or_default() += weight;
            }
        };
        for arc in view.arcs {
            add_leaf(arc.thread, arc.callee, Weight::own(arc));
        }
        for entry in view.entries {
            let leaf = view.layout.leaf(entry).location;
            add_leaf(view.context(entry).thread, leaf, entry.weight);
        }
        for entry in view.entries {
            let end = view.context(entry).end;
            quality.walked |= end != StackEnd::NotWalked;
            let whole = match end {
                StackEnd::NotWalked | StackEnd::Whole => true,
                StackEnd::KernelUnwinder | StackEnd::Guessed => false,
                _ => by_frame_pointers && reached[entry.stack.index()],
            };
            if !whole {
                quality.broken += entry.weight;
                *quality.broken_by_cause.entry(end).or_default() += entry.weight;
                let breakage = Breakage::of(profile, view.context(entry).thread, entry.stack, end);
                *quality.breakages.entry(breakage).or_default() += entry.weight;
            }
        }
        quality
    }

    /// Returns notes on unnamed code, and on the commonest cause of broken stacks.
    pub fn notes(&self, view: &View<'_>) -> Vec<Note> {
        let mut notes = interpreter_notes(view);
        notes.append(&mut self.unnamed_notes(view));
        let commonest = self.breakages.iter().max_by_key(|it| *it.1);
        if let Some((breakage, &weight)) =
            commonest.filter(|_| view.share(self.broken) >= WORTH_ADVICE)
        {
            let (what, remedy) = breakage.explain(view);
            let [part, all] = [weight, self.broken].map(|it| percent(view.share(it)));
            let fact = if part == all || what == stacks::BROKEN {
                format!("{all} of stacks {what}")
            } else {
                format!("{all} of stacks are broken, and {part} {what}")
            };
            notes.push(Note { fact, remedy });
        }
        notes
    }

    /// Returns one note for each remedy for unnamed code. A note names the file with the most
    /// samples.
    fn unnamed_notes(&self, view: &View<'_>) -> Vec<Note> {
        let mut by_remedy = BTreeMap::<_, Vec<(Weight, FileId)>>::new();
        for (&(file, flag), &weight) in &self.unnamed_by_file {
            let remedy = flag.unwrap_or(match view.profile.files[file].kind {
                kind if kind.is_kernel() && view.profile.about.origin == Origin::Perf => {
                    "record and report as root, to read /proc/kallsyms"
                }
                FileKind::Kernel | FileKind::Module => "the kernel has no symbol for it",
                FileKind::Vdso => "the kernel strips it",
                FileKind::Elf if Interpreter::of_file(&view.profile.files[file].path).is_some() => {
                    "its debug symbols would name the interpreter's own C functions"
                }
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
            notes.push((weight, Note { fact, remedy }));
        }
        notes.retain(|&(weight, _)| view.share(weight) >= WORTH_ADVICE);
        notes.sort_by_key(|&(weight, _)| std::cmp::Reverse(weight));
        notes.into_iter().map(|(_, note)| note).collect()
    }
}

/// Returns a note for each interpreter that runs much of the view without naming its scripts.
fn interpreter_notes(view: &View<'_>) -> Vec<Note> {
    /// An interpreter has no name for some time even where it reports its code, as it starts up.
    const INTERPRETER_WORTH_ADVICE: f64 = 5.0;
    let found = interpreter::without_script_names(view).into_iter();
    let found = found.filter(|&(_, weight)| view.share(weight) >= INTERPRETER_WORTH_ADVICE);
    let note = |(interpreter, weight): (Interpreter, Weight)| Note {
        fact: format!(
            "{} runs in {interpreter}, whose scripts' functions have no names",
            percent(view.share(weight))
        ),
        remedy: interpreter.remedy(view.profile.about.call_graph),
    };
    found.map(note).collect()
}
