// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests `diff` on profiles that differ in their sampling rates, builds and file names.

use crate::support::*;
use oxprof_profile::{FileKind, Unit};

fn diff(old: Maker, new: Maker) -> Recording {
    let (old, new) = (old.save(), new.save());
    std::fs::copy(&old.path, new.beside("oxprof.data.old")).unwrap();
    new
}

/// Runs `diff`, and returns each row as `name old new`. The costs are in milliseconds, and `~`
/// follows if the change is noise.
fn changes(recording: &Recording, options: &[&str]) -> Vec<String> {
    let row = |row: &serde_json::Value| {
        let [old, new] =
            ["old", "new"].map(|side| row[side]["cost"].as_u64().unwrap() / MILLISECOND);
        let noise = if row["noise"] == true { " ~" } else { "" };
        format!(
            "{} {old} {new}{noise}",
            text(row.get("function").unwrap_or(&row["file"]))
        )
    };
    recording
        .rows(&[&["diff"], options].concat())
        .iter()
        .map(row)
        .collect()
}

fn optimised() -> Recording {
    let mut old = Maker::new();
    old.add(4000, "main slow");
    old.add(1000, "main steady");
    old.add(300, "main removed");
    let mut new = Maker::new();
    new.event("cpu-clock", Unit::Nanoseconds, MILLISECOND / 4);
    new.file(FileKind::Elf, "/elsewhere/app-v2", 2);
    new.add(800, "main added");
    new.add(4100, "main steady");
    new.add(4000, "main slow");
    diff(old, new)
}

#[test]
fn time_is_compared_across_rates_and_renames() {
    let recording = optimised();
    let expected = [
        "slow 4000 1000",
        "removed 300 0",
        "added 0 200",
        "steady 1000 1025 ~",
    ];
    assert_eq!(changes(&recording, &[]), expected);
    assert_eq!(
        changes(&recording, &["--total", "-n", "1"]),
        ["main 5300 2225"]
    );
    assert_eq!(changes(&recording, &["--by", "file"]), ["app-v2 5300 2225"]);
    assert!(changes(&recording, &["--shares"]).contains(&"steady 1000 1025".to_owned()));
    let filters = ["--function", "added", "--function", "removed"];
    assert_eq!(changes(&recording, &filters), expected[1..3]);
    assert_eq!(
        changes(&recording, &["--function", "added"]),
        expected[2..3]
    );
    assert_has(
        &recording.refusal(&["diff", "--function", "absent"]),
        &["no function `absent`"],
    );
    assert_has(
        &recording.run(&["diff", "oxprof.data.old", "oxprof.data"]),
        &[
            "-3.00 s -75% 4.00 s 1.00 s shrank app-v2 slow",
            "+25.0 ms +2% 1.00 s 1.02 s noise",
        ],
    );
}

#[test]
fn the_flame_graph_colours_only_real_changes() {
    let recording = optimised();
    recording.run(&["diff", "--flamegraph", "diff.svg"]);
    let svg = std::fs::read_to_string(recording.beside("diff.svg")).unwrap();
    for (name, colour) in [
        ("slow", "215,90%"),
        ("removed", "215,90%"),
        ("added", "0,90%"),
        ("steady", "0,0%"),
    ] {
        let frame = svg
            .lines()
            .find(|line| line.contains(&format!("<title>{name} (")))
            .unwrap();
        assert_has(frame, &[&format!("hsl({colour}")]);
    }
}

#[test]
fn namesakes_keep_their_order_and_offsets_do_not_outlast_a_build() {
    let make = |build, base: u64, counts: [u64; 4]| {
        let mut maker = Maker::new();
        maker.file(FileKind::Elf, "/nowhere/app", build);
        for (index, name) in ["twin", "twin", "", ""].into_iter().enumerate() {
            let function = maker.function(name.as_bytes(), base + 16 * index as u64);
            maker.add_at(counts[index], &[function]);
        }
        maker
    };
    let (old, new) = ([100, 900, 400, 100], [100, 200, 100, 400]);
    assert_eq!(
        changes(&diff(make(1, 0x100, old), make(2, 0x110, new)), &[]),
        [
            "twin@0x120 900 200",
            "[unnamed in app] 500 500 ~",
            "twin@0x110 100 100 ~"
        ]
    );
    assert_eq!(
        changes(&diff(make(1, 0x100, old), make(1, 0x100, new)), &[]),
        [
            "twin@0x110 900 200",
            "app+0x120 400 100",
            "app+0x130 100 400",
            "twin@0x100 100 100 ~"
        ]
    );
}

#[test]
fn chance_alone_is_marked_as_noise() {
    // These are two runs of one program at different rates. Each sample falls in one of 200
    // functions, chosen by a generator with a fixed seed.
    let mut state = 1_u64;
    let mut run = |samples: u64| {
        let mut maker = Maker::new();
        maker.next.cost = 10_000 * MILLISECOND / samples;
        let functions: Vec<_> = (0..200)
            .map(|index| maker.at(&format!("f{index}")))
            .collect();
        for _ in 0..samples {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            maker.add_at(1, &[functions[(state >> 33) as usize % 200]]);
        }
        maker
    };
    let rows = changes(&diff(run(10_000), run(40_000)), &[]);
    assert_eq!(rows.len(), 200);
    assert!(
        rows.iter().filter(|row| !row.ends_with('~')).count() <= 3,
        "{rows:?}"
    );
}

#[test]
fn unlike_events_are_refused() {
    let mut new = Maker::new();
    new.event("cycles", Unit::Count, 1000);
    new.add(5, "main");
    assert_has(
        &diff(typical(), new).refusal(&["diff"]),
        &["timer", "cycles", "same -e"],
    );
}

#[test]
fn clocks_pair_beside_other_events_and_the_rest_is_named() {
    let make = |clock: &str, others: &[&str]| {
        let mut maker = Maker::new();
        maker.event(clock, Unit::Nanoseconds, MILLISECOND);
        maker.add(5, "main");
        for name in others {
            maker.event(name, Unit::Count, 1);
            maker.add(5, "main");
        }
        maker
    };
    let recording = diff(
        make("task-clock", &["faults"]),
        make("cpu-clock", &["faults", "cycles"]),
    );
    let output = recording.command(OXPROF, &["diff"]).output().unwrap();
    let [text, said] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_has(&text, &["task-clock:", "cpu-clock:", "faults:"]);
    assert_has(&said, &["only NEW has cycles"]);
}

#[test]
fn programs_that_share_only_their_entry_are_not_one() {
    let make = |path, build, stack| {
        let mut maker = Maker::new();
        maker.file(FileKind::Elf, path, build);
        maker.add(1000, stack);
        maker
    };
    let recording = diff(
        make("/x", 2, "_start main in_x"),
        make("/y", 3, "_start main in_y"),
    );
    assert_eq!(
        changes(&recording, &["--by", "file"]),
        ["x 1000 0", "y 0 1000"]
    );
}

#[test]
fn renamed_programs_find_each_other_among_many_with_a_common_function() {
    let make = |prefix: &str, builds: &mut dyn Iterator<Item = (u8, u8)>| {
        let mut maker = Maker::new();
        for (build, case) in builds {
            maker.file(FileKind::Elf, &format!("/{prefix}{case}"), build);
            maker.add(1 + u64::from(case), &format!("helper case{case}"));
        }
        maker
    };
    let old = make("old", &mut (2..).zip(0..100));
    let recording = diff(old, make("new", &mut (110..).zip((0..100).rev())));
    let mut found = changes(&recording, &["--by", "file"]);
    let mut expected = Vec::from_iter((0..100).map(|it| format!("new{it} {0} {0} ~", it + 1)));
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}
