// SPDX-License-Identifier: MIT OR Apache-2.0

//! arm64 on a processor that signs return addresses, and on which a cycle is exactly one instruction.

mod arcs;

use arcs::{allow_counter_reads, arcs};
use oxprof_e2e::{Scratch, assert_split};

#[test]
fn signed_return_addresses_are_stripped() {
    let scratch = Scratch::new();
    scratch.sh("grep -w paca /proc/cpuinfo");
    assert_split(&scratch.record("-e timer -F 10000 --call-graph fp -- $W/split-signed 0.6"));
}

#[test]
fn a_counter_register_gives_the_cost_of_known_loops() {
    allow_counter_reads(true);
    // Cycles have a register of their own, and instructions take a programmable counter.
    for event in ["cycles", "instructions"] {
        let scratch = Scratch::new();
        scratch.sh(&format!("oxprof arcs -e {event} $W/arcs-costs"));
        let parent = arcs(&scratch, "oxprof.data");
        let child = arcs(&scratch, "oxprof.data.[0-9]*");
        for ((calls, cost), truth) in [
            (parent["light count_down"], 2000.0),
            (parent["heavy count_down"], 60000.0),
            (child["heavy count_down"], 60000.0),
            (parent["main empty"], 0.0),
        ] {
            // The hooks take some hundreds of instructions, which must have been subtracted. The
            // tolerance is for the few instructions that each function has besides its loop.
            // The mean is rounded, because a stray slow call adds a fraction of an instruction to it.
            let measured = (cost as f64 / calls as f64).round();
            assert!(
                (measured - truth).abs() <= 15.0 + truth / 50.0,
                "{measured} {event} for {truth}"
            );
        }
    }
}
