// SPDX-License-Identifier: MIT OR Apache-2.0

//! Profiling lets go of files within a short time, and costs an idle machine nothing.

use oxprof_e2e::Scratch;
use oxprof_e2e::driver::{capture, fresh, set};

#[test]
fn a_long_recording_holds_no_mount_lock_or_program() {
    let scratch = Scratch::new();
    std::fs::write(
        scratch.path().join("case"),
        r#"mkdir m; mount -t tmpfs none m; cp "$W/holder" m/x; m/x m/lock; sleep 0.5
        flock -n m/lock true; m/lock --quit
        cp "$W/split" m/x; m/x 0.2; sleep 0.5; umount m"#,
    )
    .unwrap();
    let stacks = scratch.record("-e timer -g -F 2000 -- sh -e case");
    assert!(
        stacks.through(&["hold"]) > 50 && stacks.through(&["heavy"]) > 50,
        "{stacks:?}"
    );
}

#[test]
fn an_idle_machine_wakes_nobody_and_stores_nothing() {
    fresh(&[("timer_period", 1_000_000)]);
    let mut sleeper = Scratch::new()
        .command("exec sleep 100")
        .current_dir("/")
        .spawn()
        .unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    set("target_pid", sleeper.id());
    let scratch = Scratch::new();
    let tracing = "/sys/kernel/debug/tracing";
    let stream = capture(|| {
        scratch.sh(&format!("echo >{tracing}/trace; echo 1 >{tracing}/events/workqueue/workqueue_execute_start/enable; sleep 2"));
        let trace = scratch.sh(&format!(
            "echo 0 >{tracing}/events/enable; cat {tracing}/trace"
        ));
        assert!(
            trace.contains("workqueue_execute_start") && !trace.contains("oprofile"),
            "{trace}"
        );
    });
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    assert!(stream.idle > 500 && stream.samples.is_empty(), "{stream:?}");
}
