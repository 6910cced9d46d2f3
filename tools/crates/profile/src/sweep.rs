// SPDX-License-Identifier: MIT OR Apache-2.0

//! Removes the rows that nothing refers to any more, so that an endless run needs no more memory
//! than its recent past.

use crate::{FileId, FunctionId, Id, LocationId, ProcessId, Profile, StackId, Table, ThreadId};
use std::marker::PhantomData;

/// Something that stores IDs of a profile's rows, and lives through a [`Sweep`].
pub trait Holder {
    /// Marks the rows that must stay. A mere cache marks nothing.
    fn mark(&self, sweep: &mut Sweep);

    /// Gives each stored ID its new value, and forgets those whose rows have gone.
    fn renumber(&mut self, sweep: &Sweep);
}

/// What a [`Sweep`] does to the rows of one table.
#[derive(Debug)]
pub struct Fates<I>(Vec<Option<u32>>, PhantomData<I>);

impl<I: Id> Fates<I> {
    fn new(rows: usize) -> Self {
        Self(vec![None; rows], PhantomData)
    }

    /// Marks a row as one that stays.
    #[inline]
    pub fn keep(&mut self, id: I) {
        self.0[id.index()] = Some(0);
    }

    /// Whether the row that had `id` before the sweep stays.
    #[inline]
    pub fn is_kept(&self, id: I) -> bool {
        self.0[id.index()].is_some()
    }

    /// Changes `id` to the row's new ID. Returns false, and changes nothing, if the row has gone.
    #[inline]
    pub fn update(&self, id: &mut I) -> bool {
        self.new_id(*id).map(|new| *id = new).is_some()
    }

    /// The new ID of a row, unless the row has gone.
    #[inline]
    pub fn new_id(&self, id: I) -> Option<I> {
        self.0[id.index()].map(|index| I::from_index(index as usize))
    }

    /// Numbers the rows that stay, in their old order.
    fn number(&mut self) {
        let kept = self.0.iter_mut().flatten();
        kept.zip(0..).for_each(|(new, index)| *new = index);
    }

    /// Removes the other rows from `table`, and lets `update` change each row that stays.
    fn apply<T>(&self, table: &mut Table<I, T>, mut update: impl FnMut(&mut T)) {
        let mut fates = self.0.iter();
        table.retain(|row| {
            fates
                .next()
                .is_some_and(|it| it.map(|_| update(row)).is_some())
        });
    }
}

/// One removal of unused rows from a profile of samples.
///
/// Every [`Holder`] first marks the rows that it needs. [`Self::apply`] then removes all others, and
/// every holder must renumber its IDs before the profile is used again.
///
/// # Examples
///
/// ```
/// use oxprof_profile::{File, FileKind, Location, Profile, Sweep};
///
/// let mut profile = Profile::default();
/// let [mut old, mut new] = ["old", "new"].map(|path| {
///     let file = profile.files.push(File::new(FileKind::Elf, path));
///     profile.locations.push(Location::new(file, 0))
/// });
/// let mut sweep = Sweep::new(&profile);
/// sweep.locations.keep(new);
/// sweep.apply(&mut profile);
/// assert!(sweep.locations.update(&mut new) && !sweep.locations.update(&mut old));
/// assert_eq!(profile.files[profile.locations[new].file].path, "new");
/// assert_eq!(profile.files.len(), 1);
/// ```
#[derive(Debug)]
#[allow(missing_docs, reason = "each field is named after its table")]
pub struct Sweep {
    pub processes: Fates<ProcessId>,
    pub threads: Fates<ThreadId>,
    pub files: Fates<FileId>,
    pub functions: Fates<FunctionId>,
    pub locations: Fates<LocationId>,
    pub stacks: Fates<StackId>,
}

impl Sweep {
    /// Begins a sweep in which no row of `profile` is marked yet.
    pub fn new(profile: &Profile) -> Self {
        Self {
            processes: Fates::new(profile.processes.len()),
            threads: Fates::new(profile.threads.len()),
            files: Fates::new(profile.files.len()),
            functions: Fates::new(profile.functions.len()),
            locations: Fates::new(profile.locations.len()),
            stacks: Fates::new(profile.stacks.len()),
        }
    }

    /// Marks the rows that the marked rows refer to.
    pub fn spread(&mut self, profile: &Profile) {
        for stack in (0..profile.stacks.len()).rev().map(StackId::from_index) {
            if self.stacks.is_kept(stack) {
                self.locations.keep(profile.stacks.location(stack));
                self.stacks
                    .keep(profile.stacks.caller(stack).unwrap_or(stack));
            }
        }
        for (_, location) in profile
            .locations
            .iter()
            .filter(|it| self.locations.is_kept(it.0))
        {
            self.files.keep(location.file);
            location.function.inspect(|&id| self.functions.keep(id));
        }
        for (_, function) in profile
            .functions
            .iter()
            .filter(|it| self.functions.is_kept(it.0))
        {
            self.files.keep(function.file);
        }
        for (_, thread) in profile
            .threads
            .iter()
            .filter(|it| self.threads.is_kept(it.0))
        {
            self.processes.keep(thread.process);
        }
    }

    /// Removes the rows that are neither marked nor referred to, and numbers the others afresh.
    pub fn apply(&mut self, profile: &mut Profile) {
        self.spread(profile);
        self.processes.number();
        self.threads.number();
        self.files.number();
        self.functions.number();
        self.locations.number();
        self.stacks.number();
        self.processes.apply(&mut profile.processes, |_| ());
        (self.threads).apply(&mut profile.threads, |it| {
            _ = self.processes.update(&mut it.process)
        });
        self.files.apply(&mut profile.files, |_| ());
        (self.functions).apply(&mut profile.functions, |it| {
            _ = self.files.update(&mut it.file)
        });
        self.locations.apply(&mut profile.locations, |location| {
            self.files.update(&mut location.file);
            location.function = location.function.and_then(|id| self.functions.new_id(id));
        });
        let code = std::mem::take(&mut profile.code).into_iter();
        profile.code =
            (code.filter_map(|(id, code)| Some((self.functions.new_id(id)?, code)))).collect();
        profile.stacks.retain(&self.stacks, &self.locations);
    }
}
