// SPDX-License-Identifier: GPL-2.0

//! Turns user addresses into frames, through a small cache of mappings.
//!
//! The cache outlives a sample only if the address space was not locked at any time since it was
//! filled. It is keyed by the process and its exec count: the address of an `mm` and its sequence
//! alone repeat from one exec to the next.

use super::notes::{Notes, FIRST_STAND_IN};
use crate::abi::{cookie, Frame};
use crate::sync::cookies::KnownFiles;
use crate::sync::Format;
use crate::sys::mm::{AddressSpace, Backing, Miss, Watch};
use crate::sys::shared::read_barrier;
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
}

/// An address space at one point of its history.
#[derive(PartialEq, Eq)]
struct Key {
    process: Process,
    space: usize,
    sequence: u32,
}

impl Key {
    #[inline(always)]
    fn of(process: &Process, space: AddressSpace<'_>) -> Self {
        Self {
            sequence: space.sequence(),
            process: *process,
            space: space.address(),
        }
    }
}

/// # Invariants
///
/// Each entry was found during the current sample, or while the address space was at `key`.
pub(super) struct Mappings {
    entries: KVec<Entry>,
    /// The mapping of a stack, which counts as an entry.
    stack: Range<u64>,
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
/// Each entry's file was mapped at some moment during this interrupt.
pub(super) struct Current<'a> {
    cache: &'a mut Mappings,
    space: AddressSpace<'a>,
}

impl Mappings {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            entries: KVec::with_capacity(ENTRIES, GFP_KERNEL)?,
            stack: 0..0,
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
        // INVARIANT: The address space is still as it was for the entries.
        Current { cache: self, space }
            .cached(address)?
            .frame(address)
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
            self.stack.end = 0;
            self.key = (key.sequence % 2 == 0).then_some(key);
        }
        // INVARIANT: The entries are gone, or the address space is still as it was for them.
        Current { cache: self, space }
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
        if !self.cache.stack.contains(&sp) {
            // INVARIANT: It is found during this sample, and a change makes the key differ.
            self.cache.stack = self.space.stack(sp).unwrap_or_default();
        }
        self.cache.stack.end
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
        let mut entries = self.cache.entries.iter();
        let entry = entries.find(|entry| entry.span.frame(address).is_some())?;
        let unchanged = match &entry.watch {
            // SAFETY: By the invariant, the file was mapped during this interrupt.
            Some(watch) => unsafe { watch.unchanged(self.space) },
            None => true,
        };
        if unchanged {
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
        let (mut lasting, mut watch) = (mapping.whole, None);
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
                lasting &= cookie < FIRST_STAND_IN && file.id.version.fresh == 0;
                Frame::File { cookie, offset }
            }
        };
        let span = Span::new(mapping.range, first.word());

        // INVARIANT: The entry was found during this sample, and the key stays only if it held.
        read_barrier();
        let sequence = self.space.sequence();
        self.cache
            .key
            .take_if(|key| !lasting || key.sequence != sequence);
        if let Err(full) = self
            .cache
            .entries
            .push_within_capacity(Entry { span, watch })
        {
            self.cache.victim = (self.cache.victim + 1) % ENTRIES;
            self.cache.entries[self.cache.victim] = full.0;
        }
        Ok(span)
    }
}
