// SPDX-License-Identifier: MIT OR Apache-2.0

//! Which code lay at each address of one process, at each time.
//!
//! A range of addresses is filed under the few aligned blocks, each a power of two long, that make
//! it up. An address lies in one block of each length, so a look-up is a dozen probes and binary
//! searches, however the ranges overlap and however often an address is reused.

use crate::code::Code;
use oxprof_abi::RuntimeAddress;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Range;

/// No user address is this high, which leaves room in a block's key.
const ADDRESS_END: u64 = 1 << 62;

/// When code came to its address, as nearly as is known. `free <= taken <= certain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// From here it may have been there, if nothing else was and nothing else came first.
    pub free: u64,
    /// From here it may have been there in any case.
    pub taken: u64,
    /// From here it was there.
    pub certain: u64,
}

impl Arrival {
    pub fn at(time: u64) -> Self {
        Self::between(time, time)
    }

    pub fn between(earliest: u64, certain: u64) -> Self {
        let taken = earliest.min(certain);
        Self {
            free: taken,
            taken,
            certain,
        }
    }
}

/// Code at one address.
#[derive(Debug)]
struct Placement {
    code: u32,
    start: u64,
    arrival: Arrival,
    /// When it was unloaded or moved away.
    gone: u64,
}

/// Code that was found at an address.
#[derive(Clone, Debug)]
pub struct Found<'a> {
    /// What it is.
    pub code: &'a Code,
    /// The address of its first byte.
    pub start: RuntimeAddress,
    /// Tells it from every other load and move in the same file.
    pub(crate) serial: u32,
    /// Other times that have this answer, for all that is known so far.
    pub(crate) steady: Range<u64>,
}

/// What lay at an address at some time.
#[derive(Clone, Debug)]
pub enum Owner<'a> {
    /// This code, and no other is possible.
    Code(Found<'a>),
    /// One of several functions.
    Ambiguous,
    /// Nothing that the JIT has named, though it had named something there before.
    Gone,
    /// Nothing that the JIT has named, though it named something there later.
    NotYet,
    /// The JIT has never named the address.
    Never,
}

/// The loads, moves and unloads of one process.
#[derive(Default)]
pub struct History {
    codes: Vec<Code>,
    placements: Vec<Placement>,
    /// The `certain` of each again, packed so that searches stay in the processor's cache.
    certain: Vec<u64>,
    /// The greatest of those.
    newest: u64,
    /// The placements that hold each block, in the order of [`Self::rank`].
    blocks: FxHashMap<u64, SmallVec<[u32; 4]>>,
    /// Bit `n` is set if any block is `1 << n` long.
    lengths: u64,
    /// Each says that the placements below a number are gone from a time. Both rise.
    wipes: Vec<(usize, u64)>,
    /// An estimate of the memory in use.
    bytes: usize,
}

/// The key of the block of length `1 << bits` that holds `address`.
fn block(address: u64, bits: u32) -> u64 {
    ((address >> bits << 1) | 1) << bits
}

impl History {
    /// A process is not followed further once its history takes about this much memory, which is
    /// millions of loads.
    pub const MAX_BYTES: usize = 2 << 30;

    pub fn is_full(&self) -> bool {
        self.bytes >= Self::MAX_BYTES
    }

    /// Puts code at `start`. It displaces just the bytes that it covers.
    pub fn load(&mut self, code: Code, start: u64, arrival: Arrival) {
        self.bytes += code.bytes();
        self.codes.push(code);
        self.place(self.codes.len() as u32 - 1, start, arrival);
    }

    /// Moves the code that begins at `from`. If none is known, `size` bytes lose their name.
    pub fn shift(&mut self, from: u64, to: u64, size: u64, time: u64) {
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

    /// Ends the code that begins at `start`, and returns its number.
    pub fn unload(&mut self, start: u64, time: u64) -> Option<u32> {
        let serial = self.latest(start, time)?;
        let is_live = self.placements[serial as usize].start == start && time < self.gone(serial);
        is_live.then(|| {
            let placement = &mut self.placements[serial as usize];
            placement.gone = time;
            placement.code
        })
    }

    /// Ends all the code so far, because what became of it after `time` cannot be known.
    pub fn wipe(&mut self, time: u64) {
        let earlier = self.wipes.partition_point(|wipe| wipe.1 < time);
        self.wipes.truncate(earlier);
        self.wipes.push((self.placements.len(), time));
    }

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

    /// Of two placements, that of the greater rank displaces the other.
    fn rank(&self, serial: u32) -> (u64, u32) {
        (self.certain[serial as usize], serial)
    }

    fn code(&self, serial: u32) -> &Code {
        &self.codes[self.placements[serial as usize].code as usize]
    }

    fn gone(&self, serial: u32) -> u64 {
        let wipe = self.wipes.partition_point(|wipe| wipe.0 <= serial as usize);
        let wiped = self.wipes.get(wipe).map_or(u64::MAX, |wipe| wipe.1);
        wiped.min(self.placements[serial as usize].gone)
    }

    /// For each block that holds `address`: what had come by `time` for certain, and the rest.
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

    fn latest(&self, address: u64, time: u64) -> Option<u32> {
        let lasts = self
            .lists(address, time)
            .filter_map(|(past, _)| past.last().copied());
        lasts.max_by_key(|&serial| self.rank(serial))
    }

    /// What lay at `address` at `time`, in a program that began at `since`.
    pub fn owner(&self, address: u64, since: u64, time: u64) -> Owner<'_> {
        let (mut latest, mut next, mut rival) = (None::<u32>, None::<u32>, None::<u32>);
        let mut quiet_until = u64::MAX;
        for (past, future) in self.lists(address, time) {
            let lasts = latest.into_iter().chain(past.last().copied());
            latest = lasts.max_by_key(|&serial| self.rank(serial));
            let Some(&first) = future.first() else {
                continue;
            };
            let firsts = next.into_iter().chain([first]);
            next = firsts.min_by_key(|&serial| self.rank(serial));
            // A file gives `free` in the same order as `certain`.
            for &serial in future {
                let Arrival { free, taken, .. } = self.arrival(serial);
                if time < free {
                    quiet_until = quiet_until.min(free);
                    break;
                }
                quiet_until = quiet_until.min(taken);
                if time < taken {
                    continue;
                }
                if self.code(*rival.get_or_insert(serial)).name != self.code(serial).name {
                    return Owner::Ambiguous;
                }
            }
        }

        let latest = latest.filter(|&serial| self.arrival(serial).certain >= since);
        let live = latest.filter(|&serial| time < self.gone(serial));
        let early = next.filter(|&serial| self.arrival(serial).free <= time);
        let Some(serial) = live.or(early).or(rival) else {
            return match (latest, next) {
                (Some(_), _) => Owner::Gone,
                (None, Some(_)) => Owner::NotYet,
                (None, None) => Owner::Never,
            };
        };
        let code = self.code(serial);
        if rival.is_some_and(|rival| self.code(rival).name != code.name) {
            return Owner::Ambiguous;
        }
        if code.name.is_empty() {
            return Owner::Gone;
        }
        Owner::Code(Found {
            code,
            start: RuntimeAddress(self.placements[serial as usize].start),
            serial,
            steady: self.arrival(serial).certain..quiet_until.min(self.gone(serial)),
        })
    }
}

#[cfg(test)]
mod tests;
