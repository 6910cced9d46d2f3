// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds perf.data files word by word, as `perf_event_open(2)` and perf's `perf.data-file-format`
//! lay them out.
//!
//! This is the tests' only builder: the tests of traces and of IBS in `tools/oxprof` include this
//! file too. It uses no code or constant of the product, so a mistake there cannot cancel out.

use std::collections::BTreeMap;

/// Where the records begin in a file that has one event.
pub const DATA_START: u64 = HEADER + 8 + ATTR_ENTRY;
const HEADER: u64 = 104;
/// A `perf_event_attr`, and the offset and size of its IDs.
const ATTR_ENTRY: u64 = 128 + 16;

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Two 32-bit fields as one word.
pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A string as a record holds it: ended by a NUL, and padded to whole words.
pub fn text(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

/// A string as a feature holds it: like [`text`], after its size.
pub fn sized_text(string: &str) -> Vec<u8> {
    let bytes = text(string);
    [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
}

pub fn record(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
    let size = 8 + body.len() as u32;
    [&words(&[pair(kind, u32::from(misc) | size << 16)]), body].concat()
}

/// A `perf_event_attr` of the PMU `pmu`. `fields` are its next words: the config, the period, the
/// sample type, the read format, the flags, and so on. The rest are 0.
pub fn attr(pmu: u32, fields: &[u64]) -> Vec<u8> {
    let mut attr = words(&[&[pair(pmu, 128)], fields].concat());
    attr.resize(128, 0);
    attr
}

/// A whole file. Each event's ID is its place in `attrs`, counted from 1. `features` are keyed by
/// their numbers, which must be below 64.
pub fn file(attrs: &[Vec<u8>], data: &[u8], features: &BTreeMap<u32, Vec<u8>>) -> Vec<u8> {
    let count = attrs.len() as u64;
    let (table, table_size) = (HEADER + 8 * count, ATTR_ENTRY * count);
    let mut file = b"PERFILE2".to_vec();
    file.extend(words(&[HEADER, ATTR_ENTRY, table, table_size]));
    file.extend(words(&[table + table_size, data.len() as u64, 0, 0]));
    file.extend(words(&[features.keys().map(|bit| 1 << bit).sum(), 0, 0, 0]));
    file.extend(words(&Vec::from_iter(1..=count)));
    for (attr, index) in attrs.iter().zip(0..) {
        file.extend([attr.clone(), words(&[HEADER + 8 * index, 8])].concat());
    }
    file.extend(data);
    let mut offset = (file.len() + 16 * features.len()) as u64;
    for feature in features.values() {
        file.extend(words(&[offset, feature.len() as u64]));
        offset += feature.len() as u64;
    }
    file.extend(features.values().flatten());
    file
}
