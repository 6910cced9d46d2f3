// SPDX-License-Identifier: GPL-2.0

//! Turns user addresses into frames, through a small cache of mappings.
//!
//! An entry needs no check while the address space has not been locked since the last one. After
//! that, its VMA must be found again, unchanged. The cache is keyed by the process and its exec
//! count: the address of an `mm` and its sequence alone repeat from one exec to the next.

use super::notes::{Notes, FIRST_STAND_IN};
use crate::abi::{cookie, Frame};
use crate::sync::cookies::KnownFiles;
use crate::sync::Format;
use crate::sys::mm::{AddressSpace, Backing, Mark, Miss, Watch};
use crate::sys::task::Process;
use core::ops::Range;
use kernel::prelude::*;

const ENTRIES: usize = 16;

/// A range of addresses whose frames are consecutive words.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: u64,
    len: u64,
    /// The frame of an address, less that address.
    bias: u64,
}

impl Span {
    /// `first` is the frame of the range's start.
    pub(super) fn new(range: Range<u64>, first: u64) -> Self {
        Self {
            start: range.start,
            len: range.end.wrapping_sub(range.start),
            bias: first.wrapping_sub(range.start),
        }
    }

    /// Its start, its length and its first frame.
    pub(super) fn words(&self) -> [u64; 3] {
        [self.start, self.len, self.start.wrapping_add(self.bias)]
    }

    #[inline(always)]
    pub(super) fn frame(&self, address: u64) -> Option<u64> {
        (address.wrapping_sub(self.start) < self.len).then_some(address.wrapping_add(self.bias))
    }
}

struct Entry {
    span: Span,
    /// A file can be rewritten while it stays mapped.
    watch: Option<Watch>,
    /// `None` if it holds for the current sample alone.
    mark: Option<Mark>,
    checked: Moment,
}

/// A point in the history of an address space: its sequence, as it was when a sample began.
#[derive(Clone, Copy)]
struct Moment(u32);

impl Moment {
    /// Whether nothing has changed between the two. While the sequence is odd, anything may.
    #[inline(always)]
    fn is(self, other: Self) -> bool {
        self.0 == other.0 && self.0 % 2 == 0
    }
}

/// An address space.
#[derive(PartialEq, Eq)]
struct Key {
    process: Process,
    space: usize,
}

impl Key {
    #[inline(always)]
    fn of(process: &Process, space: AddressSpace<'_>) -> Self {
        Self {
            process: *process,
            space: space.address(),
        }
    }
}

/// # Invariants
///
/// Each entry was found during the current sample, or else has a mark and was found in the address
/// space `key`. It was there during a sample that began at its `checked`.
pub(super) struct Mappings {
    entries: KVec<Entry>,
    /// The mapping of a stack, and when it was found.
    stack: (Range<u64>, Moment),
    key: Option<Key>,
    /// The second, roughly, of the latest sample.
    second: u64,
    /// The entry to replace next when all are taken.
    victim: usize,
}

/// The mappings of the task whose sample is being taken.
///
/// # Invariants
///
/// The entries are those of `space`, whose sequence was `now` during this interrupt.
pub(super) struct Current<'a> {
    cache: &'a mut Mappings,
    space: AddressSpace<'a>,
    now: Moment,
}

impl Mappings {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            entries: KVec::with_capacity(ENTRIES, GFP_KERNEL)?,
            stack: (0..0, Moment(0)),
            key: None,
            second: 0,
            victim: 0,
        })
    }

    /// Must be called for each sample. The sequence has 32 bits, and comes round in minutes.
    #[inline(always)]
    pub(super) fn age(&mut self, now: u64) {
        if self.second != now >> 30 {
            (self.second, self.key) = (now >> 30, None);
        }
    }

    /// The frame of `address`, if the cache has it and still holds.
    #[inline(always)]
    pub(super) fn cached(
        &mut self,
        process: &Process,
        space: AddressSpace<'_>,
        address: u64,
    ) -> Option<u64> {
        if self.key != Some(Key::of(process, space)) {
            return None;
        }
        self.current(space).cached(address)?.frame(address)
    }

    /// Begins a sample of `process`, whose address space is `space`.
    #[inline(always)]
    pub(super) fn enter<'a>(
        &'a mut self,
        process: &Process,
        space: AddressSpace<'a>,
    ) -> Current<'a> {
        let key = Key::of(process, space);
        if self.key.as_ref() != Some(&key) {
            self.entries.clear();
            self.stack.0.end = 0;
            self.key = Some(key);
        }
        self.current(space)
    }

    /// The key must be that of `space`.
    #[inline(always)]
    fn current<'a>(&'a mut self, space: AddressSpace<'a>) -> Current<'a> {
        Current {
            cache: self,
            space,
            now: Moment(space.sequence()),
        }
    }
}

impl<'a> Current<'a> {
    #[inline(always)]
    pub(super) fn space(&self) -> AddressSpace<'a> {
        self.space
    }

    /// Where the stack that `sp` points into ends, or 0.
    #[inline(always)]
    pub(super) fn stack_end(&mut self, sp: u64) -> u64 {
        let (stack, found) = &mut self.cache.stack;
        if !(found.is(self.now) && stack.contains(&sp)) {
            (*stack, *found) = (self.space.stack(sp).unwrap_or_default(), self.now);
        }
        stack.end
    }

    /// The span that holds `address`.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        address: u64,
        format: Format,
        known: &KnownFiles,
        notes: &mut Notes,
    ) -> Result<Span, Miss> {
        match self.cached(address) {
            Some(span) => Ok(span),
            None => self.fill(address, format, known, notes),
        }
    }

    #[inline(always)]
    fn cached(&mut self, address: u64) -> Option<Span> {
        let mut entries = self.cache.entries.iter_mut();
        let entry = entries.find(|entry| entry.span.frame(address).is_some())?;
        let mapped = entry.checked.is(self.now)
            || (entry.mark.as_ref()).is_none_or(|mark| self.space.still_has(address, mark));
        // SAFETY: By the invariants, `mapped` shows that the file was mapped during this interrupt.
        let unchanged = |watch: &Watch| unsafe { watch.unchanged(self.space) };
        if mapped && entry.watch.as_ref().is_none_or(unchanged) {
            entry.checked = self.now;
            return Some(entry.span);
        }
        self.cache.entries.clear();
        None
    }

    #[inline(never)]
    fn fill(
        &mut self,
        address: u64,
        format: Format,
        known: &KnownFiles,
        notes: &mut Notes,
    ) -> Result<Span, Miss> {
        if !notes.has_room() {
            return Err(Miss::Unknown);
        }
        let mapping = self.space.find(address, |reference| notes.put(reference))?;
        let (start, len) = (
            mapping.range.start,
            mapping.range.end.wrapping_sub(mapping.range.start),
        );
        let (mut mark, mut watch) = (mapping.mark, None);
        let first = match mapping.backing {
            Backing::Vdso if format != Format::Classic => Frame::File {
                cookie: if self.space.is_32_bit() {
                    cookie::VDSO32
                } else {
                    cookie::VDSO
                },
                offset: 0,
            },
            Backing::Anonymous | Backing::Vdso => Frame::Anonymous(start),
            Backing::File(_, offset) if offset.saturating_add(len) > Frame::MAX_OFFSET => {
                return Err(Miss::Unknown);
            }
            Backing::File(file, offset) => {
                let cookie = notes.cookie(&file, known).ok_or(Miss::Unknown)?;
                watch = Some(file.watch);
                // A file that is fresh now gets a better cookie once it no longer is.
                mark.take_if(|_| cookie >= FIRST_STAND_IN || file.id.version.fresh != 0);
                Frame::File { cookie, offset }
            }
        };
        let span = Span::new(mapping.range, first.word());

        // INVARIANT: Without a key, the next sample begins with no entries.
        self.cache.key.take_if(|_| mark.is_none());
        let entry = Entry {
            span,
            watch,
            mark,
            checked: self.now,
        };
        if let Err(full) = self.cache.entries.push_within_capacity(entry) {
            self.cache.victim = (self.cache.victim + 1) % ENTRIES;
            self.cache.entries[self.cache.victim] = full.0;
        }
        Ok(span)
    }
}
