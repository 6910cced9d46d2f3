// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof arcs` on arm64, whose emulated processor has counter registers.

use oxprof_e2e::Scratch;
use serde_json::Value;
use std::collections::BTreeMap;

/// Calls and self cost, by "CALLER CALLEE".
type Arcs = BTreeMap<String, (u64, u64)>;

fn arcs(scratch: &Scratch, file: &str) -> Arcs {
    let mut arcs = Arcs::new();
    for line in scratch.sh(&format!("oxprof dump --json -i {file}")).lines() {
        let arc: Value = serde_json::from_str(line).unwrap();
        if arc["type"] == "arc" {
            let name = |index: usize| arc["frames"][index]["function"].as_str().unwrap_or("-");
            let sum = arcs.entry(format!("{} {}", name(1), name(0))).or_default();
            sum.0 += arc["calls"].as_u64().unwrap();
            sum.1 += arc["self_cost"].as_u64().unwrap();
        }
    }
    arcs
}

fn allow_counter_reads(allow: bool) {
    std::fs::write(
        "/proc/sys/kernel/perf_user_access",
        u8::from(allow).to_string(),
    )
    .unwrap();
}

#[test]
fn counts_are_what_the_programs_say() {
    let timed = ["signals 2000", "contexts 2000"];
    let others = [
        "calls",
        "threads",
        "forks",
        "ends 9",
        "jumps",
        "exceptions",
        "inlined_throw",
    ];
    for program in timed.into_iter().chain(others) {
        let scratch = Scratch::new();
        let output = scratch.output(&format!("oxprof arcs $W/arcs-{program}"));
        let mut found = arcs(&scratch, "oxprof.data");
        found.retain(|arc, sum| sum.0 > 0 && !arc.ends_with(" uncounted"));
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(printed.lines().count() > 3, "{program}: {printed}");
        // An exact line comes before the `*` line of the same callee.
        for line in printed.lines().filter(|line| !line.starts_with('+')) {
            let (arc, calls) = line.rsplit_once(' ').unwrap();
            let mut sum = 0;
            found.retain(|name, &mut (calls, _)| {
                let matches = arc
                    .strip_prefix('*')
                    .map_or(name == arc, |callee| name.ends_with(callee));
                sum += if matches { calls } else { 0 };
                !matches
            });
            assert_eq!(sum.to_string(), calls, "{program}: {arc}, and {found:?}");
        }
        assert!(found.is_empty(), "{program}: {found:?}");
    }
}

#[test]
fn refusals_name_the_event_and_the_remedy() {
    for (allow, event, remedy) in [
        (false, "cycles", "perf_user_access=1"),
        (true, "LLC-stores", "no such counter"),
    ] {
        allow_counter_reads(allow);
        let output = Scratch::new().output(&format!("oxprof arcs -e {event} $W/arcs-costs"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(event) && message.contains(remedy),
            "{message}"
        );
    }
}

/// With `--icount`, a cycle is an instruction and both are exact.
#[test]
fn a_counter_register_gives_the_cost_of_known_loops() {
    allow_counter_reads(true);
    let scratch = Scratch::new();
    let exact = scratch
        .output("oxprof arcs -e instructions $W/arcs-costs")
        .status
        .success();
    let event = if exact { "instructions" } else { "cycles" };
    scratch.sh(&format!(
        "rm -f oxprof.data*; oxprof arcs -e {event} $W/arcs-costs"
    ));
    let (parent, child) = (
        arcs(&scratch, "oxprof.data"),
        arcs(&scratch, "oxprof.data.[0-9]*"),
    );
    let costs = [
        parent["light count_down"],
        parent["heavy count_down"],
        child["heavy count_down"],
        parent["main empty"],
    ];
    let [light, heavy, forked, empty] = costs.map(|(calls, cost)| cost as f64 / calls as f64);
    println!("{event} a call: light {light}, heavy {heavy}, in a child {forked}, empty {empty}");
    if exact {
        for (measured, truth) in [
            (light, 2000.0),
            (heavy, 60000.0),
            (forked, 60000.0),
            (empty, 0.0),
        ] {
            // The hooks take some hundreds. Each function has a few instructions of its own.
            assert!(
                (measured - truth).abs() <= 15.0 + truth / 50.0,
                "{measured} for {truth}"
            );
        }
    } else {
        // The emulator's cycles are the host's time.
        assert!(heavy > 0.0 && forked > 0.0);
    }
}
