// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the resolver's answers into rows of a profile, and tells the user what has no name.

use crate::clock::SECOND;
use crate::code::Text;
use crate::history::{Found, Owner};
use crate::resolver::{Answer, Image, Process, Resolver};
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, File, FileId, FileKind, Function, FunctionId};
use oxprof_profile::{Location, LocationId, Profile};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// The function of an address that several functions may have had.
pub const AMBIGUOUS: &str = "[ambiguous]";

/// Frames that a file does not reach yet share a location for this long. The shorter, the less
/// likely that the address changed hands meanwhile, and the more locations.
const BLANK_SPAN: u64 = 10 * SECOND;
/// Fewer unnamed frames than this, or than one in 20, are not worth a warning.
const FEW_FRAMES: u64 = 5;

/// A location without a name, which gets one in the end if a single piece of code was there for
/// all of its frames.
struct Blank {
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
    recent: FxHashMap<u64, (Range<u64>, LocationId)>,
    /// By address, who named it, and which of its loads.
    named: FxHashMap<(u64, (Process, bool), u32), LocationId>,
    ambiguous: FxHashMap<u64, LocationId>,
    /// By address and span of time.
    blanks: BTreeMap<(u64, u64), Blank>,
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

    fn named(&mut self, profile: &mut Profile, name: &Text, address: u64) -> Location {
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
            ..Location::new(file, address)
        }
    }

    fn found(&mut self, profile: &mut Profile, found: &Found<'_>, address: u64) -> Location {
        Location {
            source: found.code.source(address - found.start),
            ..self.named(profile, &found.code.name, address)
        }
    }
}

#[derive(Default)]
pub struct Locations {
    shared: Shared,
    programs: BTreeMap<Image, Program>,
    /// How many frames each process name has lost for each reason.
    complaints: BTreeMap<([u8; 16], String), u64>,
}

/// Names the anonymous frames of one sample.
pub struct Namer<'a> {
    resolver: &'a Resolver,
    shared: &'a mut Shared,
    program: &'a mut Program,
    image: Image,
    time: u64,
}

impl Namer<'_> {
    /// The code that lay at `address` when the sample was taken, if that is certain.
    pub fn code(&self, address: u64) -> Option<Found<'_>> {
        match self.resolver.resolve(self.image, address, self.time)?.owner {
            Owner::Code(found) => Some(found),
            _ => None,
        }
    }

    /// The location of `address` when the sample was taken.
    pub fn locate(&mut self, profile: &mut Profile, address: u64) -> LocationId {
        let (shared, program, time) = (&mut *self.shared, &mut *self.program, self.time);
        program.frames += 1;
        if let Some((_, id)) = program
            .recent
            .get(&address)
            .filter(|it| it.0.contains(&time))
        {
            return *id;
        }
        let answer = self.resolver.resolve(self.image, address, time);
        match answer
            .as_ref()
            .map(|answer| (&answer.owner, answer.witness))
        {
            Some((Owner::Code(found), witness)) => {
                let key = (address, witness, found.serial);
                let id = *program.named.entry(key).or_insert_with(|| {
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
            unnamed => {
                let span = unnamed.map_or(1 + time / BLANK_SPAN, |_| 0);
                let blank = program.blanks.entry((address, span)).or_insert_with(|| {
                    let file = shared.file(profile, FileKind::Anonymous, "[anon]");
                    Blank {
                        location: profile.locations.push(Location::new(file, address)),
                        first: time,
                        last: time,
                        frames: 0,
                    }
                });
                (blank.first, blank.last) = (blank.first.min(time), blank.last.max(time));
                blank.frames += 1;
                blank.location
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
    (first.witness == last.witness && one.serial == other.serial).then_some(other)
}

impl Locations {
    pub fn namer<'a>(
        &'a mut self,
        resolver: &'a Resolver,
        image: Image,
        name: [u8; 16],
        time: u64,
    ) -> Namer<'a> {
        let program = self.programs.entry(image).or_default();
        program.name = name;
        Namer {
            resolver,
            shared: &mut self.shared,
            program,
            image,
            time,
        }
    }

    /// Gives the blanks of the processes that are `done` a last try, and forgets those processes.
    pub fn close(
        &mut self,
        resolver: &Resolver,
        profile: &mut Profile,
        done: impl Fn(Process) -> bool,
    ) {
        self.programs.retain(|&image, program| {
            if !done(image.process) {
                return true;
            }
            let mut reasons = BTreeMap::<String, u64>::new();
            for (&(address, _), blank) in &program.blanks {
                let ask = |time| resolver.resolve(image, address, time);
                let (first, last) = (ask(blank.first), ask(blank.last));
                if let Some(found) = agreed(&first, &last) {
                    profile.locations[blank.location] = self.shared.found(profile, found, address);
                } else if let Some(reason) = resolver.explain(image.process, last.as_ref()) {
                    *reasons.entry(reason).or_default() += blank.frames;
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
                *self.complaints.entry((program.name, reason)).or_default() += frames;
            }
            false
        });
    }

    /// Warns about the processes that have been closed.
    pub fn complain(&mut self, profile: &mut Profile) {
        for ((name, reason), frames) in std::mem::take(&mut self.complaints) {
            let name = printable(name.split_str("\0").next().unwrap_or_default());
            let what = if frames == 1 { "frame" } else { "frames" };
            profile.warn(format!(
                "no name for {frames} JIT {what} of {name}: {reason}"
            ));
        }
    }
}
