// SPDX-License-Identifier: MIT OR Apache-2.0

//! The cases of names in which the recorder has to read a file before the file is rewritten or
//! unmounted. The guest's clock counts instructions, so the recorder always has the same time.
//!
//! The variants measure their turns with a TSC of 2.5 GHz in mind. This guest's runs at 1 GHz, so a
//! turn of 40 lasts 100 ms.

mod names;

use names::{cases, in_turn};

cases! {
    rewritten: User, in_turn!("cp pie/$v x; ./x 40");
    rewritten_without_build_id: User, in_turn!("cp no-id/$v x; ./x 40");
    rewritten_with_the_same_time: User, in_turn!("cp no-id/$v x; touch -d @1 x; ./x 40");
    rewritten_while_mapped: User, "./turns overwrite 10 40 library/alpha library/omega";
    mount_gone: User, "mkdir m; mount -t tmpfs none m; cp pie/alpha m/x; m/x 160; umount m";
}

#[test]
fn perf_events_open_files_in_time_and_notice_writes_through_a_mapping() {
    for script in [
        in_turn!("cp pie/$v x; ./x 40; rm x"),
        "./turns memfd 6 40 pie/alpha pie/omega",
        "cp no-id/alpha x; truncate -s 100K x no-id/*; for v in alpha omega alpha omega; do
            $W/unruly overwrite no-id/$v x; ./x 60; sleep 0.3
        done",
    ] {
        let verdict = names::without_driver(oxprof_e2e::truth::Setting::User, script, "");
        assert!(verdict.right > 3 * verdict.unnamed, "{script}: {verdict:?}");
    }
}
