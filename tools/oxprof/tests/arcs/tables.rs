// SPDX-License-Identifier: MIT OR Apache-2.0

//! Preloading by hand, and the tables that it leaves.

use crate::support::{Work, arc, assert_counts, counts, library, text};
use oxprof_arcfile::ArcTable;
use oxprof_profile::Profile;
use oxprof_symbols::Search;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::process::Output;

fn preloaded(work: &Work, variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = work.command(work.path("program"));
    command
        .env("LD_PRELOAD", library())
        .envs(variables.iter().copied());
    command.args(arguments).output().unwrap()
}

fn profile(bytes: Vec<u8>) -> anyhow::Result<Profile> {
    oxprof_arcfile::profile(&[ArcTable::from_bytes(bytes)?], None, &Search::default())
}

#[test]
fn the_table_of_a_killed_and_deleted_program_can_be_reported() {
    let work = Work::with("ends.c");
    let output = preloaded(&work, &[("PROF_EVENT", "page-faults")], &["9"]);
    std::fs::remove_file(work.path("program")).unwrap();
    let [table] = &work.names("oxprof.arcs.")[..] else {
        panic!("no single table")
    };
    let profile = profile(std::fs::read(work.path(table)).unwrap()).unwrap();
    assert_counts(counts([&profile]), text(&output.stdout).lines(), "");
    assert_eq!(profile.events.rows()[0].name, "page-faults");
    let report = work.oxprof(&["report", "-i", table]);
    assert!(
        text(&report.stdout).contains("outer"),
        "{}",
        text(&report.stderr)
    );
}

#[test]
fn a_bad_setting_is_named_and_the_program_runs_as_ever() {
    let work = Work::with("calls.c");
    let plain = work.command(work.path("program")).output().unwrap();
    for (variable, value) in [("PROF_EVENT", "cyles"), ("PROF_DIR", "absent")] {
        let output = preloaded(&work, &[(variable, value)], &[]);
        assert_eq!(
            (output.status, &output.stdout),
            (plain.status, &plain.stdout)
        );
        let message = text(&output.stderr);
        assert!(
            message.contains(variable) && message.contains(value) && message.lines().count() == 1,
            "{message}"
        );
    }
    assert_eq!(work.names(""), ["program"]);
}

#[test]
fn the_table_does_not_grow_with_calls() {
    let sizes = ["8", "4000000"].map(|calls| {
        let work = Work::with("bench.c");
        preloaded(&work, &[], &[calls, "1"]);
        std::fs::metadata(work.path(&work.names("oxprof.arcs.")[0]))
            .unwrap()
            .len()
    });
    assert_eq!(sizes[0], sizes[1]);
}

/// A table of version 1, written from Documentation/arcs.rst: `f` has called itself and was killed.
fn golden() -> Vec<u8> {
    let word = |text: &[u8; 8]| u64::from_le_bytes(*text);
    let cells: [&[u64]; 13] = [
        &[word(b"OXARCS\0\x01"), 13 * 64, 42, 1, 5, 5, 4, 0],
        &[62, 0, 0, 0, 1000, 2000, 400, 1700],
        &[0, 0, 3, 0, 0],
        &[],
        &[1, 4, word(b"time\0\0\0\0")],
        &[1, 1, word(b"f\0\0\0\0\0\0\0")],
        &[3, 5, 0, 100, 0, 0, 0],
        &[4, 6, 0x40, 16, 5],
        &[2, 43, word(b"worker\0\0"), 0, 1500, 300, (10 << 32) | 7, 0],
        &[0],
        &[5, 8, 7 << 32, 1, 100, 0, 1, 0],
        &[5, 8, (7 << 32) | 7, 9, 200, 0, 0, 0],
        &[99, 1, 2, 3],
    ];
    let words = cells
        .iter()
        .flat_map(|cell| (0..8).map(|index| cell.get(index).map_or(0, |&word| word)));
    words.flat_map(u64::to_le_bytes).collect()
}

#[test]
fn a_table_of_version_1_is_read() {
    let profile = profile(golden()).unwrap();
    let costs = |caller| {
        let arc = arc(&profile, caller, "f");
        (arc.calls, arc.self_cost, arc.total_cost)
    };
    assert_eq!((costs("-"), costs("f")), ((1, 50, 150), (9, 100, 0)));
    assert_eq!(
        (
            profile.threads.rows()[0].tid,
            &*profile.threads.rows()[0].name.to_string()
        ),
        (43, "worker")
    );
    assert!(profile.warnings[0].starts_with("3 calls were not counted"));
}

#[test]
fn a_table_that_release_0_1_0_wrote_is_read() {
    // The workload `ends.c`, ended by SIGKILL. The costs are those that the release reads from it.
    let bytes = include_bytes!("../../../crates/arcfile/tests/version-1.arcs");
    let profile = profile(bytes.to_vec()).unwrap();
    let made = ["- main 1", "main outer 1", "outer leaf 1000", "outer die 1"];
    assert_counts(counts([&profile]), made.into_iter(), "");
    let outer = arc(&profile, "main", "outer");
    assert_eq!((outer.self_cost, outer.total_cost), (185, 1043));
    assert_eq!(profile.events.rows()[0].name, "time");
    assert!(profile.warnings.is_empty(), "{:?}", profile.warnings);
}

#[test]
fn a_counter_that_took_turns_is_scaled_and_reported() {
    let mut bytes = golden();
    // Occurrences, counted for a quarter of the time.
    for (word, value) in [(7, 2u64), (8 * 8 + 7, 400), (9 * 8, 100)] {
        bytes[word * 8..][..8].copy_from_slice(&value.to_le_bytes());
    }
    let profile = profile(bytes).unwrap();
    assert_eq!(arc(&profile, "f", "f").self_cost, 800);
    assert!(profile.warnings[1].contains("estimates"));
}

#[test]
fn a_cut_table_is_never_taken_for_a_whole_one() {
    for length in 0..golden().len() {
        assert!(profile(golden()[..length].to_vec()).map_or(true, |profile| profile.counts.cut));
    }
}

#[test]
fn a_damaged_length_that_hides_the_later_records_is_reported() {
    let mut bytes = golden();
    bytes[5 * 64 + 9] = 0xff;
    assert!(profile(bytes).unwrap().counts.cut);
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_table_gives_an_error_or_a_sound_profile(
        changes in prop::collection::vec((1..13 * 8usize, prop_oneof![0..14u64, Just(u64::MAX), any::<u64>()]), 1..6),
    ) {
        let mut bytes = golden();
        for (word, value) in changes {
            bytes[word * 8..][..8].copy_from_slice(&value.to_le_bytes());
        }
        if let Ok(profile) = profile(bytes) {
            for arc in &profile.arcs {
                prop_assert!(profile.threads.get(arc.thread).is_some());
                prop_assert!(profile.locations.get(arc.callee).is_some());
            }
        }
    }
}
