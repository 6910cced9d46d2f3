// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recording on a Debian kernel that is too old for the driver.

use oxprof_e2e::Scratch;

#[test]
fn the_command_that_a_refusal_gives_lets_an_ordinary_user_record() {
    let scratch = Scratch::new();
    let record = "setpriv --reuid 4001 --regid 4001 --clear-groups oxprof record -- ./split 1 2>&1";
    let said = scratch.sh(&format!(
        "sysctl -q kernel.perf_event_paranoid=3; chmod 777 .; cp $W/split .; sleep 0.1; ! {record}"
    ));
    let remedy = said.split("`sudo ").nth(1).expect(&said);
    scratch.sh(&format!("{}; {record}", remedy.split('`').next().unwrap()));
    let stacks = scratch.folded("oxprof.data");
    let chain = ["main", "round_", "heavy_caller", "heavy"];
    assert!(stacks.through(&chain) > 50, "{stacks:?}");
}

#[test]
fn root_gets_the_whole_machine_with_the_kernel() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -a -F 250 -- sh -c '
        $W/split 1; timeout 1 dd if=/dev/zero of=/dev/null bs=1M || true'");
    let stacks = scratch.folded("oxprof.data");
    assert!(stacks.through(&["heavy_caller", "heavy"]) > 0, "{stacks:?}");
    assert!(stacks.through(&["vfs_read", "read_zero"]) > 0, "{stacks:?}");
}
