// SPDX-License-Identifier: MIT OR Apache-2.0

//! Joins several profiles into one, whose size grows only with what differs among them.

use crate::{
    About, ArchRecord, CallArc, CallGraph, EventId, File, FileId, FileKind, Function, FunctionId,
};
use crate::{BString, FileStamp, ThreadId};
use crate::{
    Id, Location, LocationId, Origin, Process, ProcessId, Profile, Sample, Sink, StackId, Thread,
};
use anyhow::{Result, ensure};
use oxprof_abi::arch_record;
use rustc_hash::FxHashMap;

/// The time at which a joined profile starts. A sample can be older than the start of its own profile.
const START: u64 = 1_000_000_000_000_000;

/// A [`Sink`] that keeps every sample, for a user who needs the finished profile first.
#[derive(Default)]
pub struct KeptSamples {
    /// Each sample, with the kind and the length of its architecture record.
    samples: Vec<(Sample<'static>, Option<(u8, u32)>)>,
    /// The words of those records, one after the other.
    words: Vec<u64>,
}

impl KeptSamples {
    /// The samples, in the order in which they came.
    pub fn iter(&self) -> impl Iterator<Item = Sample<'_>> {
        let mut rest = &self.words[..];
        self.samples.iter().map(move |&(sample, record)| Sample {
            record: record.map(|(kind, length)| {
                let words;
                (words, rest) = rest.split_at(length as usize);
                ArchRecord { kind, words }
            }),
            ..sample
        })
    }
}

impl Sink for KeptSamples {
    fn sample(&mut self, _: &Profile, sample: &Sample<'_>) -> Result<()> {
        self.words
            .extend(sample.record.iter().flat_map(|it| it.words));
        let record = sample.record.map(|it| (it.kind, it.words.len() as u32));
        self.samples.push((
            Sample {
                record: None,
                ..*sample
            },
            record,
        ));
        Ok(())
    }

    fn bytes_kept(&self) -> usize {
        size_of_val(&self.samples[..]) + size_of_val(&self.words[..])
    }
}

/// What two files must share to be the same.
#[derive(PartialEq, Eq, Hash)]
enum FileKey {
    Build(FileKind, Vec<u8>),
    /// The kind, the path, the stamp, and the host unless the stamp or the kind makes that irrelevant.
    Path(FileKind, BString, Option<FileStamp>, BString),
}

/// The profile that others are being joined into, and the indexes of its rows.
///
/// Every machine's clock is taken to be right, so samples are placed by the dates of their profiles.
#[derive(Default)]
pub struct Merger {
    /// The joined profile.
    pub profile: Profile,
    /// When the earliest profile began, in nanoseconds since the epoch.
    origin: u64,
    is_empty: bool,
    files: FxHashMap<FileKey, Vec<FileId>>,
    /// The start of each function of the kernel or a module, by its name and size. `None` if several have those.
    kernel_starts: FxHashMap<(FileId, BString, u64), Option<u64>>,
    /// The boot in which each file was first seen.
    boots: FxHashMap<FileId, (BString, u64)>,
    functions: FxHashMap<Function, FunctionId>,
    locations: FxHashMap<Location, LocationId>,
    processes: FxHashMap<Process, ProcessId>,
    threads: FxHashMap<Thread, ThreadId>,
}

impl Merger {
    /// Prepares to join profiles, none of which began before the date `origin`.
    pub fn new(origin: u64) -> Self {
        Self {
            origin,
            is_empty: true,
            ..Self::default()
        }
    }

    /// Adds `part`, and hands its `samples` to `sink` as samples of the joined profile. The processes of
    /// profiles with different numbers as their `run` are kept apart.
    pub fn add(
        &mut self,
        part: &Profile,
        samples: &KeptSamples,
        run: u32,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        // Stored times are in whole microseconds, and stay so.
        let start = START + part.about.wall_start.saturating_sub(self.origin);
        let shift = (start / 1000)
            .wrapping_sub(part.about.start / 1000)
            .wrapping_mul(1000);
        self.add_about(
            &part.about,
            part.about.end.max(part.about.start).wrapping_add(shift),
        )?;
        self.profile.counts.add(&part.counts);
        let events = self.add_events(part);
        let threads = self.add_threads(part, run);
        let locations = self.add_code(part);
        let mut stacks = Vec::<StackId>::with_capacity(part.stacks.len());
        for id in (0..part.stacks.len()).map(StackId::from_index) {
            let caller = part.stacks.caller(id).map(|it| stacks[it.index()]);
            stacks.push(
                self.profile
                    .stacks
                    .intern(caller, locations[part.stacks.location(id).index()]),
            );
        }
        self.profile
            .arcs
            .extend(part.arcs.iter().map(|arc| CallArc {
                event: events[arc.event.index()],
                thread: threads[arc.thread.index()],
                caller: arc.caller.map(|it| locations[it.index()]),
                callee: locations[arc.callee.index()],
                ..*arc
            }));
        samples.iter().try_for_each(|sample| {
            let wait;
            let mut sample: Sample<'_> = sample;
            if let Some(ArchRecord {
                kind: kind @ arch_record::WAKEUP,
                words: &[tid, begin],
            }) = sample.record
            {
                wait = [tid, begin.wrapping_add(shift)];
                sample.record = Some(ArchRecord { kind, words: &wait });
            }
            sample.time = sample.time.wrapping_add(shift);
            sample.event = events[sample.event.index()];
            (sample.thread, sample.stack) =
                (threads[sample.thread.index()], stacks[sample.stack.index()]);
            sink.sample(&self.profile, &sample)
        })
    }

    /// Keeps of `about` what all profiles agree on. `end` is on the joined profile's clock.
    fn add_about(&mut self, about: &About, end: u64) -> Result<()> {
        fn agree<T: PartialEq + Default>(own: &mut T, other: &T) {
            if own != other {
                *own = T::default();
            }
        }
        let own = &mut self.profile.about;
        if std::mem::take(&mut self.is_empty) {
            *own = about.clone();
            (own.start, own.end, own.wall_start) = (START, START, self.origin);
        }
        let kind = |origin| Some(origin).filter(|it| matches!(it, Origin::Arcs | Origin::Trace));
        ensure!(
            kind(own.origin) == kind(about.origin),
            "samples, call arcs and traces cannot be added up; name files of one kind"
        );
        agree(&mut own.command, &about.command);
        agree(&mut own.host, &about.host);
        agree(&mut own.processor, &about.processor);
        agree(&mut own.machine, &about.machine);
        if own.call_graph == CallGraph::None {
            own.call_graph = about.call_graph;
        }
        (own.cpus, own.end) = (own.cpus.max(about.cpus), own.end.max(end));
        Ok(())
    }

    fn add_events(&mut self, part: &Profile) -> Vec<EventId> {
        let events = &mut self.profile.events;
        let add = |event: &crate::Event| {
            let blank = crate::Event {
                enabled: 0,
                running: 0,
                ..event.clone()
            };
            let id = events.find_or_push(blank, |a, b| (&a.name, a.unit) == (&b.name, b.unit));
            let own = &mut events[id];
            own.period *= u64::from(own.period == event.period);
            own.enabled = own.enabled.saturating_add(event.enabled);
            own.running = own.running.saturating_add(event.running);
            id
        };
        part.events.rows().iter().map(add).collect()
    }

    fn add_threads(&mut self, part: &Profile, run: u32) -> Vec<ThreadId> {
        let Profile {
            processes, threads, ..
        } = &mut self.profile;
        let add = |thread: &Thread| {
            let host = part.about.host.clone();
            let process = Process {
                host,
                run,
                ..part.processes[thread.process].clone()
            };
            let process = *self
                .processes
                .entry(process)
                .or_insert_with_key(|it| processes.push(it.clone()));
            let thread = Thread {
                process,
                ..thread.clone()
            };
            *self
                .threads
                .entry(thread)
                .or_insert_with_key(|it| threads.push(it.clone()))
        };
        part.threads.rows().iter().map(add).collect()
    }

    fn add_code(&mut self, part: &Profile) -> Vec<LocationId> {
        let files = Vec::from_iter(part.files.iter().map(|(id, _)| self.add_file(part, id)));
        let Profile {
            functions,
            locations,
            code,
            ..
        } = &mut self.profile;
        let ids = Vec::from_iter(part.functions.iter().map(|(old, function)| {
            let (file, slide) = files[function.file.index()];
            let moved = Function {
                file,
                start: function.start.wrapping_add(slide),
                ..function.clone()
            };
            let id = *self.functions.entry(moved).or_insert_with_key(|new| {
                if part.files[function.file].kind.is_kernel() {
                    let known = self.kernel_starts.entry((file, new.name.clone(), new.size));
                    known
                        .and_modify(|start| *start = None)
                        .or_insert(Some(new.start));
                }
                functions.push(new.clone())
            });
            // Calls to other files are relative, so code that has moved would lead to wrong places.
            if let Some(bytes) = part.code.get(&old).filter(|_| slide == 0) {
                code.entry(id).or_insert_with(|| bytes.clone());
            }
            id
        }));
        let add = |location: &Location| {
            let (file, slide) = files[location.file.index()];
            let moved = Location {
                file,
                offset: location.offset.wrapping_add(slide),
                function: location.function.map(|it| ids[it.index()]),
                source: location.source.clone(),
            };
            *self
                .locations
                .entry(moved)
                .or_insert_with_key(|it| locations.push(it.clone()))
        };
        part.locations.rows().iter().map(add).collect()
    }

    /// Returns the row of a file, and what must be added to its offsets.
    fn add_file(&mut self, part: &Profile, id: FileId) -> (FileId, u64) {
        let file = &part.files[id];
        let key = match file {
            File { build_id, kind, .. } if !build_id.is_empty() => {
                FileKey::Build(*kind, build_id.clone())
            }
            File {
                kind, path, stamp, ..
            } => {
                let is_local = stamp.is_none() && (*kind == FileKind::Elf || kind.is_kernel());
                FileKey::Path(
                    *kind,
                    path.clone(),
                    *stamp,
                    if is_local {
                        part.about.host.clone()
                    } else {
                        "".into()
                    },
                )
            }
        };
        let is_placed = file.kind.is_kernel() && !file.build_id.is_empty();
        let rows = self.files.entry(key).or_default();
        let fitting = rows.iter().find_map(|&row| {
            // A build ID can be chosen at will, and the checksum of the code cannot.
            let sums = self.profile.files[row].code_sum.zip(file.code_sum);
            if !is_placed {
                return sums.is_none_or(|(a, b)| a == b).then_some((row, 0));
            }
            // Each boot puts the kernel's code elsewhere. The functions that both profiles have say where.
            let own = part.functions.rows().iter().filter(|it| it.file == id);
            let mut slides = Vec::from_iter(own.filter_map(|function| {
                let start = self
                    .kernel_starts
                    .get(&(row, function.name.clone(), function.size))?;
                Some((*start)?.wrapping_sub(function.start)).filter(|slide| slide % 4096 == 0)
            }));
            slides.sort_unstable();
            Some((row, *slides.get(slides.len() / 2)?))
        });
        fitting.unwrap_or_else(|| {
            // Without a function in common, only the same boot shows that the addresses agree.
            let is_same_boot = |&&row: &&FileId| self.boots.get(&row) == Some(&boot(&part.about));
            if let Some(&row) = rows.iter().find(is_same_boot).filter(|_| is_placed) {
                return (row, 0);
            }
            let row = self.profile.files.push(file.clone());
            self.boots.insert(row, boot(&part.about));
            rows.push(row);
            (row, 0)
        })
    }
}

/// Tells one boot of a machine from another: by the host, and the minute at which its clock was 0.
fn boot(about: &About) -> (BString, u64) {
    (
        about.host.clone(),
        about.wall_start.saturating_sub(about.start) / 60_000_000_000,
    )
}
