// SPDX-License-Identifier: GPL-2.0

//! A small cache of the current task's code mappings, for use in an interrupt.
//!
//! Searching the VMA tree takes over 500 instructions, and most samples fall into the same few
//! mappings. The cache remembers each mapping as a [`Span`], and checks before every use that the
//! span is still right:
//!
//! - If the address space has not been write-locked since the span was last checked, no mapping
//!   can have changed. The lock's sequence number shows that.
//! - Otherwise the VMA is looked up again, and must be unchanged.
//! - In both cases the mapped file must not have been written.
//!
//! The last check reads an inode that the cache holds no reference to. That is sound only if the
//! first two checks cannot be fooled, so this file also guards against the two ways in which a
//! sequence number repeats: a new address space at the address of an old one, and the 32-bit
//! number wrapping round. It takes the task and the time from tokens that callers cannot forge.

use super::file::Reference;
use super::interrupt::Interrupt;
use super::mm::{AddressSpace, Backing, LookupError, VmaFingerprint, WriteWatch};
use super::task::{CurrentIdentity, Process};
use core::ops::Range;
use kernel::prelude::*;

const ENTRIES: usize = 16;

/// A range of addresses that translate into consecutive words.
///
/// The cache's user chooses the word for the first address. With a file's number in its upper bits
/// and the file offset below, for example, translating an address takes one addition.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    start: u64,
    len: u64,
    /// What has to be added to an address to translate it.
    bias: u64,
}

impl Span {
    /// A span in which the start of `range` translates into `first`.
    pub(crate) fn new(range: Range<u64>, first: u64) -> Self {
        Self {
            start: range.start,
            len: range.end.wrapping_sub(range.start),
            bias: first.wrapping_sub(range.start),
        }
    }

    /// Its start, its length, and the word that its start translates into.
    pub(crate) fn words(&self) -> [u64; 3] {
        [self.start, self.len, self.start.wrapping_add(self.bias)]
    }

    /// Its first address.
    #[inline(always)]
    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    /// The address that translates into `word`, which must be one of the span's.
    #[inline(always)]
    pub(crate) fn address_of(&self, word: u64) -> u64 {
        word.wrapping_sub(self.bias)
    }

    /// How many bytes of the span lie at and after `address`.
    #[inline(always)]
    pub(crate) fn bytes_from(&self, address: u64) -> u64 {
        self.len.saturating_sub(address.wrapping_sub(self.start))
    }

    /// The word for `address`, if that lies in the span.
    #[inline(always)]
    pub(crate) fn translate(&self, address: u64) -> Option<u64> {
        (address.wrapping_sub(self.start) < self.len).then_some(address.wrapping_add(self.bias))
    }
}

/// Decides what the addresses of a mapping translate into, when the cache misses.
pub(crate) trait Translator {
    /// Whether there is room for a call of each of the other two functions.
    fn has_room(&self) -> bool;

    /// Takes a reference that the look-up was left with, and that an NMI must not drop.
    fn release(&mut self, reference: Reference);

    /// Returns the word for the start of `range`, and whether it will be the same in later
    /// interrupts for as long as the mapping and its file do not change.
    fn first(&mut self, range: &Range<u64>, backing: &Backing<'_>) -> Option<(u64, bool)>;
}

struct Entry {
    span: Span,
    /// Detects writes to the file, which can be rewritten while it stays mapped.
    watch: Option<WriteWatch>,
    /// Recognises the VMA. Without it, the entry holds only during the interrupt that made it.
    fingerprint: Option<VmaFingerprint>,
    /// The sequence number at which the mapping was last known to be there.
    checked: Sequence,
}

/// The sequence number of an address space's lock. It is odd while a writer holds the lock.
#[derive(Clone, Copy)]
struct Sequence(u32);

impl Sequence {
    /// Whether no mapping can have changed between the two.
    #[inline(always)]
    fn is(self, other: Self) -> bool {
        self.0 == other.0 && self.0 % 2 == 0
    }
}

/// Two of these are equal only if they were taken of the same address space, and no mapping has changed
/// in between. A stack may have grown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout(u64, u32);

/// Identifies an address space during about one second.
///
/// The address of an `mm_struct` is reused from one exec to the next, so the process and its exec
/// count are part of the key. The sequence number can wrap round in minutes, so the time is too.
/// An interrupt is assumed to end long before that.
#[derive(PartialEq, Eq)]
struct Key {
    process: Process,
    space: usize,
    second: u64,
}

impl Key {
    #[inline(always)]
    fn of(irq: &Interrupt, task: &CurrentIdentity<'_>, space: AddressSpace<'_>) -> Self {
        Self {
            process: task.process,
            space: space.address(),
            second: irq.now() >> 30,
        }
    }
}

/// The mappings that one context has used lately. They all belong to one address space.
///
/// # Invariants
///
/// If there is a `key`, each entry has a fingerprint, and was found in the address space and during
/// the second that the key names. Each entry's mapping was there at some moment after the address
/// space's sequence number had been read as its `checked`.
pub(crate) struct MappingCache {
    entries: KVec<Entry>,
    /// The mapping of the stack that was last asked for, and the sequence number at that time.
    stack: (Range<u64>, Sequence),
    key: Option<Key>,
    /// Counts the keys that the cache has had.
    keys: u64,
    /// The entry to replace next when all are taken.
    victim: usize,
}

/// The cache while it serves one interrupt.
///
/// # Invariants
///
/// Each entry of `cache` was either found in `space` during this interrupt, or is covered by a key
/// that names `space` and the current second. `now` was read from `space` during this interrupt.
pub(crate) struct Mappings<'a> {
    cache: &'a mut MappingCache,
    space: AddressSpace<'a>,
    now: Sequence,
}

impl MappingCache {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            entries: KVec::with_capacity(ENTRIES, GFP_KERNEL)?,
            stack: (0..0, Sequence(0)),
            key: None,
            keys: 0,
            victim: 0,
        })
    }

    /// Translates one address of the current task, if the cache has a span that still holds.
    #[inline(always)]
    pub(crate) fn translate(
        &mut self,
        irq: &Interrupt,
        task: &CurrentIdentity<'_>,
        address: u64,
    ) -> Option<u64> {
        let space = irq.task().address_space()?;
        if self.key != Some(Key::of(irq, task, space)) {
            return None;
        }
        // INVARIANT: The key has just been compared.
        self.serve(space).cached(address)?.translate(address)
    }

    /// Prepares the cache for the current task, and empties it if it was another task's.
    ///
    /// Returns `None` if the task has no address space, or is in the middle of an exec, where its
    /// registers may belong to the old program and its mappings to the new one.
    #[inline(always)]
    pub(crate) fn enter<'a>(
        &'a mut self,
        irq: &'a Interrupt,
        task: &CurrentIdentity<'_>,
    ) -> Option<Mappings<'a>> {
        let space = irq.task().address_space();
        let space = space.filter(|_| !irq.task().in_exec())?;
        let key = Some(Key::of(irq, task, space));
        if self.key != key {
            self.entries.clear();
            self.stack.0.end = 0;
            (self.key, self.keys) = (key, self.keys.wrapping_add(1));
        }
        // INVARIANT: Either the key was the same, or there are no entries.
        Some(self.serve(space))
    }

    #[inline(always)]
    fn serve<'a>(&'a mut self, space: AddressSpace<'a>) -> Mappings<'a> {
        Mappings {
            cache: self,
            space,
            now: Sequence(space.sequence()),
        }
    }
}

impl<'a> Mappings<'a> {
    #[inline(always)]
    pub(crate) fn space(&self) -> AddressSpace<'a> {
        self.space
    }

    /// The present layout of the address space, unless that is being changed.
    pub(crate) fn layout(&self) -> Option<Layout> {
        let now = self.now;
        now.is(now).then_some(Layout(self.cache.keys, now.0))
    }

    /// The [readable](AddressSpace::readable) addresses around the stack pointer `sp`, which may be
    /// none.
    #[inline(always)]
    pub(crate) fn stack(&mut self, sp: u64) -> Range<u64> {
        let (stack, found) = &mut self.cache.stack;
        if !(found.is(self.now) && stack.contains(&sp)) {
            (*stack, *found) = (self.space.readable(sp).unwrap_or_default(), self.now);
        }
        stack.clone()
    }

    /// The span of code that holds `address`, from the cache or else from the VMA tree.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        address: u64,
        translator: impl Translator,
    ) -> Result<Span, LookupError> {
        match self.cached(address) {
            Some(span) => Ok(span),
            None => self.fill(address, translator),
        }
    }

    /// The span of code that holds `address`, if the cache has it.
    #[inline(always)]
    pub(crate) fn cached(&mut self, address: u64) -> Option<Span> {
        let mut entries = self.cache.entries.iter_mut();
        let entry = entries.find(|entry| entry.span.translate(address).is_some())?;
        let mapped = entry.checked.is(self.now)
            || (entry.fingerprint.as_ref())
                .is_none_or(|fingerprint| self.space.still_has(address, fingerprint));
        // SAFETY: This is called only if `mapped`, and then the file was mapped during this
        // interrupt: an entry without a fingerprint was found during it, and for any other the
        // invariants rule out that the sequence number or the fingerprint is equal by accident.
        let unchanged = |watch: &WriteWatch| unsafe { watch.unchanged(self.space) };
        if mapped && entry.watch.as_ref().is_none_or(unchanged) {
            entry.checked = self.now;
            return Some(entry.span);
        }
        self.cache.entries.clear();
        None
    }

    #[inline(never)]
    fn fill(&mut self, address: u64, mut translator: impl Translator) -> Result<Span, LookupError> {
        if !translator.has_room() {
            return Err(LookupError::Unknown);
        }
        let mapping = self.space.find(address, |it| translator.release(it))?;
        let first = translator.first(&mapping.range, &mapping.backing);
        let (first, lasts) = first.ok_or(LookupError::Unknown)?;
        let entry = Entry {
            span: Span::new(mapping.range, first),
            watch: match mapping.backing {
                Backing::File(file, _) => Some(file.watch),
                Backing::Anonymous | Backing::Vdso => None,
            },
            fingerprint: mapping.fingerprint.filter(|_| lasts),
            checked: self.now,
        };
        // INVARIANT: An entry without a fingerprint removes the key, so the next interrupt starts
        // afresh.
        self.cache.key.take_if(|_| entry.fingerprint.is_none());
        let span = entry.span;
        if let Err(full) = self.cache.entries.push_within_capacity(entry) {
            self.cache.victim = (self.cache.victim + 1) % ENTRIES;
            self.cache.entries[self.cache.victim] = full.0;
        }
        Ok(span)
    }
}
