// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks that version 1 of the format stays readable, with bytes that are built here from the
//! manual and with a file that the first release wrote.

use crate::model::{frames, read, seeded};
use oxprof_profile::{Loss, StackEnd};
use proptest::prelude::*;

fn section(kind: u8, columns: &[&[u8]]) -> Vec<u8> {
    let prefixed = |bytes: &[u8]| [&[u8::try_from(bytes.len()).unwrap()], bytes].concat();
    let body: Vec<u8> = columns.iter().flat_map(|column| prefixed(column)).collect();
    [vec![kind], prefixed(&body)].concat()
}

fn file(sections: &[u8], samples: u64) -> Vec<u8> {
    let stored = zstd::encode_all(sections, 3).unwrap();
    let mut head = b"OXCK".to_vec();
    head.extend((stored.len() as u32).to_le_bytes());
    head.extend((sections.len() as u32).to_le_bytes());
    head.extend(crc32fast::hash(&stored).to_le_bytes());
    head.extend(samples.to_le_bytes());
    head.extend(crc32fast::hash(&head).to_le_bytes());
    [b"OXPROF\0\x01", &head[..], &stored].concat()
}

/// The sections of a recording with two samples of process 42. The first is in `f`, called by
/// `main`, and the second is in `main`.
fn sections() -> Vec<u8> {
    [
        section(1, &[&[0, 0, 0, 0, 0, 0]]),
        section(6, &[b"\0\0\x02/a\x01\xbb\0"]),
        section(7, &[&[0, 84, 2], b"\x01a\x02\x01a\x02-v"]),
        section(8, &[&[0, 86], b"\x01t"]),
        section(
            9,
            &[&[0, 0], &[0x80, 0x40, 0x40], &[32, 16], b"\x04main\x01f"],
        ),
        section(10, &[&[7, 7], &[], &[5, 2], &[], &[]]),
        section(12, &[&[0], &[2], &[0, 0]]),
        // A later release may add sections, and columns at the end of one.
        section(99, &[b"new"]),
        section(3, &[b"\x05timer\0\xd0\x0f\0\0", b"new"]),
        section(4, &[&[9, 2, 0, 0, 0, 0, 0, 1, 3]]),
        section(
            13,
            &[
                &[4, 0, 0, 1, 0xd0, 0x0f, 4],
                &[2],
                &[16, 1],
                &[3, 0],
                &[1, 3],
                &[],
            ],
        ),
        section(15, &[]),
    ]
    .concat()
}

#[test]
fn bytes_written_from_the_manual_are_understood() {
    let (profile, samples) = read(&file(&sections(), 2)).unwrap();
    let [(first, _), (second, _)] = &samples[..] else {
        panic!("{samples:?}");
    };
    let frame = |name: &str| ("/a".into(), Some(name.into()));
    assert_eq!(frames(&profile, first.stack), [frame("f"), frame("main")]);
    assert_eq!(frames(&profile, second.stack), [frame("main")]);
    assert_eq!(
        profile.locations[profile.stacks.location(first.stack)].offset,
        0x1022
    );
    assert_eq!((first.time, first.cpu, first.cost), (10_000, Some(3), 2000));
    assert_eq!((second.time, second.end), (11_000, StackEnd::BadPointer));
    let process = &profile.processes.rows()[0];
    assert_eq!((process.pid, process.parent), (42, Some(1)));
    assert_eq!(process.arguments, ["a", "-v"]);
    assert_eq!(profile.threads[first.thread].tid, 43);
    assert_eq!(profile.files.rows()[0].build_id, [0xbb]);
    assert_eq!(
        (
            profile.counts.taken(),
            profile.counts.lost[&Loss::BufferFull]
        ),
        (5, 3)
    );
    assert!(!profile.counts.cut && profile.warnings.is_empty());
}

/// `oprofile.ko` recorded the 70/20/10 program, with callers, at 200 Hz.
#[test]
fn a_recording_of_the_first_release_is_understood() {
    let (profile, samples) = read(include_bytes!("version-1.data")).unwrap();
    assert_eq!((samples.len(), profile.counts.taken()), (94, 94));
    assert!(!profile.counts.cut && profile.warnings.is_empty());
    assert_eq!(profile.about.command, ["./split", "0.5"]);
    let chain = ["heavy", "heavy_caller", "round_", "main"];
    let chain = chain.map(|name| ("/dev/shm/split".into(), Some(name.into())));
    let stacks = samples.iter().map(|it| frames(&profile, it.0.stack));
    assert_eq!(stacks.filter(|it| it.starts_with(&chain)).count(), 61);
}

#[test]
fn the_producers_count_is_compared_with_the_samples_in_the_file() {
    // The file holds two samples, and tells of three losses.
    for (taken, unaccounted, warnings) in [(5, 0, 0), (6, 1, 1), (4, 0, 1)] {
        let sections = [section(16, &[&[taken, 0]]), sections()].concat();
        let (profile, _) = read(&file(&sections, 2)).unwrap();
        let counts = &profile.counts;
        assert_eq!((counts.taken(), counts.recorded), (taken.into(), 2));
        assert_eq!(
            (counts.lost(), counts.unaccounted),
            (3 + unaccounted, unaccounted)
        );
        assert_eq!(profile.warnings.len(), warnings);
    }
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let error = read(b"OXPROF\0\x02").unwrap_err().to_string();
    assert!(
        error.contains("version 2") && error.contains("newer"),
        "{error}"
    );
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn nonsense_behind_sound_checksums_is_refused_or_consistent(changes: [(usize, u8); 2]) {
        let mut sections = sections();
        let length = sections.len();
        for (at, byte) in changes {
            sections[at % length] = byte;
        }
        // `read` follows every ID that a sample leads to.
        if let Ok((profile, samples)) = read(&file(&sections, 2)) {
            let counts = samples.iter().map(|(sample, _)| sample.count);
            prop_assert_eq!(profile.counts.recorded, counts.sum::<u64>());
        }
    }
}

/// A section of any length.
fn long_section(kind: u8, columns: &[Vec<u8>]) -> Vec<u8> {
    let body: Vec<u8> = columns
        .iter()
        .flat_map(|it| counted(it.len(), it))
        .collect();
    [vec![kind], counted(body.len(), &body)].concat()
}

/// A number below 2^28, and then `bytes`.
fn counted(number: usize, bytes: &[u8]) -> Vec<u8> {
    let digit = |at: usize| (number >> (7 * at)) as u8 & 0x7f | if at < 3 { 0x80 } else { 0 };
    [&[0, 1, 2, 3].map(digit), bytes].concat()
}

#[test]
fn a_small_file_cannot_describe_gigabytes() {
    const ROWS: usize = 8 << 20;
    let zeros = |each: usize| vec![0; each * ROWS];
    let list = |before: &[u8], each| [before, &counted(ROWS, &zeros(each))].concat();
    let none = Vec::new;
    let chains = counted(65_535, &[]).repeat(128);
    let bombs = [
        long_section(2, &[list(&[0, 0], 1)]),
        long_section(5, &[list(&[], 1)]),
        long_section(6, &[zeros(5)]),
        long_section(7, &[zeros(3), zeros(2)]),
        long_section(7, &[vec![0; 3], list(&[0], 1)]),
        long_section(8, &[zeros(2), zeros(1)]),
        long_section(9, &[zeros(1), zeros(1), zeros(1), zeros(1)]),
        long_section(10, &[zeros(1), none(), none(), zeros(2), none()]),
        long_section(10, &[vec![8], none(), none(), vec![0; 2], list(&[], 3)]),
        long_section(12, &[vec![0; 128], chains, vec![1; ROWS]]),
        long_section(14, &[zeros(7)]),
    ];
    let start = sections()
        .strip_suffix(&section(15, &[])[..])
        .unwrap()
        .to_vec();
    let mut files = Vec::from_iter(bombs.map(|bomb| file(&[&start[..], &bomb].concat(), 2)));
    let padding = file(&long_section(99, &[zeros(7)]), 0);
    files.push([&padding[..8], &padding[8..].repeat(6)].concat());
    for (index, bytes) in files.iter().enumerate() {
        let error = read(bytes)
            .err()
            .unwrap_or_else(|| panic!("{index} was read"));
        assert!(error.is::<oxprof_profile::TooLarge>(), "{index}: {error}");
    }
}
