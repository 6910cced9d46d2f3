// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes the file that GCC's `-fauto-profile` reads. `Documentation/autofdo.rst` has its layout.

use super::source::{Body, Position, SourceProfile};
use oxprof_profile::{BStr, ByteSlice};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

const MAGIC: u32 = 0x6763_6461;
/// The tags of the file's sections.
const SUMMARY: u32 = 0xa800_0000;
const NAMES: u32 = 0xaa00_0000;
const FUNCTIONS: u32 = 0xac00_0000;
const MODULES: u32 = 0xae00_0000;
const WORKING_SETS: u32 = 0xaf00_0000;
const WORKING_SET_ROWS: u64 = 128;
/// The type of a value profile that lists the targets of a call.
const CALL_TARGET: u32 = 7;
/// Stands for an unknown source file in the table of names of version 3.
const NO_FILE: u32 = u32::MAX;
/// The summary of version 3 has an entry for each of these shares of all counts, in millionths. The
/// entry says how hot a line must be to belong to the hottest lines that make up the share.
const CUTOFFS: [u32; 16] = [
    10_000, 100_000, 200_000, 300_000, 400_000, 500_000, 600_000, 700_000, 800_000, 900_000,
    950_000, 990_000, 999_000, 999_900, 999_990, 999_999,
];

/// Encodes `source` in version 2 or 3 of the format.
pub fn encode(source: &SourceProfile, version: u32) -> Vec<u8> {
    let mut names = BTreeSet::from([b"".as_bstr()]);
    let mut counts = Vec::new();
    for (name, body) in source {
        names.insert(name.as_bstr());
        body.visit(&mut |body| {
            let callees = body.lines.values().flat_map(|line| line.calls.keys());
            let inlined = body.inlined.keys().map(|(_, name)| name);
            names.extend(callees.chain(inlined).map(|name| name.as_bstr()));
            counts.extend(body.lines.values().map(|line| line.count));
        });
    }
    let sorted = SortedCounts::new(counts);
    let mut out = Encoder {
        bytes: Vec::new(),
        names: names.iter().copied().zip(0..).collect(),
    };
    out.words(&[MAGIC, version, 0]);
    if version >= 3 {
        out.summary(source, &sorted);
    }
    out.section(NAMES, |out| {
        if version >= 3 {
            out.words(&[0]);
        }
        out.words(&[names.len() as u32]);
        for name in &names {
            out.words(&[name.len() as u32 + 1]);
            out.bytes.extend(name.iter().chain(&[0]));
            if version >= 3 {
                out.words(&[NO_FILE]);
            }
        }
    });
    out.section(FUNCTIONS, |out| {
        out.words(&[source.len() as u32]);
        for (name, body) in source {
            out.counters(&[body.entries]);
            if version >= 3 {
                // The time at which the function first ran, which is not known.
                out.counters(&[0]);
            }
            out.body(name.as_bstr(), body);
        }
    });
    out.section(MODULES, |out| out.words(&[0]));
    out.section(WORKING_SETS, |out| {
        for row in 1..=WORKING_SET_ROWS {
            let (coldest, lines) = sorted.hottest(row, WORKING_SET_ROWS);
            out.words(&[lines as u32]);
            out.counters(&[coldest]);
        }
    });
    out.bytes
}

/// The counts of the lines that ran, hottest first, each with the sum of the counts up to and
/// including it.
struct SortedCounts(Vec<(u64, u128)>);

impl SortedCounts {
    fn new(mut counts: Vec<u64>) -> Self {
        counts.retain(|&count| count > 0);
        counts.sort_unstable_by_key(|&count| Reverse(count));
        let mut sum = 0;
        let summed = counts.into_iter().map(|count| {
            sum += u128::from(count);
            (count, sum)
        });
        Self(summed.collect())
    }

    fn total(&self) -> u128 {
        self.0.last().map_or(0, |last| last.1)
    }

    /// Takes the hottest lines that together make up `share / of` of the total. Returns the least
    /// of their counts, and how many lines they are.
    fn hottest(&self, share: u64, of: u64) -> (u64, u64) {
        let wanted = self.total() * u128::from(share) / u128::from(of);
        let last = self.0.partition_point(|line| line.1 < wanted);
        let coldest = self.0.get(last).map_or(0, |line| line.0);
        let lines = self.0.partition_point(|line| line.0 >= coldest);
        (coldest, lines as u64)
    }
}

/// The output so far, and the index of each name in the file's table of names.
struct Encoder<'a> {
    bytes: Vec<u8>,
    names: BTreeMap<&'a BStr, u32>,
}

impl Encoder<'_> {
    fn words(&mut self, words: &[u32]) {
        (self.bytes).extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }

    fn counters(&mut self, counters: &[u64]) {
        // GCC's counters are signed.
        let counters = counters.iter().map(|&count| count.min(i64::MAX as u64));
        self.bytes.extend(counters.flat_map(u64::to_le_bytes));
    }

    /// Writes a section with `tag`, whose contents `fill` writes, and then fills in its length.
    fn section(&mut self, tag: u32, fill: impl FnOnce(&mut Self)) {
        self.words(&[tag, 0]);
        let start = self.bytes.len();
        fill(self);
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start - 4..start].copy_from_slice(&length.to_le_bytes());
    }

    fn summary(&mut self, source: &SourceProfile, sorted: &SortedCounts) {
        self.words(&[SUMMARY]);
        self.counters(&[
            sorted.total().try_into().unwrap_or(u64::MAX),
            sorted.0.first().map_or(0, |hottest| hottest.0),
            source.values().map(|body| body.entries).max().unwrap_or(0),
            sorted.0.len() as u64,
            source.len() as u64,
            CUTOFFS.len() as u64,
        ]);
        for cutoff in CUTOFFS {
            let (coldest, lines) = sorted.hottest(cutoff.into(), 1_000_000);
            self.words(&[cutoff]);
            self.counters(&[coldest, lines]);
        }
    }

    fn body(&mut self, name: &BStr, body: &Body) {
        let packed = |at: &Position| u32::from(at.line) << 16 | at.discriminator;
        let (lines, inlined) = (body.lines.len() as u32, body.inlined.len() as u32);
        self.words(&[self.names[name], lines, inlined]);
        // GCC 12 ignores discriminators and keeps a line's last count, so the greatest goes last.
        let mut lines: Vec<_> = body.lines.iter().collect();
        lines.sort_by_key(|(position, line)| (position.line, line.count));
        for (position, line) in lines {
            self.words(&[packed(position), line.calls.len() as u32]);
            self.counters(&[line.count]);
            for (callee, &count) in &line.calls {
                self.words(&[CALL_TARGET]);
                self.counters(&[self.names[callee.as_bstr()].into(), count]);
            }
        }
        for ((position, name), body) in &body.inlined {
            self.words(&[packed(position)]);
            self.body(name.as_bstr(), body);
        }
    }
}
