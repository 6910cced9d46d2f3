// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the views of a profile that has call arcs instead of samples.

use crate::export::{callgrind_counts, drawn};
use crate::support::*;
use oxprof_profile::{CallArc, Origin};

/// Makes a recording in which `main` calls `fib`, `fib` calls itself `recursions` times, and both
/// call `log`.
fn arcs(recursions: u64) -> Recording {
    let mut maker = Maker::new();
    maker.profile.about.origin = Origin::Arcs;
    for (caller, callee, calls, self_cost, total_cost) in [
        (None, "main", 1, 100, 1000),
        (Some("main"), "fib", 2, 50, 800),
        (Some("fib"), "fib", recursions, 550, 0),
        (Some("fib"), "log", 30, 200, 200),
        (Some("main"), "log", 4, 100, 100),
    ] {
        let (caller, callee) = (caller.map(|name| maker.at(name)), maker.at(callee));
        let (event, thread) = (maker.next.event, maker.next.thread);
        maker.profile.arcs.push(CallArc {
            event,
            thread,
            caller,
            callee,
            calls,
            self_cost,
            total_cost,
        });
    }
    maker.save()
}

#[test]
fn report_and_diff_show_calls() {
    let recording = arcs(1000);
    assert_has(
        &recording.run(&["report"]),
        &["60.0% 600 ns 80.0% 800 ns 1,002 app fib"],
    );
    assert_has(
        &recording.run(&["report", "--callers", "log"]),
        &[
            "20.0% 200 ns 30 66.7% app caller fib",
            "10.0% 100 ns 4 33.3% app caller main",
        ],
    );
    std::fs::copy(&arcs(3000).path, recording.beside("old")).unwrap();
    assert_has(&recording.run(&["diff", "old"]), &["3,002 1,002 app fib"]);
}

#[test]
fn a_filter_leaves_the_shares_of_arcs_as_they_were() {
    assert_has(
        &arcs(1000).run(&["report", "--function", "main"]),
        &["10.0% 100 ns 100.0% 1.00"],
    );
}

#[test]
fn exports_have_the_calls() {
    let recording = arcs(1000);
    let costs = counts([("main", 100, 1000), ("fib", 600, 800), ("log", 300, 300)]);
    assert_eq!(callgrind_counts(&recording), costs);
    let tree = recording.tool("callgrind_annotate", &["--tree=calling", "callgrind.out"]);
    assert_has(&tree, &["log (30x)", "fib (1,000x)"]);
    let [_, edges] = drawn(&recording, &[]);
    assert!(
        edges.contains(&vec!["80.0%".to_owned(), "2 calls".to_owned()]),
        "{edges:?}"
    );
    assert_eq!(edges.len(), 4);
}

#[test]
fn what_needs_stacks_is_refused() {
    let recording = arcs(1);
    for view in [
        &["report", "--tree"][..],
        &["export", "-f", "flamegraph"],
        &["report", "--cpu", "0"],
        &["report", "--by", "cpu"],
        &["diff", "oxprof.data", "--total", "--by", "file"],
    ] {
        assert_has(&recording.refusal(view), &["call arcs"]);
    }
}
