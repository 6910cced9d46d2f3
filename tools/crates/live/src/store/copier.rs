// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes the profile of a part of a run, which has only the rows that its samples need.

use oxprof_profile::{Fates, FileId, FunctionId, Holder, Id, LocationId, ProcessId, Profile};
use oxprof_profile::{Sample, StackId, Stacks, Sweep, ThreadId};
use rustc_hash::FxHashMap;
use std::hash::Hash;

/// Copies rows from the whole run's profile into `part`. Each map gives the new row for an old one.
#[derive(Default)]
pub struct Copier {
    pub part: Profile,
    processes: FxHashMap<ProcessId, ProcessId>,
    threads: FxHashMap<ThreadId, ThreadId>,
    files: FxHashMap<FileId, FileId>,
    functions: FxHashMap<FunctionId, FunctionId>,
    locations: FxHashMap<LocationId, LocationId>,
    /// Clear this before samples with other [`Stacks`] are copied.
    pub stacks: FxHashMap<StackId, StackId>,
    /// The old locations that were copied without a function.
    unnamed: Vec<LocationId>,
}

impl Copier {
    pub fn new(all: &Profile) -> Self {
        let mut this = Self::default();
        (this.part.about, this.part.events) = (all.about.clone(), all.events.clone());
        this
    }

    /// `sample` as one of the part. Its stack is among `stacks`.
    pub fn sample<'a>(
        &mut self,
        all: &Profile,
        stacks: &Stacks,
        sample: &Sample<'a>,
    ) -> Sample<'a> {
        Sample {
            thread: self.thread(all, sample.thread),
            stack: self.stack(all, stacks, sample.stack),
            ..*sample
        }
    }

    /// Copies what has become known about the rows since they were copied.
    pub fn refresh(&mut self, all: &Profile) {
        for old in std::mem::take(&mut self.unnamed) {
            let new = self.locations[&old];
            self.part.locations[new] = self.copy_location(all, old);
        }
        for (&old, &new) in &self.files {
            self.part.files[new].clone_from(&all.files[old]);
        }
        for (&old, &new) in &self.processes {
            if self.part.processes[new] != all.processes[old] {
                self.part.processes[new].clone_from(&all.processes[old]);
            }
        }
    }

    /// Copies the instructions that are known of the part's functions.
    pub fn copy_code(&mut self, all: &Profile) {
        let copied = all
            .code
            .iter()
            .filter_map(|(old, code)| Some((*self.functions.get(old)?, code.clone())));
        self.part.code.extend(copied);
    }

    fn thread(&mut self, all: &Profile, id: ThreadId) -> ThreadId {
        *self.threads.entry(id).or_insert_with(|| {
            let mut thread = all.threads[id].clone();
            let process = &all.processes[thread.process];
            let new = || self.part.processes.push(process.clone());
            thread.process = *self.processes.entry(thread.process).or_insert_with(new);
            self.part.threads.push(thread)
        })
    }

    fn file(&mut self, all: &Profile, id: FileId) -> FileId {
        let new = || self.part.files.push(all.files[id].clone());
        *self.files.entry(id).or_insert_with(new)
    }

    fn function(&mut self, all: &Profile, id: FunctionId) -> FunctionId {
        let file = self.file(all, all.functions[id].file);
        *self.functions.entry(id).or_insert_with(|| {
            let mut function = all.functions[id].clone();
            function.file = file;
            self.part.functions.push(function)
        })
    }

    fn copy_location(&mut self, all: &Profile, id: LocationId) -> oxprof_profile::Location {
        let mut location = all.locations[id].clone();
        location.file = self.file(all, location.file);
        location.function = location.function.map(|it| self.function(all, it));
        self.unnamed
            .extend(location.function.is_none().then_some(id));
        location
    }

    fn location(&mut self, all: &Profile, id: LocationId) -> LocationId {
        if let Some(&copied) = self.locations.get(&id) {
            return copied;
        }
        let location = self.copy_location(all, id);
        let copied = self.part.locations.push(location);
        self.locations.insert(id, copied);
        copied
    }

    fn stack(&mut self, all: &Profile, stacks: &Stacks, id: StackId) -> StackId {
        if let Some(&copied) = self.stacks.get(&id) {
            return copied;
        }
        let caller = stacks.caller(id).map(|it| self.stack(all, stacks, it));
        let location = self.location(all, stacks.location(id));
        let copied = self.part.stacks.intern(caller, location);
        self.stacks.insert(id, copied);
        copied
    }
}

/// The copied rows stay, because one that was made again would be copied a second time.
impl Holder for Copier {
    fn mark(&self, sweep: &mut Sweep) {
        self.threads.keys().for_each(|&id| sweep.threads.keep(id));
        self.locations
            .keys()
            .for_each(|&id| sweep.locations.keep(id));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        fn rekey<I: Id + Eq + Hash>(map: &mut FxHashMap<I, I>, fates: &Fates<I>) {
            let kept = map
                .drain()
                .filter_map(|(old, new)| Some((fates.new_id(old)?, new)));
            *map = kept.collect();
        }
        rekey(&mut self.processes, &sweep.processes);
        rekey(&mut self.threads, &sweep.threads);
        rekey(&mut self.files, &sweep.files);
        rekey(&mut self.functions, &sweep.functions);
        rekey(&mut self.locations, &sweep.locations);
        rekey(&mut self.stacks, &sweep.stacks);
        self.unnamed.retain_mut(|id| sweep.locations.update(id));
    }
}
