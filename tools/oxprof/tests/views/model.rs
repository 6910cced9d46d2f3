// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks every view of random stacks against sums that are worked out straight from the views'
//! definitions. The seed is fixed, so each run checks the same cases.

use crate::support::*;
use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::collections::{BTreeMap, BTreeSet};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const PROGRAMS: [&str; 2] = ["one", "two"];

type Sums = BTreeMap<String, u64>;

/// The name of a program, the frames of a stack from the outermost inwards, and a number of
/// samples.
type Stack = (&'static str, Vec<&'static str>, u64);

/// Adds each stack's count to each distinct key that `keys` gives for it.
fn sums(stacks: &[Stack], keys: impl Fn(&str, &[&str]) -> Vec<String>) -> Sums {
    let mut sums = Sums::new();
    for (program, frames, count) in stacks {
        for key in BTreeSet::from_iter(keys(program, frames)) {
            *sums.entry(key).or_default() += count;
        }
    }
    sums
}

fn prefixes<'a>(path: impl Iterator<Item = &'a &'a str>) -> Vec<String> {
    let path: Vec<&str> = path.copied().collect();
    (1..=path.len())
        .map(|length| path[..length].join(";"))
        .collect()
}

fn tree(recording: &Recording, options: &[&str]) -> Sums {
    let (mut path, mut sums) = (Vec::new(), Sums::new());
    for row in recording.rows(&[&["report"], options].concat()) {
        path.truncate(row["depth"].as_u64().unwrap() as usize);
        path.push(text(row.get("function").unwrap_or(&row["program"])));
        assert_eq!(sums.insert(path.join(";"), count(&row, "total")), None);
    }
    sums
}

fn check(stacks: &[Stack]) {
    let mut maker = Maker::new();
    for ((program, frames, count), pid) in stacks.iter().zip(200..) {
        maker.process(pid, &[program]);
        maker.add(*count, &frames.join(" "));
    }
    let recording = maker.save();

    let rows = recording.rows(&["report", "--by", "program,function"]);
    let column = |key| -> Sums {
        let name = |row: &serde_json::Value| text(&row["program"]) + &text(&row["function"]);
        rows.iter()
            .map(|row| (name(row), count(row, key)))
            .filter(|it| it.1 > 0)
            .collect()
    };
    assert_eq!(
        column("self"),
        sums(stacks, |program, all| vec![format!(
            "{program}{}",
            all[all.len() - 1]
        )])
    );
    assert_eq!(
        column("total"),
        sums(stacks, |program, all| all
            .iter()
            .map(|it| format!("{program}{it}"))
            .collect())
    );

    assert_eq!(
        tree(&recording, &["--tree"]),
        sums(stacks, |program, all| prefixes([program].iter().chain(all)))
    );
    assert_eq!(
        tree(&recording, &["--bottom-up"]),
        sums(stacks, |_, all| prefixes(all.iter().rev()))
    );
    assert_eq!(
        tree(&recording, &["--bottom-up", "--by", "program"]),
        sums(stacks, |program, all| prefixes(
            [program].iter().chain(all.iter().rev())
        ))
    );

    let mut calls = Sums::new();
    for row in recording.rows(&["report", "--callers", "*"]) {
        for callee in row["callees"].as_array().unwrap() {
            calls.insert(
                text(&row["function"]) + &text(&callee["function"]),
                count(callee, "total"),
            );
        }
    }
    assert_eq!(
        calls,
        sums(stacks, |_, all| all
            .windows(2)
            .map(|call| call.concat())
            .collect())
    );

    let folded = sums(stacks, |program, all| {
        vec![format!("{program};{}", all.join(";"))]
    });
    let folded: String = folded
        .iter()
        .map(|(stack, count)| format!("{stack} {count}\n"))
        .collect();
    assert_eq!(recording.run(&["export", "--format", "folded"]), folded);
}

#[test]
fn views_agree_with_their_definitions() {
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    };
    let frames = vec(proptest::sample::select(&NAMES[..]), 1..7);
    let stacks = vec(
        (proptest::sample::select(&PROGRAMS[..]), frames, 1..5_u64),
        1..25,
    );
    let outcome = TestRunner::new(config).run(&stacks, |stacks| {
        check(&stacks);
        Ok(())
    });
    outcome.unwrap();
}
