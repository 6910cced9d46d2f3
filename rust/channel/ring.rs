// SPDX-License-Identifier: GPL-2.0

//! A lockless ring of words with one producer and one consumer.
//!
//! Each CPU has one for code that runs with interrupts off and another for NMIs, so an NMI that
//! lands in the middle of a write touches nothing of it. An entry is contiguous, and becomes
//! visible whole or not at all. When too few words are left before the end, the producer skips
//! them and notes where that gap starts.
//!
//! ```text
//! producer                          consumer
//!   load-acquire tail      (A)        load-acquire head      (C)
//!   write the entry                   load gap
//!   store gap                         read the entries
//!   store-release head     (B)        store-release tail     (D)
//! ```
//!
//! (B) pairs with (C): the consumer sees whole entries, and the gap before them. (D) pairs with
//! (A): the producer overwrites only what has been read.
//!
//! # Invariants
//!
//! A *position* counts words from the ring's creation, and a *lap* is a range of `size` positions
//! that starts at a multiple of `size`. Always `tail <= head <= tail + size`. The words from `tail`
//! to `head` belong to the consumer, and all others to the producer.

use crate::sys::shared::{share, Arc, Padded, Result, Slots, Word};

struct Ring {
    slots: Slots,
    /// The number of words, which is a power of two.
    size: u64,
    /// Written by the producer alone, on a cache line of its own.
    written: Padded<Written>,
    /// Written by the consumer alone.
    tail: Padded<Word>,
}

struct Written {
    head: Word,
    /// The position at which the latest gap starts.
    ///
    /// One word is enough, because two gaps are never unread at once. The next gap lies at the end
    /// of the next lap. The producer skips to the start of the lap after that only if the first
    /// words there are free, and by then the consumer has left this gap's lap.
    gap: Word,
}

impl Ring {
    #[inline(always)]
    fn index(&self, position: u64) -> u64 {
        position & self.size.wrapping_sub(1)
    }

    /// The words from `position` to the end of its lap.
    #[inline(always)]
    fn rest_of_lap(&self, position: u64) -> u64 {
        self.size.wrapping_sub(self.index(position))
    }

    /// The `len` words from `position` on.
    ///
    /// # Safety
    ///
    /// The words must lie within one lap, and must belong to the caller while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn slice(&self, position: u64, len: u64) -> &mut [u64] {
        let start = self.index(position) as usize;
        // SAFETY: The words belong to the caller, so nothing else uses them. The other side's last
        // use is ordered before this by the pair (B) and (C), or by the pair (D) and (A).
        unsafe {
            self.slots
                .slice_mut(start..start.wrapping_add(len as usize))
        }
    }
}

/// Makes a ring of at least `words` words near `cpu`. It takes any entry of up to half its size when empty.
pub(crate) fn new(words: usize, cpu: u32) -> Result<(Producer, Consumer)> {
    let size = words.next_power_of_two();
    let ring = share(Ring {
        slots: Slots::new(size, cpu)?,
        size: size as u64,
        written: Padded(Written {
            head: Word::new(0),
            gap: Word::new(u64::MAX),
        }),
        tail: Padded(Word::new(0)),
    })?;
    Ok((Producer(ring.clone()), Consumer(ring)))
}

/// The writing end. Each ring has exactly one.
pub(crate) struct Producer(Arc<Ring>);

/// Free words, which stay free unless they are committed.
pub(crate) struct Reservation<'a> {
    /// All the words that are free and contiguous. They have stale contents.
    pub(crate) words: &'a mut [u64],
    ring: &'a Ring,
    /// The original length of `words`. That field is public, so a commit cannot rely on it.
    len: u64,
    /// The position of the first word. It lies after `head` if a gap is being left.
    start: u64,
    head: u64,
}

/// How full the ring is after a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    /// The new entry is the only one in the ring.
    First,
    /// The ring is less than half full.
    Low,
    /// The ring is at least half full. The number is the consumer's position.
    High(u64),
}

impl Producer {
    /// Reserves all free contiguous words, or returns `None` if they are fewer than `at_least`.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, at_least: usize) -> Option<Reservation<'_>> {
        let ring = &*self.0;
        let tail = ring.tail.0.load_acquire(); // (A)
        let head = ring.written.0.head.load();
        let (mut start, mut lap) = (head, ring.rest_of_lap(head));
        if lap < at_least as u64 {
            (start, lap) = (head.wrapping_add(lap), ring.size);
        }
        let len = lap.min(ring.size.saturating_sub(start.wrapping_sub(tail)));
        if len < at_least as u64 {
            return None;
        }
        Some(Reservation {
            // SAFETY: The words lie in one lap, between `head` and `tail + size`, and the borrow of
            // the only producer keeps it from handing them out twice.
            words: unsafe { ring.slice(start, len) },
            ring,
            len,
            start,
            head,
        })
    }
}

impl Reservation<'_> {
    /// How many words of the ring are free, whether they are contiguous or not.
    #[inline(always)]
    #[allow(dead_code)] // The loom models compile this file, and do not ask.
    pub(crate) fn free(&self) -> u64 {
        let used = self.start.wrapping_sub(self.ring.tail.0.load());
        self.ring.size.saturating_sub(used)
    }

    /// Hands the first `len` words to the consumer.
    #[inline(always)]
    pub(crate) fn commit(self, len: usize) -> Level {
        let Written { head, gap } = &self.ring.written.0;
        if self.start != self.head {
            gap.store(self.head);
        }
        // INVARIANT: The reservation ended at or before `tail + size`.
        let end = self.start.wrapping_add(self.len.min(len as u64));
        head.store_release(end); // (B)

        // The consumer may have emptied the ring while the entry was being written, so the tail is
        // read again. The level is only a hint, and needs no ordering.
        let tail = self.ring.tail.0.load();
        if end.wrapping_sub(tail) >= self.ring.size / 2 {
            Level::High(tail)
        } else if self.head == tail {
            Level::First
        } else {
            Level::Low
        }
    }
}

/// The reading end. Each ring has exactly one.
pub(crate) struct Consumer(Arc<Ring>);

impl Consumer {
    /// Gives `read` what has been committed so far, in runs of whole entries, and frees it.
    /// Returns whether there was anything.
    pub(crate) fn drain(&mut self, mut read: impl FnMut(&mut [u64])) -> bool {
        let ring = &*self.0;
        let head = ring.written.0.head.load_acquire(); // (C)
        let gap = ring.written.0.gap.load();
        let mut tail = ring.tail.0.load();
        let any = tail != head;
        while tail != head {
            let next = head.min(tail + ring.rest_of_lap(tail));
            let end = if (tail..next).contains(&gap) {
                gap
            } else {
                next
            };
            // SAFETY: The words lie in one lap, between `tail` and `head`, and we are the only
            // consumer. `read` cannot keep them.
            read(unsafe { ring.slice(tail, end - tail) });
            // INVARIANT: `next <= head`.
            tail = next;
            ring.tail.0.store_release(tail); // (D)
        }
        any
    }
}
