// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the resolver's answers into functions and locations of a profile, and warns the user about
//! frames that have no name.

use crate::clock::{self, SECOND};
use crate::code::Text;
use crate::history::{Found, Owner};
use crate::resolver::{Answer, Resolver};
use oxprof_abi::Task;
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, File, FileId, FileKind, Function, FunctionId, Sweep};
use oxprof_profile::{Location, LocationId, ProcessKey, Profile, ProgramKey, RuntimeAddress};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The function name of a frame whose address may have belonged to any of several functions.
pub const AMBIGUOUS: &str = "[ambiguous]";

/// Unnamed frames at one address share a location if their times fall into the same span of this
/// length. A shorter span makes more locations, but makes it less likely that the address was
/// reused within the span, which would keep the location from being named later.
const UNNAMED_SPAN: u64 = 10 * SECOND;
/// A reason for unnamed frames gets a warning only if it affects at least this many frames of a
/// program, and at least one in 20.
const FEW_FRAMES: u64 = 5;

/// A location that had no name when its samples were stored. It is looked up again at the end, and
/// gets a name if the same code lay there at the times of its first and its last frame.
struct Unnamed {
    location: LocationId,
    first: u64,
    last: u64,
    frames: u64,
}

/// The JIT locations of one program, which is one process between two execs.
#[derive(Default)]
struct Program {
    /// The process's name, padded with NULs.
    name: [u8; 16],
    /// How many frames were looked up.
    frames: u64,
    ambiguous_frames: u64,
    /// A cache of the latest named location at each address, with the times for which it is valid.
    recent: FxHashMap<RuntimeAddress, (Range<u64>, LocationId)>,
    /// The named locations, by address, [`Answer::reporter`] and [`Found::serial`].
    named: FxHashMap<(RuntimeAddress, (ProcessKey, bool), u32), LocationId>,
    /// The [`AMBIGUOUS`] locations, by address.
    ambiguous: FxHashMap<RuntimeAddress, LocationId>,
    /// The unnamed locations, by address and span of time. Span 0 is for frames that the files
    /// reached but did not name. The other spans, each [`UNNAMED_SPAN`] long, are for frames that
    /// the files had not reached.
    unnamed: BTreeMap<(RuntimeAddress, u64), Unnamed>,
}

/// The profile's files and functions for JIT code, which all programs share.
#[derive(Default)]
struct Shared {
    files: FxHashMap<FileKind, FileId>,
    functions: FxHashMap<Text, FunctionId>,
}

impl Shared {
    /// Returns the profile's file of this `kind`, and adds one called `label` if there is none.
    fn file(&mut self, profile: &mut Profile, kind: FileKind, label: &str) -> FileId {
        *self.files.entry(kind).or_insert_with(|| {
            let file = File::new(kind, label);
            profile.files.find_or_push(file, |a, b| a.kind == b.kind)
        })
    }

    /// Makes a location at `address` in the function `name` of the file `[jit]`.
    fn named(&mut self, profile: &mut Profile, name: &Text, address: RuntimeAddress) -> Location {
        let file = self.file(profile, FileKind::Jit, "[jit]");
        let add = || profile.functions.push(Function::compiled(file, name));
        let function = self.functions.entry(name.clone()).or_insert_with(add);
        Location {
            function: Some(*function),
            ..Location::new(file, address.0)
        }
    }

    /// Makes a location at `address` in the code `found`, with its source lines.
    fn found(
        &mut self,
        profile: &mut Profile,
        found: &Found<'_>,
        address: RuntimeAddress,
    ) -> Location {
        Location {
            source: found.code.source(address.0 - found.start.0),
            ..self.named(profile, &found.code.name, address)
        }
    }
}

/// Names the anonymous frames of samples, and adds their functions and locations to a profile.
///
/// Tell [`Self::resolver`] of each fork, exec and exit, and of each sample that will need a name,
/// and poll it regularly. Then name a sample's frames through [`Self::namer`], preferably once
/// [`Resolver::may_learn`] says that waiting cannot help. Call [`Self::finish`] at the end. The
/// [crate's documentation](crate) has an example.
#[derive(Default)]
pub struct JitNames {
    /// Reads the JITs' files, and knows the code of each process.
    pub resolver: Resolver,
    shared: Shared,
    programs: BTreeMap<ProgramKey, Program>,
    /// How many frames have stayed unnamed, by the process's name and the reason.
    unnamed_frames: BTreeMap<([u8; 16], String), u64>,
}

/// Names the anonymous frames of one sample. [`JitNames::namer`] makes it.
pub struct FrameNamer<'a> {
    resolver: &'a Resolver,
    shared: &'a mut Shared,
    program: &'a mut Program,
    key: ProgramKey,
    time: u64,
}

impl FrameNamer<'_> {
    /// Returns the code that lay at `address` when the sample was taken, if that is certain. The
    /// unwinder uses this to get the code's unwind information.
    pub fn code(&self, address: RuntimeAddress) -> Option<Found<'_>> {
        match self.resolver.resolve(self.key, address, self.time)?.owner {
            Owner::Code(found) => Some(found),
            _ => None,
        }
    }

    /// Returns the location for a frame at `address`, and adds it to `profile` if it is new. A
    /// frame without a name gets a location in `[anon]`, which may still be named when the process
    /// is forgotten or the run ends.
    pub fn locate(&mut self, profile: &mut Profile, address: RuntimeAddress) -> LocationId {
        let (shared, program, time) = (&mut *self.shared, &mut *self.program, self.time);
        program.frames += 1;
        if let Some((_, id)) = program
            .recent
            .get(&address)
            .filter(|it| it.0.contains(&time))
        {
            return *id;
        }
        let answer = self.resolver.resolve(self.key, address, time);
        match answer
            .as_ref()
            .map(|answer| (&answer.owner, answer.reporter))
        {
            Some((Owner::Code(found), reporter)) => {
                let load = (address, reporter, found.serial);
                let id = *program.named.entry(load).or_insert_with(|| {
                    let location = shared.found(profile, found, address);
                    profile.locations.push(location)
                });
                program.recent.insert(address, (found.valid.clone(), id));
                id
            }
            Some((Owner::Ambiguous, _)) => {
                program.ambiguous_frames += 1;
                *program.ambiguous.entry(address).or_insert_with(|| {
                    let location = shared.named(profile, &AMBIGUOUS.as_bytes().into(), address);
                    profile.locations.push(location)
                })
            }
            other => {
                let span = other.map_or(1 + time / UNNAMED_SPAN, |_| 0);
                let unnamed = program.unnamed.entry((address, span)).or_insert_with(|| {
                    let file = shared.file(profile, FileKind::Anonymous, "[anon]");
                    Unnamed {
                        location: profile.locations.push(Location::new(file, address.0)),
                        first: time,
                        last: time,
                        frames: 0,
                    }
                });
                (unnamed.first, unnamed.last) = (unnamed.first.min(time), unnamed.last.max(time));
                unnamed.frames += 1;
                unnamed.location
            }
        }
    }
}

/// Returns the code of both answers, if they found the same placement.
fn agreed<'a>(first: &Option<Answer<'_>>, last: &'a Option<Answer<'_>>) -> Option<&'a Found<'a>> {
    let (first, last) = (first.as_ref()?, last.as_ref()?);
    let (Owner::Code(one), Owner::Code(other)) = (&first.owner, &last.owner) else {
        return None;
    };
    (first.reporter == last.reporter && one.serial == other.serial).then_some(other)
}

impl JitNames {
    /// Returns a namer for the frames of a sample that was taken in `task` at `time`.
    pub fn namer(&mut self, task: &Task, time: u64) -> FrameNamer<'_> {
        let key = ProgramKey::of(task);
        let program = self.programs.entry(key).or_default();
        program.name = task.process_name;
        FrameNamer {
            resolver: &self.resolver,
            shared: &mut self.shared,
            program,
            key,
            time,
        }
    }

    /// Forgets the rows that `sweep` has removed from the profile, and renumbers the others.
    pub fn renumber(&mut self, sweep: &Sweep) {
        self.shared.files.retain(|_, id| sweep.files.update(id));
        (self.shared.functions).retain(|_, id| sweep.functions.update(id));
        let update = |id: &mut LocationId| sweep.locations.update(id);
        for program in self.programs.values_mut() {
            program.recent.retain(|_, (_, id)| update(id));
            program.named.retain(|_, id| update(id));
            program.ambiguous.retain(|_, id| update(id));
            program.unnamed.retain(|_, it| update(&mut it.location));
        }
    }

    /// Forgets the processes that exited long ago, so that memory is bounded. Those in `waiting`
    /// are kept, because samples of theirs have yet to be named.
    pub fn forget_exited(&mut self, profile: &mut Profile, waiting: &BTreeSet<ProcessKey>) {
        let now = clock::now();
        self.close(profile, |resolver, process| {
            resolver.has_expired(process, now) && !waiting.contains(&process)
        });
        self.resolver.forget(now, waiting.iter().copied());
    }

    /// Forgets the programs of the processes for which `done` is true. Their unnamed locations are
    /// first looked up once more, and the frames that stay unnamed are counted for the warnings.
    fn close(&mut self, profile: &mut Profile, done: impl Fn(&Resolver, ProcessKey) -> bool) {
        let resolver = &self.resolver;
        self.programs.retain(|&key, program| {
            if !done(resolver, key.process) {
                return true;
            }
            let mut reasons = BTreeMap::<String, u64>::new();
            for (&(address, _), unnamed) in &program.unnamed {
                let ask = |time| resolver.resolve(key, address, time);
                let (first, last) = (ask(unnamed.first), ask(unnamed.last));
                if let Some(found) = agreed(&first, &last) {
                    profile.locations[unnamed.location] =
                        self.shared.found(profile, found, address);
                } else if let Some(reason) = resolver.explain(key.process, last.as_ref()) {
                    *reasons.entry(reason).or_default() += unnamed.frames;
                }
            }
            reasons.retain(|_, &mut frames| frames >= FEW_FRAMES.max(program.frames / 20));
            if program.ambiguous_frames > 0 {
                let reason = format!(
                    "they are shown as {AMBIGUOUS}, as they were sampled while their address \
                     changed hands; a JIT that writes jitdump leaves less doubt than a perf map"
                );
                reasons.insert(reason, program.ambiguous_frames);
            }
            for (reason, frames) in reasons {
                let (all, key) = (&mut self.unnamed_frames, (program.name, reason));
                if all.len() <= Profile::MAX_WARNINGS || all.contains_key(&key) {
                    *all.entry(key).or_default() += frames;
                }
            }
            false
        });
    }

    /// Looks up each unnamed location once more, and warns about the frames that stay unnamed.
    pub fn finish(mut self, profile: &mut Profile) {
        self.close(profile, |_, _| true);
        self.warn(profile);
    }

    /// Warns about the unnamed frames of the processes that have been forgotten since the last call.
    pub fn warn(&mut self, profile: &mut Profile) {
        for ((name, reason), frames) in std::mem::take(&mut self.unnamed_frames) {
            let name = printable(name.split_str("\0").next().unwrap_or_default());
            let what = if frames == 1 { "frame" } else { "frames" };
            profile.warn(format!(
                "no name for {frames} JIT {what} of {name}: {reason}"
            ));
        }
    }
}
