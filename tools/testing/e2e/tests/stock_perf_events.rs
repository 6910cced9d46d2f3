// SPDX-License-Identifier: MIT OR Apache-2.0

//! What only root can show of recording with perf events. The host's tests have the rest.

use oxprof_e2e::{AWAIT, Scratch};

#[test]
fn they_stand_in_for_a_busy_driver_name_the_kernel_and_follow_a_cpu_that_comes_back() {
    let scratch = Scratch::new();
    let said = scratch.sh(&format!(
        "{AWAIT} exec 3</dev/oprofile/stream; echo 1 >/dev/oprofile/enable
        oxprof record -a -F 250 2>&1 & await oxprof.data
        cpu=/sys/devices/system/cpu/cpu1/online; echo 0 >$cpu; echo 1 >$cpu; sleep 2.5
        taskset -c 1 $W/split 1; timeout 1 dd if=/dev/zero of=/dev/null bs=1M || true
        kill $!; wait $!"
    ));
    assert!(said.contains("recording with perf events"), "{said}");
    assert!(said.contains("a CPU came online"), "{said}");
    let stacks = scratch.folded("oxprof.data");
    assert!(
        stacks.through(&["round_", "heavy_caller", "heavy"]) > 0,
        "{stacks:?}"
    );
    assert!(stacks.through(&["vfs_read", "read_zero"]) > 0, "{stacks:?}");
}

#[test]
fn a_set_user_id_program_that_they_cannot_follow_is_pointed_out() {
    let said = Scratch::new().sh(
        "echo 2 >/proc/sys/kernel/perf_event_paranoid; chmod 777 .; install -m 4755 $W/split .
        setpriv --reuid 4001 --regid 4001 --clear-groups oxprof record -- sh -c './split 2; :' 2>&1",
    );
    assert!(said.contains("went on as a set-user-ID program"), "{said}");
}
