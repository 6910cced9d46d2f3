// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes as a perf.data file, as the records after a sound header for each way of recording
//! callers, and as the parts of a directory. The files of `perf record` are good seeds.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/perfdata/tests/perfdata/builder.rs"]
mod builder;
mod check;

use builder::{pair, record, sized_text, text, words};
use oxprof_profile::{Profile, Sample};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// The features that name the machine and that announce the parts of a directory.
const ARCH: u32 = 6;
const DIR_FORMAT: u32 = 24;

/// An event whose samples have a task, a time and a call chain, and what `way` selects.
fn attr(way: u8) -> Vec<u8> {
    const SAMPLE_ID_ALL: u64 = 1 << 18;
    let (fields, format, flags, branches, registers) = match way % 5 {
        0 => (0, 0, 0, 0, 0),
        // The values of a group, and then the user calls in a branch stack.
        1 => (0x10, 0xc, 0, 0, 0),
        2 => (0x800, 0, 0, 0x801, 0),
        // A stack copy in place of the user chain, with few registers of x86 and of arm64.
        3 => (0x3000, 0, 1 << 22, 0, 0x1c0),
        _ => (0x3000, 0, 1 << 22, 0, 0xf << 29),
    };
    let flags = SAMPLE_ID_ALL | flags;
    builder::attr(
        1,
        &[
            0,
            1,
            0x27 | fields,
            format,
            flags,
            0,
            0,
            0,
            branches,
            registers,
        ],
    )
}

fn read(path: &Path) {
    let mut samples = 0;
    let mut sink = |profile: &Profile, sample: &Sample<'_>| {
        check::sample(profile, sample);
        samples += sample.count;
        Ok(())
    };
    let _ = oxprof_perfdata::is_trace(path);
    if let Ok(profile) = oxprof_perfdata::read(path, &Default::default(), &mut sink) {
        check::profile(&profile, samples);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let write = |name, bytes: &[u8]| fs::write(directory.path().join(name), bytes).unwrap();
    let [way, records @ ..] = bytes else {
        return;
    };
    if bytes.starts_with(b"PERFILE2") {
        write("data", bytes);
        return read(directory.path());
    }
    // Process 0 has generated code at low addresses, which a fuzzer finds easily.
    let mapping = [
        words(&[0, 0x1000, 0xffff_0000, 0]),
        text("//anon"),
        words(&[pair(0, 0), 0]),
    ];
    let mut data = record(1, 2, &mapping.concat());
    let machine = if way % 5 == 4 { "aarch64" } else { "x86_64" };
    let mut features = BTreeMap::from([(ARCH, sized_text(machine))]);
    if *way < 128 {
        data.extend(records);
    } else {
        let (first, second) = records.split_at(records.len() / 16 * 8);
        write("data.0", first);
        write("data.1", second);
        features.insert(DIR_FORMAT, words(&[1]));
    }
    write("data", &builder::file(&[attr(*way)], &data, &features));
    read(directory.path());
});
