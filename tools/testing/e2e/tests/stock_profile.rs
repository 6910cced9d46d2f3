// SPDX-License-Identifier: MIT OR Apache-2.0

//! Time is found where it was spent. `make test` runs this on 1, 2 and 4 CPUs.

use oxprof_e2e::{Scratch, assert_split, percent};

#[test]
fn a_split_of_70_20_10_is_reported_with_the_right_callers() {
    let scratch = Scratch::new();
    assert_split(&scratch.record(r#"-e timer -g -F 1999 -- "$W/split" 4 "$(nproc)""#));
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
    let stacks = Scratch::new().record(r#"-e timer -g -F 499 -- "$W/syscalls" 2"#);
    let entered = stacks.through(&[
        "main",
        "read_zeros",
        "raw_read",
        "entry_SYSCALL_64_after_hwframe",
        "do_syscall_64",
    ]);
    assert!(percent(entered, stacks.total()) > 85.0, "{stacks:?}");
    assert!(
        percent(stacks.through(&["vfs_read", "read_zero"]), entered) > 80.0,
        "{stacks:?}"
    );
}
