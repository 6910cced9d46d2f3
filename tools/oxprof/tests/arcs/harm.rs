// SPDX-License-Identifier: MIT OR Apache-2.0

//! Programs that leave the hooks little room, in a sandbox or on a small stack, run as they do alone.

use crate::support::{Work, arc, counts, succeed, text};
use oxprof_profile::Profile;

/// The most stack that the hooks may take, as the manual states it.
const STACK_BYTES: usize = 640;

/// Runs `sandboxes.c` in the sandbox `how`, and checks that it reaches its end.
fn sandboxed(work: &Work, event: &str, how: &str) -> Profile {
    let output = work.oxprof(&["arcs", "-e", event, "./program", how]);
    let errors = text(&output.stderr);
    assert_eq!(output.status.code(), Some(7), "{how}, {event}: {errors}");
    let profile = work.recording("oxprof.data");
    assert_eq!(arc(&profile, "main", "outside").calls, 10, "{how}");
    profile
}

#[test]
fn calls_in_a_sandbox_that_forbids_the_hooks_are_lost() {
    let work = Work::with("sandboxes.c");
    for event in ["time", "task-clock", "page-faults"] {
        for (how, forbidden, lost) in [
            ("prctl", "rt_sigprocmask", 101),
            ("seccomp", "rt_sigprocmask", 101),
            ("strict", "nearly all system calls", 101),
            ("clock", "reading the cycle clock", 101),
            ("picky", "sigaltstack", 404),
            ("exec", "sigaltstack", 0),
        ] {
            let profile = sandboxed(&work, event, how);
            assert_eq!(profile.counts.lost(), lost, "{how}, {event}");
            assert_eq!(counts([&profile]).len(), 2, "{how}, {event}");
            let [warning] = &profile.warnings[..] else {
                panic!("{:?}", profile.warnings);
            };
            assert!(warning.contains(forbidden), "{warning}");
        }
    }
}

#[test]
fn a_filter_for_all_threads_catches_none_in_a_hook() {
    let work = Work::with("sandboxes.c");
    for event in ["time", "task-clock"].repeat(5) {
        assert!(sandboxed(&work, event, "threads").counts.lost() >= 1_000_000);
    }
}

#[test]
fn a_filter_that_allows_the_listed_system_calls_costs_no_call() {
    for event in ["time", "page-faults"] {
        let work = Work::with("sandboxes.c");
        let profile = sandboxed(&work, event, "roomy");
        assert!(profile.warnings.is_empty(), "{:?}", profile.warnings);
        let all = counts(work.children().iter().chain([&profile]));
        let calls = |caller: &str| all[&(caller.into(), "inside".into())];
        assert_eq!((calls("main"), calls("-")), (200, 200));
    }
}

#[test]
fn the_hooks_take_little_of_the_programs_stack() {
    let work = Work::new();
    // Lazy binding would take kilobytes even without the library, and so hide what the hooks take.
    work.build("gcc -O2 -Wl,-z,now", "small_stacks.c", "program");
    for (how, first) in [("handler", "handler"), ("coroutine", "body")] {
        let bytes = |output: Vec<u8>| text(&output).parse::<usize>().unwrap();
        let alone = bytes(succeed(work.command("./program").arg(how)).stdout);
        for event in ["time", "page-faults"] {
            let counted = bytes(work.oxprof(&["arcs", "-e", event, "./program", how]).stdout);
            assert!(counted <= alone + STACK_BYTES, "{how}: {alone}, {counted}");
            let profile = work.recording("oxprof.data");
            assert_eq!(arc(&profile, first, "work").calls, 1);
            assert_eq!(arc(&profile, "work", "leap").calls, 1);
        }
    }
}
