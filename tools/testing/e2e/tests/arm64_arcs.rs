// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof arcs` on arm64, whose emulated processor has counter registers.

mod arcs;

use arcs::{allow_counter_reads, arcs};
use oxprof_e2e::Scratch;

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
