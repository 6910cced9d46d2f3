// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes perf.data from the layouts in `perf_event_open(2)`, with no constant of the reader's.

pub const KERNEL: u64 = -128i64 as u64;
pub const USER: u64 = -512i64 as u64;
/// IP, TID, TIME, CALLCHAIN, PERIOD and IDENTIFIER.
const SAMPLE_TYPE: u64 = 0x10127;

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

pub fn text(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

pub fn record(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
    let size = 8 + body.len() as u32;
    [&words(&[pair(kind, u32::from(misc) | size << 16)]), body].concat()
}

/// A record that is not a sample, with its task, time and event at the end.
pub fn side(kind: u32, misc: u16, time: u64, fields: &[u64], name: Option<&str>) -> Vec<u8> {
    let name = name.map(text).unwrap_or_default();
    record(
        kind,
        misc,
        &[words(fields), name, words(&[0, time, 1])].concat(),
    )
}

pub fn map(time: u64, pid: u32, [start, size, offset]: [u64; 3], path: &str) -> Vec<u8> {
    let fields = [pair(pid, pid), start, size, offset, 0, 0, 0, pair(5, 2)];
    side(10, 2, time, &fields, Some(path))
}

pub fn name(time: u64, pid: u32, tid: u32, exec: bool, name: &str) -> Vec<u8> {
    side(
        3,
        u16::from(exec) << 13,
        time,
        &[pair(pid, tid)],
        Some(name),
    )
}

pub fn fork(time: u64, pid: u32, tid: u32, parent: u32) -> Vec<u8> {
    side(
        7,
        0,
        time,
        &[pair(pid, parent), pair(tid, parent), time],
        None,
    )
}

pub fn round() -> Vec<u8> {
    record(68, 0, &[])
}

/// Of the first event. `chain` begins with a context and the instruction.
pub fn sample(time: u64, pid: u32, tid: u32, chain: &[u64]) -> Vec<u8> {
    let fields = [1, chain[1], pair(pid, tid), time, 1000, chain.len() as u64];
    let mode = if chain[0] == KERNEL { 1 } else { 2 };
    record(9, mode, &words(&[&fields, chain].concat()))
}

/// An event of PMU `pmu`, whose samples have `extra` fields.
pub fn attr(pmu: u32, config: u64, extra: u64, read_format: u64) -> Vec<u8> {
    let sample_type = SAMPLE_TYPE | extra;
    let mut attr = words(&[
        pair(pmu, 128),
        config,
        1000,
        sample_type,
        read_format,
        1 << 18,
    ]);
    attr.resize(128, 0);
    attr
}

/// Each event's ID is its place in `attrs`, from 1.
pub fn file_of(attrs: &[Vec<u8>], records: &[Vec<u8>]) -> Vec<u8> {
    let (count, data) = (attrs.len() as u64, records.concat());
    let (attrs_at, data_at) = (104 + 8 * count, 104 + 152 * count);
    let sections = [104, 144, attrs_at, 144 * count, data_at, data.len() as u64];
    let mut bytes = [b"PERFILE2".to_vec(), words(&sections), vec![0; 48]].concat();
    bytes.extend(words(&(1..=count).collect::<Vec<_>>()));
    for (attr, index) in attrs.iter().zip(0..) {
        bytes.extend([attr.clone(), words(&[104 + 8 * index, 8])].concat());
    }
    [bytes, data].concat()
}

/// With `cpu-clock` as its only event.
pub fn file(records: &[Vec<u8>]) -> Vec<u8> {
    file_of(&[attr(1, 0, 0, 0)], records)
}

/// As one zstd stream, cut into records of both kinds with no regard for what is in it.
pub fn compressed(records: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let stream = zstd::encode_all(&records.concat()[..], 1).unwrap();
    let pieces = stream
        .chunks(37)
        .enumerate()
        .map(|(index, piece)| match index % 2 {
            0 => record(81, 0, piece),
            _ => record(
                83,
                0,
                &[&words(&[piece.len() as u64]), piece, &[0; 3]].concat(),
            ),
        });
    pieces.collect()
}

/// A little of everything, from two CPUs whose buffers are copied in turn.
pub fn story() -> Vec<Vec<u8>> {
    vec![
        name(1, 10, 10, true, "shell"),
        map(2, 10, [0x1000, 0x3000, 0x100], "/shell"),
        sample(3, 10, 10, &[USER, 0x1010, 0x2021]),
        sample(7, 11, 11, &[USER, 0x1010, 0x2021]),
        round(),
        fork(4, 11, 11, 10),
        map(5, 10, [0x2000, 0x1000, 0], "/plugin"),
        sample(6, 10, 10, &[USER, 0x1010, 0x2021, 0x3031]),
        round(),
        name(8, 11, 11, true, "child"),
        sample(9, 11, 11, &[USER, 0x1010]),
        map(10, 11, [0x1000, 0x1000, 0], "/child"),
        fork(11, 11, 12, 11),
        sample(12, 11, 12, &[USER, 0x1010]),
        name(13, 11, 12, false, "worker"),
        sample(14, 11, 12, &[USER, 0x1010, 0x1021, 0x9999, 0x1031]),
        round(),
    ]
}
