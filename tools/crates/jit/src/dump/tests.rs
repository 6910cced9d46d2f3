// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the jitdump parser on whole and damaged files, which are built here from the specification
//! and the manual.

use super::{Dump, DumpOwner};
use crate::clock::{MILLISECOND, SECOND};
use crate::history::{History, Owner};
use crate::tail::{Batch, Format};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const PID: u32 = 77;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn halves(halves: &[u32]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_le_bytes()).collect()
}

fn header(writer: &[u8; 4], time: u64) -> Vec<u8> {
    let fields = [&halves(&[1, 40, 62])[..], writer, &halves(&[PID])].concat();
    [b"DTiJ".to_vec(), fields, words(&[time, 0])].concat()
}

fn plain() -> Vec<u8> {
    header(&[0; 4], 1_790_000_000_000_000)
}

fn record(kind: u32, time: u64, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    [
        halves(&[kind, 16 + body.len() as u32]),
        words(&[time]),
        body,
    ]
    .concat()
}

fn load_by(pid: u32, time: u64, at: u64, name: &str) -> Vec<u8> {
    let (ids, fields) = (halves(&[pid, pid]), words(&[at, at, 32, time]));
    record(
        0,
        time,
        &[&ids, &fields, name.as_bytes(), &[0], &[0x90; 32]],
    )
}

fn load(time: u64, at: u64, name: &str) -> Vec<u8> {
    load_by(PID, time, at, name)
}

fn unload(time: u64, at: u64) -> Vec<u8> {
    record(2, time, &[&words(&[at, 0]), b"OXunload"])
}

fn entry(address: u64, line: u32, path: &[u8]) -> Vec<u8> {
    [&words(&[address])[..], &halves(&[line, 0]), path, &[0]].concat()
}

/// Feeds `file` to the parser in batches of `piece` bytes.
fn read_as(owner: DumpOwner, file: &[u8], piece: usize) -> Result<History, String> {
    let (mut dump, mut history, mut pending) = (Dump::new(owner), History::default(), Vec::new());
    let pieces = file.chunks(piece).map(|piece| (piece, false));
    for (piece, is_final) in pieces.chain([(&[][..], true)]) {
        pending.extend_from_slice(piece);
        let batch = Batch {
            after: 0,
            before: 0,
            last_after: 0,
            is_final,
        };
        let used = dump.read(&pending, batch, &mut history)?;
        pending.drain(..used);
    }
    Ok(history)
}

fn read(parts: &[Vec<u8>]) -> History {
    read_as(DumpOwner::default(), &parts.concat(), 7).unwrap()
}

fn source(history: &History, address: u64) -> Vec<String> {
    let Owner::Code(found) = history.owner(address, 0, SECOND) else {
        panic!("no code at {address:#x}");
    };
    let frames = found.code.source(address - found.start.0);
    let show =
        |it: &oxprof_profile::SourceFrame| format!("{} {}:{}", it.function, it.path, it.line);
    frames.iter().map(show).collect()
}

/// A file with every kind of record, and one of an unknown kind.
fn rich() -> Vec<u8> {
    let table = [
        &b"OXinline"[..],
        &halves(&[2]),
        b"outer\0A.java\0inner\0B.java\0",
        &halves(&[2, 0, 0, 5, 1, 1, 9]),
        &halves(&[2, 0, 0, 8, 1]),
    ];
    let lines = [words(&[0x100, 1]), entry(0x100, 5, b"A.java")];
    let moved = [halves(&[PID, PID]), words(&[0x200, 0x100, 0x200, 32, 10])];
    [
        plain(),
        record(2, 10, &[&lines.concat(), &table.concat()]),
        record(4, 10, &[&words(&[7, 3, 0]), b"ehfrhdr", b"j"]),
        load(10, 0x100, "outer"),
        record(9, 15, &[b"a kind from the future"]),
        record(1, 20, &[&moved.concat()]),
        load(30, 0x100, "a name\nwith é;"),
        unload(40, 0x100),
        record(3, 50, &[]),
    ]
    .concat()
}

#[test]
fn code_is_loaded_moved_and_unloaded() {
    let history = read(&[rich()]);
    let names = |address| [5, 10, 20, 30, 40].map(|time| history.name(address, time));
    assert_eq!(names(0x11f), ["-", "outer", "-", "a name\nwith é;", "-"]);
    assert_eq!(names(0x200), ["-", "-", "outer", "outer", "outer"]);
    assert_eq!(history.name(0x220, 30), "-");

    assert_eq!(source(&history, 0x207), ["outer A.java:5"]);
    assert_eq!(
        source(&history, 0x208),
        ["inner B.java:9", "outer A.java:5"]
    );
    let unwind = |address, time| match history.owner(address, 0, time) {
        Owner::Code(found) => found.code.unwind.as_ref(),
        _ => unreachable!(),
    };
    assert_eq!(*unwind(0x200, 20).unwrap().eh_frame, *b"ehfr");
    assert_eq!(*unwind(0x200, 20).unwrap().eh_frame_hdr, *b"hdr");
    assert_eq!(unwind(0x100, 30), None);
}

#[test]
fn lines_are_read_as_each_writer_means_them() {
    let file = |header, bias: u64, path: &[u8]| {
        let entries = [
            entry(0x104 + bias, 3, path),
            entry(0x110 + bias, 4, b"\xff"),
        ];
        let lines = record(2, 1, &[&words(&[0x100, 2]), &entries.concat(), b"pad"]);
        read(&[header, lines, load(1, 0x100, "f")])
    };
    let v8 = || header(&0xdead_beef_u32.to_le_bytes(), 0);
    for history in [file(plain(), 0, b"a.js"), file(v8(), 0x40, b"a.js")] {
        assert!(source(&history, 0x103).is_empty());
        assert_eq!(source(&history, 0x10f), ["f a.js:3"]);
        assert_eq!(source(&history, 0x110), ["f a.js:4"]);
    }
    let stray = file(v8(), 0x40, b"pP\x03\0\0\0\0\0\r$\xdbj\x16\xe6");
    assert!(source(&stray, 0x110).is_empty());
}

#[test]
fn lines_may_begin_before_the_code_and_end_with_an_empty_entry() {
    let entries = [
        entry(0xd0, 7, b"a.erl"),
        entry(0x110, 8, b"a.erl"),
        entry(0x120, 0, b""),
    ];
    let lines = record(2, 1, &[&words(&[0x100, 3]), &entries.concat()]);
    let history = read(&[plain(), lines, load(1, 0x100, "f")]);
    assert_eq!(source(&history, 0x100), ["f a.erl:7"]);
    assert_eq!(source(&history, 0x11f), ["f a.erl:8"]);
}

#[test]
fn a_cut_record_keeps_earlier_names_and_hides_the_code_that_it_replaces() {
    let last = load(20, 0x100, "second");
    for length in 0..last.len() {
        let history = read(&[plain(), load(10, 0x100, "first"), last[..length].into()]);
        let expected = match length {
            0..56 => "first",
            56..63 => "-",
            _ => "second",
        };
        assert_eq!(history.name(0x100, 15), "first");
        assert_eq!(history.name(0x100, 25), expected, "cut at {length}");
    }
}

#[test]
fn a_late_report_reaches_back_only_where_that_is_safe() {
    let at = |milliseconds| milliseconds * MILLISECOND;
    let late = |earliest, time, address, name| {
        let mark = [
            &words(&[address, 0])[..],
            b"OXearly\0",
            &words(&[at(earliest)]),
        ];
        [record(2, at(time), &mark), load(at(time), address, name)].concat()
    };
    let history = read(&[
        header(b"OXP1", at(1000)),
        late(1050, 1500, 0x100, "a"),
        // The JVM had a backlog: `b` may have run before the unload of `a` was reported.
        unload(at(2000), 0x100),
        late(1950, 2050, 0x100, "b"),
        // The JVM had no backlog: `d` cannot have run before the unload of `b`.
        unload(at(3000), 0x100),
        late(3000, 3010, 0x100, "d"),
        late(5900, 6000, 0x200, "c"),
        record(3, at(7000), &[]),
    ]);
    let times = [990, 1010, 1900, 1990, 2010, 2999, 3005, 6900, 7100];
    let names = times.map(|time| history.name(0x100, at(time)));
    assert_eq!(names, ["-", "a", "a", "?", "b", "b", "d", "d", "-"]);
    assert_eq!(
        [5790, 5810].map(|time| history.name(0x200, at(time))),
        ["-", "c"]
    );
}

#[test]
fn a_buffer_that_a_fork_wrote_twice_loses_nothing() {
    let (a, b, c) = (
        load(10, 0x100, "a"),
        load(20, 0x200, "b"),
        load(30, 0x300, "c"),
    );
    let whole = [plain(), a.clone(), b.clone()].concat();
    for repeat in [&whole[..], &whole[70..]] {
        let history = read(&[whole.clone(), repeat.into(), c.clone()]);
        let names = [0x100, 0x200, 0x300].map(|address| history.name(address, 40));
        assert_eq!(names, ["a", "b", "c"]);
    }
}

#[test]
fn damage_ends_the_names_before_it() {
    let lost = vec![0xee; 99];
    let history = read(&[
        plain(),
        load(10, 0x100, "a"),
        load(20, 0x200, "b"),
        lost,
        load(30, 0x300, "c"),
    ]);
    assert_eq!([15, 25].map(|time| history.name(0x100, time)), ["a", "-"]);
    assert_eq!(history.name(0x300, 35), "c");
}

#[test]
fn parent_and_child_each_take_their_own_from_one_file() {
    let file = [
        plain(),
        load(10, 0x100, "parent"),
        load_by(78, 20, 0x100, "child"),
    ]
    .concat();
    for (inheriting_pid, expected) in [(None, "parent"), (Some(78), "child")] {
        let owner = DumpOwner {
            inheriting_pid,
            ..DumpOwner::default()
        };
        assert_eq!(
            read_as(owner, &file, 999).unwrap().name(0x100, 30),
            expected
        );
    }
}

#[test]
fn files_that_cannot_be_dated_are_refused() {
    let refusal = |file: Vec<u8>| read_as(DumpOwner::default(), &file, 999).err().unwrap();
    let mut counter = plain();
    counter[32] = 1;
    assert!(refusal(counter).contains("CPU's own counter"));
    let wall_clock = [plain(), load(1_790_000_000 * SECOND, 0x100, "f")].concat();
    assert!(refusal(wall_clock).contains("CLOCK_MONOTONIC"));
    assert!(refusal(vec![b'x'; 99]).contains("not a jitdump"));
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_mangled_file_is_read_alike_in_any_pieces(
        changes in prop::collection::vec((40..rich().len(), prop_oneof![Just(0xff), any::<u8>()]), 1..6),
        piece in 1..200usize,
    ) {
        let mut file = rich();
        for (at, byte) in changes {
            file[at] = byte;
        }
        let answers = |piece| read_as(DumpOwner::default(), &file, piece).map(|history| {
            [(0x108, 10), (0x208, 20), (0x108, 30)].map(|(address, time)| {
                match history.owner(address, 0, time) {
                    Owner::Code(it) => Some((it.code.name.clone(), it.code.source(address - it.start.0))),
                    _ => None,
                }
            })
        });
        prop_assert_eq!(answers(piece), answers(file.len()));
    }
}
