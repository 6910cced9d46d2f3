// SPDX-License-Identifier: MIT OR Apache-2.0

//! Loads each export into the viewer that it is meant for, and checks the viewer's totals.

use crate::support::*;
use serde_json::Value;

fn cases() -> [(Recording, Counts); 2] {
    [(typical().save(), typical_counts()), awkward()]
}

/// Exports `recording` as callgrind, and returns the own and total count that `callgrind_annotate`
/// shows for each function.
pub fn callgrind_counts(recording: &Recording) -> Counts {
    recording.run(&["export", "--format", "callgrind", "-o", "callgrind.out"]);
    let mut counts = Counts::new();
    for (column, inclusive) in ["--inclusive=no", "--inclusive=yes"]
        .into_iter()
        .enumerate()
    {
        let options = [
            inclusive,
            "--threshold=100",
            "--auto=no",
            "--show-percs=no",
            "../callgrind.out",
        ];
        // callgrind_annotate shortens the paths under its current folder, but not those of callees.
        // A function that is called from another source file would then get two rows.
        std::fs::create_dir_all(recording.beside("empty")).unwrap();
        let output = recording
            .command("callgrind_annotate", &options)
            .current_dir(recording.beside("empty"))
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let listing = String::from_utf8(output.stdout).unwrap();
        for line in listing
            .lines()
            .skip_while(|line| !line.contains("file:function"))
            .skip(2)
        {
            let Some((figures, name)) = line.split_once(':') else {
                continue;
            };
            let name = name
                .rsplit_once(" [")
                .filter(|it| !it.1.contains("; "))
                .map_or(name, |it| it.0);
            let figure = figures
                .split_whitespace()
                .next()
                .unwrap()
                .replace(',', "")
                .replace('.', "0");
            if !name.starts_with("[process ") {
                counts.entry(name.to_owned()).or_default()[column] = figure.parse::<u64>().unwrap();
            }
        }
    }
    counts
}

#[test]
fn callgrind_annotate_reads_callgrind() {
    for (recording, expected) in cases() {
        assert_eq!(callgrind_counts(&recording), expected);
    }
}

/// Exports `recording` as pprof, and returns the own and total count that `pprof -top` shows for
/// each function.
pub fn pprof_counts(recording: &Recording, options: &[&str]) -> Counts {
    recording.run(&["export", "--format", "pprof", "-o", "profile.pb.gz"]);
    let top = [
        "tool",
        "pprof",
        "-top",
        "-nodefraction=0",
        "-sample_index=samples",
    ];
    let listing = recording.tool("go", &[&top, options, &["profile.pb.gz"]].concat());
    let rows = listing
        .lines()
        .skip_while(|line| !line.contains("flat%"))
        .skip(1);
    let row = |line: &str| {
        let parts: Vec<&str> = line.splitn(4, '%').collect();
        let figure = |part: &str| part.split_whitespace().next().unwrap().parse().unwrap();
        (
            parts[3].trim_start().to_owned(),
            [figure(parts[0]), figure(parts[2])],
        )
    };
    rows.map(row).collect()
}

#[test]
fn pprof_reads_pprof() {
    for (recording, expected) in cases() {
        assert_eq!(pprof_counts(&recording, &[]), expected);
    }
}

/// Exports `recording` as dot, and returns the lines of text that Graphviz draws in each node and
/// beside each edge.
pub fn drawn(recording: &Recording, options: &[&str]) -> [Vec<Vec<String>>; 2] {
    recording.run(&[&["export", "--format", "dot", "-o", "graph.dot"], options].concat());
    let graph: Value =
        serde_json::from_str(&recording.tool("dot", &["-Tjson", "graph.dot"])).unwrap();
    let lines = |item: &Value| {
        let steps = item["_ldraw_"].as_array().unwrap().iter();
        steps
            .filter_map(|step| Some(step["text"].as_str()?.trim().to_owned()))
            .collect()
    };
    ["objects", "edges"].map(|kind| graph[kind].as_array().unwrap().iter().map(lines).collect())
}

#[test]
fn graphviz_draws_dot() {
    for (recording, expected) in cases() {
        let [nodes, _] = drawn(&recording, &[]);
        assert_eq!(nodes.len(), expected.len());
        let whole: u64 = expected.values().map(|[own, _]| own).sum();
        for (name, figures) in expected {
            let [own, total] = figures.map(|count| 100.0 * count as f64 / whole as f64);
            let name = if name.starts_with("huge") {
                "huge<…>(int)"
            } else {
                &name
            };
            let start: String = name.chars().take(30).collect();
            let node = nodes
                .iter()
                .find(|lines| lines[0].starts_with(&start))
                .expect(name);
            assert_eq!(node[2], format!("{total:.1}% total, {own:.1}% self"));
        }
    }
    let [nodes, edges] = drawn(&typical().save(), &["--threshold", "40"]);
    assert_eq!(
        (nodes.len(), edges.concat()),
        (3, vec!["50.0%".to_owned(); 2])
    );
}

/// Works out each function's own and total count from stacks, which are given innermost frame
/// first.
fn count_stacks(stacks: impl Iterator<Item = (Vec<String>, u64)>) -> Counts {
    let mut counts = Counts::new();
    for (frames, count) in stacks {
        counts.entry(frames[0].clone()).or_default()[0] += count;
        for frame in std::collections::BTreeSet::from_iter(frames) {
            counts.entry(frame).or_default()[1] += count;
        }
    }
    counts
}

#[test]
fn folded_has_one_frame_for_each_name() {
    for (recording, expected) in cases() {
        let folded = recording.run(&["export", "--format", "folded"]);
        let stacks = folded.lines().map(|line| {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            let (_process, frames) = stack.split_once(';').unwrap();
            (
                frames.rsplit(';').map(str::to_owned).collect(),
                count.parse().unwrap(),
            )
        });
        let expected = expected
            .into_iter()
            .map(|(name, counts)| (name.replace(';', ":"), counts));
        assert_eq!(count_stacks(stacks), expected.collect());
    }
}

#[test]
fn firefox_tables_lead_to_the_same_totals() {
    let export = |recording: &Recording| -> Value {
        serde_json::from_str(&recording.run(&["export", "--format", "firefox"])).unwrap()
    };
    let index = |value: &Value| value.as_u64().map(|index| index as usize);
    for (recording, expected) in cases() {
        let thread = &export(&recording)["threads"][0];
        let name = |stack: usize| {
            let frame = index(&thread["stackTable"]["frame"][stack]).unwrap();
            let function = index(&thread["frameTable"]["func"][frame]).unwrap();
            text(&thread["stringArray"][index(&thread["funcTable"]["name"][function]).unwrap()])
        };
        let stacks = thread["samples"]["stack"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stack| {
                let callers = |&stack: &usize| index(&thread["stackTable"]["prefix"][stack]);
                (
                    std::iter::successors(index(stack), callers)
                        .map(name)
                        .collect(),
                    1,
                )
            });
        assert_eq!(count_stacks(stacks), expected);
    }
    let mut maker = Maker::new();
    maker.add(2, "main");
    maker.thread(101, "worker");
    maker.add(2, "run read@kernel");
    let profile = export(&maker.save());
    let worker = &profile["threads"][1];
    assert_eq!(
        [&worker["name"], &worker["tid"], &worker["pid"]],
        ["worker", "101", "100"]
    );
    assert_eq!(
        worker["samples"]["timeDeltas"],
        serde_json::json!([2.0, 1.0])
    );
    let category = |frame: usize| {
        &profile["meta"]["categories"][index(&worker["frameTable"]["category"][frame]).unwrap()]["name"]
    };
    assert_eq!([category(0), category(1)], ["User", "Kernel"]);
}

#[test]
fn firefox_keeps_tasks_with_reused_ids_apart() {
    let mut maker = Maker::new();
    for (pid, tid) in [(7, 70), (8, 80), (7, 71), (9, 80), (10, 100)] {
        maker.process(pid, &["app"]);
        maker.thread(tid, "worker");
        maker.add(1, "main");
    }
    let json = maker.save().run(&["export", "-f", "firefox"]);
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let threads = json["threads"].as_array().unwrap();
    for key in ["pid", "tid"] {
        let ids = std::collections::BTreeSet::from_iter(threads.iter().map(|it| text(&it[key])));
        assert_eq!((ids.len(), threads.len()), (5, 5));
    }
}

#[test]
fn a_failed_export_destroys_nothing() {
    let recording = typical().save();
    std::fs::write(recording.beside("out"), "earlier").unwrap();
    recording.refusal(&["export", "-f", "dot", "-o", "out", "--process", "absent"]);
    assert_eq!(std::fs::read(recording.beside("out")).unwrap(), b"earlier");
    assert_has(
        &recording.refusal(&["export", "-f", "dot", "-o", "./oxprof.data"]),
        &["is also an input"],
    );
    assert_has(
        &recording.refusal(&["export", "-f", "dot", "-o", "/dev/full"]),
        &["disk is full"],
    );
    assert_eq!(recording.counts("function", &[]), typical_counts());
}
