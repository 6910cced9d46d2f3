// SPDX-License-Identifier: MIT OR Apache-2.0

//! Translates the row numbers in a recording into the IDs of the profile that is being read.
//!
//! In an intact file the two are equal. When a damaged chunk is skipped, its rows never reach the
//! profile, so later rows get other IDs. A reference to a lost row is given a placeholder called
//! `[damaged]`, and never the ID of another row.

use anyhow::{Result, ensure};
use oxprof_profile::{Allowance, File, FileId, FileKind, FunctionId, Id, Location, LocationId};
use oxprof_profile::{ProcessId, Profile, StackId, ThreadId};
use std::marker::PhantomData;

/// The name of the placeholders for lost rows.
const DAMAGED: &str = "[damaged]";

/// What a stack is reckoned to take, in the profile and in the views that walk through it.
const STACK_BYTES: usize = 48;

/// `len` consecutive rows of the file, from `row` on, that have consecutive IDs from `index` on.
struct Span {
    row: u64,
    index: usize,
    len: u64,
}

/// The map from row numbers to IDs for one table. For an intact file it is a single [`Span`].
pub struct Numbering<I> {
    spans: Vec<Span>,
    /// How many rows the file has defined so far, including lost ones.
    pub len: u64,
    id: PhantomData<I>,
}

impl<I> Default for Numbering<I> {
    fn default() -> Self {
        Self {
            spans: Vec::new(),
            len: 0,
            id: PhantomData,
        }
    }
}

impl<I: Id> Numbering<I> {
    /// Notes that the file's next row became `id`.
    #[inline]
    pub fn push(&mut self, id: I) {
        let (row, index) = (self.len, id.index());
        match self.spans.last_mut() {
            Some(last) if last.row + last.len == row && last.index + last.len as usize == index => {
                last.len += 1;
            }
            _ => self.spans.push(Span { row, index, len: 1 }),
        }
        self.len += 1;
    }

    /// Returns the ID of `row`, or `None` if the row was lost. Fails if the row is not defined yet.
    #[inline]
    pub fn get(&self, row: u64) -> Result<Option<I>> {
        ensure!(row < self.len, "a row is used before it is defined");
        let after = self.spans.partition_point(|span| span.row <= row);
        let span = self.spans[..after].last();
        let span = span.filter(|span| row - span.row < span.len);
        Ok(span.map(|span| I::from_index(span.index + (row - span.row) as usize)))
    }

    /// Notes that the file had defined `len` rows before the current chunk. Any of those that have
    /// not been seen are lost.
    pub fn skip_to(&mut self, len: u64) -> Result<()> {
        ensure!((self.len..1 << 56).contains(&len), "a table shrinks");
        self.len = len;
        Ok(())
    }
}

/// The profile that is being read, and the numbering of each of its tables.
///
/// The methods that are named after a table turn a row number into an ID, and return a placeholder
/// for a lost row.
#[derive(Default)]
pub struct Tables {
    pub profile: Profile,
    /// Pays for the unpacked chunks and for the rows.
    pub allowance: Allowance,
    pub files: Numbering<FileId>,
    pub processes: Numbering<ProcessId>,
    pub threads: Numbering<ThreadId>,
    pub functions: Numbering<FunctionId>,
    pub locations: Numbering<LocationId>,
    pub stacks: Numbering<StackId>,
    /// The number of frames in each of the profile's stacks, to enforce the format's limit.
    depths: Vec<u16>,
    /// The placeholders for a lost location and a lost stack, once they have been needed.
    lost_code: Option<(LocationId, StackId)>,
    /// The placeholder for a lost thread, whose process is the placeholder for a lost process.
    lost_task: Option<ThreadId>,
}

impl Tables {
    pub fn file(&mut self, row: u64) -> Result<FileId> {
        Ok(self.files.get(row)?.unwrap_or_else(|| self.lost_file()))
    }

    pub fn process(&mut self, row: u64) -> Result<ProcessId> {
        Ok(self.processes.get(row)?.unwrap_or_else(|| {
            let thread = self.lost_task();
            self.profile.threads[thread].process
        }))
    }

    pub fn thread(&mut self, row: u64) -> Result<ThreadId> {
        Ok(self.threads.get(row)?.unwrap_or_else(|| self.lost_task()))
    }

    #[inline]
    pub fn location(&mut self, row: u64) -> Result<LocationId> {
        let location = self.locations.get(row)?;
        Ok(location.unwrap_or_else(|| self.lost_code().0))
    }

    #[inline]
    pub fn stack(&mut self, row: u64) -> Result<StackId> {
        Ok(self.stacks.get(row)?.unwrap_or_else(|| self.lost_code().1))
    }

    /// Adds the file's next stack.
    #[inline]
    pub fn push_stack(&mut self, caller: Option<StackId>, location: LocationId) -> Result<()> {
        let below = caller.map_or(0, |caller| self.depths[caller.index()]);
        ensure!(below < u16::MAX, "a stack has more than 65535 frames");
        self.allowance.spend(STACK_BYTES)?;
        self.depths.push(below + 1);
        self.stacks.push(self.profile.stacks.push(caller, location));
        Ok(())
    }

    /// Returns the placeholder for a lost file.
    pub fn lost_file(&mut self) -> FileId {
        let (location, _) = self.lost_code();
        self.profile.locations[location].file
    }

    #[cold]
    fn lost_code(&mut self) -> (LocationId, StackId) {
        *self.lost_code.get_or_insert_with(|| {
            let file = File::new(FileKind::Unknown, DAMAGED);
            let file = self.profile.files.push(file);
            let location = self.profile.locations.push(Location::new(file, 0));
            self.depths.push(1);
            (location, self.profile.stacks.push(None, location))
        })
    }

    #[cold]
    fn lost_task(&mut self) -> ThreadId {
        let add = || self.profile.add_placeholder_thread(0, 0, DAMAGED.into());
        *self.lost_task.get_or_insert_with(add)
    }
}
