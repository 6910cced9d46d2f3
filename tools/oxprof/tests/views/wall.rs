// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the views of waiting, and the time axis.

use crate::export::pprof_counts;
use crate::support::*;
use oxprof_profile::ThreadState::{Runnable, Sleeping, Uninterruptible};
use oxprof_profile::Unit;
use serde_json::Value;

/// One second of two threads. One computes, syncs from 0.4 s to 0.6 s, waits for a CPU for 0.1 s and
/// computes again. The other only sleeps.
fn second() -> Recording {
    let mut maker = Maker::new();
    maker.event("wall", Unit::Nanoseconds, MILLISECOND);
    maker.add(400, "main compute");
    maker.wait(
        Uninterruptible,
        200,
        "main save std::sync_all sys_fsync@kernel",
    );
    maker.wait(Runnable, 100, "main save std::sync_all sys_fsync@kernel");
    maker.add(300, "main compute");
    maker.thread(101, "spare");
    maker.next.time = START;
    maker.wait(Sleeping, 1000, "idle futex@kernel");
    maker.save()
}

#[test]
fn states_group_and_filter_reports_and_diffs() {
    let recording = second();
    let states = [
        ("running", 700, 700),
        ("runnable", 100, 100),
        ("sleeping", 1000, 1000),
        ("uninterruptible", 200, 200),
    ];
    assert_eq!(
        recording.counts("state", &["--by", "state"]),
        counts(states)
    );
    let waits = ["--by", "thread", "--state", "runnable,uninterruptible"];
    assert_eq!(
        recording.counts("thread", &waits),
        counts([("app", 300, 300)])
    );
    let roots = recording.rows(&["report", "--tree", "--by", "state"]);
    assert_eq!(roots[0]["state"], "sleeping");
    let diff = recording.rows(&["diff", "--by", "state", "oxprof.data", "oxprof.data"]);
    assert_eq!(diff.len(), 4);
    let refusal = recording.refusal(&["report", "--wakers", "save"]);
    assert!(refusal.contains("who woke whom"), "{refusal}");
}

#[test]
fn a_long_wait_is_shared_out_among_ranges_and_slices_of_time() {
    let recording = second();
    let options = [
        "--by",
        "state",
        "--time",
        "0.45..0.55",
        "--time",
        "0.5..0.65",
    ];
    let expected = [
        ("runnable", 50, 50),
        ("sleeping", 200, 200),
        ("uninterruptible", 150, 150),
    ];
    assert_eq!(recording.counts("state", &options), counts(expected));
    let slices = recording.rows(&["report", "--by", "time"]);
    assert_eq!(slices.len(), 20);
    for (index, slice) in (0..).zip(&slices) {
        assert_eq!(slice["from_ns"], index * 50 * MILLISECOND);
        assert_eq!(count(slice, "self"), 100);
    }
}

#[test]
fn the_first_screen_leaves_idle_threads_out_and_points_at_the_gap() {
    let recording = second();
    let screen = recording.run(&["report"]);
    assert_has(
        &screen,
        &[
            "70.0% running, 10.0% runnable, 20.0% uninterruptible",
            "20.0% 200 ms uninterruptible save > std::sync_all",
        ],
    );
    assert!(screen.contains("Left out: 1 thread that only slept (1.00 s), in idle > futex"));
    let strip = format!(
        "0 {}{}{} 1.00 s",
        "█".repeat(20),
        "·".repeat(15),
        "█".repeat(15)
    );
    for screen in [screen, recording.run(&["top", "-i", "oxprof.data"])] {
        assert!(
            screen.contains(&strip) && screen.contains("--time 0.4..0."),
            "{screen}"
        );
    }
    let only_idle = recording.run(&["report", "--thread", "spare"]);
    assert!(only_idle.contains("idle > futex") && !only_idle.contains("Left out"));
}

#[test]
fn a_burst_of_other_code_is_pointed_out_and_a_steady_run_is_not() {
    for (burst, has_hint) in [("main collect", true), ("main compute", false)] {
        let mut maker = Maker::new();
        maker.add(1200, "main compute");
        maker.add(100, burst);
        maker.add(700, "main compute");
        let screen = maker.save().run(&["report"]);
        assert_eq!(screen.contains("see --time 1.2..1.3"), has_hint, "{screen}");
        assert_eq!(screen.contains("unlike the rest"), has_hint, "{screen}");
    }
}

#[test]
fn exports_carry_the_states() {
    let recording = second();
    let uninterruptible = pprof_counts(&recording, &["-tagfocus=state=uninterruptible"]);
    assert_eq!(uninterruptible["save"], [0, 200]);

    let picture = recording.run(&["export", "--format", "flamegraph"]);
    let frame = |name: &str| {
        picture
            .lines()
            .find(|it| it.contains(&format!("<title>{name} (")))
    };
    let hue = |name| -> u32 {
        let colour = frame(name).unwrap().split_once("hsl(").unwrap().1;
        colour.split_once(',').unwrap().0.parse().unwrap()
    };
    assert!(
        frame("save")
            .unwrap()
            .contains("66.7% uninterruptible; 33.3% runnable")
    );
    assert!(hue("compute") < 60 && (180..240).contains(&hue("idle")) && hue("save") > 260);

    let firefox = recording.run(&["export", "--format", "firefox", "--thread", "spare"]);
    let firefox: Value = serde_json::from_str(&firefox).unwrap();
    let thread = &firefox["threads"][0];
    let sum = |key| -> u64 {
        let values = thread["samples"][key].as_array().unwrap().iter();
        values.map(|it| it.as_u64().unwrap()).sum()
    };
    assert_eq!((sum("weight"), sum("threadCPUDelta")), (1000, 0));
    assert!(thread["samples"]["length"].as_u64() >= Some(100));
    assert!(thread["stringArray"].to_string().contains("[sleeping]"));
}

/// The program `server` measures its own threads, and perf records their switches.
#[test]
fn perfs_records_of_switches_add_up_to_the_lives_of_threads() {
    let recording = Maker::new().save();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../testing/workloads/server.c");
    let script = format!(
        "cc -O1 -fno-omit-frame-pointer -pthread -o server {source}
        perf record -q -N --no-bpf-event --switch-events -e cpu-clock -e cs/period=1/ -g \
            -o oxprof.data ./server journal 1000"
    );
    let said = recording.tool("sh", &["-ec", &script]);
    let alive = said.lines().find_map(|line| line.strip_prefix("alive "));
    let alive: f64 = alive.unwrap().parse().unwrap();
    let time = |filter: &[&str]| {
        let arguments = [&["report", "-e", "wall", "--thread", "worker"], filter].concat();
        recording.json(&arguments)["events"][0]["total"]["cost"]
            .as_f64()
            .unwrap()
    };
    assert!(
        (time(&[]) / alive - 1.0).abs() < 0.05,
        "{} of {alive}",
        time(&[])
    );
    assert!(time(&["--state", "blocked"]) > 400e6);
    // Only a user who may sample the kernel gets a stack at a switch.
    if rustix::process::geteuid().is_root() {
        assert!(time(&["--through", "clock_nanosleep*", "--state", "blocked"]) >= 399e6);
    }
}
