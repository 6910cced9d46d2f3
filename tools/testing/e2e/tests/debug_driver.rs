// SPDX-License-Identifier: MIT OR Apache-2.0

//! The driver under KASAN and lockdep. The harness fails the run if the kernel complains.

use oxprof_e2e::{Scratch, driver};

#[test]
fn a_shell_alone_captures_both_streams_and_unloads_the_module() {
    driver::choose_kunit_suites("none");
    let scratch = Scratch::new();
    scratch.sh(
        r#"PATH=/run/oxprof/busybox; d=/dev/oprofile; echo 16 >$d/backtrace_depth
        exec 3<$d/buffer; echo 1 >$d/enable
        $W/run-until sample_received 100 $W/split 600; echo 0 >$d/enable
        dd bs=1048576 count=1 of=classic <&3; exec 3<&-
        exec 3<$d/stream; cat <&3 >raw & exec 3<&-
        echo 1 >$d/enable; $W/run-until sample_received 400 $W/split 600; echo 0 >$d/enable; wait
        umount $d; rmmod oprofile
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev $d"#,
    );
    let classic = std::fs::read(scratch.path().join("classic")).unwrap();
    assert!(
        classic.len() > 1000 && classic.starts_with(&[u64::MAX, 2].map(u64::to_le_bytes).concat())
    );
    let report = scratch.sh("oxprof report -i raw");
    assert!(
        report.contains("heavy") && report.contains("medium"),
        "{report}"
    );
}

/// The harness fails the run if lockdep or KASAN report anything.
#[test]
fn tracepoints_under_any_lock_are_sampled_while_a_cpu_comes_and_goes() {
    let scratch = Scratch::new();
    scratch.sh("cpu=/sys/devices/system/cpu/cpu1/online
        oxprof record -a -c 7 -e sched:sched_switch,sched:sched_waking,timer:hrtimer_start,workqueue:workqueue_queue_work \
            -e kmem:kmalloc,page-faults -- sh -c \"echo 0 >$cpu; echo 1 >$cpu; $W/hits 50 0 1000\"");
    let info = scratch.info("oxprof.data");
    let events = info["events"].as_array().unwrap();
    assert!(
        events.len() == 6 && events.iter().all(|it| it["samples"] != 0),
        "{info}"
    );
}
