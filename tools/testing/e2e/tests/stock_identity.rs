// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files and processes keep their identities where the kernel reuses or forgets what names them.

#[allow(unused_imports, unused_macros)] // This file needs only a part of it.
mod names;

use oxprof_e2e::truth::Setting;
use oxprof_e2e::{Scratch, number, repeat_until};
use serde_json::Value;

names::cases! {
    // The two programs agree in device, inode, size, time and path. On one CPU, the kernel soon
    // gives one of them the other's dentry too.
    images_that_are_mounted_in_turn: User, r#"modprobe -d "$OXPROF_KERNEL" -a loop squashfs
        for v in alpha omega; do
            mkdir $v; cp no-id/$v $v/x; truncate -s 100K $v/x
            mksquashfs $v $v.img -all-time 1 -mkfs-time 1 -quiet -no-progress
        done
        mkdir m
        taskset -c 0 sh -ec 'for v in $(yes alpha omega | head -n 15); do
            mount -t squashfs -o loop,ro $v.img m; m/x 50; umount m
        done'"#;

    // Here even the medium stays the same.
    a_device_that_is_rewritten_between_mounts: User, r#"modprobe -d "$OXPROF_KERNEL" -a loop squashfs
        for v in alpha omega; do
            mkdir $v; cp no-id/$v $v/x; truncate -s 100K $v/x
            mksquashfs $v $v.img -all-time 1 -mkfs-time 1 -quiet -no-progress
        done
        mkdir m; truncate -s 1M disk; export device=$(losetup -f --show disk)
        taskset -c 0 sh -ec 'for v in $(yes alpha omega | head -n 8); do
            cat $v.img >$device; mount -t squashfs -o ro $device m; m/x 50; umount m
        done'
        losetup -d $device"#;

    // These writes change neither the file's times nor its change counter.
    writes_through_a_mapping_on_tmpfs: User, r#"cp no-id/alpha x; truncate -s 100K x no-id/*
        for v in alpha omega alpha omega; do
            $W/unruly overwrite no-id/$v x; ./x 300; sleep 0.3
        done"#;
}

/// When the recorder looks, the program's parent is alive and has another image under the same device and path.
#[test]
fn perf_events_do_not_look_through_an_ancestor_that_has_left_its_mount() {
    let script = r#"modprobe -d "$OXPROF_KERNEL" -a loop squashfs
        for v in alpha omega; do
            mkdir $v; cp no-id/$v $v/x; cp /bin/dash $v
            mksquashfs $v $v.img -all-time 1 -mkfs-time 1 -quiet -no-progress
        done
        mkdir m; truncate -s 1M *.img; export device=$(losetup -f --show alpha.img)
        echo 'umount m; cat omega.img >$device; mount -t squashfs -o ro $device m
            kill -CONT $PPID; sleep 1.5; umount m; losetup -d $device' >later
        sleep 0.3; kill -STOP $PPID; mount -t squashfs -o ro $device m
        exec m/dash -ec 'm/x 50; exec sh -e later'"#;
    let is_unnamed = "oxprof report 2>&1 | grep 'm/x stays unnamed'";
    names::without_driver(Setting::User, script, is_unnamed);
}

/// The kernel's `do_futex` wakes the thread that joins, which may reuse the stack at once.
#[test]
fn a_thread_that_has_passed_on_its_stack_gets_no_callers_from_it() {
    let scratch = Scratch::new();
    for method in ["table", "fp"] {
        let stacks = scratch.record(&format!(
            "-e kprobe:do_futex -c 10 --call-graph {method} -- $W/brief-threads"
        ));
        let ends = scratch.sh(
            r#"oxprof dump --json | jq -r 'select(any(.frames[]?; .function == "do_exit")) | .stack_end' | sort -u"#,
        );
        assert_eq!(ends, "no_user_state\n", "{method}: {stacks:?}");
    }
}

#[test]
fn a_thread_still_has_its_callers_at_the_exit_tracepoint() {
    let scratch = Scratch::new();
    // An exiting thread cannot give a file its cookie, so the samples of the forks do that.
    repeat_until(|| {
        scratch.record(
            "-e sched:sched_process_fork -e sched:sched_process_exit -c 100 -- $W/brief-threads",
        );
        let ends = scratch.sh(
            r#"oxprof dump --json | jq -r 'select(.event == "sched:sched_process_exit") | .stack_end'"#,
        );
        assert!(!ends.contains("no_user_state"), "{ends}");
        ends.contains("whole")
    });
}

#[test]
fn threads_that_are_exiting_stay_in_their_process() {
    let scratch = Scratch::new();
    let report = scratch.sh("oxprof record -e timer -- $W/brief-threads
        oxprof report --json --by process");
    let report: Value = serde_json::from_str(&report).unwrap();
    let rows = report["events"][0]["rows"].as_array().unwrap().iter();
    let rows = Vec::from_iter(rows.filter(|row| row["program"] == "brief-threads"));
    assert_eq!(rows.len(), 1, "{rows:?}");
    assert!(number(&rows[0]["self"], "count") > 0);
}
