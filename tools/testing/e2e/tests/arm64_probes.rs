// SPDX-License-Identifier: MIT OR Apache-2.0

//! Probes on arm64, where a function's caller is in a register at its entry.

mod probing;

#[test]
fn every_hit_is_counted_under_its_caller() {
    ["driver", "perf"]
        .into_iter()
        .for_each(probing::check_counts);
}
