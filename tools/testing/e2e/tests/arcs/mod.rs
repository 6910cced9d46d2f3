// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of `oxprof arcs` share.

use oxprof_e2e::Scratch;
use serde_json::Value;
use std::collections::BTreeMap;

/// Calls and self cost, by "CALLER CALLEE".
pub type Arcs = BTreeMap<String, (u64, u64)>;

/// Reads the arcs of the recording `file`.
pub fn arcs(scratch: &Scratch, file: &str) -> Arcs {
    let mut arcs = Arcs::new();
    for line in scratch.sh(&format!("oxprof dump --json -i {file}")).lines() {
        let arc: Value = serde_json::from_str(line).unwrap();
        if arc["type"] == "arc" {
            let name = |index: usize| arc["frames"][index]["function"].as_str().unwrap_or("-");
            let sum = arcs.entry(format!("{} {}", name(1), name(0))).or_default();
            sum.0 += arc["calls"].as_u64().unwrap();
            sum.1 += arc["self_cost"].as_u64().unwrap();
        }
    }
    arcs
}

/// Sets whether programs may read the counter registers themselves.
pub fn allow_counter_reads(allow: bool) {
    std::fs::write(
        "/proc/sys/kernel/perf_user_access",
        u8::from(allow).to_string(),
    )
    .unwrap();
}
