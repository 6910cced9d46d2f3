// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the resolver's answers into rows of a profile, and tells the user what has no name.

use crate::clock::{self, SECOND};
use crate::code::Text;
use crate::history::{Found, Owner};
use crate::resolver::{Answer, Resolver};
use oxprof_abi::Task;
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, File, FileId, FileKind, Function, FunctionId};
use oxprof_profile::{Location, LocationId, ProcessKey, Profile, ProgramKey, RuntimeAddress};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The function of an address that several functions may have had.
pub const AMBIGUOUS: &str = "[ambiguous]";

/// Frames that a file does not reach yet share a location for this long. The shorter, the less
/// likely that the address changed hands meanwhile, and the more locations.
const UNNAMED_SPAN: u64 = 10 * SECOND;
/// Fewer unnamed frames than this, or than one in 20, are not worth a warning.
const FEW_FRAMES: u64 = 5;

/// A location without a name, which gets one in the end if a single piece of code was there for
/// all of its frames.
struct Unnamed {
    location: LocationId,
    first: u64,
    last: u64,
    frames: u64,
}

/// The locations of one program.
#[derive(Default)]
struct Program {
    name: [u8; 16],
    frames: u64,
    ambiguous_frames: u64,
    /// The latest answer for each address, and the times for which it holds.
    recent: FxHashMap<RuntimeAddress, (Range<u64>, LocationId)>,
    /// By address, who named it, and which of its loads.
    named: FxHashMap<(RuntimeAddress, (ProcessKey, bool), u32), LocationId>,
    ambiguous: FxHashMap<RuntimeAddress, LocationId>,
    /// By address and span of time.
    unnamed: BTreeMap<(RuntimeAddress, u64), Unnamed>,
}

/// The rows that all programs share.
#[derive(Default)]
struct Shared {
    files: FxHashMap<FileKind, FileId>,
    functions: FxHashMap<Text, FunctionId>,
}

impl Shared {
    fn file(&mut self, profile: &mut Profile, kind: FileKind, label: &str) -> FileId {
        *self.files.entry(kind).or_insert_with(|| {
            let old = profile.files.iter().find(|(_, file)| file.kind == kind);
            old.map(|(id, _)| id).unwrap_or_else(|| {
                profile.files.push(File {
                    kind,
                    path: label.into(),
                    ..File::default()
                })
            })
        })
    }

    fn named(&mut self, profile: &mut Profile, name: &Text, address: RuntimeAddress) -> Location {
        let file = self.file(profile, FileKind::Jit, "[jit]");
        // All the times that a function was compiled are one function, which may lie anywhere.
        let function = self.functions.entry(name.clone()).or_insert_with(|| {
            profile.functions.push(Function {
                file,
                name: name[..].into(),
                start: 0,
                size: u64::MAX,
            })
        });
        Location {
            function: Some(*function),
            ..Location::new(file, address.0)
        }
    }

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
/// and poll it regularly. Then name a sample's frames through [`Self::namer`], at best once
/// [`Resolver::may_learn`] says that waiting cannot help. Call [`Self::finish`] at the end.
#[derive(Default)]
pub struct JitNames {
    /// Knows the code of each process.
    pub resolver: Resolver,
    shared: Shared,
    programs: BTreeMap<ProgramKey, Program>,
    /// How many frames have stayed unnamed, by the process's name and the reason.
    unnamed_frames: BTreeMap<([u8; 16], String), u64>,
}

/// Names the anonymous frames of one sample.
pub struct FrameNamer<'a> {
    resolver: &'a Resolver,
    shared: &'a mut Shared,
    program: &'a mut Program,
    key: ProgramKey,
    time: u64,
}

impl FrameNamer<'_> {
    /// The code that lay at `address` when the sample was taken, if that is certain.
    pub fn code(&self, address: RuntimeAddress) -> Option<Found<'_>> {
        match self.resolver.resolve(self.key, address, self.time)?.owner {
            Owner::Code(found) => Some(found),
            _ => None,
        }
    }

    /// The location of `address` when the sample was taken.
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
                program.recent.insert(address, (found.steady.clone(), id));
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

/// The code that both answers name, if that is one and the same load.
fn agreed<'a>(first: &Option<Answer<'_>>, last: &'a Option<Answer<'_>>) -> Option<&'a Found<'a>> {
    let (first, last) = (first.as_ref()?, last.as_ref()?);
    let (Owner::Code(one), Owner::Code(other)) = (&first.owner, &last.owner) else {
        return None;
    };
    (first.reporter == last.reporter && one.serial == other.serial).then_some(other)
}

impl JitNames {
    /// What names the frames of a sample that was taken in `task` at `time`.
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

    /// Forgets the processes that exited long ago, so that memory is bounded. Those in `waiting`
    /// are kept, because samples of theirs have yet to be named.
    pub fn forget_exited(&mut self, profile: &mut Profile, waiting: &BTreeSet<ProcessKey>) {
        let now = clock::now();
        self.close(profile, |resolver, process| {
            resolver.has_expired(process, now) && !waiting.contains(&process)
        });
        self.resolver.forget(now, waiting.iter().copied());
    }

    /// Gives the unnamed locations of the processes that are `done` a last try, and forgets them.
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
                *self
                    .unnamed_frames
                    .entry((program.name, reason))
                    .or_default() += frames;
            }
            false
        });
    }

    /// Gives each unnamed location a last try, and warns about the frames that stay unnamed.
    pub fn finish(mut self, profile: &mut Profile) {
        self.close(profile, |_, _| true);
        for ((name, reason), frames) in self.unnamed_frames {
            let name = printable(name.split_str("\0").next().unwrap_or_default());
            let what = if frames == 1 { "frame" } else { "frames" };
            profile.warn(format!(
                "no name for {frames} JIT {what} of {name}: {reason}"
            ));
        }
    }
}
