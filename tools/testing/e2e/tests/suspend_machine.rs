// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests that change the whole machine. They run in the order of their names, and lockdown must
//! be the last, because it cannot be undone.

use oxprof_e2e::Scratch;
use oxprof_e2e::driver::{capture, fresh, path};
use std::fs::File;

/// The guest has four CPUs, so this also shows that more than two rings are read.
#[test]
fn after_a_suspend_sampling_goes_on_everywhere() {
    fresh(&[("timer_period", 1_000_000)]);
    // With this pm_test, the kernel takes the other CPUs offline and stops its clock, and then
    // resumes instead of calling the firmware.
    let suspend = "echo core >/sys/power/pm_test; echo 1 >/sys/module/suspend/parameters/pm_test_delay
        echo deep >/sys/power/mem_sleep; echo mem >/sys/power/state; dmesg | grep -q 'CPU 1 is now offline'
        cp $W/split after
        for cpu in 0 1 2 3; do taskset -c $cpu $W/run-until cpu$cpu/sample_received 300 ./after 600; done";
    let stream = capture(|| drop(Scratch::new().sh(suspend)));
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
