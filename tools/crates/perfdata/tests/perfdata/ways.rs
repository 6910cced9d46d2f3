// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files that the tests build for the ways of recording that need other hardware, a newer kernel or
//! another tool. The layouts are those of the kernel's and perf's sources.

use crate::builder::{self, pair, record, sized_text, text, words};
use crate::records::*;
use crate::support::{Seen, read_bytes, read_with, run};
use oxprof_profile::StackEnd::{self, DepthLimit, NoRule, NoUserState, Whole};
use oxprof_profile::{CallGraph, FileKind, Profile, Unit};
use oxprof_symbols::Search;
use std::fs;

const TEXT: u64 = 0xffff_ffff_8100_0000;
const SAMPLE_ID_ALL: u64 = 1 << 18;

fn read(bytes: &[u8]) -> (Profile, Vec<Seen>) {
    read_bytes(bytes, &Search::default()).unwrap()
}

/// Compares each sample's summary and end. `K` stands for a frame at the start of the kernel.
#[track_caller]
fn expect(samples: &[Seen], expected: &[(&str, StackEnd)]) {
    let kernel = format!("[kernel]+{TEXT:#x}");
    let seen = samples
        .iter()
        .map(|it| (it.summary().replace(&kernel, "K"), it.end));
    let expected = expected.iter().map(|&(text, end)| (text.to_owned(), end));
    assert_eq!(Vec::from_iter(seen), Vec::from_iter(expected));
}

/// `record` with `more` words at its end.
fn extended(old: Vec<u8>, more: &[u64]) -> Vec<u8> {
    record(
        old[0].into(),
        old[4].into(),
        &[&old[8..], &words(more)].concat(),
    )
}

const DEFERRED: u64 = -640i64 as u64;

fn deferred(time: u64, tid: u32, cookie: u64, chain: &[u64]) -> Vec<u8> {
    let fields = [
        &[cookie, chain.len() as u64],
        chain,
        &[pair(7, tid), time, 1],
    ];
    record(22, 2, &words(&fields.concat()))
}

#[test]
fn a_deferred_chain_joins_the_samples_of_its_thread_and_cookie() {
    let in_kernel = |time, tid, cookie| sample(time, 7, tid, &[KERNEL, TEXT, DEFERRED, cookie]);
    let in_user = [1, 0x1050, pair(7, 7), 20, 1000, 2, DEFERRED, 104];
    let (profile, samples) = read(&file(&[
        map(1, 7, [0x1000, 0x1000, 0], "/a"),
        in_kernel(2, 7, 100),
        in_kernel(3, 8, 101),
        // A sample keeps the name that its thread had at its own time.
        name(4, 7, 7, false, "new"),
        in_kernel(5, 7, 100),
        deferred(6, 7, 100, &[0x1010, 0x1021]),
        // The kernel does not write the chain again for a sample on the way out.
        in_kernel(7, 7, 100),
        deferred(8, 8, 101, &[0x1030]),
        // The first of these has lost its chain.
        in_kernel(9, 7, 102),
        in_kernel(10, 7, 103),
        deferred(11, 7, 103, &[0x1040]),
        record(9, 2, &words(&in_user)),
        deferred(21, 7, 104, &[0x1050, 0x1061]),
        // The chain after an exec is that of the new program.
        in_kernel(22, 7, 105),
        name(23, 7, 7, true, "next"),
        map(24, 7, [0x8000, 0x1000, 0], "/b"),
        deferred(25, 7, 105, &[0x8000]),
        in_kernel(26, 7, 106),
    ]));
    expect(
        &samples,
        &[
            (":7: K /a+0x10 /a+0x20", Whole),
            ("new: K /a+0x10 /a+0x20", Whole),
            ("new: K /a+0x10 /a+0x20", Whole),
            (":8: K /a+0x30", Whole),
            ("new: K", NoUserState),
            ("new: K /a+0x40", Whole),
            ("new: /a+0x50 /a+0x60", Whole),
            ("new: K", NoUserState),
            ("next: K", NoUserState),
        ],
    );
    assert_eq!((profile.about.start, profile.about.end), (2, 26));
}

#[test]
fn a_deferred_chain_has_its_own_depth_limit() {
    let end = |depth| {
        let (_, samples) = read(&file(&[
            map(1, 7, [0x1000, 0x1000, 0], "/a"),
            sample(2, 7, 7, &[KERNEL, TEXT, DEFERRED, 1]),
            deferred(3, 7, 1, &vec![0x1010; depth]),
        ]));
        assert_eq!(samples[0].frames.len(), depth + 1);
        samples[0].end
    };
    assert_eq!([end(509), end(510)], [Whole, DepthLimit]);
}

#[test]
fn the_old_programs_registers_take_no_names_from_the_new_one() {
    let (_, samples) = read(&file(&[
        map(1, 7, [0x1000, 0x1000, 0], "/old"),
        name(2, 7, 7, true, "new"),
        map(3, 7, [0x1000, 0x2000, 0], "/new"),
        sample(4, 7, 7, &[KERNEL, TEXT, USER, 0x1010]),
        sample(5, 7, 7, &[KERNEL, TEXT, USER, 0x2010]),
        sample(6, 7, 7, &[KERNEL, TEXT, USER, 0x1010]),
    ]));
    expect(
        &samples,
        &[
            ("new: K", NoUserState),
            ("new: K /new+0x1010", Whole),
            ("new: K /new+0x10", Whole),
        ],
    );
}

/// Builds a program, and returns a record that maps it at 0x10000, and an address in `_start`.
fn mapped_program(directory: &tempfile::TempDir) -> (Vec<u8>, u64) {
    run(
        directory.path(),
        "echo 'int main(void) {}' | gcc -xc - -pie -o program",
    );
    let path = directory.path().join("program");
    let entry = u64::from_le_bytes(fs::read(&path).unwrap()[24..32].try_into().unwrap());
    (
        map(1, 7, [0x10000, 0x10000, 0], path.to_str().unwrap()),
        0x10000 + entry + 16,
    )
}

fn offsets(sample: &Seen) -> (Vec<u64>, StackEnd) {
    (sample.frames.iter().map(|it| it.2).collect(), sample.end)
}

#[test]
fn lbr_gives_the_callers_and_is_whole_only_if_it_reaches_an_entry() {
    let directory = tempfile::tempdir().unwrap();
    let (mapping, entry) = mapped_program(&directory);
    // The branch stack is that of user calls, with a hardware index.
    let branches = 1 | 1 << 11 | 1 << 17;
    let attr = builder::attr(0, &[0, 1000, 0x10927, 0, SAMPLE_ID_ALL, 0, 0, 0, branches]);
    let with_calls = |time, chain: &[u64], calls: &[u64]| {
        let entries = calls.iter().flat_map(|&from| [from, 0x10001, 0]);
        let stack = Vec::from_iter([calls.len() as u64, 0].into_iter().chain(entries));
        extended(sample(time, 7, 7, chain), &stack)
    };
    let (profile, samples) = read(&file_of(
        &[attr],
        &[
            mapping,
            // What the kernel has found by frame pointers is left out.
            with_calls(2, &[USER, 0x10010, 0x10099], &[0x10020, entry]),
            with_calls(3, &[KERNEL, TEXT, USER, 0x10010], &[0x10020, entry]),
            with_calls(4, &[USER, 0x10010], &[0x10020, 0x10030]),
        ],
    ));
    let start = entry - 0x10000;
    assert_eq!(
        Vec::from_iter(samples.iter().map(offsets)),
        [
            (vec![0x10, 0x20, start], Whole),
            (vec![TEXT, 0x10, 0x20, start], Whole),
            (vec![0x10, 0x20, 0x30], DepthLimit),
        ]
    );
    assert_eq!(profile.about.call_graph, CallGraph::Branches);
}

#[test]
fn simpleperfs_records_are_passed_over_and_its_unwound_stacks_are_checked() {
    let directory = tempfile::tempdir().unwrap();
    let (mapping, entry) = mapped_program(&directory);
    // Registers and a stack copy were asked for, and no user chain.
    let attr = builder::attr(1, &[0, 1000, 0x13127, 0, SAMPLE_ID_ALL | 1 << 22]);
    let unwound = |time, chain: &[u64]| extended(sample(time, 7, 7, chain), &[0, 0]);
    // The size of this record is 3 << 16, so its lower half is 0.
    let mut symbols = words(&[pair(32769, 3)]);
    symbols.resize(3 << 16, 0xff);
    let tracing_data = record(66, 0, &[&64u32.to_le_bytes()[..], &[0xff; 68]].concat());
    let (profile, samples) = read(&file_of(
        &[attr],
        &[
            symbols,
            record(32774, 0, &words(&[0])),
            tracing_data,
            mapping,
            unwound(2, &[USER, 0x10010, entry + 1]),
            unwound(3, &[USER, 0x10010, 0x10021]),
        ],
    ));
    assert_eq!(
        Vec::from_iter(samples.iter().map(offsets)),
        [
            (vec![0x10, entry - 0x10000], Whole),
            (vec![0x10, 0x20], NoRule),
        ]
    );
    assert!(!profile.counts.cut);
}

#[test]
fn off_cpu_samples_are_read_from_their_raw_data() {
    // IDENTIFIER, IP, TID, TIME, PERIOD and RAW, of the event `bpf-output`.
    let attr = builder::attr(1, &[10, 1, 0x10507, 0, SAMPLE_ID_ALL]);
    let waited = |misc, time, task, period, chain: &[u64]| {
        let raw = words(&[&[task, period, chain.len() as u64], chain, &[0]].concat());
        let size = (raw.len() as u32 + 4).to_le_bytes();
        record(
            9,
            misc,
            &[&words(&[1, 0, 0, time, 0])[..], &size, &raw, &[0; 4]].concat(),
        )
    };
    let records = [
        name(1, 7, 8, false, "worker"),
        map(2, 7, [0x1000, 0x1000, 0], "/a"),
        // A long wait is reported at once, by the BPF program, with the thread's ID first.
        waited(1, 50, pair(8, 7), 900_000_000, &[USER, 0x1010, 0x1021]),
        waited(2, u64::MAX << 32, pair(7, 8), 100_000_000, &[USER, 0x1030]),
    ];
    let name = sized_text("offcpu-time");
    let description = [&words(&[pair(1, 128)])[..], &attr, &[0; 4], &name].concat();
    let features = [(12, description)].into();
    let (profile, samples) = read(&builder::file(&[attr], &records.concat(), &features));
    expect(
        &samples,
        &[
            ("worker: /a+0x10 /a+0x20", Whole),
            ("worker: /a+0x30", Whole),
        ],
    );
    assert_eq!(
        [samples[0].cost, samples[1].cost],
        [900_000_000, 100_000_000]
    );
    assert_eq!(profile.events.rows()[0].unit, Unit::Nanoseconds);
    assert_eq!((profile.about.start, profile.about.end), (50, 50));
}

#[test]
fn the_kernels_build_id_is_found_under_the_path_of_its_vmlinux() {
    let entry = |misc: u16, id: u64, path| {
        let id = words(&[id, 0, 8 << 32]);
        record(
            0,
            misc | 1 << 15,
            &[&[0xff; 4][..], &id, &text(path)].concat(),
        )
    };
    let build_ids = [
        entry(1, 0x11, "/lib/modules/6.1/kernel/fs/ext4.ko.xz"),
        entry(1, 0x22, "/usr/lib/debug/boot/vmlinux-6.1"),
        entry(1, 0x33, "[xfs]"),
        entry(2, 0x44, "/home/vmlinux"),
    ];
    let records = [
        side(
            1,
            1,
            0,
            &[u64::MAX, TEXT, 0x1000, TEXT],
            Some("[kernel.kallsyms]_text"),
        ),
        sample(1, 7, 7, &[KERNEL, TEXT]),
    ];
    let features = [(2, build_ids.concat())].into();
    let (profile, _) = read(&builder::file(
        &[attr(1, 0, 0, 0)],
        &records.concat(),
        &features,
    ));
    assert_eq!(profile.files.rows()[0].build_id, words(&[0x22]));
}

#[test]
fn a_kernel_sample_is_the_kernels_even_without_a_mapping() {
    let (profile, samples) = read(&file(&[sample(1, 7, 7, &[KERNEL, TEXT])]));
    expect(&samples, &[(":7: K", Whole)]);
    assert_eq!(profile.files.rows()[0].kind, FileKind::Kernel);
}

#[test]
fn samples_beside_a_foreign_trace_are_read_with_a_warning() {
    let intel_pt = record(70, 0, &words(&[1, 0]));
    let (profile, samples) = read(&file(&[intel_pt, sample(1, 7, 7, &[KERNEL, TEXT])]));
    assert!(samples.len() == 1 && profile.warnings[0].contains("not Arm CoreSight"));
}

#[test]
fn the_parts_of_a_directory_are_merged_by_time_and_must_all_be_there() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let write = |name, bytes: &[u8]| fs::write(path.join(name), bytes).unwrap();
    let read = |name| read_with(&path.join(name), &Search::default());
    let error = |name| format!("{:#}", read(name).unwrap_err());
    let at = |time| sample(time, 7, 7, &[USER, 0x1010]);
    let mapping = |time, name| map(time, 7, [0x1000, 0x1000, 0], name);
    let features = [(24, words(&[1]))].into();
    write(
        "data",
        &builder::file(&[attr(1, 0, 0, 0)], &mapping(0, "/a"), &features),
    );
    assert!(error("data").contains("name its whole directory"));

    let first = [at(1), at(3), mapping(4, "/c"), at(7)].concat();
    write("data.0", &first);
    write(
        "data.2",
        &compressed(&[mapping(2, "/b"), at(5), at(8)]).concat(),
    );
    assert!(error("").contains("data.1 cannot be opened"));

    write("data.1", b"");
    let files =
        |samples: Vec<Seen>| Vec::from_iter(samples.iter().map(|it| it.frames[0].0.clone()));
    for name in ["", "data"] {
        let (profile, samples) = read(name).unwrap();
        assert!(!profile.counts.cut);
        assert_eq!(files(samples), ["/a", "/b", "/c", "/c", "/c"]);
    }

    // The later samples of the other part would get the names of /b.
    write("data.0", &first[..2 * at(1).len() + 16]);
    let (profile, samples) = read("").unwrap();
    assert!(profile.counts.cut && profile.warnings[0].contains("data.0: the file is cut short"));
    assert_eq!(files(samples), ["/a", "/b"]);
}
