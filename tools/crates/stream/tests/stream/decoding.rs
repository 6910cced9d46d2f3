// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records that depend on one another, in the orders in which they can come.

use crate::words::{Stream, UNKNOWN, at, folded, landmark};
use oxprof_abi::{Frame, RuntimeAddress};
use oxprof_profile::{Location, Profile, Sample};
use oxprof_stream::{Decoded, Decoder, IncompleteSample, Record, each_record, read_from};
use oxprof_symbols::Search;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::os::unix::fs::MetadataExt;

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The profile, and each sample's frames.
pub fn read(input: impl std::io::Read) -> (Profile, Vec<String>) {
    read_with(input, None)
}

fn read_with(input: impl std::io::Read, search: Option<&Search>) -> (Profile, Vec<String>) {
    let mut stacks = Vec::new();
    let mut sink = |_: &Profile, sample: &Sample<'_>| {
        stacks.push(sample.stack);
        Ok(())
    };
    let profile = read_from(input, search, &mut sink).unwrap();
    let stacks = stacks
        .iter()
        .map(|&stack| folded(&profile, stack))
        .collect();
    (profile, stacks)
}

/// Decodes `stream` a record at a time, and returns its incomplete samples.
fn feed(decoder: &mut Decoder, stream: &Stream) -> Vec<IncompleteSample<'static>> {
    let (mut incomplete, mut sink) = (Vec::new(), |_: &Profile, _: &Sample<'_>| Ok(()));
    let decode = |record: &Record<'_>| {
        if let Decoded::Incomplete(sample) = decoder.decode(record, &mut sink)? {
            incomplete.push(sample.into_owned());
        }
        Ok(())
    };
    each_record(&stream.bytes()[..], decode).unwrap();
    incomplete
}

#[test]
fn a_later_symbol_renames_only_later_samples() {
    let mut stream = Stream::new();
    stream.task(1, 0, 0, "a").sample(0, &[0x118], &[]);
    stream
        .symbol(0x100, 0x20, "old", "one")
        .sample(0, &[0x118], &[]);
    stream
        .symbol(0x100, 0x20, "old", "one")
        .sample(0, &[0x104], &[]);
    stream
        .symbol(0x110, 0x20, "new", "two")
        .sample(0, &[0x118], &[])
        .sample(0, &[0x104], &[]);
    stream.symbol(0x118, 1, "", "").sample(0, &[0x118], &[]);
    let (profile, stacks) = read(&stream.end(0, 6).bytes()[..]);
    let expected = [
        "[kernel]+118",
        "old@[one]",
        "old@[one]",
        "new@[two]",
        "[kernel]+104",
        "[kernel]+118",
    ];
    assert_eq!(stacks, expected);
    assert_eq!(profile.functions.len(), 2);
}

#[test]
fn samples_that_the_stream_does_not_account_for_count_as_lost() {
    let mut stream = Stream::new();
    stream
        .task(1, 0, 0, "a")
        .sample(0, &[], &[1])
        .record(13, 0, &[0, 2])
        .end(0, 10);
    let (profile, _) = read(&stream.bytes()[..]);
    assert_eq!(
        (profile.counts.taken(), profile.counts.lost_elsewhere),
        (10, 7)
    );
    assert!(profile.warnings[0].contains("took 10 samples, but its stream accounts for 3"));
}

#[test]
fn more_samples_than_the_driver_took_are_told_and_not_hidden_in_the_total() {
    let mut stream = Stream::new();
    stream
        .task(1, 0, 0, "a")
        .sample(0, &[], &[1])
        .sample(0, &[], &[1]);
    let (profile, _) = read(&stream.end(0, 1).bytes()[..]);
    let counts = &profile.counts;
    assert_eq!((counts.taken(), counts.recorded, counts.lost()), (1, 2, 0));
    assert!(profile.warnings[0].contains("took 1 samples, but its stream accounts for 2"));
}

#[test]
fn exited_processes_are_forgotten() {
    let mut stream = Stream::new();
    for n in 0..20_000 {
        let (child, time) = ([2 + n % 100, 10_000_000 * n], 10_000_000 * n);
        stream.fork(child, [1, 0], 0).exec(child, 1, 1, "true\0");
        stream.exit(time, child);
    }
    let mut decoder = Decoder::live();
    feed(&mut decoder, &stream);
    assert!(decoder.followed() < 1000, "{}", decoder.followed());
    assert!(decoder.profile.processes.is_empty());
}

#[test]
fn an_incomplete_sample_keeps_its_kernel_names_and_can_be_completed() {
    let mut stream = Stream::new();
    stream.task(1, 0, 0, "a").symbol(0x100, 8, "old", "m");
    stream
        .sample(0, &[0x100], &[0x7000, 0x8000])
        .sample(0, &[0x100], &[]);
    stream.symbol(0x100, 8, "new", "m").end(0, 2);
    let mut decoder = Decoder::live();
    let mut incomplete = feed(&mut decoder, &stream);
    assert_eq!((decoder.profile.counts.recorded, incomplete.len()), (1, 1));

    let mut sample = incomplete.pop().unwrap();
    sample
        .user
        .to_mut()
        .push(Frame::Unknown(oxprof_abi::RuntimeAddress(5)).word());
    let name = |profile: &mut Profile, address| {
        let location = Location::new(oxprof_profile::FileId(0), 1);
        (address == RuntimeAddress(0x7000)).then(|| profile.locations.push(location))
    };
    let mut frames = String::new();
    let mut sink = |profile: &Profile, sample: &Sample<'_>| {
        frames = folded(profile, sample.stack);
        Ok(())
    };
    decoder.complete(&sample, name, &mut sink).unwrap();
    decoder.profile.check_counts("its stream");
    assert_eq!(frames, "[unknown]+5;[anon]+8000;[m]+1;old@[m]");
    assert_eq!(
        (
            decoder.profile.counts.taken(),
            decoder.profile.warnings.len()
        ),
        (2, 0)
    );
}

#[test]
fn a_saved_stream_names_a_file_only_if_it_is_provably_the_one_that_ran() {
    let path = std::env::current_exe().unwrap();
    let found = path.metadata().unwrap();
    let [size, seconds, nanoseconds] = [
        found.size(),
        found.mtime() as u64,
        found.mtime_nsec() as u64,
    ];
    let cases = [
        (0, [size, seconds, nanoseconds], None),
        (0, [size + 1, seconds, nanoseconds], Some("has changed")),
        (0, [size, seconds, nanoseconds ^ 1], Some("has changed")),
        (1, [size, seconds, nanoseconds], Some("had been deleted")),
        (
            2,
            [size, seconds, nanoseconds],
            Some("only just been written"),
        ),
    ];
    for (flags, stamp, refusal) in cases {
        let mut stream = Stream::new();
        stream
            .task(1, 0, 0, "a")
            .cookie(16, flags, stamp, path.to_str().unwrap());
        stream.sample(0, &[], &[at(16, landmark())]).end(0, 1);
        let (profile, stacks) = read_with(&stream.bytes()[..], Some(&Search::default()));
        assert_eq!(
            stacks[0].starts_with("oxprof_landmark@"),
            refusal.is_none(),
            "{stacks:?}"
        );
        assert_eq!(profile.warnings.len(), usize::from(refusal.is_some()));
        assert!(
            refusal.is_none_or(|why| profile.warnings[0].contains(why)),
            "{:?}",
            profile.warnings
        );
    }
}

fn frame() -> impl Strategy<Value = u64> {
    prop_oneof![9 => UNKNOWN..UNKNOWN + 3, 1 => 0..2u64]
}

proptest! {
    #![proptest_config(seeded(100))]

    /// A shell forks 20 and 21, which forks again as 22. 20 becomes `cc`, and its ID is reused.
    #[test]
    fn command_lines_do_not_depend_on_the_order_of_records(
        order in Just((0..11).collect::<Vec<u8>>()).prop_shuffle(),
    ) {
        let mut stream = Stream::new();
        for step in order {
            match step {
                0 => stream.exec([10, 1], 1, 5, "sh\0-c\0\0x\0"),
                1 => stream.fork([20, 2], [10, 1], 5),
                2 => stream.fork([21, 3], [10, 1], 5),
                3 => stream.fork([22, 4], [21, 3], 5),
                4 => stream.exec([20, 2], 10, 6, "cc\0a.c\0"),
                5 => stream.exit(5, [20, 2]),
                6 => stream.exec([20, 6], 1, 6, "cc\0b.c"),
                7 => stream.task(20, 2, 5, "sh").sample(0, &[], &[1]),
                8 => stream.task(20, 2, 6, "cc").sample(0, &[], &[1]),
                9 => stream.task(20, 6, 6, "cc").sample(0, &[], &[1]),
                _ => stream.task(22, 4, 5, "sh").sample(0, &[], &[1]),
            };
        }
        let (profile, _) = read(&stream.end(0, 4).bytes()[..]);
        let rows = profile.processes.rows().iter();
        let mut rows: Vec<_> = rows.map(|it| format!("{} {:?} {:?}", it.pid, it.parent, it.arguments)).collect();
        rows.sort();
        prop_assert_eq!(rows, [
            r#"20 Some(1) ["cc", "b.c"]"#,
            r#"20 Some(10) ["cc", "a.c"]"#,
            r#"20 Some(10) ["sh", "-c", "", "x"]"#,
            r#"22 Some(21) ["sh", "-c", "", "x"]"#,
        ]);
    }

    /// A kernel address and a user frame may be the same word.
    #[test]
    fn the_caches_never_change_a_stack(
        samples in proptest::collection::vec(
            (proptest::collection::vec(frame(), 0..3), proptest::collection::vec(frame(), 1..7)),
            0..200,
        ),
    ) {
        let mut stream = Stream::new();
        stream.task(1, 0, 0, "a");
        let mut expected = Vec::new();
        for (kernel, user) in &samples {
            stream.sample(0, kernel, user);
            let user = user.iter().rev().map(|frame| match frame.checked_sub(UNKNOWN) {
                Some(address) => format!("[unknown]+{address}"),
                None => format!("[anon]+{frame}"),
            });
            let kernel = kernel.iter().rev().map(|frame| format!("[kernel]+{frame:x}"));
            expected.push(user.chain(kernel).collect::<Vec<_>>().join(";"));
        }
        prop_assert_eq!(read(&stream.bytes()[..]).1, expected);
    }
}

#[test]
fn each_phase_of_a_wait_is_a_sample_and_all_its_periods_are_counted() {
    let mut stream = Stream::new();
    stream.record(3, 11, &[vec![1000], crate::words::text("wall")].concat());
    stream.task(7, 0, 0, "app");
    // The event 11 with one user frame, and the attachment 40 of five words with the state 3.
    let periods = [40 | (5 << 8) | (3 << 24), 2000, 5, 0, 1];
    let body = [&[9000, UNKNOWN | 0x10][..], &periods].concat();
    stream.record(6, 11 | (1 << 28), &body).end(9000, 6);
    let mut found = Vec::new();
    let mut sink = |_: &Profile, it: &Sample<'_>| {
        found.push((it.time, it.state.name(), it.count, it.cost));
        Ok(())
    };
    let profile = read_from(&stream.bytes()[..], None, &mut sink).unwrap();
    let expected = [
        (2000, "uninterruptible", 5, 5000),
        (7000, "running", 1, 1000),
    ];
    assert_eq!(found, expected);
    assert_eq!((profile.counts.recorded, profile.counts.lost()), (6, 0));
}
