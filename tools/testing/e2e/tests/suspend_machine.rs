// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests that change the whole machine. They run in the order of their names, and lockdown must
//! be the last, because it cannot be undone.

mod arch;

use oxprof_e2e::Scratch;
use oxprof_e2e::driver::{capture, finish, fresh, path, set, start};
use std::fs::File;

/// With this `pm_test`, the kernel takes the other CPUs offline and stops its clock, and then resumes instead
/// of calling the firmware.
const SUSPEND: &str = "echo core >/sys/power/pm_test; echo 1 >/sys/module/suspend/parameters/pm_test_delay
    echo deep >/sys/power/mem_sleep; echo mem >/sys/power/state; dmesg | grep -q 'CPU 1 is now offline'";

#[test]
fn a_default_recording_fits_beside_128_possible_cpus() {
    let scratch = Scratch::new();
    assert_eq!(
        scratch.sh("cat /sys/devices/system/cpu/possible"),
        "0-127\n"
    );
    let stacks = scratch.record("-- $W/run-until sample_received 200 $W/split 600");
    assert!(
        stacks.through(&["heavy_caller", "heavy"]) > 50,
        "{stacks:?}"
    );
}

#[test]
fn a_ring_lies_on_the_node_of_its_cpu_and_other_cpus_have_none() {
    // Each ring of 32 MiB has 8,192 pages, and nothing else has that many.
    fresh(&[("cpu_buffer_size", 1_000_000)]);
    for (cpus, nodes) in [("0", "N0=8192\n"), ("1-2", "N1=8192 N1=8192\n")] {
        set("cpus", cpus);
        let stream = start();
        assert_eq!(
            Scratch::new().sh("grep -o 'N.=8192' /proc/vmallocinfo | xargs"),
            nodes
        );
        finish(&stream, Vec::new());
    }
}

#[test]
fn an_unchosen_cpu_gets_no_interrupt() {
    let count = r#"awk "/^ *[A-Z]+:/ { sum += \$5 } END { print sum }" /proc/interrupts"#;
    let work = "$W/run-until cpu0/sample_received 2000 taskset 1 $W/split 600";
    for options in ["-C 0-2", ""] {
        let counts = Scratch::new().sh(&format!(
            "oxprof record {options} -- sh -c '{count}; {work}; {count}'"
        ));
        let counts = Vec::from_iter(counts.lines().map(|it| it.parse::<u64>().unwrap()));
        println!(
            "record {options}: the interrupts of CPU 3 went from {} to {}",
            counts[0], counts[1]
        );
        // The kernel itself has a few things to do on any CPU.
        assert!(counts[1] - counts[0] < 200, "{counts:?}");
    }
}

#[test]
fn after_a_suspend_the_counters_of_the_boot_cpu_go_on() {
    let _loaded = arch::Loaded::pmu_model(1000);
    arch::set_counter(0, 1, 0, 100_000);
    let work = "taskset 1 $W/run-until cpu0/sample_received 100 $W/split 60";
    capture(|| drop(Scratch::new().sh(&format!("{SUSPEND}; {work}"))));
}

/// The guest has four CPUs, so this also shows that more than two rings are read.
#[test]
fn after_a_suspend_sampling_goes_on_everywhere() {
    fresh(&[("timer_period", 1_000_000)]);
    let work = "cp $W/split after
        for cpu in 0 1 2 3; do taskset -c $cpu $W/run-until cpu$cpu/sample_received 300 ./after 600; done";
    let stream = capture(|| drop(Scratch::new().sh(&format!("{SUSPEND}; {work}"))));
    assert!(stream.lost.is_empty(), "{:?}", stream.lost);
    for cpu in 0..4 {
        stream.assert_one_timer("after", cpu, 1_000_000);
    }
}

#[test]
fn lockdown_keeps_everyone_out() {
    let lock = "mount -t securityfs none /sys/kernel/security; echo confidentiality >/sys/kernel/security/lockdown";
    File::open(path("stream")).unwrap();
    Scratch::new().sh(lock);
    for name in ["stream", "buffer", "cookies"] {
        assert_eq!(
            File::open(path(name)).unwrap_err().raw_os_error(),
            Some(libc::EPERM)
        );
    }
}
