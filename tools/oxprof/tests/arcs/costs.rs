// SPDX-License-Identifier: MIT OR Apache-2.0

//! Costs, against truths that hold however busy the machine is.

use crate::support::{OXPROF, Work, arc, name, succeed, text};
use oxprof_profile::{Profile, Unit};

fn run(work: &Work, event: &str) -> Profile {
    let output = work.oxprof(&["arcs", "-e", event, "./program"]);
    assert!(
        work.path("oxprof.data").exists(),
        "{}",
        text(&output.stderr)
    );
    work.recording("oxprof.data")
}

/// The cost of a function that sleeps, and then what the program itself has measured of `event`:
/// from inside that function, and from around its call.
fn measured(event: &str) -> (u64, u64, u64) {
    let work = Work::with(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/arcs/sleeper.c"));
    let output = succeed(
        work.command(OXPROF)
            .args(["arcs", "-e", event, "./program", event]),
    );
    let printed = text(&output.stdout);
    let (inside, outside) = printed.trim().split_once(' ').unwrap();
    let cost = arc(&work.recording("oxprof.data"), "main", "nap").self_cost;
    (cost, inside.parse().unwrap(), outside.parse().unwrap())
}

#[test]
fn page_faults_are_exact_and_none_is_the_hooks() {
    let work = Work::with("costs.c");
    let profile = run(&work, "page-faults");
    assert_eq!(profile.events.rows()[0].unit, Unit::Count);
    assert_eq!(arc(&profile, "main", "empty").total_cost, 0);
    assert_eq!(arc(&profile, "main", "more").total_cost, 3000);
    assert_eq!(arc(&profile, "main", "more").self_cost, 0);
    // The first calls of libc's functions fault too.
    assert!((100..110).contains(&arc(&profile, "few", "touch").self_cost));
    assert!((3000..3010).contains(&arc(&work.children()[0], "more", "touch").self_cost));
}

#[test]
fn context_switches_are_those_that_the_kernel_counted() {
    let (cost, inside, outside) = measured("context-switches");
    assert!(
        5 <= inside && inside <= cost && cost <= outside,
        "{inside} {cost} {outside}"
    );
}

#[test]
fn time_includes_sleep() {
    let (cost, inside, outside) = measured("time");
    // Ticks are converted at a measured rate, and the hooks' mean overhead is taken off.
    let (least, most) = (inside - inside / 50, outside + outside / 50);
    assert!((least..=most).contains(&cost), "{inside} {cost} {outside}");
}

#[test]
fn task_clock_does_not_include_sleep() {
    let (cost, _, outside) = measured("task-clock");
    assert!(cost <= outside, "{cost} {outside}");
}

#[test]
fn totals_are_the_sums_of_self_costs_despite_recursion_and_jumps() {
    for (compiler, source) in [
        ("gcc -O2", "calls.c"),
        ("gcc -O2", "jumps.c"),
        ("clang++ -O2", "inlined_throw.cc"),
    ] {
        let work = Work::new();
        work.build(compiler, source, "program");
        // `task-clock` counts whole nanoseconds, so no cost is rounded.
        let profile = run(&work, "task-clock");
        let self_of = |names: &[&str]| -> u64 {
            let among = |arc: &&oxprof_profile::CallArc| {
                names.is_empty() || names.contains(&&*name(&profile, Some(arc.callee)))
            };
            profile
                .arcs
                .iter()
                .filter(among)
                .map(|arc| arc.self_cost)
                .sum()
        };
        assert_eq!(
            arc(&profile, "-", "main").total_cost,
            self_of(&[]),
            "{source}"
        );
        match source {
            "calls.c" => {
                assert_eq!(arc(&profile, "main", "fib").total_cost, self_of(&["fib"]));
                assert_eq!(arc(&profile, "fib", "fib").total_cost, 0);
            }
            "jumps.c" => assert_eq!(
                arc(&profile, "main", "inlined").total_cost,
                self_of(&["inlined", "thrower"])
            ),
            _ => {
                let called = ["passer", "handled", "after"]
                    .map(|callee| arc(&profile, "catcher", callee).total_cost);
                assert_eq!(
                    arc(&profile, "outer", "catcher").total_cost,
                    self_of(&["catcher"]) + called.iter().sum::<u64>()
                );
            }
        }
    }
}
