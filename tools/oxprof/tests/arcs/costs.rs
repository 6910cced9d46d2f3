// SPDX-License-Identifier: MIT OR Apache-2.0

//! Costs, where the truth is known however busy the machine is.

use crate::support::{Work, arc, name, text};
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
fn each_sleep_is_a_context_switch() {
    let profile = run(&Work::with("costs.c"), "context-switches");
    assert!(arc(&profile, "main", "nap").self_cost >= 5);
}

#[test]
fn time_includes_sleep_and_task_clock_does_not() {
    let work = Work::with("costs.c");
    let before = std::time::Instant::now();
    let profile = run(&work, "time");
    let elapsed = before.elapsed().as_nanos() as u64;
    assert!((49_000_000..elapsed).contains(&arc(&profile, "main", "nap").self_cost));
    assert!(arc(&profile, "-", "main").total_cost < elapsed);
    assert!(arc(&run(&work, "task-clock"), "main", "nap").self_cost < 49_000_000);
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
        // It is in whole nanoseconds, so nothing is rounded.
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
