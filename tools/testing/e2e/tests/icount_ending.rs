// SPDX-License-Identifier: MIT OR Apache-2.0

//! A recording ends within two seconds of being asked to.

use oxprof_e2e::{AWAIT, Scratch};

#[test]
fn neither_a_file_system_nor_the_command_delays_the_end() {
    let said = Scratch::new().sh(&format!(
        r#"{AWAIT} mkdir m
        server=$($W/fuse-one m $W/split 0 stall)
        oxprof record -e timer -- sh -c 'trap "" TERM; m/x 0.05; echo $$ >ran; exec sleep 99' 2>log &
        await ran; began=$(date +%s%N); kill $!; wait $!; echo $(($(date +%s%N) - began))
        kill -9 $server $(cat ran); umount -l m; cat log"#
    ));
    let (nanoseconds, log) = said.split_once('\n').unwrap();
    assert!(
        nanoseconds.parse::<u64>().unwrap() < 2_000_000_000,
        "{said}"
    );
    assert!(log.contains("not be read in time") && log.contains("still running"));
}
