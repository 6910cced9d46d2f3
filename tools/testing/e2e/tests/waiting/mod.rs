// SPDX-License-Identifier: MIT OR Apache-2.0

//! The tests of the wall clock that run in several guests.

#![allow(dead_code)] // Each kind of guest uses a part.

use oxprof_e2e::{Scratch, number};
use serde_json::Value;

/// Twice the default period, in nanoseconds. Each end of a thread's life can add or remove a period.
pub const SLACK: u64 = 4_010_000;

/// The rows of `oxprof report ARGUMENTS`.
#[track_caller]
pub fn rows(scratch: &Scratch, arguments: &str) -> Vec<Value> {
    let report = scratch.sh(&format!("oxprof report --json {arguments}"));
    let report: Value = serde_json::from_str(&report).unwrap();
    report["events"][0]["rows"].as_array().unwrap().clone()
}

/// The nanoseconds of each thread that `filters` leave.
#[track_caller]
pub fn times(scratch: &Scratch, filters: &str) -> Vec<u64> {
    let threads = rows(scratch, &format!("--by thread {filters}"));
    threads
        .iter()
        .map(|it| number(&it["self"], "cost"))
        .collect()
}

/// The length of the recording, which has lost nothing.
#[track_caller]
pub fn length(scratch: &Scratch) -> u64 {
    assert_eq!(scratch.info("oxprof.data")["lost"], 0);
    let report = scratch.sh("oxprof report --json --by state");
    number(&serde_json::from_str(&report).unwrap(), "wall_ns")
}

/// Two threads wait very often and very briefly, and each has samples for all of its life.
pub fn check_short_waits(mode: &str, rounds: u32) {
    let scratch = Scratch::new();
    let lived = scratch.sh(&format!(
        "oxprof record -e wall -F 199 -- $W/waits {mode} {rounds}"
    ));
    let (lived, length) = (lived.trim().parse::<u64>().unwrap(), length(&scratch));
    let (threads, slack) = (times(&scratch, ""), 3 * SLACK);
    assert_eq!(threads.len(), 2);
    for time in threads {
        assert!(
            (lived - slack..length + slack).contains(&time),
            "{time} of {lived} to {length}"
        );
    }
    let waiting = times(&scratch, "--through receive_byte --state sleeping,runnable");
    assert!(
        waiting.iter().sum::<u64>() > lived / 5,
        "{waiting:?} of {lived}"
    );
    let wakers = scratch.sh("oxprof export --format folded --wakers receive_byte");
    let is_right = |line: &str| line.contains(";play;send_byte;") && line.contains("pipe_write");
    assert!(wakers.lines().any(is_right), "{wakers}");
    // Neither the tracepoint nor the driver is part of a wait or of its waker.
    let sleeps = scratch.sh("oxprof export --format folded --state sleeping");
    for stacks in [wakers, sleeps] {
        assert!(
            !stacks.contains("traceiter") && !stacks.contains("oprofile"),
            "{stacks}"
        );
    }
}

/// Threads that sleep from before the run until after it have whole stacks, and are not woken.
pub fn check_sleepers(threads: usize, options: &str) {
    let scratch = Scratch::new();
    let _sleepers = scratch.spawn(&format!(
        "echo $$ >pid; exec $W/waits sleep {threads} >ready"
    ));
    let switches = scratch.sh(&format!(
        r#"until [ -s ready ]; do sleep 0.05; done; read pid <pid
        while grep -q '^State:.[^S]' /proc/$pid/task/*/status; do sleep 0.05; done
        switches() {{ grep -h ctxt_switches /proc/$pid/task/*/status | md5sum; }}
        switches; oxprof record -e wall {options} -p $pid -- sleep 0.5; switches"#
    ));
    let switches = Vec::from_iter(switches.lines());
    assert_eq!(switches[0], switches[1]);
    let length = length(&scratch);
    let sleeps = times(&scratch, "--through sleep_for_good --state sleeping");
    assert_eq!(sleeps.len(), threads);
    let is_right = |time: &u64| (500_000_000 - SLACK..length + SLACK).contains(time);
    assert!(sleeps.iter().all(is_right), "{sleeps:?} of {length}");
    let report = scratch.sh("oxprof report --json --by function");
    let event = &serde_json::from_str::<Value>(&report).unwrap()["events"][0];
    assert_eq!(event["broken"]["count"], 0, "{}", event["broken_by_cause"]);
    // arm64 has no system call `pause`, so the C library polls instead.
    let waits_in = event["rows"][0]["function"].as_str().unwrap();
    assert!(
        waits_in.contains("pause") || waits_in.contains("poll"),
        "{waits_in}"
    );
}

/// The whole machine can be sampled while processes come and go, and every sample is accounted for.
pub fn check_machine() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -a -e wall -F 99 -- sh -c '$W/waits exec; $W/waits pipe 300'");
    scratch.info("oxprof.data");
    let kernel_threads = times(&scratch, "--process kthreadd --state sleeping");
    assert!(kernel_threads[0] > 500_000_000, "{kernel_threads:?}");
}
