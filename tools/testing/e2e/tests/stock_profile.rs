// SPDX-License-Identifier: MIT OR Apache-2.0

//! Samples are charged to the code in which the time was spent.

use oxprof_e2e::{Scratch, assert_split, percent};

#[test]
fn a_split_of_70_20_10_is_reported_with_the_right_callers() {
    let scratch = Scratch::new();
    assert_split(
        &scratch.record(
            "-e timer --call-graph fp -F 1999 -- $W/run-until sample_received 6000 $W/split 600 $(nproc)",
        ),
    );
    let dump = scratch.sh("oxprof dump --json");
    for cpu in 0..std::thread::available_parallelism().unwrap().get() {
        assert!(
            dump.contains(&format!(r#""cpu":{cpu},"#)),
            "no sample on CPU {cpu}"
        );
    }
    assert_eq!(scratch.info("oxprof.data")["lost"], 0);
}

#[test]
fn kernel_frames_lie_on_top_of_user_frames() {
    let stacks = Scratch::new().record(
        "-e timer --call-graph fp -F 499 -- $W/run-until sample_received 800 $W/syscalls 600",
    );
    let entered = stacks.through(&[
        "main",
        "read_zeros",
        "raw_read",
        "entry_SYSCALL_64_after_hwframe",
        "do_syscall_64",
    ]);
    let all = stacks.count(|stack| stack[0] != "run-until");
    assert!(percent(entered, all) > 85.0, "{stacks:?}");
    assert!(
        percent(stacks.through(&["vfs_read", "read_zero"]), entered) > 80.0,
        "{stacks:?}"
    );
}
