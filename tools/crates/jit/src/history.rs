// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records which code lay at each address of one process, at each time.
//!
//! A *placement* is one piece of code at one address; each load and each move makes one. Placements
//! are never removed, because samples ask about the past.
//!
//! To index a placement, its address range is split into a few aligned *blocks*, each a power of
//! two long, and the placement is added to each block's list. An address lies in exactly one block
//! of each length. A look-up therefore takes about a dozen hash probes and binary searches, however
//! the ranges overlap and however often an address is reused.

use crate::code::Code;
use oxprof_abi::RuntimeAddress;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::ops::Range;

/// Addresses from here up are ignored. No user address is this high, and the key of a block needs a
/// spare bit.
const ADDRESS_END: u64 = 1 << 62;

/// Bounds on the time at which code came to its address.
///
/// A jitdump usually gives the exact time. A perf map has no times, and a JVM reports its loads
/// late, so for them only an interval is known. The fields obey `if_vacant <= earliest <= certain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    /// From this time the code may have been there, but only if no other code was at the address
    /// and no other load came first.
    pub if_vacant: u64,
    /// From this time the code may have been there, even if that means that it had replaced other
    /// code.
    pub earliest: u64,
    /// By this time the code had certainly arrived.
    pub certain: u64,
}

impl Arrival {
    /// An arrival at exactly `time`.
    pub fn at(time: u64) -> Self {
        Self::between(time, time)
    }

    /// An arrival at some time from `earliest` to `certain`.
    pub fn between(earliest: u64, certain: u64) -> Self {
        let earliest = earliest.min(certain);
        Self {
            if_vacant: earliest,
            earliest,
            certain,
        }
    }
}

/// One piece of code at one address. Its index in [`History::placements`] is its *serial number*.
#[derive(Debug)]
struct Placement {
    /// An index in [`History::codes`].
    code: u32,
    start: u64,
    arrival: Arrival,
    /// When the code was unloaded or moved away, or `u64::MAX` if neither has been reported.
    gone: u64,
}

/// The code that a look-up found at an address.
#[derive(Clone, Debug)]
pub struct Found<'a> {
    /// What the JIT reported about the code.
    pub code: &'a Code,
    /// The address of the code's first byte.
    pub start: RuntimeAddress,
    /// The placement's serial number, which tells it from every other load and move in its history.
    pub(crate) serial: u32,
    /// The times for which the same look-up gives the same answer, as far as the files have been
    /// read. Callers cache the answer for this range, which may be empty.
    pub(crate) valid: Range<u64>,
}

/// What occupied an address at some time.
#[derive(Clone, Debug)]
pub enum Owner<'a> {
    /// This code was there, and no function of another name is possible.
    Code(Found<'a>),
    /// Any of several functions may have been there, because the address was reused around that
    /// time.
    Ambiguous,
    /// No named code was there. Earlier code was unloaded, moved or invalidated, or the code has no
    /// name.
    Gone,
    /// The JIT reported code at the address only for a later time.
    NotYet,
    /// The JIT has reported no code at the address.
    Never,
}

/// The loads, moves and unloads that one process reported in one kind of file.
///
/// A parser adds to the history with [`Self::load`], [`Self::relocate`] and [`Self::unload`], and
/// [`Self::owner`] answers for any address and time. Newer code hides older code only in the bytes
/// that the two share.
#[derive(Default)]
pub struct History {
    codes: Vec<Code>,
    placements: Vec<Placement>,
    /// A copy of each placement's [`Arrival::certain`], packed so that binary searches stay in the
    /// processor's cache.
    certain: Vec<u64>,
    /// The greatest time in `certain`.
    newest: u64,
    /// For the key of each [`block`], the serial numbers of the placements that cover the block,
    /// sorted by [`Self::rank`].
    blocks: FxHashMap<u64, SmallVec<[u32; 4]>>,
    /// Bit `n` is set if any block is `1 << n` bytes long. Look-ups try only those lengths.
    lengths: u64,
    /// The calls of [`Self::invalidate`]. An entry `(count, time)` says that the first `count`
    /// placements are invalid from `time` on. The list is sorted by both fields, so the first entry
    /// that covers a placement has the earliest time for it.
    invalidations: Vec<(usize, u64)>,
    /// An estimate of the memory in use.
    bytes: usize,
}

/// Returns the key of the block of length `1 << bits` that holds `address`. The key is twice the
/// block's start plus its length, so blocks of different lengths never share a key.
fn block(address: u64, bits: u32) -> u64 {
    ((address >> bits << 1) | 1) << bits
}

impl History {
    /// An estimate of the memory in use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Records that `code` was placed at `start`. It replaces older code only in the bytes that it
    /// covers.
    pub fn load(&mut self, code: Code, start: u64, arrival: Arrival) {
        self.bytes += code.bytes();
        self.codes.push(code);
        self.place(self.codes.len() as u32 - 1, start, arrival);
    }

    /// Records that the code that begins at `from` moved to `to`. If no code is known at `from`,
    /// the `size` bytes at `to` become unnamed, since whatever was there has been overwritten.
    pub fn relocate(&mut self, from: u64, to: u64, size: u64, time: u64) {
        match self.unload(from, time) {
            Some(code) => self.place(code, to, Arrival::at(time)),
            None => {
                let code = Code {
                    size,
                    ..Code::default()
                };
                self.load(code, to, Arrival::at(time));
            }
        }
    }

    /// Records that the code that begins at `start` was removed at `time`, and returns its index in
    /// `codes`. Does nothing and returns `None` if no code began there at that time.
    pub fn unload(&mut self, start: u64, time: u64) -> Option<u32> {
        let serial = self.latest(start, time)?;
        let is_live = self.placements[serial as usize].start == start && time < self.gone(serial);
        is_live.then(|| {
            let placement = &mut self.placements[serial as usize];
            placement.gone = time;
            placement.code
        })
    }

    /// Invalidates all the placements so far from `time` on. This is for when reports have been
    /// missed, so that any address may have been reused. Earlier times keep their answers.
    pub fn invalidate(&mut self, time: u64) {
        let earlier = self.invalidations.partition_point(|entry| entry.1 < time);
        self.invalidations.truncate(earlier);
        self.invalidations.push((self.placements.len(), time));
    }

    /// Adds a placement of `codes[code]`, and enters it in the list of each block that it covers.
    fn place(&mut self, code: u32, start: u64, arrival: Arrival) {
        let serial = self.placements.len() as u32;
        self.placements.push(Placement {
            code,
            start,
            arrival,
            gone: u64::MAX,
        });
        self.bytes += size_of::<Placement>();
        self.certain.push(arrival.certain);
        let is_newest = arrival.certain >= self.newest;
        self.newest = self.newest.max(arrival.certain);
        let size = self.codes[code as usize].size;
        let end = start.saturating_add(size).min(ADDRESS_END);
        let mut at = start;
        while at < end {
            let bits = at.trailing_zeros().min((end - at).ilog2());
            let list = self.blocks.entry(block(at, bits)).or_default();
            self.bytes += if list.is_empty() { 64 } else { 8 };
            if is_newest {
                list.push(serial);
            } else {
                let is_before = |&other: &u32| self.certain[other as usize] <= arrival.certain;
                list.insert(list.partition_point(is_before), serial);
            }
            self.lengths |= 1 << bits;
            at += 1 << bits;
        }
    }

    fn arrival(&self, serial: u32) -> Arrival {
        self.placements[serial as usize].arrival
    }

    /// Orders placements by their arrival, and then by their order in the file. Where two overlap,
    /// the one of greater rank replaces the other.
    fn rank(&self, serial: u32) -> (u64, u32) {
        (self.certain[serial as usize], serial)
    }

    fn code(&self, serial: u32) -> &Code {
        &self.codes[self.placements[serial as usize].code as usize]
    }

    /// Returns when a placement was unloaded, moved away or invalidated, or `u64::MAX` if never.
    fn gone(&self, serial: u32) -> u64 {
        let list = &self.invalidations;
        let first = list.partition_point(|entry| entry.0 <= serial as usize);
        let invalid = list.get(first).map_or(u64::MAX, |entry| entry.1);
        invalid.min(self.placements[serial as usize].gone)
    }

    /// Yields the list of each block that holds `address`, split in two: the placements that had
    /// certainly arrived by `time`, and the later ones.
    fn lists(&self, address: u64, time: u64) -> impl Iterator<Item = (&[u32], &[u32])> {
        let lengths = if address < ADDRESS_END {
            self.lengths
        } else {
            0
        };
        let rests = std::iter::successors(Some(lengths), |rest| Some(rest & rest.wrapping_sub(1)));
        let blocks = rests.take_while(|&rest| rest != 0);
        let lists =
            blocks.filter_map(move |rest| self.blocks.get(&block(address, rest.trailing_zeros())));
        lists.map(move |list| {
            list.split_at(list.partition_point(|&serial| self.certain[serial as usize] <= time))
        })
    }

    /// Returns the last placement that had certainly arrived at `address` by `time`, even if it has
    /// ended since.
    fn latest(&self, address: u64, time: u64) -> Option<u32> {
        let lasts = self
            .lists(address, time)
            .filter_map(|(past, _)| past.last().copied());
        lasts.max_by_key(|&serial| self.rank(serial))
    }

    /// Returns what lay at `address` at `time`. Code that arrived before `since`, the start of the
    /// process's current program, is ignored.
    ///
    /// Up to three placements matter. `latest` is the last that had certainly arrived, and is the
    /// answer unless it has ended. Otherwise `next`, the first that arrived later, is the answer if
    /// it may have been there already. A `candidate` is any later placement whose
    /// [`Arrival::earliest`] has passed. If a candidate has another name than the answer, the
    /// result is [`Owner::Ambiguous`].
    pub fn owner(&self, address: u64, since: u64, time: u64) -> Owner<'_> {
        let (mut latest, mut next, mut candidate) = (None::<u32>, None::<u32>, None::<u32>);
        let mut valid_until = u64::MAX;
        for (past, future) in self.lists(address, time) {
            let lasts = latest.into_iter().chain(past.last().copied());
            latest = lasts.max_by_key(|&serial| self.rank(serial));
            let Some(&first) = future.first() else {
                continue;
            };
            let firsts = next.into_iter().chain([first]);
            next = firsts.min_by_key(|&serial| self.rank(serial));
            // The list is sorted by `certain`, and a file gives `if_vacant` in the same order. The
            // scan can therefore stop at the first placement that cannot have arrived.
            for &serial in future {
                let arrival = self.arrival(serial);
                if time < arrival.if_vacant {
                    valid_until = valid_until.min(arrival.if_vacant);
                    break;
                }
                valid_until = valid_until.min(arrival.earliest);
                if time < arrival.earliest {
                    continue;
                }
                if self.code(*candidate.get_or_insert(serial)).name != self.code(serial).name {
                    return Owner::Ambiguous;
                }
            }
        }

        let latest = latest.filter(|&serial| self.arrival(serial).certain >= since);
        let live = latest.filter(|&serial| time < self.gone(serial));
        let early = next.filter(|&serial| self.arrival(serial).if_vacant <= time);
        let Some(serial) = live.or(early).or(candidate) else {
            return match (latest, next) {
                (Some(_), _) => Owner::Gone,
                (None, Some(_)) => Owner::NotYet,
                (None, None) => Owner::Never,
            };
        };
        let code = self.code(serial);
        if candidate.is_some_and(|candidate| self.code(candidate).name != code.name) {
            return Owner::Ambiguous;
        }
        if code.name.is_empty() {
            return Owner::Gone;
        }
        Owner::Code(Found {
            code,
            start: RuntimeAddress(self.placements[serial as usize].start),
            serial,
            valid: self.arrival(serial).certain..valid_until.min(self.gone(serial)),
        })
    }
}

#[cfg(test)]
mod tests;
