// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records and files for the reader's tests, all for events of one sample layout.

use crate::builder::{self, pair, record, text, words};

/// The markers in a call chain that precede the addresses in the kernel and in user space.
pub const KERNEL: u64 = -128i64 as u64;
pub const USER: u64 = -512i64 as u64;
/// IP, TID, TIME, CALLCHAIN, PERIOD and IDENTIFIER.
const SAMPLE_TYPE: u64 = 0x10127;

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

/// A sample of the first event. `chain` begins with a marker and the sampled instruction.
pub fn sample(time: u64, pid: u32, tid: u32, chain: &[u64]) -> Vec<u8> {
    let fields = [1, chain[1], pair(pid, tid), time, 1000, chain.len() as u64];
    let mode = if chain[0] == KERNEL { 1 } else { 2 };
    record(9, mode, &words(&[&fields, chain].concat()))
}

/// An event of PMU `pmu`, whose samples have `extra` fields.
pub fn attr(pmu: u32, config: u64, extra: u64, read_format: u64) -> Vec<u8> {
    let sample_id_all = 1 << 18;
    builder::attr(
        pmu,
        &[
            config,
            1000,
            SAMPLE_TYPE | extra,
            read_format,
            sample_id_all,
        ],
    )
}

/// Each event's ID is its place in `attrs`, from 1.
pub fn file_of(attrs: &[Vec<u8>], records: &[Vec<u8>]) -> Vec<u8> {
    builder::file(attrs, &records.concat(), &Default::default())
}

/// A file whose only event is `cpu-clock`.
pub fn file(records: &[Vec<u8>]) -> Vec<u8> {
    file_of(&[attr(1, 0, 0, 0)], records)
}

/// Compresses `records` into one zstd stream, and cuts that into compressed records of both types
/// without regard for the records inside.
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

/// A shell that forks, execs, starts a thread and maps a plugin. The records come from two CPUs
/// whose rings are copied in turn, so they are not in the order of time.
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
